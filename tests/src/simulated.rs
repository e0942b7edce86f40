//! A stand-in for a GPU: its kind of plan and a memory of its own, run by the reference's loops.
//!
//! Its handles are not addresses, and it checks every range, so code that takes a handle for a pointer fails here.

use std::alloc::{self, Layout};
use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use ferrocaffe_engine::images::{Batch, ImageWriter};
use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::{ALIGNMENT, Plan, Stage, Target};
use ferrocaffe_engine::reference::Reference;
use ferrocaffe_engine::{
    Address, Backend, Bindings, BufferHandle, BufferOffset, Device, Precision, Program, Result, Session, ensure, error,
};
use parking_lot::Mutex;

/// What memory holds before it is written and after it is freed: as an f32, NaN.
const POISON: u8 = 0xFF;

static MEMORY: LazyLock<Arc<Memory>> = LazyLock::new(Arc::default);

pub(crate) struct Simulated;

// SAFETY: the reference runs any plan, on the host memory behind the handles.
unsafe impl Backend for Simulated {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn description(&self) -> String {
        "CPU: reference loops on a GPU's plans".to_owned()
    }

    fn precision(&self, requested: Option<Precision>) -> Precision {
        requested.unwrap_or(Precision::Fp32)
    }

    fn target(&self) -> Target {
        ferrocaffe_cuda::TEST_TARGET
    }

    fn memory(&self) -> Option<Arc<dyn DeviceMemory>> {
        Some(MEMORY.clone())
    }

    fn image_writer(&self) -> Option<&dyn ImageWriter> {
        Some(self)
    }

    fn open(&self, precision: Precision) -> Result<Box<dyn Session>> {
        Ok(Box::new(SimulatedSession(Reference { target: self.target() }.open(precision)?)))
    }
}

// SAFETY: the memory checks the range, and uploads end before they return.
unsafe impl ImageWriter for Simulated {
    fn check_decoder(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn write(&self, batch: &Batch<'_>, to: BufferHandle) -> Result<()> {
        let values = crate::simulated_images::values(batch)?;
        // SAFETY: the length is the vector's.
        unsafe { MEMORY.upload(to.at(0), values.as_ptr().cast(), size_of_val(&values[..])) }
    }
}

struct SimulatedSession(Box<dyn Session>);

// SAFETY: the reference compiles the plan that is given.
unsafe impl Session for SimulatedSession {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        Ok(Box::new(SimulatedProgram { reference: self.0.compile(plan.clone())?, plan }))
    }
}

struct SimulatedProgram {
    reference: Box<dyn Program>,
    plan: Arc<Plan>,
}

// SAFETY: only the reference's program touches the buffers.
unsafe impl Program for SimulatedProgram {
    unsafe fn run(&mut self, stage: Stage, bindings: &Bindings) -> Result<f32> {
        let on_host = |buffer: BufferHandle, bytes| match buffer {
            BufferHandle::NONE => buffer,
            _ => BufferHandle::from_host(MEMORY.resolve(buffer.at(0), bytes)),
        };
        let slots = bindings.slots.iter().zip(&self.plan.slots);
        let bindings = Bindings {
            slots: slots.map(|(&buffer, used)| on_host(buffer, used.count * size_of::<f32>())).collect(),
            arena: on_host(bindings.arena, self.plan.arena_bytes),
            constants: on_host(bindings.constants, self.plan.constants_bytes),
        };
        // SAFETY: these are the buffers that the caller vouches for.
        unsafe { self.reference.run(stage, &bindings) }
    }
}

#[derive(Default)]
struct Memory {
    allocations: Mutex<HashMap<BufferHandle, Allocation>>,
    issued: AtomicUsize,
}

#[derive(Clone, Copy)]
struct Allocation {
    start: Address,
    layout: Layout,
}

impl Memory {
    /// The host memory behind a range, which must lie within a live buffer.
    fn resolve(&self, at: BufferOffset, bytes: usize) -> *mut u8 {
        let allocation = *self.allocations.lock().get(&at.buffer).expect("a handle should be of a live buffer");
        assert!(at.offset + bytes <= allocation.layout.size(), "{bytes} bytes at {at:?} exceed the buffer");
        (allocation.start + at.offset) as *mut u8
    }
}

// SAFETY: each handle stands for an allocation of its own, and transfers end before they return.
unsafe impl DeviceMemory for Memory {
    fn allocate(&self, bytes: usize) -> Result<BufferHandle> {
        let layout =
            Layout::from_size_align(bytes.max(1), ALIGNMENT).map_err(|cause| error!(OutOfMemory, "{cause}"))?;
        // SAFETY: the size is not zero.
        let start = unsafe { alloc::alloc(layout) };
        ensure!(!start.is_null(), OutOfMemory, "{bytes} bytes are not to be had");
        // SAFETY: the allocation has that many bytes.
        unsafe { start.write_bytes(POISON, bytes) };
        // Handles lie far apart, so that none is another plus an offset.
        let buffer = BufferHandle::from_raw((self.issued.fetch_add(1, Ordering::Relaxed) + 1).reverse_bits());
        self.allocations.lock().insert(buffer, Allocation { start: start as Address, layout });
        Ok(buffer)
    }

    unsafe fn free(&self, buffer: BufferHandle) {
        let Allocation { start, layout } =
            self.allocations.lock().remove(&buffer).expect("only a live buffer should be freed");
        // SAFETY: `allocate` made this very allocation.
        unsafe {
            (start as *mut u8).write_bytes(POISON, layout.size());
            alloc::dealloc(start as *mut u8, layout);
        }
    }

    unsafe fn clear(&self, buffer: BufferHandle, bytes: usize) -> Result<()> {
        // SAFETY: `resolve` checks the range.
        unsafe { self.resolve(buffer.at(0), bytes).write_bytes(0, bytes) };
        Ok(())
    }

    unsafe fn upload(&self, to: BufferOffset, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: `resolve` checks one range, and the caller vouches for the other.
        unsafe { self.resolve(to, bytes).copy_from_nonoverlapping(from, bytes) };
        Ok(())
    }

    unsafe fn download(&self, to: *mut u8, from: BufferOffset, bytes: usize) -> Result<()> {
        // SAFETY: as above.
        unsafe { to.copy_from_nonoverlapping(self.resolve(from, bytes), bytes) };
        Ok(())
    }

    unsafe fn copy(&self, to: BufferOffset, from: BufferOffset, bytes: usize) -> Result<()> {
        // SAFETY: `resolve` checks the range, and the caller keeps it apart from the other.
        unsafe { self.upload(to, self.resolve(from, bytes), bytes) }
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn pin(&self, _: *mut u8, _: usize) -> Option<Box<dyn Any + Send + Sync>> {
        None
    }
}
