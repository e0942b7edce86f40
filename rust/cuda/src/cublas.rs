//! Matrix products through cuBLASLt, with the bias, the addend and ReLU in its epilogue.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::{
    cublasComputeType_t as Compute, cublasLtEpilogue_t as LtEpilogue, cublasLtHandle_t, cublasLtMatmulAlgo_t,
    cublasLtMatmulDesc_t as Operation, cublasLtMatmulDescAttributes_t, cublasLtMatmulHeuristicResult_t,
    cublasLtMatmulPreference_t as Preference, cublasLtMatmulPreferenceAttributes_t as PreferenceAttribute,
    cublasLtMatrixLayout_t as Matrix, cublasLtReductionScheme_t as Scheme, cudaDataType_t,
};
use cudarc::driver::sys::CUstream;
use ferrocaffe_engine::ir::{DType, Epilogue, MatMul};
use ferrocaffe_engine::{Address, Precision, Result, error};

use crate::driver::{self, Stream};
use crate::libraries::function_table;
use crate::libraries::search::Loaded;

/// `CUBLAS_STATUS_ALLOC_FAILED`.
const NO_DEVICE_MEMORY: c_int = 3;

const WORKSPACE_BYTES: u64 = 32 << 20;
const FLOAT: cudaDataType_t = cudaDataType_t::CUDA_R_32F;

function_table!(Functions {
    fn cublasLtGetStatusString(c_int) -> *const c_char;
    fn cublasLtGetVersion() -> usize;
    fn cublasLtCreate(*mut cublasLtHandle_t) -> c_int;
    fn cublasLtDestroy(cublasLtHandle_t) -> c_int;
    fn cublasLtMatmulDescCreate(*mut Operation, Compute, cudaDataType_t) -> c_int;
    fn cublasLtMatmulDescDestroy(Operation) -> c_int;
    fn cublasLtMatmulDescSetAttribute(Operation, cublasLtMatmulDescAttributes_t, *const c_void, usize) -> c_int;
    fn cublasLtMatrixLayoutCreate(*mut Matrix, cudaDataType_t, u64, u64, i64) -> c_int;
    fn cublasLtMatrixLayoutDestroy(Matrix) -> c_int;
    fn cublasLtMatmulPreferenceCreate(*mut Preference) -> c_int;
    fn cublasLtMatmulPreferenceDestroy(Preference) -> c_int;
    fn cublasLtMatmulPreferenceSetAttribute(Preference, PreferenceAttribute, *const c_void, usize) -> c_int;
    fn cublasLtMatmulAlgoGetHeuristic(
        cublasLtHandle_t, Operation, Matrix, Matrix, Matrix, Matrix, Preference, c_int,
        *mut cublasLtMatmulHeuristicResult_t, *mut c_int,
    ) -> c_int;
    fn cublasLtMatmul(
        cublasLtHandle_t, Operation, *const f32, Address, Matrix, Address, Matrix, *const f32, Address, Matrix,
        Address, Matrix, *const cublasLtMatmulAlgo_t, Address, usize, CUstream,
    ) -> c_int;
});

pub(crate) struct Library(Functions);

impl Library {
    pub fn new(library: &Loaded) -> Result<Self> {
        Functions::resolve(library).map(Self)
    }

    pub fn version(&self) -> usize {
        // SAFETY: it takes no argument and needs no device.
        unsafe { (self.0.cublasLtGetVersion)() }
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        if status == NO_DEVICE_MEMORY {
            return Err(driver::out_of_memory("cuBLASLt needs more"));
        }
        // SAFETY: it gives a static string for any status.
        let cause = unsafe { CStr::from_ptr((self.0.cublasLtGetStatusString)(status)) };
        Err(error!(Device, "cuBLASLt failed: {}", cause.to_string_lossy()))
    }

    /// # Safety
    /// `create` must make an object that `destroy` frees.
    unsafe fn own<T>(&self, create: impl FnOnce(*mut *mut T) -> c_int, destroy: Destroy<T>) -> Result<Owned<T>> {
        let mut raw = ptr::null_mut();
        self.check(create(&mut raw)).map(|()| Owned { raw, destroy })
    }
}

type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

struct Owned<T> {
    raw: *mut T,
    destroy: Destroy<T>,
}

// SAFETY: cuBLASLt's objects are not tied to a thread.
unsafe impl<T> Send for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `Library::own` paired the object with its destructor.
        unsafe { (self.destroy)(self.raw) };
    }
}

pub(crate) struct Handle {
    library: &'static Library,
    raw: cublasLtHandle_t,
}

// SAFETY: a handle is not tied to a thread.
unsafe impl Send for Handle {}

impl Handle {
    pub fn new(library: &'static Library) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        library.check(unsafe { (library.0.cublasLtCreate)(&mut raw) }).map(|()| Self { library, raw })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its work has finished.
        driver::between_captures(|| unsafe { (self.library.0.cublasLtDestroy)(self.raw) });
    }
}

/// One way to compute a product.
#[derive(Clone, Copy)]
pub(crate) struct Algorithm {
    raw: cublasLtMatmulAlgo_t,
    pub workspace_bytes: usize,
}

/// The addresses of a product's operands.
pub(crate) struct Operands {
    pub left: Address,
    pub right: Address,
    pub bias: Option<Address>,
    pub addend: Option<Address>,
    pub result: Address,
}

/// A product. cuBLASLt is column-major, so it is given the transposed problem: the right matrix comes first.
pub(crate) struct Product {
    library: &'static Library,
    operation: Owned<cudarc::cublaslt::sys::cublasLtMatmulDescOpaque_t>,
    /// The right matrix, the left one, and the result.
    matrices: [Owned<cudarc::cublaslt::sys::cublasLtMatrixLayoutOpaque_t>; 3],
}

