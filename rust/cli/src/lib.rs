//! Ferrocaffe's commands.

mod commands;
mod console;
mod flags;

#[doc(hidden)]
pub use commands::{Signals, is_tool};

/// Runs a command line, given without the program's name, and returns its exit status.
///
/// It neither ends the process nor installs a signal handler. It logs to standard error unless the program has a
/// logger of its own.
pub fn run(args: Vec<String>) -> i32 {
    commands::run(&args, None)
}

/// [`run`] for the binary: `train` calls `watch_signals` to have the handlers installed.
#[doc(hidden)]
pub fn run_with_signals(args: Vec<String>, watch_signals: commands::WatchSignals) -> i32 {
    commands::run(&args, Some(watch_signals))
}
