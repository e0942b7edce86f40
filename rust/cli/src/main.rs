//! The `ferrocaffe` binary. Only here are signal handlers installed, never by the library.

use std::ffi::c_int;
use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use ferrocaffe::doctor::Launcher;
use ferrocaffe_cli::Signals;

static SIGNALS: Signals = Signals { interrupt: AtomicBool::new(false), hangup: AtomicBool::new(false) };

extern "C" fn note_signal(signal: c_int) {
    if signal == libc::SIGINT { &SIGNALS.interrupt } else { &SIGNALS.hangup }.store(true, Ordering::Relaxed);
}

fn watch_signals() -> &'static Signals {
    for signal in [libc::SIGINT, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic, which is safe in a signal handler.
        unsafe { libc::signal(signal, note_signal as extern "C" fn(c_int) as libc::sighandler_t) };
    }
    &SIGNALS
}

fn main() -> ExitCode {
    if let Ok(program) = std::env::current_exe() {
        Launcher { program, arguments: Vec::new(), native_library: None }.install();
    }
    let mut words = std::env::args_os().map(|word| word.into_string());
    let program = words.next().and_then(Result::ok).unwrap_or_default();
    // Through a link named `convert_imageset` or `convert_imageset.bin`, this program is that tool.
    let tool =
        Path::new(&program).file_stem().and_then(|name| name.to_str()).filter(|name| ferrocaffe_cli::is_tool(name));
    match tool.map(|name| Ok(name.to_owned())).into_iter().chain(words).collect::<Result<Vec<_>, _>>() {
        Ok(words) => ExitCode::from(ferrocaffe_cli::run(&words, Some(watch_signals)) as u8),
        Err(word) => {
            eprintln!("ferrocaffe: the argument {word:?} is not UTF-8");
            ExitCode::FAILURE
        }
    }
}
