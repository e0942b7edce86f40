//! Starts the driver, or says why that is not possible and what would help.

use std::env;
use std::ffi::c_int;
use std::path::Path;

use cudarc::driver::sys::CUresult;
use ferrocaffe_engine::provider::{Installed, Obstacle};
use libloading::Library;

use super::{describe_version, faults, functions};
use crate::libraries::search::{self, Loaded};
use crate::platform::{self, DRIVER};

const UPGRADE: &str = "install NVIDIA's driver 525 or newer";

pub(crate) struct Driver {
    /// The newest CUDA that it supports: 13000 is 13.0.
    pub version: usize,
    pub gpu_count: usize,
    pub installed: Installed,
}

fn fault(cause: String, remedy: &str) -> Obstacle {
    Obstacle { cause, remedy: remedy.to_owned(), is_absence: false }
}

fn absence(cause: String, remedy: &str) -> Obstacle {
    Obstacle { is_absence: true, ..fault(cause, remedy) }
}

impl Driver {
    /// Whether it is installed, even if it is broken or sees no card.
    pub fn has_library() -> bool {
        open().map_or_else(|cause| !platform::is_absent(DRIVER, &cause), |_| true)
    }

    pub fn start() -> Result<Self, Obstacle> {
        let library = open().map_err(|cause| missing(&cause))?;
        let path = search::file_of(&library, "cuInit").unwrap_or_else(|| DRIVER.into());
        let path = path.canonicalize().unwrap_or(path);
        let library = Loaded::keep(library, &path);
        let too_old = |cause| fault(format!("the NVIDIA driver's {cause}"), UPGRADE);

        // An old driver lacks many functions, but its version, or that it has no card, says more.
        let basics = functions::load_basics(&library).map_err(too_old)?;
        let (mut version, mut count) = (0, 0);
        let started = |status, function| match status {
            CUresult::CUDA_SUCCESS => Ok(()),
            _ => Err(refusal(status, function, &path)),
        };
        // SAFETY: the pointer is to a local.
        started(unsafe { (basics.cuDriverGetVersion)(&mut version) }, "cuDriverGetVersion")?;
        let supported = describe_version(version as usize);
        if version < 12000 {
            return Err(fault(format!("the NVIDIA driver supports CUDA {supported}, but 12.0 is needed"), UPGRADE));
        }
        // SAFETY: as above.
        unsafe {
            started((basics.cuInit)(0), "cuInit")?;
            started((basics.cuDeviceGetCount)(&mut count), "cuDeviceGetCount")?;
        }
        if count < 1 {
            return Err(no_card());
        }
        functions::load_functions(&library).map_err(too_old)?;
        // The file is called libcuda.so.580.95.05.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let release = name.strip_prefix("libcuda.so.").filter(|release| release.contains('.'));
        let described =
            format!("{}for CUDA {supported}", release.map(|release| format!("{release} ")).unwrap_or_default());
        Ok(Self {
            version: version as usize,
            gpu_count: count as usize,
            installed: Installed { version: described, path },
        })
    }
}

/// The driver that the system's loader finds, or else the first that the toolkit's stub hides.
fn open() -> Result<Library, libloading::Error> {
    // SAFETY: NVIDIA's libraries have well-behaved initialisers, and nothing of a stub is kept.
    let open = |path: &Path| unsafe { Library::new(path) };
    let first = open(DRIVER.as_ref())?;
    if !is_stub(&first) {
        return Ok(first);
    }
    drop(first);
    let folders = platform::driver_folders().into_iter();
    let _real = folders.filter_map(|folder| open(&folder.join(DRIVER)).ok()).find(|library| !is_stub(library));
    // A library that is loaded answers to its name, for cuDNN too. Without one this is the stub, which says what it is.
    open(DRIVER.as_ref())
}

fn is_stub(library: &Library) -> bool {
    // SAFETY: that is the function's type, and the pointer is to a temporary.
    unsafe {
        let get_version = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion");
        get_version.is_ok_and(|get_version| get_version(&mut 0) == CUresult::CUDA_ERROR_STUB_LIBRARY as c_int)
    }
}

fn missing(cause: &libloading::Error) -> Obstacle {
    if !platform::is_absent(DRIVER, cause) {
        let reason = search::detail(cause);
        return fault(format!("the NVIDIA driver's library cannot be loaded: {reason}"), "install the driver again");
    }
    let card = if platform::has_nvidia_card() { ", though this machine has an NVIDIA card" } else { "" };
    absence(
        format!("the NVIDIA driver's library {DRIVER} was not found{card}"),
        "to use a GPU, install NVIDIA's driver 525 or newer, and give a container the card (docker run --gpus all)",
    )
}

fn no_card() -> Obstacle {
    let cause = "the NVIDIA driver sees no card";
    match env::var("CUDA_VISIBLE_DEVICES") {
        Ok(shown) => absence(format!("{cause}, with CUDA_VISIBLE_DEVICES='{shown}'"), "unset or correct that variable"),
        Err(_) => {
            absence(cause.to_owned(), "check that nvidia-smi lists one, and that this user may open /dev/nvidia*")
        }
    }
}

fn refusal(status: CUresult, function: &str, path: &Path) -> Obstacle {
    use CUresult::*;
    let remedy = match status {
        CUDA_ERROR_NO_DEVICE => return no_card(),
        CUDA_ERROR_STUB_LIBRARY => {
            "it is the toolkit's stub: install the real driver, and take the stub's folder off LD_LIBRARY_PATH"
        }
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => "the library and the kernel module differ in version: reboot",
        CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => "take the cuda-compat folder off the library path",
        CUDA_ERROR_SYSTEM_NOT_READY => "start the nvidia-fabricmanager service",
        CUDA_ERROR_OUT_OF_MEMORY => "CUDA reserves much address space: lift the limit of ulimit -v",
        _ => "check nvidia-smi and dmesg, and that the module nvidia_uvm is loaded; then reboot",
    };
    fault(
        format!("the NVIDIA driver ({}) did not start: {}", path.display(), faults::describe(status, function)),
        remedy,
    )
}