impl Product {
    /// The epilogue's gate is left to the caller.
    pub fn new(
        library: &'static Library,
        product: &MatMul,
        epilogue: &Epilogue,
        dtype: DType,
        precision: Precision,
    ) -> Result<Self> {
        let &MatMul { rows, columns, depth, left_transposed, right_transposed } = product;
        let api = &library.0;
        let compute = match precision {
            Precision::Fp32 => Compute::CUBLAS_COMPUTE_32F_PEDANTIC,
            _ if dtype != DType::F32 => Compute::CUBLAS_COMPUTE_32F,
            _ => Compute::CUBLAS_COMPUTE_32F_FAST_TF32,
        };
        let data_type = match dtype {
            DType::Bf16 => cudaDataType_t::CUDA_R_16BF,
            DType::F16 => cudaDataType_t::CUDA_R_16F,
            _ => FLOAT,
        };
        let matrix = |[height, width]: [usize; 2], transposed: bool| {
            let [fast, slow] = if transposed { [height, width] } else { [width, height] };
            // SAFETY: the two functions are a pair.
            unsafe {
                let create =
                    |raw| (api.cublasLtMatrixLayoutCreate)(raw, data_type, fast as u64, slow as u64, fast as i64);
                library.own(create, api.cublasLtMatrixLayoutDestroy)
            }
        };
        let made = Self {
            library,
            // SAFETY: the two functions are a pair.
            operation: unsafe {
                library.own(|raw| (api.cublasLtMatmulDescCreate)(raw, compute, FLOAT), api.cublasLtMatmulDescDestroy)?
            },
            matrices: [
                matrix([depth, columns], right_transposed)?,
                matrix([rows, depth], left_transposed)?,
                matrix([rows, columns], false)?,
            ],
        };
        let ending = match (epilogue.bias.is_some(), epilogue.relu) {
            (false, false) => LtEpilogue::CUBLASLT_EPILOGUE_DEFAULT,
            (false, true) => LtEpilogue::CUBLASLT_EPILOGUE_RELU,
            (true, false) => LtEpilogue::CUBLASLT_EPILOGUE_BIAS,
            (true, true) => LtEpilogue::CUBLASLT_EPILOGUE_RELU_BIAS,
        };
        made.set(CUBLASLT_MATMUL_DESC_TRANSA, i32::from(right_transposed))?;
        made.set(CUBLASLT_MATMUL_DESC_TRANSB, i32::from(left_transposed))?;
        made.set(CUBLASLT_MATMUL_DESC_EPILOGUE, ending as u32)?;
        Ok(made)
    }

    fn set<T>(&self, attribute: cublasLtMatmulDescAttributes_t, value: T) -> Result<()> {
        let set = self.library.0.cublasLtMatmulDescSetAttribute;
        // SAFETY: cuBLASLt checks the size against the attribute, and copies the value.
        self.library.check(unsafe { set(self.operation.raw, attribute, (&raw const value).cast(), size_of::<T>()) })
    }

    /// Up to `most` algorithms, the most promising first.
    pub fn algorithms(&self, handle: &Handle, most: usize) -> Result<Vec<Algorithm>> {
        let library = self.library;
        let api = &self.library.0;
        let [right, left, result] = &self.matrices;
        // SAFETY: the objects are alive, all zeros are a valid result, and there is room for as many as are asked for.
        unsafe {
            let preference =
                library.own(|raw| (api.cublasLtMatmulPreferenceCreate)(raw), api.cublasLtMatmulPreferenceDestroy)?;
            let prefer = |attribute, value: *const c_void, bytes| {
                library.check((api.cublasLtMatmulPreferenceSetAttribute)(preference.raw, attribute, value, bytes))
            };
            let (limit, bytes) = (PreferenceAttribute::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES);
            prefer(limit, (&raw const bytes).cast(), size_of_val(&bytes))?;
            // Partial sums are kept in f32, whatever the type of the result.
            let mask = PreferenceAttribute::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK;
            let schemes = Scheme::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
            prefer(mask, (&raw const schemes).cast(), size_of_val(&schemes))?;
            let (mut found, mut count) = (vec![std::mem::zeroed::<cublasLtMatmulHeuristicResult_t>(); most], 0);
            library.check((api.cublasLtMatmulAlgoGetHeuristic)(
                handle.raw,
                self.operation.raw,
                right.raw,
                left.raw,
                result.raw,
                result.raw,
                preference.raw,
                most as c_int,
                found.as_mut_ptr(),
                &mut count,
            ))?;
            let found = found.iter().take(count as usize);
            Ok(found.map(|found| Algorithm { raw: found.algo, workspace_bytes: found.workspaceSize }).collect())
        }
    }

    /// # Safety
    /// The operands and the algorithm's workspace must be valid until the work has finished.
    pub unsafe fn enqueue(
        &self,
        handle: &Handle,
        algorithm: &Algorithm,
        at: &Operands,
        workspace: Address,
        stream: &Stream,
    ) -> Result<()> {
        at.bias.map(|bias| self.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)).transpose()?;
        let (beta, addend) = at.addend.map_or((0.0, at.result), |addend| (1.0, addend));
        let [right, left, result] = &self.matrices;
        // SAFETY: the caller vouches for the memory, and the objects are alive.
        self.library.check(unsafe {
            (self.library.0.cublasLtMatmul)(
                handle.raw,
                self.operation.raw,
                &1.0,
                at.right,
                right.raw,
                at.left,
                left.raw,
                &beta,
                addend,
                result.raw,
                at.result,
                result.raw,
                &algorithm.raw,
                workspace,
                algorithm.workspace_bytes,
                stream.raw(),
            )
        })
    }
}
