//! The driver's statuses as errors, and the memory of those that ruin a card's context.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::CUresult;
use ferrocaffe_engine::{Error, Result, error};
use parking_lot::Mutex;

use super::functions::{basics, functions};

/// Each ruined card's ordinal, and the first cause.
static RUINED: Mutex<Vec<(usize, String)>> = Mutex::new(Vec::new());
/// Spares healthy processes the lock.
static ANY_RUINED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The card that this thread's calls are about.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn note_current(ordinal: usize) {
    CURRENT.set(ordinal);
}

/// After these, every call in the context fails until the process ends.
fn is_fatal(status: CUresult) -> bool {
    use CUresult::*;
    matches!(
        status,
        CUDA_ERROR_ECC_UNCORRECTABLE
            | CUDA_ERROR_NVLINK_UNCORRECTABLE
            | CUDA_ERROR_CONTAINED
            | CUDA_ERROR_ILLEGAL_ADDRESS
            | CUDA_ERROR_LAUNCH_TIMEOUT
            | CUDA_ERROR_CONTEXT_IS_DESTROYED
            | CUDA_ERROR_ASSERT
            | CUDA_ERROR_HARDWARE_STACK_ERROR
            | CUDA_ERROR_ILLEGAL_INSTRUCTION
            | CUDA_ERROR_MISALIGNED_ADDRESS
            | CUDA_ERROR_INVALID_ADDRESS_SPACE
            | CUDA_ERROR_INVALID_PC
            | CUDA_ERROR_LAUNCH_FAILED
            | CUDA_ERROR_TENSOR_MEMORY_LEAK
            | CUDA_ERROR_MPS_CLIENT_TERMINATED
            | CUDA_ERROR_EXTERNAL_DEVICE
    )
}

/// What a function's failure means, in the driver's words if it has any. The driver must be loaded.
pub(super) fn describe(status: CUresult, function: &str) -> String {
    let text = |lookup: unsafe extern "C" fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = ptr::null();
        // SAFETY: both lookups give a static string, or leave the pointer null.
        unsafe {
            lookup(status, &raw mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let meaning = text(basics().cuGetErrorString).unwrap_or_else(|| format!("status {}", status as u32).into());
    let name = text(basics().cuGetErrorName).map(|name| format!(" ({name})")).unwrap_or_default();
    format!("{function} failed: {meaning}{name}")
}

pub(crate) fn check(status: CUresult, function: &str) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(out_of_memory(&format!("{function} needs more"))),
        _ if is_fatal(status) => {
            let (ordinal, mut ruined) = (CURRENT.get(), RUINED.lock());
            if !ruined.iter().any(|(card, _)| *card == ordinal) {
                ruined.push((ordinal, describe(status, function)));
            }
            ANY_RUINED.store(true, Ordering::Release);
            drop(ruined);
            check_alive(ordinal)
        }
        _ => Err(error!(Device, "{}", describe(status, function))),
    }
}

/// Fails, with the first cause, if the card has had a fatal error.
pub(crate) fn check_alive(ordinal: usize) -> Result<()> {
    if !ANY_RUINED.load(Ordering::Acquire) {
        return Ok(());
    }
    RUINED.lock().iter().find(|(card, _)| *card == ordinal).map_or(Ok(()), |(_, cause)| {
        Err(error!(Device, "GPU {ordinal} had a fatal error, and is unusable until the process ends: {cause}"))
    })
}

/// Of the current card. Unknown if there was no room even for a context, or after a fatal error.
fn free_and_total_mib() -> Option<(usize, usize)> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the pointers are to locals.
    let result = unsafe { (functions().cuMemGetInfo_v2)(&mut free, &mut total) };
    (result == CUresult::CUDA_SUCCESS).then_some((free >> 20, total >> 20))
}

/// The error for the current card, where `need` says what could not be had.
pub(crate) fn out_of_memory(need: &str) -> Error {
    let sizes = free_and_total_mib().map(|(free, total)| format!(", and {free} of {total} MiB are free"));
    error!(OutOfMemory, "GPU {} is out of memory: {need}{}", CURRENT.get(), sizes.unwrap_or_default())
}

/// A library that finds no room for a stream or a kernel reports an internal error. This names the cause.
pub(crate) fn blame_full_card(error: Error) -> Error {
    const NEARLY_FULL_MIB: usize = 128;
    match free_and_total_mib() {
        Some((free, _)) if free < NEARLY_FULL_MIB => out_of_memory(error.to_string().trim_end()),
        _ => error,
    }
}
