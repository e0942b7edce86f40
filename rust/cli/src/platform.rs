//! How the binary learns that it should stop, or take a snapshot.

use std::sync::atomic::{AtomicBool, Ordering};

use ferrocaffe_cli::Signals;

static SIGNALS: Signals = Signals { interrupt: AtomicBool::new(false), hangup: AtomicBool::new(false) };

#[cfg(unix)]
pub fn watch_signals() -> &'static Signals {
    use std::ffi::c_int;

    extern "C" fn note_signal(signal: c_int) {
        if signal == libc::SIGINT { &SIGNALS.interrupt } else { &SIGNALS.hangup }.store(true, Ordering::Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic, which is safe in a signal handler.
        unsafe { libc::signal(signal, note_signal as extern "C" fn(c_int) as libc::sighandler_t) };
    }
    &SIGNALS
}

/// Ctrl-C stands for SIGINT, and Ctrl-Break for SIGHUP.
#[cfg(windows)]
pub fn watch_signals() -> &'static Signals {
    use windows_sys::Win32::Foundation::{FALSE, TRUE};
    use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, CTRL_C_EVENT, SetConsoleCtrlHandler};

    extern "system" fn note_event(event: u32) -> windows_sys::core::BOOL {
        match event {
            CTRL_C_EVENT => SIGNALS.interrupt.store(true, Ordering::Relaxed),
            CTRL_BREAK_EVENT => SIGNALS.hangup.store(true, Ordering::Relaxed),
            _ => return FALSE,
        }
        TRUE
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { SetConsoleCtrlHandler(Some(note_event), TRUE) };
    &SIGNALS
}
