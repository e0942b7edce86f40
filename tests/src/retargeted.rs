//! A backend that runs other plans than it would choose.

use std::sync::Arc;

use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::{Microbatch, Target};
use ferrocaffe_engine::{Backend, Device, Precision, Result, Session};

pub struct Retargeted {
    backend: Arc<dyn Backend>,
    target: Target,
    grants_bf16: bool,
}

impl Retargeted {
    /// # Safety
    /// The backend must be able to run every plan for the target.
    pub unsafe fn new(backend: Arc<dyn Backend>, target: Target) -> Self {
        Self { backend, target, grants_bf16: false }
    }

    /// The CPU, cutting a batch into parts of so many bytes even where that gains nothing.
    pub fn parting_at(cached_bytes: usize) -> Arc<dyn Backend> {
        Arc::new(Self::cpu(cached_bytes))
    }

    /// The same in bf16 on any processor: the portable kernels stand in for the instructions that it lacks.
    pub fn granting_bf16(cached_bytes: usize) -> Arc<dyn Backend> {
        Arc::new(Self { grants_bf16: true, ..Self::cpu(cached_bytes) })
    }

    fn cpu(cached_bytes: usize) -> Self {
        let cpu = ferrocaffe_cpu::backend().expect("every host should have a CPU");
        let target = Target { microbatch: Some(Microbatch { cached_bytes, least_gain: 0 }), ..cpu.target() };
        // SAFETY: it is the CPU's own target but for the size of micro-batches.
        unsafe { Self::new(cpu, target) }
    }
}

// SAFETY: the memory and the sessions are one backend's, and `new`'s caller vouches for the target.
unsafe impl Backend for Retargeted {
    fn device(&self) -> Device {
        self.backend.device()
    }

    fn description(&self) -> String {
        self.backend.description()
    }

    fn precision(&self, requested: Option<Precision>) -> Precision {
        if self.grants_bf16 { Precision::Bf16 } else { self.backend.precision(requested) }
    }

    fn target(&self) -> Target {
        self.target
    }

    fn memory(&self) -> Option<Arc<dyn DeviceMemory>> {
        self.backend.memory()
    }

    fn open(&self, precision: Precision) -> Result<Box<dyn Session>> {
        self.backend.open(precision)
    }
}
