//! Loads the driver, and a cuDNN, cuBLASLt and NVRTC that belong together.

pub(crate) mod search;

use ferrocaffe_engine::{Result, ensure};
use once_cell::sync::Lazy;

use crate::nvrtc::Nvrtc;
use crate::{cublas, cudnn, driver};

/// The CUDA generations that one binary serves, the preferred first.
pub(crate) const CUDA_MAJORS: [usize; 2] = [13, 12];

pub(crate) struct Libraries {
    pub gpu_count: usize,
    /// As CUDA gives it: 13000 is 13.0.
    pub driver_version: usize,
    pub cudnn: cudnn::Library,
    pub cublas: cublas::Library,
    pub nvrtc: Nvrtc,
}

/// The libraries, or the same error on every call: a half-loaded CUDA cannot be unloaded and tried again.
pub(crate) fn load() -> Result<&'static Libraries> {
    static LIBRARIES: Lazy<Result<Libraries>> = Lazy::new(|| load_all().map_err(|error| error.within("no usable GPU")));
    LIBRARIES.as_ref().map_err(Clone::clone)
}

fn load_all() -> Result<Libraries> {
    let (driver_version, gpu_count) = driver::initialise()?;
    // cuDNN's file name does not tell its CUDA generation, so it is asked, and the others follow.
    let cudnn = cudnn::Library::load()?;
    let (major, supported) = (cudnn.cuda_major, driver_version / 1000);
    ensure!(
        CUDA_MAJORS.contains(&major) && major <= supported,
        Device,
        "{} is built for CUDA {major}, but the NVIDIA driver supports CUDA {supported}, and Ferrocaffe 12 and 13",
        cudnn.origin
    );
    Ok(Libraries {
        gpu_count,
        driver_version,
        cublas: cublas::Library::load(major)?,
        nvrtc: Nvrtc::load(major)?,
        cudnn,
    })
}

/// Declares a struct of C functions, all resolved at once from one library.
///
/// cudarc's own loader takes whichever file of a name the system finds first, panics on a missing symbol, and returns
/// statuses as Rust enums that a newer library can exceed. So we take its types, and resolve the functions here.
macro_rules! function_table {
    ($table:ident { $(fn $name:ident($($argument:ty),* $(,)?) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            fn resolve(library: &$crate::libraries::search::Loaded) -> ferrocaffe_engine::Result<Self> {
                // SAFETY: each signature is that of NVIDIA's header.
                Ok(unsafe { Self { $($name: library.function(stringify!($name))?,)* } })
            }
        }
    };
}
pub(crate) use function_table;
