//! One net's use of a card. It borrows its resources from those that closed sessions have left.

use std::sync::Arc;

use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Precision, Program, Result, Session};
use parking_lot::Mutex;

use crate::gpu::Gpu;
use crate::program::GpuProgram;
use crate::resources::{History, Resources};

/// How many closed sessions' resources a card keeps. Making handles takes milliseconds, and destroying them waits for
/// the whole card.
const MAX_IDLE: usize = 16;

/// What closed sessions have left for later ones.
pub(crate) type IdleResources = Mutex<Vec<Arc<Mutex<Resources>>>>;

pub(crate) struct GpuSession {
    resources: Arc<Mutex<Resources>>,
    idle: Arc<IdleResources>,
}

impl GpuSession {
    pub fn new(gpu: &Arc<Gpu>, idle: Arc<IdleResources>, precision: Precision) -> Result<Self> {
        gpu.context.bind()?;
        // One that a program still holds is not idle yet.
        let unused = idle.lock().extract_if(.., |resources| Arc::strong_count(resources) == 1).next();
        let resources = match unused {
            Some(resources) => resources,
            None => Arc::new(Mutex::new(Resources::new(gpu.clone(), precision)?)),
        };
        resources.lock().precision = precision;
        resources.lock().is_repeatable = precision == Precision::Fp32;
        resources.lock().history = History::default();
        Ok(Self { resources, idle })
    }
}

impl Drop for GpuSession {
    fn drop(&mut self) {
        self.resources.lock().free_workspaces();
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE {
            idle.push(self.resources.clone());
        }
    }
}

// SAFETY: the program holds the plan that it was made from.
unsafe impl Session for GpuSession {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        Ok(Box::new(GpuProgram::new(plan, self.resources.clone())?))
    }

    fn waive_repeatability(&mut self) {
        self.resources.lock().is_repeatable = false;
    }
}
