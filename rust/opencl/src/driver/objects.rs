//! The driver's objects. Each holds on to its context inside the driver, so they may be dropped in any order.

use std::ffi::{CString, c_void};
use std::ptr::{self, null, null_mut};

use cl3::context::CL_CONTEXT_PLATFORM;
use cl3::kernel::CL_KERNEL_WORK_GROUP_SIZE;
use cl3::memory::{
    CL_MAP_READ, CL_MAP_WRITE_INVALIDATE_REGION, CL_MEM_ALLOC_HOST_PTR, CL_MEM_COPY_HOST_PTR, CL_MEM_READ_ONLY,
    CL_MEM_READ_WRITE,
};
use cl3::program::{CL_PROGRAM_BINARIES, CL_PROGRAM_BINARY_SIZES, CL_PROGRAM_BUILD_LOG};
use cl3::types::CL_BLOCKING;
use ferrocaffe_engine::{Error, Result, error};

use super::{DeviceInfo, call, create, number, query, text};

/// Declares the owner of an object, and the call that releases it.
macro_rules! owner {
    ($(#[$doc:meta])* $name:ident, $release:ident) => {
        $(#[$doc])*
        pub(crate) struct $name {
            device: &'static DeviceInfo,
            raw: *mut c_void,
        }

        // SAFETY: any thread may call OpenCL. Only setting a kernel's arguments needs exclusion, and takes `&mut`.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                let _ = self.device.api.$release(self.raw);
            }
        }
    };
}

owner!(Context, clReleaseContext);
owner!(
    /// A command queue that runs in order.
    Queue,
    clReleaseCommandQueue
);
owner!(
    /// A buffer. The driver keeps it until the commands that use it have run.
    Mem,
    clReleaseMemObject
);
owner!(
    /// A program that has been built.
    Program,
    clReleaseProgram
);
owner!(
    /// An entry point with its arguments.
    Kernel,
    clReleaseKernel
);

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|cause| error!(Internal, "{cause}"))
}

impl Context {
    pub fn new(device: &'static DeviceInfo) -> Result<Self> {
        let properties = [CL_CONTEXT_PLATFORM, device.platform_id as isize, 0];
        let raw = create!(device.api, clCreateContext(properties.as_ptr(), 1, &raw const device.id, None, null_mut()))?;
        Ok(Self { device, raw })
    }

    pub fn queue(&self) -> Result<Queue> {
        let device = self.device;
        Ok(Queue { device, raw: create!(device.api, clCreateCommandQueue(self.raw, device.id, 0))? })
    }

    /// Where the device shares the host's memory, the host can map the buffer without a copy.
    pub fn buffer(&self, bytes: usize) -> Result<Mem> {
        let device = self.device;
        let flags = CL_MEM_READ_WRITE | if device.shares_host_memory { CL_MEM_ALLOC_HOST_PTR } else { 0 };
        Ok(Mem { device, raw: create!(device.api, clCreateBuffer(self.raw, flags, bytes, null_mut()))? })
    }

    pub fn table(&self, words: &[u32]) -> Result<Mem> {
        let (device, flags) = (self.device, CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR);
        let contents = words.as_ptr().cast_mut().cast();
        Ok(Mem { device, raw: create!(device.api, clCreateBuffer(self.raw, flags, size_of_val(words), contents))? })
    }

    pub fn compile(&self, source: &str, options: &str) -> Result<Program> {
        let (device, start, length) = (self.device, source.as_ptr().cast(), source.len());
        let raw = create!(device.api, clCreateProgramWithSource(self.raw, 1, &raw const start, &raw const length))?;
        Program { device, raw }.build(options)
    }

    /// # Safety
    /// The binary must be one that this driver made for this device. Drivers trust it.
    pub unsafe fn load(&self, binary: &[u8], options: &str) -> Result<Program> {
        let (device, start, length) = (self.device, binary.as_ptr(), binary.len());
        let raw = create!(
            device.api,
            clCreateProgramWithBinary(self.raw, 1, &raw const device.id, &raw const length, &raw const start, &mut 0)
        )?;
        Program { device, raw }.build(options)
    }
}

impl Program {
    fn build(self, options: &str) -> Result<Self> {
        let (device, options) = (self.device, c_string(options)?);
        match call!(device.api, clBuildProgram(self.raw, 1, &raw const device.id, options.as_ptr(), None, null_mut())) {
            Ok(()) => Ok(self),
            Err(cause) => Err(Error::new(cause.kind(), format!("{cause}: {}", self.log()))),
        }
    }

    /// What the compiler had to say.
    fn log(&self) -> String {
        let DeviceInfo { api, id, .. } = *self.device;
        let ask =
            |size, to, needed| call!(api, clGetProgramBuildInfo(self.raw, id, CL_PROGRAM_BUILD_LOG, size, to, needed));
        query(ask).map(text).unwrap_or_default()
    }

    /// `None` if the driver gives none.
    pub fn binary(&self) -> Option<Vec<u8>> {
        let ask = |name, size, to, needed| call!(self.device.api, clGetProgramInfo(self.raw, name, size, to, needed));
        let size = query(|size, to, needed| ask(CL_PROGRAM_BINARY_SIZES, size, to, needed)).map(number).ok()?;
        let mut binary = Some(vec![0_u8; size]).filter(|binary| !binary.is_empty())?;
        let mut start = binary.as_mut_ptr();
        ask(CL_PROGRAM_BINARIES, size_of_val(&start), (&raw mut start).cast(), null_mut()).ok()?;
        Some(binary)
    }

