//! A card's memory. Allocations and transfers go through one stream, which programs wait for before they start.

use std::any::Any;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::{Address, BufferHandle, BufferOffset, ErrorKind, Result};
use parking_lot::Mutex;

use super::staging::Staging;
use super::{Context, Event, Stream, call, gated, out_of_memory};

/// How much freed memory the pool keeps for the next allocation instead of returning it to the card.
const RETAINED_BYTES: u64 = 256 << 20;

/// What our allocations leave free, and what must be free whenever NVIDIA's libraries may make a handle or load a kernel.
/// They can crash if they find the card full.
const HEADROOM_BYTES: usize = 128 << 20;

/// Asking the card is slow, and a net's start would ask hundreds of times. So much free memory is trusted for so long.
const AMPLE_BYTES: usize = 4 << 30;
const AMPLE_FOR: Duration = Duration::from_millis(50);

pub(crate) struct Memory {
    context: Context,
    stream: Arc<Stream>,
    /// For uploads that nothing is waiting for yet, with the event by which it follows the other.
    side: Mutex<(Stream, Event)>,
    staging: Staging,
    /// Unlike plain allocations, a pool's neither take long nor stall other nets. Not every card has pools.
    pool: Option<Pool>,
    /// Counts what the stream was given, so that a program waits only when there is something new.
    operations: AtomicU64,
    /// The size of the pool when the headroom was last seen to be there.
    checked_pool_bytes: AtomicU64,
    /// When the card last answered, if it had ample room then.
    was_ample: Mutex<Option<Instant>>,
}

struct Pool {
    raw: sys::CUmemoryPool,
    /// The bytes of each live allocation, and their sum.
    live: Mutex<(HashMap<Address, u64>, u64)>,
}

// SAFETY: the driver lets any thread use a pool.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    fn new(context: Context) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: all zeros are valid properties, and the pointers are to locals of the types that the driver expects.
        unsafe {
            let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            properties.location.id = context.device;
            gated!(cuMemPoolCreate(&mut raw, &properties))?;
        }
        Ok(Self { raw, live: Mutex::default() })
    }

    /// Notes an allocation's new size, which is 0 once it is freed. The driver's threshold for giving memory back
    /// counts live bytes too, so it has to follow them.
    fn record(&self, address: Address, bytes: u64) -> Result<()> {
        let (sizes, total) = &mut *self.live.lock();
        let before = if bytes == 0 { sizes.remove(&address) } else { sizes.insert(address, bytes) };
        *total = *total + bytes - before.unwrap_or(0);
        let mut kept = *total + RETAINED_BYTES;
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the pool is alive, and the attribute is a u64.
        unsafe { call!(cuMemPoolSetAttribute(self.raw, threshold, (&raw mut kept).cast())) }
    }
}

impl Memory {
    pub fn new(context: Context) -> Result<Self> {
        let (stream, pool) = (Arc::new(Stream::new(context)?), Pool::new(context).ok());
        let side = Mutex::new((Stream::new(context)?, Event::new(context)?));
        let (staging, operations, checked_pool_bytes, was_ample) = Default::default();
        Ok(Self { context, stream, side, staging, pool, operations, checked_pool_bytes, was_ample })
    }

    /// Makes a stream wait for all that this one was given since `seen`.
    pub fn order_before(&self, stream: &Stream, event: &Event, seen: &mut u64) -> Result<()> {
        let operations = self.operations.load(Ordering::Acquire);
        if operations != *seen {
            stream.follow(&self.stream, event)?;
            *seen = operations;
        }
        Ok(())
    }

