//! The library under Ferrocaffe's front ends, which only translate arguments and results.

mod all_reduce;
pub mod definition;
pub mod doctor;
pub mod evaluation;
pub mod finetune;
mod layer_call;
mod model;
mod per_item;
mod platform;
mod predictor;
pub mod quantize;
pub mod serving;
mod upload;
pub mod vision;

use std::sync::Arc;

pub use all_reduce::choose_all_reduce;
use ferrocaffe_engine::provider::Provider;
use ferrocaffe_engine::{Backend, Result, context};
pub use layer_call::{LayerCall, set_up_alone};
pub use model::{Model, ModelInput, WeightsFile};
pub use predictor::{Predictor, Tensor};
pub use upload::Upload;

/// The preferred first.
const GPU_PROVIDERS: &[&dyn Provider] = &[
    #[cfg(feature = "cuda")]
    &ferrocaffe_cuda::Cuda,
    #[cfg(feature = "opencl")]
    &ferrocaffe_opencl::OpenCl,
];

/// Installs the backends and the data layers. It loads no GPU library, and later calls change nothing.
pub fn init() {
    ferrocaffe_data::register_layers();
    ferrocaffe_proto::text::set_type_check(ferrocaffe_engine::layers::registry::complaint);
    context::install(ferrocaffe_cpu::backend, GPU_PROVIDERS);
}

/// The CPU with a pool of its own, in which so many threads work, the caller included.
pub fn cpu_with_threads(threads: usize) -> Result<Arc<dyn Backend>> {
    ferrocaffe_cpu::backend_with(ferrocaffe_cpu::InstructionSet::best(), threads)
}
