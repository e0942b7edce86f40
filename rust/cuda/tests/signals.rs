//! A signal that comes while NVRTC compiles reaches the program's own handler. It needs NVRTC, but no GPU.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use ferrocaffe_cuda::{Code, Nvrtc};
use libtest_mimic::{Arguments, Failed, Trial};

static HANDLED: AtomicUsize = AtomicUsize::new(0);

#[cfg(unix)]
mod system {
    use super::{HANDLED, Ordering};

    const SIGNALS: [i32; 2] = [libc::SIGINT, libc::SIGTERM];

    extern "C" fn count(_: i32) {
        HANDLED.fetch_add(1, Ordering::Relaxed);
    }

    pub fn set_handler() {
        for signal in SIGNALS {
            // SAFETY: the handler only counts.
            unsafe { libc::signal(signal, count as *const () as usize) };
        }
    }

    pub fn interrupt(turn: usize) {
        // SAFETY: the handler runs on this thread, before the call returns.
        unsafe { libc::raise(SIGNALS[turn % SIGNALS.len()]) };
    }
}

#[cfg(windows)]
mod system {
    use std::thread;

    use libloading::os::windows::Library;
    use windows_sys::Win32::System::Console::{CTRL_C_EVENT, SetConsoleCtrlHandler};

    use super::{HANDLED, Ordering};

    extern "system" fn count(_: u32) -> i32 {
        HANDLED.fetch_add(1, Ordering::Relaxed);
        1
    }

    pub fn set_handler() {
        // SAFETY: the handler only counts. The second call undoes a parent's wish that Ctrl-C be ignored.
        unsafe { (SetConsoleCtrlHandler(Some(count), 1), SetConsoleCtrlHandler(None, 0)) };
    }

    /// Calls what a console does for Ctrl-C, since a real one would also reach the other programs on it.
    pub fn interrupt(_: usize) {
        let system = Library::open_already_loaded("kernelbase.dll").unwrap();
        // SAFETY: that is its type, and like a console we give it a thread of its own.
        let routine = *unsafe { system.get::<extern "system" fn(usize) -> u32>("CtrlRoutine") }.unwrap();
        thread::spawn(move || routine(CTRL_C_EVENT as usize)).join().unwrap();
    }
}

fn signals_reach_their_handlers() -> Result<(), Failed> {
    system::set_handler();
    let nvrtc = Nvrtc::find()?;
    // Much to parse, and nothing to optimise.
    let source: String = (0..5000).map(|at| format!("inline int f{at}(int x) {{ return x + {at}; }}\n")).collect();
    let compiler = thread::spawn(move || nvrtc.compile(&source, Code::Cubin(90)));
    let sent = (0..).take_while(|_| !compiler.is_finished()).map(system::interrupt).count();
    compiler.join().expect("compiling should not panic")?;
    assert!(sent > 0);
    assert_eq!(HANDLED.load(Ordering::Relaxed), sent);
    Ok(())
}

fn main() {
    let is_skipped = Nvrtc::find().is_err() && std::env::var("CI").as_deref() != Ok("true");
    let trial = Trial::test("signals_reach_their_handlers_while_nvrtc_compiles", signals_reach_their_handlers);
    libtest_mimic::run(&Arguments::from_args(), vec![trial.with_ignored_flag(is_skipped)]).exit();
}
