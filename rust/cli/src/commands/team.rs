//! How the solvers of `train` on several GPUs reach each other.

use std::collections::HashSet;
use std::time::Duration;

use ferrocaffe_cuda::nccl;
use ferrocaffe_engine::solver::{self, Connect};
use ferrocaffe_engine::{Device, NetOptions, Result};

/// Solvers wait for each other before they call NCCL, so only a fault takes this long.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Through NCCL if each has a GPU of its own, and else through host memory.
pub fn connection(options: &[NetOptions]) -> Result<Connect> {
    let backends: Vec<_> = options.iter().filter_map(|options| options.backend.clone()).collect();
    let gpus: HashSet<Device> =
        backends.iter().map(|backend| backend.device()).filter(|&at| at != Device::Cpu).collect();
    let size = options.len();
    if size > 1 && gpus.len() == size {
        let group = nccl::Group { id: nccl::new_id()?, size, timeout: TIMEOUT };
        return Ok(Box::new(move |rank, meeting| group.join(rank, &*backends[rank], meeting)));
    }
    if size > 1 {
        log::warn!("The {size} solvers do not have a GPU each, so they average their gradients in host memory");
    }
    Ok(solver::connect_on_host(size))
}
