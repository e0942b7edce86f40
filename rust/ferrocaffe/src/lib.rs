//! The library under Ferrocaffe's front ends, which only translate arguments and results.

pub mod definition;
pub mod doctor;
mod layer_call;
mod model;

use std::sync::Arc;

pub use ferrocaffe_cuda::nccl;
use ferrocaffe_engine::{Backend, Result, context};
pub use layer_call::LayerCall;
pub use model::{Model, ModelInput, WeightsFile};

/// Installs the backends and the data layers. It loads no CUDA library, and later calls change nothing.
pub fn init() {
    ferrocaffe_data::register_layers();
    ferrocaffe_proto::text::set_type_check(ferrocaffe_engine::layers::registry::complaint);
    context::install(ferrocaffe_cpu::backend, &[&ferrocaffe_cuda::Cuda]);
}

/// The CPU with a pool of its own, in which so many threads work, the caller included.
pub fn cpu_with_threads(threads: usize) -> Result<Arc<dyn Backend>> {
    ferrocaffe_cpu::backend_with(ferrocaffe_cpu::InstructionSet::best(), threads)
}
