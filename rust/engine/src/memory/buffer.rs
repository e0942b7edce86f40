//! Counted, fallible allocations on the host and on devices.

use std::alloc::{self, Layout};
use std::any::Any;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{self, AtomicBool, AtomicUsize, Ordering};

use ferrocaffe_proto::headroom;
use once_cell::sync::OnceCell;

use super::{BufferHandle, DeviceMemory};
use crate::platform::{ask_for_huge_pages, discard_pages, page_size};
use crate::{Error, Result, error};

const FLOAT: usize = size_of::<f32>();
const CACHE_LINE: usize = 64;

/// From this size on a buffer has its pages to itself, so that it can be pinned.
const PINNABLE_BYTES: usize = 32 << 10;

/// A buffer of which so much is used gets huge pages, although those make its other parts resident too.
const HUGE_PAGED_BYTES: usize = 4 << 20;

/// From this size on a freed buffer's pages go back to the system. The allocator would keep them for each thread.
const RETURNED_BYTES: usize = 64 << 10;

static LIVE_HOST_BYTES: AtomicUsize = AtomicUsize::new(0);
static ALLOCATED_HOST_BYTES: AtomicUsize = AtomicUsize::new(0);
static LIVE_DEVICE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The host memory that blobs and plans hold now.
pub fn live_host_bytes() -> usize {
    LIVE_HOST_BYTES.load(Ordering::Relaxed)
}

/// [`live_host_bytes`], and the address space that [`ViewAddresses`](super::ViewAddresses) still hold.
pub fn allocated_host_bytes() -> usize {
    ALLOCATED_HOST_BYTES.load(Ordering::Relaxed)
}

/// The memory that blobs and plans hold now, over all devices.
pub fn live_device_bytes() -> usize {
    LIVE_DEVICE_BYTES.load(Ordering::Relaxed)
}

fn out_of_host_memory(bytes: usize) -> Error {
    error!(OutOfMemory, "out of host memory: {bytes} more bytes are needed, with {} in use", live_host_bytes())
}

/// A vector of zeros, or an error where `vec!` would abort the process.
pub fn try_zeros<T: Clone + Default>(count: usize) -> Result<Vec<T>> {
    let mut zeros = headroom::try_with_capacity(count)?;
    zeros.resize(count, T::default());
    Ok(zeros)
}

/// Zero-initialised bytes from the allocator.
pub(super) struct Allocation {
    pointer: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its memory and hands out only raw pointers.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    fn new(bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes.max(1), FLOAT).ok()?;
        let _claim = headroom::claim(bytes, 1).ok()?;
        // SAFETY: the size is not zero.
        let pointer = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        ALLOCATED_HOST_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        Some(Self { pointer, layout })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        ALLOCATED_HOST_BYTES.fetch_sub(self.layout.size(), Ordering::Relaxed);
        // SAFETY: allocated in `new` with this layout.
        unsafe { alloc::dealloc(self.pointer.as_ptr(), self.layout) };
    }
}

/// Zero-initialised memory on the host, aligned to a cache line. Its users agree on who may write.
pub struct HostBuffer {
    /// Whoever shares it keeps the addresses valid, but not the values.
    allocation: Arc<Allocation>,
    start: *mut f32,
    bytes: usize,
    transfers: AtomicUsize,
    /// Whether its pages go back to the system with it.
    returns_pages: AtomicBool,
    pin: OnceCell<Option<Box<dyn Any + Send + Sync>>>,
}

// SAFETY: the buffer owns its allocation and hands out only raw pointers.
unsafe impl Send for HostBuffer {}
// SAFETY: as above.
unsafe impl Sync for HostBuffer {}

impl HostBuffer {
    /// Room for so many f32 elements.
    pub fn new(capacity: usize) -> Result<Self> {
        let bytes = capacity.saturating_mul(FLOAT);
        Self::with_bytes(bytes, bytes)
    }

    fn with_bytes(bytes: usize, used_bytes: usize) -> Result<Self> {
        let alignment = if bytes >= PINNABLE_BYTES { page_size() } else { CACHE_LINE };
        // Aligning by hand keeps the allocator on `calloc`, whose fresh pages cost nothing until they are touched.
        let padded = bytes.checked_next_multiple_of(alignment).and_then(|bytes| bytes.checked_add(alignment));
        let allocation = Arc::new(padded.and_then(Allocation::new).ok_or_else(|| out_of_host_memory(bytes))?);
        let start = allocation.pointer.as_ptr().map_addr(|address| address.next_multiple_of(alignment)).cast();
        if used_bytes >= HUGE_PAGED_BYTES {
            ask_for_huge_pages(start, bytes);
        }
        LIVE_HOST_BYTES.fetch_add(bytes, Ordering::Relaxed);
        let returns_pages = AtomicBool::new(bytes >= RETURNED_BYTES);
        Ok(Self { allocation, start, bytes, transfers: AtomicUsize::new(0), returns_pages, pin: OnceCell::new() })
    }

