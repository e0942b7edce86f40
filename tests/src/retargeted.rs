//! A backend that runs other plans than it would choose.

use std::sync::Arc;

use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::{Parting, Target};
use ferrocaffe_engine::{Backend, Device, Precision, Result, Session};

pub struct Retargeted(pub Arc<dyn Backend>, pub Target);

impl Retargeted {
    /// The CPU, cutting a batch into parts of so many bytes even where that gains nothing.
    pub fn parting_at(cached_bytes: usize) -> Arc<dyn Backend> {
        let cpu = ferrocaffe_cpu::backend().expect("every host should have a CPU");
        let target = Target { parting: Some(Parting { cached_bytes, least_gain: 0 }), ..cpu.target() };
        Arc::new(Self(cpu, target))
    }
}

impl Backend for Retargeted {
    fn device(&self) -> Device {
        self.0.device()
    }

    fn description(&self) -> String {
        self.0.description()
    }

    fn precision(&self, requested: Option<Precision>) -> Precision {
        self.0.precision(requested)
    }

    fn target(&self) -> Target {
        self.1
    }

    fn memory(&self) -> Option<Arc<dyn DeviceMemory>> {
        self.0.memory()
    }

    fn open(&self, precision: Precision) -> Result<Box<dyn Session>> {
        self.0.open(precision)
    }
}
