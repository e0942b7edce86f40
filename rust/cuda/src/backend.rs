//! A card as the engine sees it.

use std::sync::Arc;

use ferrocaffe_engine::images::ImageWriter;
use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::{Fusions, Target};
use ferrocaffe_engine::{Backend, Device, Precision, Properties, Result, Session, ensure};
use parking_lot::Mutex;

use crate::algo::AlgoFamily;
use crate::driver::{self, gate};
use crate::gpu::Gpu;
use crate::images::Images;
use crate::kernels::Card;
use crate::session::{GpuSession, IdleResources};
use crate::{libraries, smoke_test};

/// One card. All that it took there, but the context, is given back when it and its nets are gone.
pub struct GpuBackend {
    gpu: Arc<Gpu>,
    idle: Arc<IdleResources>,
    images: Images,
}

impl GpuBackend {
    /// Initialises a card and tries it, so that a fault shows where the device is chosen and not in some later pass.
    ///
    /// A preferred family runs every step that it can, however slowly. Autotuning chooses otherwise, so only thus can
    /// a test be sure to reach each family.
    pub fn new(ordinal: usize, preferred: Option<AlgoFamily>) -> Result<Self> {
        let libraries = libraries::load()?;
        let count = libraries.gpu_count;
        ensure!(ordinal < count, Device, "there is no GPU {ordinal}: this host has {count}, numbered from 0");
        let _pass = gate::pass();
        let open = || -> Result<Self> {
            let gpu = Arc::new(Gpu::open(ordinal, libraries, preferred)?);
            let resources = smoke_test::run(&gpu)?;
            let idle = Arc::new(Mutex::new(vec![Arc::new(Mutex::new(resources))]));
            Ok(Self { images: Images::new(gpu.clone()), gpu, idle })
        };
        open().map_err(|error| error.within(format_args!("GPU {ordinal} cannot be used")))
    }

    pub fn card(&self) -> Card {
        self.gpu.card
    }

    /// Whether this card, and the settings, admit a family in a precision. It may still not suit a given step.
    pub fn supports(&self, family: AlgoFamily, precision: Precision) -> bool {
        let is_admitted = match family {
            AlgoFamily::Pipelined => self.gpu.card.has_wgmma,
            AlgoFamily::ImplicitGemm | AlgoFamily::PointwiseDepthwise => self.gpu.card.has_tf32,
            _ => family.is_ours() || !self.gpu.own_kernels_only,
        };
        is_admitted && self.precision(Some(precision)) == precision
    }

    /// How many steps have been compiled to an algorithm of the preferred family.
    pub fn preferred_steps(&self) -> usize {
        self.gpu.turns.count()
    }
}

// SAFETY: the target and the memory are fixed, and sessions run on the card that has that memory.
unsafe impl Backend for GpuBackend {
    fn device(&self) -> Device {
        Device::Gpu(self.gpu.context.ordinal)
    }

    fn description(&self) -> String {
        format!("{}: {}", self.device(), self.gpu.name)
    }

    fn check(&self) -> Result<()> {
        driver::check_alive(self.gpu.context.ordinal)
    }

    fn free_and_total_bytes(&self) -> Result<Option<(usize, usize)>> {
        self.gpu.context.free_and_total_bytes().map(Some)
    }

    fn properties(&self) -> Result<Properties> {
        let mut listing = self.gpu.context.properties()?;
        listing.push(("CUDA version of the driver", driver::describe_version(self.gpu.libraries.driver_version)));
        let version = format!("{}.{}", self.gpu.architecture / 10, self.gpu.architecture % 10);
        Ok(Properties { name: self.gpu.name.clone(), version_label: "compute capability", version, listing })
    }

    fn precision(&self, requested: Option<Precision>) -> Precision {
        match requested {
            _ if self.gpu.card.has_tf32 => requested.unwrap_or(Precision::Tf32),
            Some(Precision::Fp16) => Precision::Fp16,
            _ => Precision::Fp32,
        }
    }

    fn target(&self) -> Target {
        let card = &self.gpu.card;
        let mut target = if card.is_under_test { crate::TEST_TARGET } else { crate::TARGET };
        if !card.has_wgmma {
            target.fusions = target.fusions.map(Fusions::without_tensor_cores);
        }
        if !card.has_tf32 {
            target.takes_pointwise_depthwise = |_, _, _| false;
        }
        target
    }

    fn memory(&self) -> Option<Arc<dyn DeviceMemory>> {
        Some(self.gpu.memory.clone())
    }

    fn image_writer(&self) -> Option<&dyn ImageWriter> {
        Some(&self.images)
    }

    fn open(&self, precision: Precision) -> Result<Box<dyn Session>> {
        Ok(Box::new(GpuSession::new(&self.gpu, self.idle.clone(), precision)?))
    }
}
