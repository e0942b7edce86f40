//! Compiles CUDA C++ to cubins, so that our kernels never pass through the driver's own compiler.

use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr;

use cudarc::nvrtc::sys::nvrtcProgram;
use ferrocaffe_engine::{Result, ensure, error};

use crate::libraries::{CUDA_MAJORS, function_table, search};
use crate::{platform, signals};

function_table!(Functions {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char,
    ) -> c_int;
    fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> c_int;
    fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> c_int;
    fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> c_int;
    fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> c_int;
    fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> c_int;
    fn nvrtcGetPTXSize(nvrtcProgram, *mut usize) -> c_int;
    fn nvrtcGetPTX(nvrtcProgram, *mut c_char) -> c_int;
    fn nvrtcDestroyProgram(*mut nvrtcProgram) -> c_int;
});

/// The first compute capability with all that our kernels use.
const OLDEST_ARCHITECTURE: usize = 70;

/// The one architecture with `wgmma` instructions, which a suffix to its name unlocks.
pub(crate) const WGMMA_ARCHITECTURE: usize = 90;

/// What to compile to, for a compute capability such as 90.
#[derive(Clone, Copy)]
pub enum Code {
    Cubin(usize),
    /// It runs on newer cards too, which lets them test an older card's kernels.
    Ptx(usize),
}

impl Code {
    pub(crate) fn architecture(self) -> usize {
        let (Self::Cubin(architecture) | Self::Ptx(architecture)) = self;
        architecture
    }
}

/// NVIDIA's run-time compiler. It needs neither a driver nor a card.
pub struct Nvrtc {
    functions: Functions,
    /// Such as `13.0`.
    pub version: String,
    pub path: PathBuf,
    /// Tells apart the builds of one version.
    file_size: u64,
    /// From 12.9 on it starts the driver and trusts the driver's cache, unless told not to. Ours is checked.
    would_use_drivers_cache: bool,
}

impl Nvrtc {
    /// The compiler of any supported CUDA generation.
    pub fn find() -> Result<Self> {
        let [preferred, other] = CUDA_MAJORS;
        Self::load(preferred).or_else(|error| Self::load(other).map_err(|_| error))
    }

    pub(crate) fn load(major: usize) -> Result<Self> {
        let library = search::load(&platform::nvrtc_name(major), &[&platform::start_of_nvrtc_builtins(major)])?;
        let (functions, path) = (Functions::resolve(&library)?, library.file("nvrtcVersion"));
        let (mut actual, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { (functions.nvrtcVersion)(&mut actual, &mut minor) };
        let version = format!("{actual}.{minor}");
        ensure!(actual as usize == major, Device, "{} is really version {version}", path.display());
        if let Err(cause) = signals::protect_handlers(&path) {
            log::debug!("NVRTC may take the process's signal handlers: {cause}");
        }
        let file_size = path.metadata().map_or(0, |file| file.len());
        Ok(Self { functions, version, path, file_size, would_use_drivers_cache: (actual, minor) >= (12, 9) })
    }

    /// The compute capability to compile for. A card also runs the cubins of the first with its major number, so it may
    /// be newer than the compiler. One between those two may be a Tegra, whose cubins run on no other card.
    pub(crate) fn architecture_for(&self, card: usize) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the pointer is to a local, and the list has the length that the library gave.
        let known = unsafe {
            (self.functions.nvrtcGetNumSupportedArchs)(&mut count);
            let mut known = vec![0; count.max(1) as usize];
            (self.functions.nvrtcGetSupportedArchs)(known.as_mut_ptr());
            known
        };
        let known = known.iter().map(|&known| known as usize).filter(|&known| known >= OLDEST_ARCHITECTURE);
        let (oldest, newest) = (known.clone().min().unwrap_or(0), known.clone().max().unwrap_or(0));
        known.filter(|&known| known == card || known == card / 10 * 10).max().ok_or_else(|| {
            let remedy = match card {
                ..OLDEST_ARCHITECTURE => "Ferrocaffe needs a card of sm_70 or newer",
                _ if card < oldest => "name a folder with the libraries for CUDA 12 in FERROCAFFE_CUDA_PATH",
                _ => "install a newer NVRTC",
            };
            let (version, path) = (&self.version, self.path.display());
            error!(
                Device,
                "the card is sm_{card}, but NVRTC {version} ({path}) serves sm_{oldest} to sm_{newest}; {remedy}"
            )
        })
    }

    /// All that a cubin depends on.
    pub(crate) fn cache_key(&self, source: &str, code: Code) -> String {
        let options = self.options(code).join(" ");
        format!("NVRTC {} of {} bytes {options}\n{source}", self.version, self.file_size)
    }

    fn options(&self, code: Code) -> Vec<String> {
        let (kind, architecture) = (if matches!(code, Code::Ptx(_)) { "compute" } else { "sm" }, code.architecture());
        let suffix = if architecture == WGMMA_ARCHITECTURE { "a" } else { "" };
        let target = format!("--gpu-architecture={kind}_{architecture}{suffix}");
        let options = [&target, "--std=c++17", "--device-as-default-execution-space"].into_iter();
        options.chain(self.would_use_drivers_cache.then_some("--no-cache")).map(String::from).collect()
    }

    /// The calling thread needs a large stack.
    pub fn compile(&self, source: &str, code: Code) -> Result<Vec<u8>> {
        let c_string = |text: &str| CString::new(text).map_err(|_| error!(Internal, "a kernel's source holds a zero"));
        let source = c_string(source)?;
        let options = self.options(code).iter().map(|option| c_string(option)).collect::<Result<Vec<_>>>()?;
        let options: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let (api, mut program) = (&self.functions, ptr::null_mut());
        // SAFETY: the strings outlive the program, which is destroyed here, and each buffer has the size asked for.
        let (status, log, image) = unsafe {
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
                match code {
                    Code::Cubin(_) => fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
                    Code::Ptx(_) => fetch(api.nvrtcGetPTXSize, api.nvrtcGetPTX),
                },
            );
            (api.nvrtcDestroyProgram)(&mut program);
            results
        };
        let (version, architecture, log) = (&self.version, code.architecture(), String::from_utf8_lossy(&log));
        let log = log.trim_end_matches(['\0', '\n']);
        ensure!(
            status == 0 && !image.is_empty(),
            Device,
            "NVRTC {version} cannot compile a kernel for sm_{architecture}: {log}"
        );
        Ok(image)
    }
}
