//! The driver's functions. cudarc would take them from `libcuda.so`, which is often the toolkit's stub.

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};

use cudarc::driver::sys::*;
use ferrocaffe_engine::Result;
use once_cell::sync::OnceCell;

use crate::libraries::function_table;
use crate::libraries::search::Loaded;

/// A function table whose signatures the compiler checks against cudarc's, but for those that are `unchecked`.
macro_rules! driver_table {
    ($table:ident { $(fn $name:ident($($argument:ty),* $(,)?);)* } $(unchecked { $($other:tt)* })?) => {
        function_table!($table { $(fn $name($($argument),*) -> CUresult;)* $($($other)*)? });
        $(const _: unsafe fn($($argument),*) -> CUresult = $name;)*
    };
}

// Even a driver that is too old has these.
driver_table!(Basics {
    fn cuDeviceGetCount(*mut c_int);
    fn cuDriverGetVersion(*mut c_int);
    fn cuGetErrorName(CUresult, *mut *const c_char);
    fn cuGetErrorString(CUresult, *mut *const c_char);
    fn cuInit(c_uint);
});

driver_table!(Functions {
    fn cuCtxSetCurrent(CUcontext);
    fn cuDeviceGet(*mut CUdevice, c_int);
    fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    fn cuDeviceGetName(*mut c_char, c_int, CUdevice);
    fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    fn cuEventCreate(*mut CUevent, c_uint);
    fn cuEventDestroy_v2(CUevent);
    fn cuEventQuery(CUevent);
    fn cuEventRecord(CUevent, CUstream);
    fn cuEventRecordWithFlags(CUevent, CUstream, c_uint);
    fn cuEventSynchronize(CUevent);
    fn cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    fn cuGraphDestroy(CUgraph);
    fn cuGraphExecDestroy(CUgraphExec);
    fn cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, c_ulonglong);
    fn cuGraphLaunch(CUgraphExec, CUstream);
    fn cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void,
        *mut *mut c_void,
    );
    fn cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    fn cuMemAllocFromPoolAsync(*mut CUdeviceptr, usize, CUmemoryPool, CUstream);
    fn cuMemAlloc_v2(*mut CUdeviceptr, usize);
    fn cuMemFreeAsync(CUdeviceptr, CUstream);
    fn cuMemFreeHost(*mut c_void);
    fn cuMemFree_v2(CUdeviceptr);
    fn cuMemGetInfo_v2(*mut usize, *mut usize);
    fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    fn cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
    fn cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    fn cuMemHostUnregister(*mut c_void);
    fn cuMemPoolCreate(*mut CUmemoryPool, *const CUmemPoolProps);
    fn cuMemPoolDestroy(CUmemoryPool);
    fn cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
    fn cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
    fn cuMemPoolTrimTo(CUmemoryPool, usize);
    fn cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    fn cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    fn cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    fn cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream);
    fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    fn cuModuleLoadData(*mut CUmodule, *const c_void);
    fn cuModuleUnload(CUmodule);
    fn cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    fn cuStreamCreate(*mut CUstream, c_uint);
    fn cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    fn cuStreamDestroy_v2(CUstream);
    fn cuStreamEndCapture(CUstream, *mut CUgraph);
    fn cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
    fn cuStreamSynchronize(CUstream);
    fn cuStreamWaitEvent(CUstream, CUevent, c_uint);
    fn cuTensorMapEncodeTiled(
        *mut CUtensorMap, CUtensorMapDataType, u32, *mut c_void, *const u64, *const u64, *const u32, *const u32,
        CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill,
    );
} unchecked {
    // cudarc has only a newer one, which drivers before CUDA 12.8 lack.
    fn cuEventElapsedTime(*mut f32, CUevent, CUevent) -> CUresult;
});

static BASICS: OnceCell<Basics> = OnceCell::new();
static FUNCTIONS: OnceCell<Functions> = OnceCell::new();

pub(super) fn load_basics(driver: &Loaded) -> Result<&'static Basics> {
    BASICS.get_or_try_init(|| Basics::resolve(driver))
}

pub(super) fn load_functions(driver: &Loaded) -> Result<&'static Functions> {
    FUNCTIONS.get_or_try_init(|| Functions::resolve(driver))
}

pub(super) fn basics() -> &'static Basics {
    BASICS.get().expect("the driver is loaded")
}

pub(crate) fn functions() -> &'static Functions {
    FUNCTIONS.get().expect("the driver has started")
}
