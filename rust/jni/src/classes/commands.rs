//! `java -jar` and the doctor's probe: the only use of the commands from here.

use std::sync::atomic::{AtomicBool, Ordering};

use ferrocaffe_cli::Signals;

use crate::convert::Stateless;

static SIGNALS: Signals = Signals { interrupt: AtomicBool::new(false), hangup: AtomicBool::new(false) };
static SIGNALS_ARE_WATCHED: AtomicBool = AtomicBool::new(false);

fn watch_signals() -> &'static Signals {
    SIGNALS_ARE_WATCHED.store(true, Ordering::Relaxed);
    &SIGNALS
}

natives! {
    "Probe":

    fn run(_this: Stateless, words: Vec<String>) -> i32 {
        Ok(ferrocaffe_cli::run(&words, None))
    }
}

natives! {
    "Services":

    fn runCommand(_this: Stateless, words: Vec<String>) -> i32 {
        Ok(ferrocaffe_cli::run(&words, Some(watch_signals)))
    }

    fn interruptCommand(_this: Stateless) -> bool {
        SIGNALS.interrupt.store(true, Ordering::Relaxed);
        Ok(SIGNALS_ARE_WATCHED.load(Ordering::Relaxed))
    }
}
