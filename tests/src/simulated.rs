//! A stand-in for a GPU: its kind of plan and a memory of its own, run by the reference's loops.

use std::alloc::{self, Layout as Allocation};
use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::Target;
use ferrocaffe_engine::reference::Reference;
use ferrocaffe_engine::{Address, Backend, Device, Precision, Result, Session, ensure, error};
use parking_lot::Mutex;

/// What memory holds before it is written and after it is freed: as an f32, NaN.
const POISON: u8 = 0xFF;

pub(crate) struct Simulated;

impl Backend for Simulated {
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
        ferrocaffe_cuda::TARGET
    }

    fn memory(&self) -> Option<Arc<dyn DeviceMemory>> {
        static MEMORY: LazyLock<Arc<Memory>> = LazyLock::new(Arc::default);
        Some(MEMORY.clone())
    }

    fn open(&self, precision: Precision) -> Result<Box<dyn Session>> {
        Reference { target: self.target() }.open(precision)
    }
}

#[derive(Default)]
struct Memory(Mutex<HashMap<Address, Allocation>>);

impl DeviceMemory for Memory {
    fn allocate(&self, bytes: usize) -> Result<Address> {
        let allocation =
            Allocation::from_size_align(bytes.max(1), 256).map_err(|cause| error!(OutOfMemory, "{cause}"))?;
        // SAFETY: the size is not zero.
        let start = unsafe { alloc::alloc(allocation) };
        ensure!(!start.is_null(), OutOfMemory, "{bytes} bytes are not to be had");
        // SAFETY: the allocation has that many bytes.
        unsafe { start.write_bytes(POISON, bytes) };
        self.0.lock().insert(start as Address, allocation);
        Ok(start as Address)
    }

    unsafe fn free(&self, address: Address) {
        let allocation = self.0.lock().remove(&address).expect("only allocated memory should be freed");
        // SAFETY: `allocate` made this very allocation.
        unsafe {
            (address as *mut u8).write_bytes(POISON, allocation.size());
            alloc::dealloc(address as *mut u8, allocation);
        }
    }

    unsafe fn clear(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { (address as *mut u8).write_bytes(0, bytes) };
        Ok(())
    }

    unsafe fn upload(&self, to: Address, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy(to, from as Address, bytes) }
    }

    unsafe fn download(&self, to: *mut u8, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy(to as Address, from, bytes) }
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn pin(&self, _: *mut u8, _: usize) -> Option<Box<dyn Any + Send + Sync>> {
        None
    }
}
