//! The choice of an all-reduce for the replicas of a solver in one process.

use std::collections::HashSet;

use ferrocaffe_engine::solver::{self, Connect};
use ferrocaffe_engine::{Device, NetOptions, Result, context};

/// From device to device if each has a GPU of its own, and else through host memory.
pub fn choose_all_reduce(options: &[NetOptions]) -> Result<Connect> {
    let backends: Vec<_> = options.iter().filter_map(|options| options.backend.clone()).collect();
    let gpus: HashSet<Device> =
        backends.iter().map(|backend| backend.device()).filter(|&at| at != Device::Cpu).collect();
    let size = options.len();
    if size > 1
        && gpus.len() == size
        && let Some(connect) = context::gpu_provider()?.connect(&backends)?
    {
        return Ok(connect);
    }
    if size > 1 {
        log::warn!("The {size} solvers do not have a GPU each, so they average their gradients in host memory");
    }
    Ok(solver::connect_on_host(size))
}
