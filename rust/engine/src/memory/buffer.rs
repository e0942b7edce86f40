//! Counted, fallible allocations on the host and on devices.

use std::alloc::{self, Layout};
use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{self, AtomicUsize, Ordering};

use ferrocaffe_proto::headroom;
use once_cell::sync::OnceCell;

use crate::{Address, Error, Result, error};

const FLOAT: usize = size_of::<f32>();
const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;

/// From this size on a buffer has its pages to itself, so that it can be pinned.
const PINNABLE_BYTES: usize = 32 << 10;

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

/// Large buffers are streamed through, and with small pages a tenth of that time goes into translating addresses.
/// It is only advice: where the system does not take it, nothing changes.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn ask_for_huge_pages(start: *mut f32, bytes: usize) {
    #[cfg(target_os = "linux")]
    if bytes >= 4 << 20 {
        // SAFETY: this advice changes no contents.
        unsafe { libc::madvise(start.cast(), bytes, libc::MADV_HUGEPAGE) };
    }
}

/// Returns the whole pages within a range to the system. They stay mapped, and read as zeros.
///
/// # Safety
/// The range must be allocated, and its values no longer needed.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
unsafe fn discard_pages(start: *mut u8, bytes: usize) {
    #[cfg(target_os = "linux")]
    // SAFETY: by the caller.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let skipped = start.align_offset(page).min(bytes);
        libc::madvise(start.add(skipped).cast(), (bytes - skipped) / page * page, libc::MADV_DONTNEED);
    }
}

/// A vector of zeros, or an error where `vec!` would abort the process.
pub fn try_zeros<T: Clone + Default>(count: usize) -> Result<Vec<T>> {
    let mut zeros = headroom::try_with_capacity(count)?;
    zeros.resize(count, T::default());
    Ok(zeros)
}

/// The memory of one device. Calls take effect in order, and before any program that is run after them.
pub trait DeviceMemory: Send + Sync {
    /// Memory with unknown contents, aligned to 256 bytes.
    fn allocate(&self, bytes: usize) -> Result<Address>;

    /// # Safety
    /// The address must come from `allocate`, and no running program may use it.
    unsafe fn free(&self, address: Address);

    /// # Safety
    /// The range must be allocated.
    unsafe fn clear(&self, address: Address, bytes: usize) -> Result<()>;

    /// # Safety
    /// Both ranges must be valid. Pinned memory may be read after the call, until `finish` or a program returns.
    unsafe fn upload(&self, to: Address, from: *const u8, bytes: usize) -> Result<()>;

    /// Like [`DeviceMemory::upload`], but it returns when the bytes have arrived, and holds up no later call or program.
    ///
    /// # Safety
    /// Both ranges must be valid.
    unsafe fn upload_aside(&self, to: Address, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: by the caller.
        unsafe { self.upload(to, from, bytes) }.and_then(|()| self.finish())
    }

    /// Returns when the bytes have arrived.
    ///
    /// # Safety
    /// Both ranges must be valid.
    unsafe fn download(&self, to: *mut u8, from: Address, bytes: usize) -> Result<()>;

    /// # Safety
    /// Both ranges must be allocated, and apart.
    unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()>;

    /// Waits for all earlier calls.
    fn finish(&self) -> Result<()>;

    /// Page-locks host memory, for faster transfers, until the guard is dropped. `None` if that is not possible.
    ///
    /// # Safety
    /// The range must be whole pages that outlive the guard.
    unsafe fn pin(&self, pointer: *mut u8, bytes: usize) -> Option<Box<dyn Any + Send + Sync>>;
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

/// Zero-initialised f32 elements on the host, aligned to a cache line. Its users agree on who may write.
pub struct HostBuffer {
    /// Whoever shares it keeps the addresses valid, but not the values.
    allocation: Arc<Allocation>,
    start: *mut f32,
    capacity: usize,
    uploads: AtomicUsize,
    pin: OnceCell<Option<Box<dyn Any + Send + Sync>>>,
}

// SAFETY: the buffer owns its allocation and hands out only raw pointers.
unsafe impl Send for HostBuffer {}
// SAFETY: as above.
unsafe impl Sync for HostBuffer {}

impl HostBuffer {
    pub fn new(capacity: usize) -> Result<Self> {
        let bytes = capacity.saturating_mul(FLOAT);
        let alignment = if bytes >= PINNABLE_BYTES { PAGE } else { CACHE_LINE };
        // Aligning by hand keeps the allocator on `calloc`, whose fresh pages cost nothing until they are touched.
        let padded = bytes.checked_next_multiple_of(alignment).and_then(|bytes| bytes.checked_add(alignment));
        let allocation = Arc::new(padded.and_then(Allocation::new).ok_or_else(|| out_of_host_memory(bytes))?);
        let start = allocation.pointer.as_ptr().map_addr(|address| address.next_multiple_of(alignment)).cast();
        ask_for_huge_pages(start, bytes);
        LIVE_HOST_BYTES.fetch_add(bytes, Ordering::Relaxed);
        Ok(Self { allocation, start, capacity, uploads: AtomicUsize::new(0), pin: OnceCell::new() })
    }

