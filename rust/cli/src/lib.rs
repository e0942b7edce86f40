//! Ferrocaffe's commands.

#![forbid(unsafe_code)]

mod commands;
mod console;
mod flags;

pub use commands::{Signals, WatchSignals, is_tool, run};
pub use console::log_to_stderr;