    pub fn as_ptr(&self) -> *mut f32 {
        self.start
    }

    pub fn capacity(&self) -> usize {
        self.bytes / FLOAT
    }

    /// Pins a buffer that keeps travelling. For weights that travel once, pinning would cost more than it saves.
    fn note_transfer(&self, memory: &dyn DeviceMemory) {
        if self.transfers.fetch_add(1, Ordering::Relaxed) > 0 {
            self.pin(memory);
        }
    }

    fn pin(&self, memory: &dyn DeviceMemory) {
        let bytes = self.bytes;
        if bytes >= PINNABLE_BYTES {
            // SAFETY: `with_bytes` gave this buffer whole pages, and `drop` releases the guard before them.
            self.pin.get_or_init(|| unsafe { memory.pin(self.start.cast(), bytes.next_multiple_of(page_size())) });
        }
    }
}

/// Floats that a device can fetch by itself, if it could pin them.
pub struct PinnedBuffer(HostBuffer);

impl PinnedBuffer {
    pub fn new(device: &dyn DeviceMemory, count: usize) -> Result<Self> {
        HostBuffer::new(count).inspect(|buffer| buffer.pin(device)).map(Self)
    }
}

impl Deref for PinnedBuffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: the memory is initialised, and nobody else has it.
        unsafe { std::slice::from_raw_parts(self.0.start, self.0.capacity()) }
    }
}

impl DerefMut for PinnedBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.0.start, self.0.capacity()) }
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        drop(self.pin.take());
        LIVE_HOST_BYTES.fetch_sub(self.bytes, Ordering::Relaxed);
        if *self.returns_pages.get_mut() || Arc::strong_count(&self.allocation) > 1 {
            // SAFETY: the range is the allocation, whose other owners need no values.
            unsafe { discard_pages(self.allocation.pointer.as_ptr(), self.allocation.layout.size()) };
        }
    }
}

pub struct DeviceBuffer {
    memory: Arc<dyn DeviceMemory>,
    handle: BufferHandle,
    bytes: usize,
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        LIVE_DEVICE_BYTES.fetch_sub(self.bytes, Ordering::Relaxed);
        // SAFETY: the handle came from `allocate`, and whoever runs a program holds its buffers until it returns.
        unsafe { self.memory.free(self.handle) };
    }
}

/// Where a buffer is or should be.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    Host,
    Device(&'a Arc<dyn DeviceMemory>),
}

impl<'a> Place<'a> {
    /// Where a backend with this [memory](crate::Backend::memory) works.
    pub fn of(memory: Option<&'a Arc<dyn DeviceMemory>>) -> Self {
        memory.map_or(Self::Host, Self::Device)
    }

    pub fn memory(self) -> Option<&'a Arc<dyn DeviceMemory>> {
        match self {
            Self::Host => None,
            Self::Device(memory) => Some(memory),
        }
    }
}

/// Shared ownership of memory on the host or on a device. Capacities, counts and ranges are of a blob's f32 elements.
///
/// Owning it gives no right to write. The methods that write are private to the `memory` module for that reason: they
/// are sound only for a buffer that nobody else has yet, or for a storage's own, under its lock, which also guards
/// every slice of it.
#[derive(Clone)]
pub enum Buffer {
    Host(Arc<HostBuffer>),
    Device(Arc<DeviceBuffer>),
}

impl Buffer {
    /// So many elements, all zeros.
    pub fn new(place: Place<'_>, capacity: usize) -> Result<Self> {
        Self::with_bytes(place, capacity.saturating_mul(FLOAT))
    }

    /// So many bytes, all zeros.
    pub fn with_bytes(place: Place<'_>, bytes: usize) -> Result<Self> {
        Self::partly_used(place, bytes, bytes)
    }

    /// As [`Buffer::with_bytes`], if only `used_bytes` of them are likely to be touched.
    pub(crate) fn partly_used(place: Place<'_>, bytes: usize, used_bytes: usize) -> Result<Self> {
        let Place::Device(memory) = place else {
            return Ok(Self::Host(Arc::new(HostBuffer::with_bytes(bytes, used_bytes)?)));
        };
        let handle = memory.allocate(bytes.max(FLOAT))?;
        LIVE_DEVICE_BYTES.fetch_add(bytes, Ordering::Relaxed);
        let buffer = Self::Device(Arc::new(DeviceBuffer { memory: memory.clone(), handle, bytes }));
        // SAFETY: so many bytes were just allocated.
        unsafe { memory.clear(handle, bytes)? };
        Ok(buffer)
    }

