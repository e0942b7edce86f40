//! Compiles CUDA C++ to cubins, so that our kernels never pass through the driver's own compiler.

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use cudarc::nvrtc::sys::nvrtcProgram;
use ferrocaffe_engine::{Result, ensure, error};

use crate::libraries::{CUDA_MAJORS, function_table, search};

function_table!(Functions {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    fn nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char,
    ) -> c_int;
    fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> c_int;
    fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> c_int;
    fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> c_int;
    fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> c_int;
    fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> c_int;
    fn nvrtcDestroyProgram(*mut nvrtcProgram) -> c_int;
});

/// NVIDIA's run-time compiler. It needs neither a driver nor a card.
pub struct Nvrtc {
    functions: Functions,
    /// Such as `13.0`.
    pub version: String,
}

impl Nvrtc {
    /// The compiler of any supported CUDA generation.
    pub fn find() -> Result<Self> {
        let [preferred, other] = CUDA_MAJORS;
        Self::load(preferred).or_else(|error| Self::load(other).map_err(|_| error))
    }

    pub(crate) fn load(major: usize) -> Result<Self> {
        let remedy = format!("install NVRTC for CUDA {major}");
        let library =
            search::load(&format!("libnvrtc.so.{major}"), &[&format!("libnvrtc-builtins.so.{major}.")], &remedy)?;
        let functions = Functions::resolve(&library)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { (functions.nvrtcVersion)(&mut major, &mut minor) };
        Ok(Self { functions, version: format!("{major}.{minor}") })
    }

    /// The options for a compute capability such as 90.
    pub(crate) fn options(architecture: usize) -> [String; 3] {
        [
            format!("--gpu-architecture=sm_{architecture}"),
            "--std=c++17".to_owned(),
            "--device-as-default-execution-space".to_owned(),
        ]
    }

    /// The cubin of a source. The compiler recurses deeply: call this on a large stack.
    pub fn compile(&self, source: &str, architecture: usize) -> Result<Vec<u8>> {
        let c_string = |text: &str| CString::new(text).map_err(|_| error!(Internal, "a kernel's source holds a zero"));
        let source = c_string(source)?;
        let options = Self::options(architecture).iter().map(|option| c_string(option)).collect::<Result<Vec<_>>>()?;
        let options: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let (api, mut program) = (&self.functions, ptr::null_mut());
        // SAFETY: the strings outlive the program, which is destroyed here, and each buffer has the size asked for.
        let (status, log, cubin) = unsafe {
            let status = (api.nvrtcCreateProgram)(
                &mut program,
                source.as_ptr(),
                c"kernel.cu".as_ptr(),
                0,
                ptr::null(),
                ptr::null(),
            );
            ensure!(status == 0, Device, "NVRTC {} cannot start (status {status})", self.version);
            let status = (api.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            let fetch = |size_of: unsafe extern "C" fn(_, _) -> c_int, get: unsafe extern "C" fn(_, _) -> c_int| {
                let mut size = 0_usize;
                let sized = size_of(program, &raw mut size) == 0 && size > 0;
                let mut bytes = vec![0_u8; size];
                if sized && get(program, bytes.as_mut_ptr().cast::<c_char>()) == 0 { bytes } else { Vec::new() }
            };
            let results = (
                status,
                fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog),
                fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
            );
            (api.nvrtcDestroyProgram)(&mut program);
            results
        };
        let (version, log) = (&self.version, String::from_utf8_lossy(&log));
        let log = log.trim_end_matches(['\0', '\n']);
        ensure!(
            status == 0 && !cubin.is_empty(),
            Device,
            "NVRTC {version} cannot compile a kernel for sm_{architecture}: {log}"
        );
        Ok(cubin)
    }
}
