//! Ferrocaffe's commands.

mod commands;
mod console;
mod flags;

pub use commands::{Signals, WatchSignals, is_tool, run};
