//! Gives the host its signal handlers back.
//!
//! Drivers that are built on LLVM install their own when they start or first compile. A JVM needs its handlers for null
//! checks, divisions and safepoints, and Python needs its own for Ctrl-C.

use std::ffi::{c_int, c_void};
use std::ptr;

use parking_lot::Mutex;

/// All but the real-time signals.
const SIGNALS: std::ops::Range<c_int> = 1..32;

/// Guards share the handlers that the first of them saw, since a later one might see the driver's.
struct Saved {
    guards: usize,
    actions: Vec<(c_int, libc::sigaction)>,
}

static SAVED: Mutex<Saved> = Mutex::new(Saved { guards: 0, actions: Vec::new() });

/// When it is dropped, and on request, each handler that another library's has replaced since its making is put back.
pub struct SignalGuard(());

impl SignalGuard {
    pub fn new() -> Self {
        let mut saved = SAVED.lock();
        if saved.guards == 0 {
            saved.actions = SIGNALS.filter_map(|signal| Some((signal, handler_of(signal)?))).collect();
        }
        saved.guards += 1;
        Self(())
    }

    pub fn restore(&self) {
        for (signal, before) in &SAVED.lock().actions {
            // The host itself may change a handler meanwhile, on another thread.
            let is_foreign = |now: libc::sigaction| {
                now.sa_sigaction != before.sa_sigaction && library_of(&now) != library_of(before)
            };
            if handler_of(*signal).is_some_and(is_foreign) {
                // SAFETY: that action was in place a moment ago.
                unsafe { libc::sigaction(*signal, before, ptr::null_mut()) };
            }
        }
    }
}

impl Drop for SignalGuard {
    fn drop(&mut self) {
        self.restore();
        SAVED.lock().guards -= 1;
    }
}

/// A signal's action, if that is to call a function.
fn handler_of(signal: c_int) -> Option<libc::sigaction> {
    // SAFETY: the action is only read, into a local for which zeros are valid.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        let is_known = libc::sigaction(signal, ptr::null(), &raw mut action) == 0;
        (is_known && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)).then_some(action)
    }
}

/// Where the library with a handler is loaded.
fn library_of(action: &libc::sigaction) -> *mut c_void {
    // SAFETY: the address is only looked up, and zeros are a valid answer.
    unsafe {
        let mut place: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(action.sa_sigaction as *const c_void, &raw mut place);
        place.dli_fbase
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_another_librarys_handler_is_undone() {
        extern "C" fn first(_: c_int) {}
        extern "C" fn second(signal: c_int) {
            std::hint::black_box(signal);
        }
        let [first, second] = [first as extern "C" fn(c_int), second].map(|handler| handler as usize);
        // SAFETY: the signal is never sent, and the name is a C string.
        let (install, foreign) = unsafe {
            (|handler| libc::signal(libc::SIGUSR1, handler), libc::dlsym(libc::RTLD_DEFAULT, c"getpid".as_ptr()))
        };
        let installed = || handler_of(libc::SIGUSR1).map(|action| action.sa_sigaction);
        install(first);
        let outer = SignalGuard::new();
        install(foreign as usize);
        let inner = SignalGuard::new();
        drop(outer);
        drop(inner);
        assert_eq!(installed(), Some(first));
        let guard = SignalGuard::new();
        install(second);
        drop(guard);
        assert_eq!(installed(), Some(second));
    }
}
