//! The plans that a net would run, found by a backend that computes nothing.

use std::any::Any;
use std::sync::Arc;

use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::{Plan, Stage, Step, Target};
use ferrocaffe_engine::reference::Reference;
use ferrocaffe_engine::{
    Backend, Bindings, BufferHandle, BufferOffset, Device, Net, NetOptions, Phase, Precision, Program, Result, Session,
    Shape,
};
use parking_lot::Mutex;

pub struct DryRun {
    pub net: Net,
    /// Of the net's blobs. Those that depend on values are as they were before any pass.
    pub shapes: Vec<Shape>,
    /// One for each part of the pass between host layers.
    pub plans: Vec<Arc<Plan>>,
    /// The device and the precision that the plans are for.
    pub description: String,
}

type Plans = Arc<Mutex<Vec<Arc<Plan>>>>;

/// Has plans made for the real backend's target; without one, graphs stay as the layers wrote them.
#[derive(Clone)]
struct DryBackend {
    real: Option<Arc<dyn Backend>>,
    performed: Plans,
}

/// Only notes that its plan was run.
struct DryProgram {
    plan: Arc<Plan>,
    performed: Plans,
}

/// Memory that holds nothing and reads as zeros, so that a net too large for this machine can be planned on it.
struct NullMemory;

impl DryRun {
    /// A forward pass in which each layer has its own steps.
    pub fn unfused(build: impl FnOnce(NetOptions) -> Result<Net>) -> Result<DryRun> {
        Self::new(None, build)
    }

    /// The pass of the net's phase, as this backend would have it planned: training goes backward too.
    pub fn on(backend: Arc<dyn Backend>, build: impl FnOnce(NetOptions) -> Result<Net>) -> Result<DryRun> {
        Self::new(Some(backend), build)
    }

    fn new(real: Option<Arc<dyn Backend>>, build: impl FnOnce(NetOptions) -> Result<Net>) -> Result<DryRun> {
        let backend = DryBackend { real, performed: Plans::default() };
        let net = build(NetOptions { backend: Some(Arc::new(backend.clone())), ..NetOptions::default() })?;
        let shapes = net.blobs().iter().map(|named| named.blob.shape()).collect();
        let goes_backward = backend.real.is_some() && net.phase() == Phase::Train;
        // Only after the first pass do plans store what host layers read.
        for _ in 0..2 {
            backend.performed.lock().clear();
            if goes_backward { net.forward_backward() } else { net.forward() }?;
        }
        let device = backend.real.as_ref().map(|real| real.description()).unwrap_or_default();
        let description = format!("{device}, {}", net.precision()?);
        Ok(DryRun { net, shapes, plans: std::mem::take(&mut backend.performed.lock()), description })
    }

    /// The memory of a pass beyond the parameters: the plans' own, and the net's inputs and outputs.
    pub fn working_bytes(&self) -> usize {
        let arena = self.plans.iter().map(|plan| plan.arena_bytes).max().unwrap_or(0);
        let constants: usize = self.plans.iter().map(|plan| plan.constants_bytes).sum();
        let ends: usize = self.net.inputs().chain(self.net.outputs()).map(|named| named.blob.count()).sum();
        arena + constants + ends * size_of::<f32>()
    }

    pub fn steps(&self, stage: Stage) -> impl Iterator<Item = (&Plan, &Step)> {
        self.plans.iter().flat_map(move |plan| plan.steps[plan.stage(stage)].iter().map(move |step| (&**plan, step)))
    }
}

// SAFETY: its programs touch no memory.
unsafe impl Backend for DryBackend {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn description(&self) -> String {
        "no device, only to make plans".to_owned()
    }

    fn precision(&self, requested: Option<Precision>) -> Precision {
        self.real.as_ref().map_or(Precision::Fp32, |real| real.precision(requested))
    }

    fn target(&self) -> Target {
        self.real.as_ref().map_or(Reference::default().target, |real| real.target())
    }

    fn memory(&self) -> Option<Arc<dyn DeviceMemory>> {
        Some(Arc::new(NullMemory))
    }

    fn open(&self, _: Precision) -> Result<Box<dyn Session>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: as above.
unsafe impl Session for DryBackend {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        Ok(Box::new(DryProgram { plan, performed: self.performed.clone() }))
    }
}

// SAFETY: it touches no memory.
unsafe impl Program for DryProgram {
    unsafe fn run(&mut self, stage: Stage, _: &Bindings) -> Result<f32> {
        self.performed.lock().extend((stage == Stage::Main).then(|| self.plan.clone()));
        Ok(0.0)
    }
}

// SAFETY: no program touches these buffers, and a download writes only the bytes that it is given.
unsafe impl DeviceMemory for NullMemory {
    fn allocate(&self, _: usize) -> Result<BufferHandle> {
        Ok(BufferHandle::NONE)
    }

    unsafe fn free(&self, _: BufferHandle) {}

    unsafe fn clear(&self, _: BufferHandle, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn upload(&self, _: BufferOffset, _: *const u8, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn download(&self, to: *mut u8, _: BufferOffset, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { to.write_bytes(0, bytes) };
        Ok(())
    }

    unsafe fn copy(&self, _: BufferOffset, _: BufferOffset, _: usize) -> Result<()> {
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn pin(&self, _: *mut u8, _: usize) -> Option<Box<dyn Any + Send + Sync>> {
        None
    }
}
