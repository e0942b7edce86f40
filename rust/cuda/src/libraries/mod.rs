//! Loads the driver, and a cuDNN, cuBLASLt and NVRTC that belong together.
//!
//! Each is tried once, and gives the same answer from then on: a half-loaded CUDA cannot be unloaded and tried again.

pub(crate) mod cudnn_family;
pub(crate) mod search;

use std::ops::Range;

use ferrocaffe_engine::provider::{Installed, Obstacle};
use ferrocaffe_engine::{Result, ensure, error};
use once_cell::sync::Lazy;

use crate::driver::{self, Driver};
use crate::nvrtc::Nvrtc;
use crate::{cublas, cudnn, nccl, nvjpeg, platform};

pub(crate) const PATH_SETTING: &str = "cuda_path";

/// The CUDA generations that one binary serves, the preferred first.
pub(crate) const CUDA_MAJORS: [usize; 2] = [13, 12];

/// The compute capabilities that our kernels serve, but neither CUDA 13 nor cuDNN from [`CUDNN_WITHOUT_VOLTA`] on.
const VOLTA: Range<usize> = 70..75;
const CUDNN_WITHOUT_VOLTA: usize = 91100;
const CUDNN_FOR_VOLTA: &str = "'nvidia-cudnn-cu12==9.10.*'";

pub(crate) struct Libraries {
    pub gpu_count: usize,
    /// As CUDA gives it: 13000 is 13.0.
    pub driver_version: usize,
    pub cudnn: &'static cudnn::Library,
    pub cublas: &'static cublas::Library,
    pub nvrtc: &'static Nvrtc,
}

impl Libraries {
    /// Fails for a card that cuDNN has dropped. It would start there, and then find no engine or fail to run one.
    pub fn check_card(&self, architecture: usize) -> Result<()> {
        let [cublas, nvrtc] = [Part::CublasLt, Part::Nvrtc].map(|part| part.wheel(12));
        ensure!(
            !VOLTA.contains(&architecture) || self.cudnn.version < CUDNN_WITHOUT_VOLTA,
            Device,
            "the card is sm_{architecture}, but {} needs sm_{} or newer; install cuDNN 9.10 and the other libraries \
             for CUDA 12 (pip install {CUDNN_FOR_VOLTA} {cublas} {nvrtc}), and name their folder in \
             FERROCAFFE_CUDA_PATH",
            self.cudnn.origin,
            VOLTA.end
        );
        Ok(())
    }
}

/// What a GPU needs, in the order of loading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Driver,
    Cudnn,
    CublasLt,
    Nvrtc,
    /// Only training on several GPUs needs it.
    Nccl,
    /// Only `FERROCAFFE_DECODER=gpu` needs it.
    Nvjpeg,
}

impl Part {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Driver => "NVIDIA driver",
            Self::Cudnn => "cuDNN",
            Self::CublasLt => "cuBLASLt",
            Self::Nvrtc => "NVRTC",
            Self::Nccl => "NCCL",
            Self::Nvjpeg => "nvJPEG",
        }
    }

    /// Loads it, and checks its version. No card is touched.
    pub fn inspect(self) -> Result<Installed, Obstacle> {
        match self {
            Self::Driver => ready(&DRIVER).map(|driver| driver.installed.clone()),
            Self::Cudnn => ready(&CUDNN).map(|(_, installed)| installed.clone()),
            Self::CublasLt => ready(&CUBLAS).map(|(_, installed)| installed.clone()),
            Self::Nccl => self.attempt(major()?, |_| nccl::installed()),
            Self::Nvjpeg => ready(&NVJPEG).map(|(_, installed)| installed.clone()),
            Self::Nvrtc => {
                ready(&NVRTC).map(|nvrtc| Installed { version: nvrtc.version.clone(), path: nvrtc.path.clone() })
            }
        }
    }

    /// NVIDIA's package on PyPI.
    fn wheel(self, major: usize) -> &'static str {
        match (self, major) {
            (Self::Cudnn, _) if has_volta() => CUDNN_FOR_VOLTA,
            (Self::Cudnn, 12) => "nvidia-cudnn-cu12",
            (Self::Cudnn, _) => "nvidia-cudnn-cu13",
            (Self::CublasLt, 12) => "nvidia-cublas-cu12",
            (Self::CublasLt, _) => "'nvidia-cublas==13.*'",
            (Self::Nccl, 12) => "nvidia-nccl-cu12",
            (Self::Nccl, _) => "nvidia-nccl-cu13",
            (Self::Nvjpeg, 12) => "nvidia-nvjpeg-cu12",
            (Self::Nvjpeg, _) => "'nvidia-nvjpeg==13.*'",
            (_, 12) => "nvidia-cuda-nvrtc-cu12",
            _ => "'nvidia-cuda-nvrtc==13.0.*'",
        }
    }

    /// Loads a library for a CUDA generation, with the remedy if that fails.
    fn attempt<T>(self, major: usize, load: impl FnOnce(usize) -> Result<T>) -> Result<T, Obstacle> {
        load(major).map_err(|cause| {
            let major = if self == Self::Cudnn { major_to_install(major) } else { major };
            let (name, wheel) = (self.name(), self.wheel(major));
            let remedy = format!(
                "install {name} for CUDA {major} (pip install {wheel}), or name its folder in FERROCAFFE_CUDA_PATH"
            );
            Obstacle { cause: cause.to_string(), remedy, is_absence: false }
        })
    }
}

