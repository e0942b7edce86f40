//! The memory of a device, as the engine sees it: opaque buffers, and offsets and sizes in bytes.

use std::any::Any;

use crate::Result;

/// A pointer as a number, within a backend whose memory has pointers.
pub type Address = usize;

/// Names a buffer. Only the memory that issued it knows what it stands for, so the engine does no arithmetic on it.
///
/// On the host it is the buffer's address, which is aligned to 64 bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct BufferHandle(usize);

impl BufferHandle {
    /// No buffer.
    pub const NONE: Self = Self(0);

    pub fn from_raw(raw: usize) -> Self {
        Self(raw)
    }

    pub fn from_host<T>(start: *mut T) -> Self {
        Self(start as Address)
    }

    pub fn raw(self) -> usize {
        self.0
    }

    pub fn at(self, offset: usize) -> BufferOffset {
        BufferOffset { buffer: self, offset }
    }
}

/// A position within a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferOffset {
    pub buffer: BufferHandle,
    /// In bytes.
    pub offset: usize,
}

impl BufferOffset {
    /// Only for a backend whose handles are addresses, as the host's and CUDA's are.
    pub fn address(self) -> Address {
        self.buffer.0 + self.offset
    }
}

/// The kind of some host memory. The wrong one only costs time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Paging {
    Pageable,
    Pinned,
}

/// # Safety
/// The buffer must have room for all the parts.
pub(super) unsafe fn upload_in_turn(
    device: &(impl DeviceMemory + ?Sized),
    to: BufferHandle,
    parts: &[&[u8]],
) -> Result<()> {
    let sent = parts.iter().try_fold(0, |offset, part| {
        // SAFETY: by the caller, and the transfers end before this returns.
        unsafe { device.upload(to.at(offset), part.as_ptr(), part.len()) }.map(|()| offset + part.len())
    });
    device.finish().and(sent).map(drop)
}

/// The memory of one device. Calls take effect in order, and before any program that is run after them.
///
/// # Safety
/// A handle from [`DeviceMemory::allocate`] must stand for that many bytes, apart from every other buffer, until it is
/// freed. A transfer may touch only the host memory that it is given, and only for as long as its method allows.
pub unsafe trait DeviceMemory: Send + Sync {
    /// A buffer with unknown contents, aligned to [`ALIGNMENT`](crate::plan::ALIGNMENT).
    fn allocate(&self, bytes: usize) -> Result<BufferHandle>;

    /// The buffer's pointer on the device, for code outside Ferrocaffe. Not every device has pointers.
    fn address(&self, _buffer: BufferHandle) -> Option<Address> {
        None
    }

    /// # Safety
    /// The handle must come from `allocate`, and no running program may use it.
    unsafe fn free(&self, buffer: BufferHandle);

    /// Sets the first bytes to zero.
    ///
    /// # Safety
    /// The buffer must have so many.
    unsafe fn clear(&self, buffer: BufferHandle, bytes: usize) -> Result<()>;

    /// # Safety
    /// Both ranges must be valid. Pinned memory may be read after the call, until `finish` or a program returns.
    unsafe fn upload(&self, to: BufferOffset, from: *const u8, bytes: usize) -> Result<()>;

    /// Like [`DeviceMemory::upload`], but it returns when the bytes have arrived, and delays no later call or program.
    ///
    /// # Safety
    /// Both ranges must be valid.
    unsafe fn upload_aside(&self, to: BufferOffset, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: by the caller.
        unsafe { self.upload(to, from, bytes) }.and_then(|()| self.finish())
    }

    /// Uploads pageable memory, part after part, and returns when it has arrived. It does not log.
    ///
    /// # Safety
    /// The buffer must have room for all the parts.
    unsafe fn upload_pageable(&self, to: BufferHandle, parts: &[&[u8]]) -> Result<()> {
        // SAFETY: by the caller.
        unsafe { upload_in_turn(self, to, parts) }
    }

    /// Returns when the bytes have arrived.
    ///
    /// # Safety
    /// Both ranges must be valid.
    unsafe fn download(&self, to: *mut u8, from: BufferOffset, bytes: usize) -> Result<()>;

    /// # Safety
    /// Both ranges must be allocated, and apart.
    unsafe fn copy(&self, to: BufferOffset, from: BufferOffset, bytes: usize) -> Result<()>;

    /// Waits for all earlier calls.
    fn finish(&self) -> Result<()>;

    /// Page-locks host memory, for faster transfers, until the guard is dropped. `None` if that is not possible.
    ///
    /// # Safety
    /// The range must be whole pages that outlive the guard.
    unsafe fn pin(&self, pointer: *mut u8, bytes: usize) -> Option<Box<dyn Any + Send + Sync>>;
}
