//! A device's buffers, and the transfers to and from them.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::{BufferHandle, BufferOffset, Error, ErrorKind, Result, error};
use parking_lot::Mutex;

use crate::driver::{Context, DeviceInfo, Mem, Queue};

pub(crate) struct Memory {
    pub ordinal: usize,
    pub device: &'static DeviceInfo,
    buffers: Mutex<Buffers>,
    transfers: Queue,
    /// For uploads that must not delay the others.
    aside: Queue,
    /// How many commands were given to `transfers`, and how many of them are known to have run.
    issued: AtomicUsize,
    finished: AtomicUsize,
    /// After a command has failed on the device, OpenCL promises nothing of the context.
    fatal: OnceLock<Error>,
    pub context: Context,
}

/// Handles are serial numbers. The driver reuses its own, and a kernel must notice that its buffer is another.
#[derive(Default)]
struct Buffers {
    live: HashMap<BufferHandle, Allocation>,
    serial: usize,
    bytes: usize,
}

struct Allocation {
    buffer: Arc<Mem>,
    bytes: usize,
}

impl Memory {
    pub fn new(ordinal: usize, device: &'static DeviceInfo) -> Result<Self> {
        let context = Context::new(device)?;
        let (transfers, aside) = (context.queue()?, context.queue()?);
        let (buffers, issued, finished, fatal) = Default::default();
        Ok(Self { ordinal, device, buffers, transfers, aside, issued, finished, fatal, context })
    }

    /// OpenCL does not tell what other processes hold.
    pub fn free_bytes(&self) -> usize {
        self.device.global_bytes - self.buffers.lock().bytes
    }

    pub fn buffer(&self, handle: BufferHandle) -> Result<Arc<Mem>> {
        let buffer = self.buffers.lock().live.get(&handle).map(|allocation| allocation.buffer.clone());
        buffer.ok_or_else(|| error!(Internal, "{handle:?} names no buffer of GPU {}", self.ordinal))
    }

    pub fn check_alive(&self) -> Result<()> {
        self.fatal.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Says on which device a call has failed.
    pub fn blame(&self, cause: Error) -> Error {
        match cause.kind() {
            ErrorKind::OutOfMemory => cause.within(format_args!("GPU {} is out of memory", self.ordinal)),
            _ => cause.within(format_args!("GPU {}", self.ordinal)),
        }
    }

    /// The outcome of a call that waits for the device. Any failure but a lack of memory is the device's end.
    pub fn awaited(&self, outcome: Result<()>) -> Result<()> {
        outcome.map_err(|cause| match cause.kind() {
            ErrorKind::Device => {
                let ordinal = self.ordinal;
                let ending =
                    || error!(Device, "GPU {ordinal} has failed, and this process cannot use it again: {cause}");
                self.fatal.get_or_init(ending).clone()
            }
            _ => self.blame(cause),
        })
    }

    fn transfer(&self, bytes: usize, command: impl FnOnce(&Queue) -> Result<()>) -> Result<()> {
        self.check_alive()?;
        // OpenCL refuses empty ranges.
        let outcome = if bytes == 0 { Ok(()) } else { command(&self.transfers) };
        self.issued.fetch_add(1, Ordering::Release);
        outcome.map_err(|cause| self.blame(cause))
    }
}

// SAFETY: each handle stands for a buffer of its own, and no transfer touches the host's memory after it has returned.
unsafe impl DeviceMemory for Memory {
    fn allocate(&self, bytes: usize) -> Result<BufferHandle> {
        self.check_alive()?;
        let (mut buffers, DeviceInfo { global_bytes, allocation_bytes, .. }) = (self.buffers.lock(), self.device);
        // Drivers promise more than they have, and then fail in some later kernel or have the process killed.
        let free = global_bytes - buffers.bytes;
        let buffer = if bytes > free {
            Err(error!(
                OutOfMemory,
                "{bytes} more bytes are needed, and {} of {} MiB are free",
                free >> 20,
                global_bytes >> 20
            ))
        } else if bytes > *allocation_bytes {
            Err(error!(OutOfMemory, "{bytes} bytes are needed in one buffer, but it allows at most {allocation_bytes}"))
        } else {
            self.context.buffer(bytes.max(1))
        };
        let buffer = Arc::new(buffer.map_err(|cause| self.blame(cause))?);
        buffers.serial += 1;
        buffers.bytes += bytes;
        let handle = BufferHandle::from_raw(buffers.serial);
        buffers.live.insert(handle, Allocation { buffer, bytes });
        Ok(handle)
    }

    unsafe fn free(&self, buffer: BufferHandle) {
        let mut buffers = self.buffers.lock();
        let freed = buffers.live.remove(&buffer);
        buffers.bytes -= freed.as_ref().map_or(0, |allocation| allocation.bytes);
        // Releasing may wait for the device.
        drop(buffers);
    }

    unsafe fn clear(&self, buffer: BufferHandle, bytes: usize) -> Result<()> {
        self.transfer(bytes, |queue| queue.clear(&*self.buffer(buffer)?, bytes))
    }

    unsafe fn upload(&self, to: BufferOffset, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.transfer(bytes, |queue| unsafe { queue.write(&*self.buffer(to.buffer)?, to.offset, from, bytes) })
    }

    unsafe fn upload_aside(&self, to: BufferOffset, from: *const u8, bytes: usize) -> Result<()> {
        self.finish()?;
        if bytes > 0 {
            // SAFETY: as above.
            let written = unsafe { self.aside.write(&*self.buffer(to.buffer)?, to.offset, from, bytes) };
            written.map_err(|cause| self.blame(cause))?;
        }
        self.awaited(self.aside.finish())
    }

    unsafe fn download(&self, to: *mut u8, from: BufferOffset, bytes: usize) -> Result<()> {
        self.check_alive()?;
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: as above.
        self.awaited(unsafe { self.transfers.read(to, &*self.buffer(from.buffer)?, from.offset, bytes) })
    }

    unsafe fn copy(&self, to: BufferOffset, from: BufferOffset, bytes: usize) -> Result<()> {
        let (target, source) = (self.buffer(to.buffer)?, self.buffer(from.buffer)?);
        self.transfer(bytes, |queue| queue.copy(&target, to.offset, &source, from.offset, bytes))
    }

    fn finish(&self) -> Result<()> {
        self.check_alive()?;
        let issued = self.issued.load(Ordering::Acquire);
        if self.finished.load(Ordering::Acquire) < issued {
            self.awaited(self.transfers.finish())?;
            self.finished.fetch_max(issued, Ordering::Release);
        }
        Ok(())
    }

    unsafe fn pin(&self, _: *mut u8, _: usize) -> Option<Box<dyn Any + Send + Sync>> {
        None
    }
}

/// A buffer of the backend's own.
pub(crate) struct Scratch {
    memory: Arc<Memory>,
    pub handle: BufferHandle,
    pub bytes: usize,
}

impl Scratch {
    pub fn new(memory: &Arc<Memory>, bytes: usize) -> Result<Self> {
        Ok(Self { handle: memory.allocate(bytes)?, memory: memory.clone(), bytes })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the handle came from `allocate`, and the driver keeps the buffer for commands that still need it.
        unsafe { self.memory.free(self.handle) };
    }
}
