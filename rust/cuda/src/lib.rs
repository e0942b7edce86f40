//! Executes plans on NVIDIA GPUs.

use std::sync::Arc;

use ferrocaffe_engine::{Backend, Result, error};

/// The number of GPUs, or why none is usable.
pub fn gpu_count() -> Result<usize> {
    Err(error!(Device, "no usable GPU: the NVIDIA driver's libcuda.so.1 is not loaded by this build"))
}

/// The backend of one GPU.
pub fn backend(ordinal: usize) -> Result<Arc<dyn Backend>> {
    Err(error!(Device, "there is no GPU {ordinal} among {}", gpu_count()?))
}
