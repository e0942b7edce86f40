//! CUDA as the engine, the doctor and the commands see it.

use std::sync::Arc;
use std::time::Duration;

use ferrocaffe_engine::provider::{Advice, Component, KernelVariant, Need, ProcessGroup, Provider};
use ferrocaffe_engine::solver::{AllReduce, Barrier, Connect};
use ferrocaffe_engine::{Backend, Precision, Result, error};

use crate::libraries::{PATH_SETTING, Part};
use crate::{AlgoFamily, nccl};

/// Kernels of ours that no net is sure to reach, with the precisions in which they differ.
const CHOSEN_ONLY_BY_TIMING: [(AlgoFamily, &[Precision]); 3] = [
    (AlgoFamily::ImplicitGemm, &[Precision::Tf32, Precision::Bf16]),
    (AlgoFamily::Pipelined, &[Precision::Tf32, Precision::Bf16]),
    (AlgoFamily::SmallGemm, &[Precision::Tf32]),
];

const COMPONENTS: [Component; 6] = [
    Component { name: Part::Driver.name(), need: Need::Driver, inspect: || Part::Driver.inspect() },
    Component { name: Part::Cudnn.name(), need: Need::Library, inspect: || Part::Cudnn.inspect() },
    Component { name: Part::CublasLt.name(), need: Need::Library, inspect: || Part::CublasLt.inspect() },
    Component { name: Part::Nvrtc.name(), need: Need::Library, inspect: || Part::Nvrtc.inspect() },
    Component { name: Part::Nccl.name(), need: Need::Optional, inspect: || Part::Nccl.inspect() },
    Component { name: Part::Nvjpeg.name(), need: Need::Decoder, inspect: || Part::Nvjpeg.inspect() },
];

const ADVICE: Advice = Advice {
    started_with: "cuDNN and cuBLASLt",
    failed_start: "do what the message advises, if anything; else see that nvidia-smi shows the card in the default \
                   compute mode, run `ferrocaffe cache clear`, and install the newest driver and libraries",
    out_of_memory: "end some of the processes that nvidia-smi lists",
    wrong_results: "look for Xid errors in dmesg and ECC errors in nvidia-smi -q; the card may be failing",
};

/// Solvers of one process wait for each other before they call NCCL, so only a fault takes this long.
const NCCL_TIMEOUT: Duration = Duration::from_secs(120);

/// The provider of NVIDIA's GPUs.
pub struct Cuda;

impl Provider for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn is_installed(&self) -> bool {
        Part::Driver.inspect().is_ok() || crate::driver::Driver::has_library()
    }

    fn device_count(&self) -> Result<usize> {
        crate::gpu_count()
    }

    fn open(&self, ordinal: usize) -> Result<Arc<dyn Backend>> {
        crate::backend(ordinal)
    }

    fn components(&self) -> &[Component] {
        &COMPONENTS
    }

    fn advice(&self) -> &Advice {
        &ADVICE
    }

    fn path_setting(&self) -> Option<&'static str> {
        Some(PATH_SETTING)
    }

    fn variants(&self, ordinal: usize, all: bool) -> Result<Vec<KernelVariant>> {
        let families =
            if all { &AlgoFamily::ALL.map(|family| (family, Precision::ALL))[..] } else { &CHOSEN_ONLY_BY_TIMING };
        let variant = |&(family, precisions)| {
            let backend = crate::backend_preferring(ordinal, Some(family))?;
            Ok(KernelVariant { name: format!("{family:?}"), backend, precisions })
        };
        families.iter().map(variant).collect()
    }

    fn connect(&self, backends: &[Arc<dyn Backend>]) -> Result<Option<Connect>> {
        let group = nccl::Group { id: nccl::new_id()?, size: backends.len(), timeout: NCCL_TIMEOUT };
        let backends = backends.to_vec();
        Ok(Some(Box::new(move |rank, barrier| group.join(rank, &*backends[rank], barrier))))
    }

    fn new_group_id(&self) -> Result<Vec<u8>> {
        Ok(nccl::new_id()?.into())
    }

    fn join(
        &self,
        ProcessGroup { id, size, timeout }: ProcessGroup<'_>,
        rank: usize,
        backend: &dyn Backend,
        barrier: Arc<Barrier>,
    ) -> Result<Box<dyn AllReduce>> {
        let id = id.try_into().map_err(|_| error!(InvalidArgument, "that is not the id of a group"))?;
        nccl::Group { id, size, timeout }.join(rank, backend, barrier)
    }
}
