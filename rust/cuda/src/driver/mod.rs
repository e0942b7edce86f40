//! The CUDA driver: statuses as errors, and owning types that never panic when dropped.

mod faults;
mod functions;
pub(crate) mod gate;
mod memory;
mod staging;
mod start;
mod stream;
mod tensor_map;

use std::ffi::{CStr, CString, c_int};
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
pub(crate) use faults::{blame_full_card, check, check_alive, out_of_memory};
use ferrocaffe_engine::{ErrorKind, Result};
pub(crate) use functions::functions;
pub(crate) use memory::{Allocation, Mailbox, Memory};
pub(crate) use staging::PinnedBytes;
pub(crate) use start::Driver;
pub(crate) use stream::{Event, Graph, Grid, Stopwatch, Stream, between_captures};
pub(crate) use tensor_map::encode_tensor_map;

/// Calls a driver function, and turns its status into a result.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(($crate::driver::functions().$function)($($argument),*), stringify!($function))
    };
}

/// Like [`call!`], for a function that may wait for the kernels of every card; see [`gate`].
macro_rules! gated {
    ($($call:tt)*) => {{
        let _pass = $crate::driver::gate::pass();
        $crate::driver::call!($($call)*)
    }};
}
/// Declares the owner of a driver object that any thread may use, and the call that destroys it.
macro_rules! owner {
    ($(#[$doc:meta])* $name:ident($raw:ty), $call:ident!($destroy:ident)) => {
        $(#[$doc])*
        pub(crate) struct $name {
            raw: $raw,
            context: Context,
        }

        // SAFETY: the driver's objects are not tied to a thread.
        unsafe impl Send for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: it is ours. The driver lets queued work finish, and every run ends with a synchronisation. A
                // failure can only repeat an earlier one.
                let _ = self.context.bind().and_then(|()| unsafe { $call!($destroy(self.raw)) });
            }
        }
    };
}

use owner;
pub(crate) use {call, gated};

/// The compute capability as in `sm_90`. The card is not started.
pub(crate) fn architecture_of(ordinal: usize) -> Result<usize> {
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGet(&mut device, ordinal as c_int))? };
    let major = attribute_of(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok(10 * major + attribute_of(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
}

fn attribute_of(device: sys::CUdevice, attribute: Attribute) -> Result<usize> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device))? };
    Ok(value as usize)
}

pub(crate) fn describe_version(version: usize) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// A card's primary context, which is kept until the process ends.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    raw: sys::CUcontext,
    device: sys::CUdevice,
    pub ordinal: usize,
}

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(ordinal: usize) -> Result<Self> {
        let (mut device, mut raw) = (0, ptr::null_mut());
        faults::note_current(ordinal);
        // SAFETY: the driver is initialised, and the pointers are to locals.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as c_int))?;
            gated!(cuDevicePrimaryCtxRetain(&mut raw, device)).map_err(|error| match error.kind() {
                ErrorKind::OutOfMemory => {
                    out_of_memory("there is no room for a CUDA context, which takes up to 600 MiB")
                }
                _ => error,
            })?;
        }
        Ok(Self { raw, device, ordinal })
    }

    /// Makes it the calling thread's context. Every entry into this crate does so: calls come from any thread.
    ///
    /// After a fatal error on this card it fails, with that first cause.
    pub fn bind(self) -> Result<()> {
        faults::note_current(self.ordinal);
        // SAFETY: the context is never released.
        let bound = unsafe { call!(cuCtxSetCurrent(self.raw)) };
        check_alive(self.ordinal).and(bound)
    }

    pub fn name(self) -> Result<String> {
        let mut name = [0_u8; 256];
        // SAFETY: the buffer is longer than the length given.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, self.device))? };
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    fn attribute(self, attribute: Attribute) -> Result<usize> {
        attribute_of(self.device, attribute)
    }

    pub fn multiprocessors(self) -> Result<usize> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// The most shared memory that a block can ask for.
    pub fn shared_bytes(self) -> Result<usize> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    }

    pub fn free_and_total_bytes(self) -> Result<(usize, usize)> {
        self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok((free, total))
    }

    /// The card's properties under the labels, and in the order, of Caffe's `device_query`.
    pub fn properties(self) -> Result<Vec<(&'static str, String)>> {
        use Attribute::*;
        let (free, total) = self.free_and_total_bytes()?;
        let number = |attribute| self.attribute(attribute).map(|value| value.to_string());
        let axes = |[x, y, z]: [Attribute; 3]| {
            Ok::<_, ferrocaffe_engine::Error>([number(x)?, number(y)?, number(z)?].join(", "))
        };
        let yes_or_no = |attribute| self.attribute(attribute).map(|value| if value > 0 { "Yes" } else { "No" }.into());
        let block = [
            CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
            CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
            CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
        ];
        let grid = [
            CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
            CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
            CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
        ];
        Ok(vec![
            ("Major revision number", number(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?),
            ("Minor revision number", number(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?),
            ("Name", self.name()?),
            ("Total global memory", total.to_string()),
            ("Total shared memory per block", number(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)?),
            ("Total registers per block", number(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK)?),
            ("Warp size", number(CU_DEVICE_ATTRIBUTE_WARP_SIZE)?),
            ("Maximum memory pitch", number(CU_DEVICE_ATTRIBUTE_MAX_PITCH)?),
            ("Maximum threads per block", number(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?),
            ("Maximum dimension of block", axes(block)?),
            ("Maximum dimension of grid", axes(grid)?),
            ("Clock rate", number(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?),
            ("Total constant memory", number(CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY)?),
            ("Texture alignment", number(CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT)?),
            ("Concurrent copy and execution", yes_or_no(CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT)?),
            ("Number of multiprocessors", self.multiprocessors()?.to_string()),
            ("Kernel execution timeout", yes_or_no(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)?),
            ("Free global memory", free.to_string()),
        ])
    }
}

// Loaded kernels.
owner!(Module(sys::CUmodule), gated!(cuModuleUnload));

/// It must not be used once its module is dropped. Programs ensure that by holding the card, which holds the modules.
#[derive(Clone, Copy)]
pub(crate) struct Function(sys::CUfunction);

// SAFETY: the driver lets any thread use functions.
unsafe impl Send for Function {}

impl Function {
    /// Lets launches ask for up to so much shared memory.
    pub fn allow_shared_bytes(self, bytes: usize) -> Result<()> {
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded.
        unsafe { gated!(cuFuncSetAttribute(self.0, attribute, bytes as c_int)) }
    }

    /// Lets launches ask for clusters of more blocks than every card can run.
    pub fn allow_large_clusters(self) -> Result<()> {
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
        // SAFETY: the function is loaded.
        unsafe { gated!(cuFuncSetAttribute(self.0, attribute, 1)) }
    }
}

impl Module {
    /// # Safety
    /// The image must be a whole cubin, or PTX and a zero: the driver takes no length, and trusts its contents.
    pub unsafe fn load(context: Context, image: &[u8]) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the caller vouches for the image.
        unsafe { gated!(cuModuleLoadData(&mut raw, image.as_ptr().cast()))? };
        Ok(Self { raw, context })
    }

    pub fn function(&self, name: &str) -> Result<Function> {
        let (mut raw, c_name) = (ptr::null_mut(), CString::new(name).unwrap_or_default());
        // SAFETY: the module is loaded, and the name ends in a zero.
        unsafe {
            gated!(cuModuleGetFunction(&mut raw, self.raw, c_name.as_ptr())).map_err(|error| error.within(name))?
        };
        Ok(Function(raw))
    }
}