type Attempt<T> = Lazy<Result<T, Obstacle>>;

fn ready<T>(attempt: &'static Attempt<T>) -> Result<&'static T, Obstacle> {
    attempt.as_ref().map_err(Clone::clone)
}

static DRIVER: Attempt<Driver> = Lazy::new(Driver::start);
static CUDNN: Attempt<(cudnn::Library, Installed)> = Lazy::new(|| Part::Cudnn.attempt(newest_major()?, load_cudnn));
static CUBLAS: Attempt<(cublas::Library, Installed)> = Lazy::new(|| Part::CublasLt.attempt(major()?, load_cublas));
static NVRTC: Attempt<Nvrtc> = Lazy::new(|| Part::Nvrtc.attempt(major()?, Nvrtc::load));
static NVJPEG: Attempt<(nvjpeg::Library, Installed)> = Lazy::new(|| Part::Nvjpeg.attempt(major()?, nvjpeg::load));

/// The newest generation that both the driver and we serve.
fn newest_major() -> Result<usize, Obstacle> {
    Ok((ready(&DRIVER)?.version / 1000).min(CUDA_MAJORS[0]))
}

fn has_volta() -> bool {
    let is_volta = |ordinal| driver::architecture_of(ordinal).is_ok_and(|card| VOLTA.contains(&card));
    ready(&DRIVER).is_ok_and(|driver| (0..driver.gpu_count).any(is_volta))
}

/// The generation to advise where there is no cuDNN yet.
fn major_to_install(newest: usize) -> usize {
    if has_volta() { 12 } else { newest }
}

/// The generation in use. cuDNN's file name does not tell its own, so it is asked, and the others follow.
fn major() -> Result<usize, Obstacle> {
    ready(&CUDNN).map_or_else(|_| newest_major().map(major_to_install), |(cudnn, _)| Ok(cudnn.cuda_major))
}

fn load_cudnn(newest_major: usize) -> Result<(cudnn::Library, Installed)> {
    let front = cudnn_family::load(newest_major)?;
    let cudnn = cudnn::Library::new(&front)?;
    let (major, origin) = (cudnn.cuda_major, &cudnn.origin);
    ensure!(CUDA_MAJORS.contains(&major), Device, "{origin} is built for CUDA {major}; Ferrocaffe needs 12 or 13");
    let supported = driver::describe_version(ready(&DRIVER)?.version);
    ensure!(
        major <= newest_major,
        Device,
        "{origin} is built for CUDA {major}, but the NVIDIA driver supports only CUDA {supported}"
    );
    let version = format!("{} for CUDA {major}", describe_version(cudnn.version));
    Ok((cudnn, Installed { version, path: front.path }))
}

pub(crate) fn cublas_name(major: usize) -> String {
    format!("{}cublasLt{}", platform::PREFIX, platform::suffix(major))
}

fn load_cublas(major: usize) -> Result<(cublas::Library, Installed)> {
    let library = search::load(&cublas_name(major), &[])?;
    let (cublas, path) = (cublas::Library::new(&library)?, library.file("cublasLtGetVersion"));
    let version = describe_version(cublas.version());
    ensure!(cublas.version() / 10000 == major, Device, "{} is really version {version}", path.display());
    Ok((cublas, Installed { version, path }))
}

/// For cuDNN, cuBLASLt and NCCL, 91901 is 9.19.1.
pub(crate) fn describe_version(version: usize) -> String {
    format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)
}

/// All the libraries, or what is amiss with the first that fails.
pub(crate) fn load() -> Result<&'static Libraries> {
    static LIBRARIES: Attempt<Libraries> = Lazy::new(|| {
        let &Driver { gpu_count, version: driver_version, .. } = ready(&DRIVER)?;
        let (cudnn, cublas, nvrtc) = (&ready(&CUDNN)?.0, &ready(&CUBLAS)?.0, ready(&NVRTC)?);
        Ok(Libraries { gpu_count, driver_version, cudnn, cublas, nvrtc })
    });
    Ok(ready(&LIBRARIES)?)
}

pub(crate) fn nvjpeg() -> Result<&'static nvjpeg::Library> {
    let refusal = |Obstacle { cause, remedy, .. }| error!(Device, "FERROCAFFE_DECODER is gpu, but {cause}; {remedy}");
    ready(&NVJPEG).map(|(library, _)| library).map_err(refusal)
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