    fn enqueue(&self, operation: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<()> {
        self.context.bind()?;
        let result = operation(self.stream.raw());
        self.operations.fetch_add(1, Ordering::Release);
        result
    }

    fn try_allocate(&self, bytes: usize) -> Result<Address> {
        let mut address = 0;
        // SAFETY: the pointer is to a local, and the pool is alive.
        self.enqueue(|stream| unsafe {
            match &self.pool {
                Some(pool) => gated!(cuMemAllocFromPoolAsync(&mut address, bytes, pool.raw, stream))
                    .and_then(|()| pool.record(address as Address, bytes as u64)),
                None => gated!(cuMemAlloc_v2(&mut address, bytes)),
            }
        })?;
        let address = address as Address;
        // SAFETY: it was just allocated, and nothing uses it.
        self.check_headroom().map(|()| address).inspect_err(|_| unsafe { self.free(BufferHandle::from_raw(address)) })
    }

    /// Asking the card is slow, so that is done only when the pool has changed its size.
    fn check_headroom(&self) -> Result<()> {
        let mut pool_bytes = 0_u64;
        if let Some(pool) = &self.pool {
            let size = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
            // SAFETY: the pointer is to a local of the attribute's type, and the pool is alive.
            unsafe { call!(cuMemPoolGetAttribute(pool.raw, size, (&raw mut pool_bytes).cast()))? };
            if pool_bytes == self.checked_pool_bytes.load(Ordering::Relaxed) {
                return Ok(());
            }
        }
        self.see_headroom()?;
        self.checked_pool_bytes.store(pool_bytes, Ordering::Relaxed);
        Ok(())
    }

    fn see_headroom(&self) -> Result<()> {
        let free = self.context.free_and_total_bytes()?.0;
        *self.was_ample.lock() = (free >= AMPLE_BYTES).then(Instant::now);
        match free < HEADROOM_BYTES {
            true => {
                Err(out_of_memory(&format!("CUDA's libraries need {} MiB for their kernels", HEADROOM_BYTES >> 20)))
            }
            false => Ok(()),
        }
    }

    /// Goes before a library call that may take memory, since earlier ones may have used up the headroom.
    pub fn make_headroom(&self) -> Result<()> {
        if self.was_ample.lock().is_some_and(|seen| seen.elapsed() < AMPLE_FOR) {
            return Ok(());
        }
        self.see_headroom().or_else(|_| self.trim().and_then(|()| self.see_headroom()))
    }

    /// Returns to the card what the pool holds unused.
    fn trim(&self) -> Result<()> {
        self.finish()?;
        // SAFETY: the pool is alive.
        self.pool.as_ref().map_or(Ok(()), |pool| unsafe { gated!(cuMemPoolTrimTo(pool.raw, 0)) })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(pool) = &self.pool {
            // SAFETY: every allocation held this memory, so none is left. A failure can only repeat an earlier one.
            let _ = self.finish().and_then(|()| unsafe { gated!(cuMemPoolDestroy(pool.raw)) });
        }
    }
}

// SAFETY: a handle is the address of one of the driver's allocations, and each transfer is one of its copies.
unsafe impl DeviceMemory for Memory {
    fn allocate(&self, bytes: usize) -> Result<BufferHandle> {
        for _ in 0..2 {
            match self.try_allocate(bytes) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => self.trim()?,
                other => return other.map(BufferHandle::from_raw),
            }
        }
        let (wanted, headroom) = (bytes.div_ceil(1 << 20), HEADROOM_BYTES >> 20);
        Err(out_of_memory(&format!("{wanted} MiB are needed, besides {headroom} for CUDA's libraries")))
    }

    fn address(&self, buffer: BufferHandle) -> Option<Address> {
        Some(buffer.raw())
    }

    unsafe fn free(&self, buffer: BufferHandle) {
        let address = buffer.raw();
        // SAFETY: the caller vouches for the address. A failure can only repeat an earlier, fatal one.
        let _ = self.enqueue(|stream| unsafe {
            match &self.pool {
                Some(pool) => pool.record(address, 0).and(gated!(cuMemFreeAsync(address as u64, stream))),
                None => self.stream.synchronise().and_then(|()| gated!(cuMemFree_v2(address as u64))),
            }
        });
    }

    unsafe fn clear(&self, buffer: BufferHandle, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.enqueue(|stream| unsafe { call!(cuMemsetD8Async(buffer.raw() as u64, 0, bytes, stream)) })
    }

    unsafe fn upload(&self, to: BufferOffset, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.enqueue(|stream| unsafe { call!(cuMemcpyHtoDAsync_v2(to.address() as u64, from.cast(), bytes, stream)) })
    }

    unsafe fn upload_aside(&self, to: BufferOffset, from: *const u8, bytes: usize) -> Result<()> {
        self.context.bind()?;
        let (side, event) = &*self.side.lock();
        // The memory may be new, or still being read by an earlier copy.
        side.follow(&self.stream, event)?;
        // SAFETY: the caller vouches for both ranges, and the copy ends before this returns.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to.address() as u64, from.cast(), bytes, side.raw()))? };
        side.synchronise()
    }