    pub fn as_ptr(&self) -> *mut f32 {
        self.start
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Pins a buffer that keeps being uploaded. For weights that travel once, pinning would cost more than it saves.
    fn note_upload(&self, memory: &dyn DeviceMemory) {
        let bytes = self.capacity * FLOAT;
        if bytes >= PINNABLE_BYTES && self.uploads.fetch_add(1, Ordering::Relaxed) > 0 {
            // SAFETY: `new` gave this buffer whole pages, and `drop` releases the guard before them.
            self.pin.get_or_init(|| unsafe { memory.pin(self.start.cast(), bytes.next_multiple_of(PAGE)) });
        }
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        drop(self.pin.take());
        LIVE_HOST_BYTES.fetch_sub(self.capacity * FLOAT, Ordering::Relaxed);
        if Arc::strong_count(&self.allocation) > 1 {
            // SAFETY: the range is the allocation, whose other owners need no values.
            unsafe { discard_pages(self.allocation.pointer.as_ptr(), self.allocation.layout.size()) };
        }
    }
}

pub struct DeviceBuffer {
    memory: Arc<dyn DeviceMemory>,
    address: Address,
    capacity: usize,
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        LIVE_DEVICE_BYTES.fetch_sub(self.capacity * FLOAT, Ordering::Relaxed);
        // SAFETY: the address came from `allocate`, and whoever runs a program holds its buffers until it returns.
        unsafe { self.memory.free(self.address) };
    }
}

/// Where a buffer is or should be: on a device, or on the host.
pub type Place<'a> = Option<&'a Arc<dyn DeviceMemory>>;

/// Shared ownership of f32 elements somewhere.
#[derive(Clone)]
pub enum Buffer {
    Host(Arc<HostBuffer>),
    Device(Arc<DeviceBuffer>),
}

impl Buffer {
    /// A buffer of zeros.
    pub fn new(place: Place<'_>, capacity: usize) -> Result<Self> {
        let Some(memory) = place else { return Ok(Self::Host(Arc::new(HostBuffer::new(capacity)?))) };
        let address = memory.allocate(capacity.max(1) * FLOAT)?;
        LIVE_DEVICE_BYTES.fetch_add(capacity * FLOAT, Ordering::Relaxed);
        let buffer = Self::Device(Arc::new(DeviceBuffer { memory: memory.clone(), address, capacity }));
        buffer.clear(capacity)?;
        Ok(buffer)
    }

    pub fn place(&self) -> Place<'_> {
        match self {
            Self::Host(_) => None,
            Self::Device(buffer) => Some(&buffer.memory),
        }
    }

    pub fn is_at(&self, place: Place<'_>) -> bool {
        match (self.place(), place) {
            (Some(own), Some(other)) => Arc::ptr_eq(own, other),
            (own, other) => own.is_none() && other.is_none(),
        }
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

    pub fn address(&self) -> Address {
        match self {
            Self::Host(buffer) => buffer.as_ptr() as Address,
            Self::Device(buffer) => buffer.address,
        }
    }

    pub fn capacity(&self) -> usize {
        match self {
            Self::Host(buffer) => buffer.capacity,
            Self::Device(buffer) => buffer.capacity,
        }
    }

    /// Sets the first `count` elements to zero.
    pub fn clear(&self, count: usize) -> Result<()> {
        let bytes = count.min(self.capacity()) * FLOAT;
        // SAFETY: the range lies within the buffer.
        unsafe {
            match self {
                Self::Host(buffer) => buffer.as_ptr().cast::<u8>().write_bytes(0, bytes),
                Self::Device(buffer) => buffer.memory.clear(buffer.address, bytes)?,
            }
        }
        Ok(())
    }

    /// Copies the elements of a range that both buffers have.
    pub fn copy_from(&self, source: &Self, range: Range<usize>) -> Result<()> {
        let end = range.end.min(self.capacity()).min(source.capacity());
        let bytes = end.saturating_sub(range.start) * FLOAT;
        let (to, from) = (self.address() + range.start * FLOAT, source.address() + range.start * FLOAT);
        // SAFETY: the range lies within both buffers, which are one or apart. A pinned source waits for its transfers
        // before it is freed.
        unsafe {
            match (self, source) {
                _ if bytes == 0 => Ok(()),
                (Self::Host(_), Self::Host(_)) => {
                    std::ptr::copy(from as *const u8, to as *mut u8, bytes);
                    Ok(())
                }
                (Self::Host(_), Self::Device(device)) => device.memory.download(to as *mut u8, from, bytes),
                (Self::Device(device), Self::Host(host)) => {
                    host.note_upload(&*device.memory);
                    device.memory.upload(to, from as *const u8, bytes)
                }
                (Self::Device(device), Self::Device(_)) if source.is_at(self.place()) => match to == from {
                    true => Ok(()),
                    false => device.memory.copy(to, from, bytes),
                },
                (Self::Device(_), Self::Device(_)) => self.copy_from(&source.duplicate(None, end)?, range),
            }
        }
    }

    /// Copies the first elements, and from the host to a device does so beside whatever that is running.
    pub fn copy_aside(&self, source: &Self, count: usize) -> Result<()> {
        let (Self::Device(device), Self::Host(host)) = (self, source) else { return self.copy_from(source, 0..count) };
        host.note_upload(&*device.memory);
        let bytes = count.min(device.capacity).min(host.capacity) * FLOAT;
        // SAFETY: the range lies within both buffers.
        unsafe { device.memory.upload_aside(device.address, host.as_ptr().cast(), bytes) }
    }

    /// A new buffer with the first `count` elements of this one.
    pub fn duplicate(&self, place: Place<'_>, count: usize) -> Result<Self> {
        let copy = Self::new(place, count)?;
        copy.copy_from(self, 0..count)?;
        Ok(copy)
    }
}
