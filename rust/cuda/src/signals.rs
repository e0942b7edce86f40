//! Keeps the process's signal handlers from NVRTC.
//!
//! It would replace those of SIGINT and SIGTERM, or of Ctrl-C on Windows, while it parses. Its own handler ends the
//! process from whichever thread gets the signal, with no snapshot and no shutdown hook, and often with a corrupt heap.

use std::error::Error;
use std::ffi::c_void;
use std::path::Path;

use plthook::ObjectFile;

use crate::platform;

/// The import by which NVRTC sets a handler.
const SETTER: &str = if cfg!(windows) { "SetConsoleCtrlHandler" } else { "signal" };

/// A function that takes no arguments, and returns what means success from [`SETTER`]. It is the system's, since NVRTC
/// stays loaded when a JVM unloads us.
const NO_OP: &str = if cfg!(windows) { "GetCurrentProcessId" } else { "sched_yield" };
const SYSTEM_LIBRARY: &str = if cfg!(windows) { "kernel32.dll" } else { "libc.so.6" };

/// Points the loaded library's import at the no-op, which also covers cuDNN's calls of it.
pub(crate) fn protect_handlers(nvrtc: &Path) -> Result<(), Box<dyn Error>> {
    let system = platform::already_loaded(SYSTEM_LIBRARY).ok_or(SYSTEM_LIBRARY)?;
    // SAFETY: in these ABIs the caller removes the arguments, so the no-op may ignore them.
    unsafe { ObjectFile::open_file(nvrtc)?.replace(SETTER, *system.get::<*const c_void>(NO_OP)?) }?.discard();
    Ok(())
}