    unsafe fn upload_pageable(&self, to: BufferHandle, parts: &[&[u8]]) -> Result<()> {
        // The memory may be new, or still being read by an earlier copy.
        self.finish()?;
        // SAFETY: the caller vouches for the range.
        unsafe { self.staging.upload(self.context, to.raw(), parts) }
    }

    unsafe fn download(&self, to: *mut u8, from: BufferOffset, bytes: usize) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the caller vouches for both ranges, and the copy ends before this returns.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.cast(), from.address() as u64, bytes, self.stream.raw()))? };
        self.stream.synchronise()
    }

    unsafe fn copy(&self, to: BufferOffset, from: BufferOffset, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.enqueue(|stream| unsafe {
            call!(cuMemcpyDtoDAsync_v2(to.address() as u64, from.address() as u64, bytes, stream))
        })
    }

    fn finish(&self) -> Result<()> {
        self.context.bind().and_then(|()| self.stream.synchronise())
    }

    unsafe fn pin(&self, pointer: *mut u8, bytes: usize) -> Option<Box<dyn Any + Send + Sync>> {
        self.context.bind().ok()?;
        // SAFETY: the caller vouches for the range.
        unsafe { gated!(cuMemHostRegister_v2(pointer.cast(), bytes, sys::CU_MEMHOSTREGISTER_PORTABLE)).ok()? };
        Some(Box::new(Pinned { context: self.context, stream: self.stream.clone(), address: pointer as usize }))
    }
}

struct Pinned {
    context: Context,
    stream: Arc<Stream>,
    address: usize,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = self.context.bind().and_then(|()| self.stream.synchronise());
        // SAFETY: the range was registered, and no upload reads it any more.
        let _ = unsafe { gated!(cuMemHostUnregister(self.address as *mut c_void)) };
    }
}

/// Device memory of this crate's own, such as a workspace.
pub(crate) struct Allocation {
    memory: Arc<Memory>,
    pub address: Address,
}

impl Allocation {
    pub fn new(memory: &Arc<Memory>, bytes: usize) -> Result<Self> {
        Ok(Self { address: memory.allocate(bytes.max(1))?.raw(), memory: memory.clone() })
    }

    pub fn zeroed(memory: &Arc<Memory>, bytes: usize) -> Result<Self> {
        let allocation = Self::new(memory, bytes)?;
        // SAFETY: the range was just allocated.
        unsafe { memory.clear(BufferHandle::from_raw(allocation.address), bytes)? };
        Ok(allocation)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it came from `allocate`, and every run ends with a synchronisation.
        unsafe { self.memory.free(BufferHandle::from_raw(self.address)) };
    }
}

/// Host memory that kernels write to directly, so that a run's loss and its fault need no copy.
pub(crate) struct Mailbox {
    context: Context,
    host: *mut RunStatus,
    device: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct RunStatus {
    /// 0, or one more than the index of a step, above the bits of any index that it refused.
    pub fault: u64,
    pub loss: f32,
}

// SAFETY: the mailbox owns its memory.
unsafe impl Send for Mailbox {}

impl Mailbox {
    pub fn new(context: Context) -> Result<Self> {
        let (mut host, mut device) = (ptr::null_mut(), 0);
        // SAFETY: the pointers are to locals, and then to the new allocation.
        unsafe {
            gated!(cuMemHostAlloc(&mut host, size_of::<RunStatus>(), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            let mut mailbox = Self { context, host: host.cast(), device: 0 };
            call!(cuMemHostGetDevicePointer_v2(&mut device, host, 0))?;
            mailbox.device = device as Address;
            mailbox.host.write(RunStatus::default());
            Ok(mailbox)
        }
    }

    pub fn fault_address(&self) -> Address {
        self.device + std::mem::offset_of!(RunStatus, fault)
    }

    pub fn loss_buffer(&self) -> BufferHandle {
        BufferHandle::from_raw(self.device + std::mem::offset_of!(RunStatus, loss))
    }

    /// Empties it. No kernel may be running.
    pub fn take(&mut self) -> RunStatus {
        // SAFETY: the memory is ours and initialised.
        unsafe { self.host.replace(RunStatus::default()) }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemHostAlloc`, and every run ends with a synchronisation.
        let _ = self.context.bind().and_then(|()| unsafe { gated!(cuMemFreeHost(self.host.cast())) });
    }
}