    pub fn kernel(&self, entry: &str) -> Result<Kernel> {
        let (device, entry) = (self.device, c_string(entry)?);
        Ok(Kernel { device, raw: create!(device.api, clCreateKernel(self.raw, entry.as_ptr()))? })
    }
}

impl Kernel {
    /// The largest work-group that its registers allow.
    pub fn max_group(&self) -> Result<usize> {
        let DeviceInfo { api, id, .. } = *self.device;
        query(|size, to, needed| {
            call!(api, clGetKernelWorkGroupInfo(self.raw, id, CL_KERNEL_WORK_GROUP_SIZE, size, to, needed))
        })
        .map(number)
    }

    /// # Safety
    /// The parameter must not be a buffer.
    pub unsafe fn set_words(&mut self, index: u32, words: &[u32]) -> Result<()> {
        call!(self.device.api, clSetKernelArg(self.raw, index, size_of_val(words), words.as_ptr().cast()))
    }

    pub fn set_buffer(&mut self, index: u32, buffer: &Mem) -> Result<()> {
        call!(
            self.device.api,
            clSetKernelArg(self.raw, index, size_of_val(&buffer.raw), (&raw const buffer.raw).cast())
        )
    }
}

impl Queue {
    /// Runs so many work-groups of a size, counted from `first`.
    ///
    /// # Safety
    /// The kernel's buffers must be alive, and it must keep within them.
    pub unsafe fn launch(&self, kernel: &Kernel, first: usize, groups: usize, group: usize) -> Result<()> {
        let (offset, items) = (first * group, groups * group);
        let offset = if first == 0 { null() } else { ptr::from_ref(&offset) };
        call!(
            self.device.api,
            clEnqueueNDRangeKernel(
                self.raw,
                kernel.raw,
                1,
                offset,
                &raw const items,
                &raw const group,
                0,
                null(),
                null_mut()
            )
        )
    }

    pub fn flush(&self) -> Result<()> {
        call!(self.device.api, clFlush(self.raw))
    }

    pub fn finish(&self) -> Result<()> {
        call!(self.device.api, clFinish(self.raw))
    }

    pub fn clear(&self, buffer: &Mem, bytes: usize) -> Result<()> {
        let (zero, size) = (0_u32, if bytes.is_multiple_of(size_of::<u32>()) { size_of::<u32>() } else { 1 });
        call!(
            self.device.api,
            clEnqueueFillBuffer(self.raw, buffer.raw, (&raw const zero).cast(), size, 0, bytes, 0, null(), null_mut())
        )
    }

    pub fn copy(&self, to: &Mem, to_offset: usize, from: &Mem, from_offset: usize, bytes: usize) -> Result<()> {
        call!(
            self.device.api,
            clEnqueueCopyBuffer(self.raw, from.raw, to.raw, from_offset, to_offset, bytes, 0, null(), null_mut())
        )
    }

    /// Returns when it has done with the host's memory.
    ///
    /// # Safety
    /// `from` must have so many bytes.
    pub unsafe fn write(&self, to: &Mem, offset: usize, from: *const u8, bytes: usize) -> Result<()> {
        if self.device.shares_host_memory {
            // SAFETY: the mapping has so many bytes too.
            let copy = |mapped: *mut u8| unsafe { mapped.copy_from_nonoverlapping(from, bytes) };
            return self.mapped(to, CL_MAP_WRITE_INVALIDATE_REGION, offset, bytes, copy);
        }
        call!(
            self.device.api,
            clEnqueueWriteBuffer(self.raw, to.raw, CL_BLOCKING, offset, bytes, from.cast(), 0, null(), null_mut())
        )
    }

    /// Returns when the bytes have arrived, and so when all earlier commands have run.
    ///
    /// # Safety
    /// `to` must have room for so many bytes.
    pub unsafe fn read(&self, to: *mut u8, from: &Mem, offset: usize, bytes: usize) -> Result<()> {
        if self.device.shares_host_memory {
            // SAFETY: the mapping has so many bytes too.
            let copy = |mapped: *mut u8| unsafe { to.copy_from_nonoverlapping(mapped, bytes) };
            return self.mapped(from, CL_MAP_READ, offset, bytes, copy).and_then(|()| self.finish());
        }
        call!(
            self.device.api,
            clEnqueueReadBuffer(self.raw, from.raw, CL_BLOCKING, offset, bytes, to.cast(), 0, null(), null_mut())
        )
    }

    /// Lets the host work on the buffer's own memory, which spares the driver's staging copy.
    fn mapped(&self, buffer: &Mem, flags: u64, offset: usize, bytes: usize, work: impl FnOnce(*mut u8)) -> Result<()> {
        let api = self.device.api;
        let start = create!(
            api,
            clEnqueueMapBuffer(self.raw, buffer.raw, CL_BLOCKING, flags, offset, bytes, 0, null(), null_mut())
        )?;
        work(start.cast());
        call!(api, clEnqueueUnmapMemObject(self.raw, buffer.raw, start, 0, null(), null_mut()))
    }
}