    pub fn place(&self) -> Place<'_> {
        match self {
            Self::Host(_) => Place::Host,
            Self::Device(buffer) => Place::Device(&buffer.memory),
        }
    }

    pub fn is_at(&self, place: Place<'_>) -> bool {
        match (self.place(), place) {
            (Place::Host, Place::Host) => true,
            (Place::Device(own), Place::Device(other)) => Arc::ptr_eq(own, other),
            _ => false,
        }
    }

    /// Whether both are the same memory.
    pub fn is_same(&self, other: &Self) -> bool {
        self.is_at(other.place()) && self.handle() == other.handle()
    }

    pub(super) fn host_allocation(&self) -> Option<Arc<Allocation>> {
        match self {
            Self::Host(buffer) => Some(buffer.allocation.clone()),
            Self::Device(_) => None,
        }
    }

    pub fn is_sole_owner(&self) -> bool {
        let owners = match self {
            Self::Host(buffer) => Arc::strong_count(buffer),
            Self::Device(buffer) => Arc::strong_count(buffer),
        };
        // What earlier owners did with the memory comes before what the caller does.
        atomic::fence(Ordering::Acquire);
        owners == 1
    }

    pub fn handle(&self) -> BufferHandle {
        match self {
            Self::Host(buffer) => BufferHandle::from_host(buffer.start),
            Self::Device(buffer) => buffer.handle,
        }
    }

    /// # Panics
    /// If the buffer is on a device.
    pub fn host_ptr(&self) -> *mut f32 {
        match self {
            Self::Host(buffer) => buffer.start,
            Self::Device(_) => panic!("a buffer on a device was taken for host memory"),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Host(buffer) => buffer.bytes,
            Self::Device(buffer) => buffer.bytes,
        }
    }

    pub fn capacity(&self) -> usize {
        self.bytes() / FLOAT
    }

    /// Sets the first `count` elements to zero.
    pub(super) fn clear(&self, count: usize) -> Result<()> {
        let bytes = count.min(self.capacity()) * FLOAT;
        // SAFETY: the range lies within the buffer, which the caller has to itself; see the type.
        unsafe {
            match self {
                Self::Host(buffer) => buffer.start.cast::<u8>().write_bytes(0, bytes),
                Self::Device(buffer) => buffer.memory.clear(buffer.handle, bytes)?,
            }
        }
        Ok(())
    }

    /// Copies the elements of a range that both buffers have.
    pub(super) fn copy_from(&self, source: &Self, range: Range<usize>) -> Result<()> {
        let end = range.end.min(self.capacity()).min(source.capacity());
        if end <= range.start || self.is_same(source) {
            return Ok(());
        }
        let offset = range.start * FLOAT;
        let bytes = end * FLOAT - offset;
        // SAFETY: the range lies within both buffers, which are apart, and the caller has this one to itself; see the
        // type. A pinned source waits for its transfers before it is freed.
        unsafe {
            let within = |host: &HostBuffer| host.start.cast::<u8>().add(offset);
            match (self, source) {
                (Self::Host(to), Self::Host(from)) => {
                    within(to).copy_from(within(from), bytes);
                    Ok(())
                }
                (Self::Host(to), Self::Device(from)) => {
                    to.note_transfer(&*from.memory);
                    from.memory.download(within(to), from.handle.at(offset), bytes)
                }
                (Self::Device(to), Self::Host(from)) => {
                    from.note_transfer(&*to.memory);
                    to.memory.upload(to.handle.at(offset), within(from), bytes)
                }
                (Self::Device(to), Self::Device(from)) if source.is_at(self.place()) => {
                    to.memory.copy(to.handle.at(offset), from.handle.at(offset), bytes)
                }
                (Self::Device(_), Self::Device(_)) => self.copy_from(&source.duplicate(Place::Host, end)?, range),
            }
        }
    }

    /// Copies the first elements, and from the host to a device does so beside whatever that is running.
    pub(super) fn copy_aside(&self, source: &Self, count: usize) -> Result<()> {
        let (Self::Device(to), Self::Host(from)) = (self, source) else { return self.copy_from(source, 0..count) };
        from.note_transfer(&*to.memory);
        let bytes = count.min(self.capacity()).min(source.capacity()) * FLOAT;
        // SAFETY: the range lies within both buffers, and the caller has this one to itself; see the type.
        unsafe { to.memory.upload_aside(to.handle.at(0), from.start.cast(), bytes) }
    }

    /// A new buffer with the first `count` elements of this one.
    pub(super) fn duplicate(&self, place: Place<'_>, count: usize) -> Result<Self> {
        let copy = Self::new(place, count)?;
        if let Self::Host(buffer) = &copy {
            // Each pass may make such a copy, and fresh pages would cost more than the copying.
            buffer.returns_pages.store(false, Ordering::Relaxed);
        }
        copy.copy_from(self, 0..count)?;
        Ok(copy)
    }
}
