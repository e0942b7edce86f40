//! Ferrocaffe's commands, and the wiring of its backends.

use std::sync::Arc;

use ferrocaffe_engine::context::{self, Providers};
use ferrocaffe_engine::reference::Reference;

/// Installs the backends. It loads no CUDA library, and later calls change nothing.
pub fn init() {
    context::install(Providers {
        cpu: || Ok(Arc::new(Reference::default())),
        gpu_count: ferrocaffe_cuda::gpu_count,
        gpu: ferrocaffe_cuda::backend,
    });
}
