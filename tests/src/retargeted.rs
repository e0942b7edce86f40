//! A backend that runs other plans than it would choose.

use std::sync::Arc;

use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::Target;
use ferrocaffe_engine::{Backend, Device, Precision, Result, Session};

pub struct Retargeted(pub Arc<dyn Backend>, pub Target);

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
