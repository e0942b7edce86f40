//! Ferrocaffe's commands, and the wiring of its backends.

mod commands;
mod console;
#[doc(hidden)]
pub mod doctor;
mod flags;
mod views;

use std::sync::Arc;

pub use ferrocaffe_cuda::nccl;
use ferrocaffe_engine::context::{self, Providers};
use ferrocaffe_engine::{Backend, Result};

#[doc(hidden)]
pub use commands::{Signals, is_tool};

/// Installs the backends and the data layers. It loads no CUDA library, and later calls change nothing.
pub fn init() {
    ferrocaffe_data::register_layers();
    ferrocaffe_proto::text::set_type_check(ferrocaffe_engine::layers::registry::complaint);
    context::install(Providers {
        cpu: ferrocaffe_cpu::backend,
        gpu_count: ferrocaffe_cuda::gpu_count,
        gpu: ferrocaffe_cuda::backend,
    });
}

/// The CPU with a pool of its own, in which so many threads work, the caller included.
pub fn cpu_with_threads(threads: usize) -> Result<Arc<dyn Backend>> {
    ferrocaffe_cpu::backend_with(ferrocaffe_cpu::InstructionSet::best(), threads)
}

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
