//! Starts the driver, or says why that is not possible and what would help.

use std::fs;
use std::path::Path;

use cudarc::driver::sys::{self, CUresult};

use super::{FUNCTIONS, describe_version, faults};
use crate::libraries::{Installed, Obstacle, search};

const LIBRARY: &str = "libcuda.so.1";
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
    pub fn start() -> Result<Self, Obstacle> {
        // SAFETY: NVIDIA's libraries have well-behaved initialisers, and the second call follows the first's answer.
        let library = unsafe { sys::is_culib_present().then(|| sys::culib()) }.ok_or_else(missing)?;
        let path = search::file_of(library, "cuInit").unwrap_or_else(|| LIBRARY.into());
        let path = path.canonicalize().unwrap_or(path);
        let require = |names: &str| {
            // SAFETY: no address is used.
            let absent = names.split_whitespace().find(|&name| unsafe { library.get::<*const ()>(name) }.is_err());
            absent.map_or(Ok(()), |name| {
                Err(fault(format!("the NVIDIA driver's {} has no function {name}", path.display()), UPGRADE))
            })
        };

        // An old driver lacks many functions, but its version, or that it has no card, says more.
        require("cuDriverGetVersion")?;
        let (mut version, mut count) = (0, 0);
        let started = |status, function| match status {
            CUresult::CUDA_SUCCESS => Ok(()),
            _ => Err(refusal(status, function, &path)),
        };
        // SAFETY: the function exists, and the pointer is to a local.
        started(unsafe { sys::cuDriverGetVersion(&mut version) }, "cuDriverGetVersion")?;
        let supported = describe_version(version as usize);
        if version < 12000 {
            return Err(fault(format!("the NVIDIA driver supports CUDA {supported}, but 12.0 is needed"), UPGRADE));
        }
        // SAFETY: as above.
        unsafe {
            require("cuInit").and_then(|()| started(sys::cuInit(0), "cuInit"))?;
            require("cuDeviceGetCount")?;
            started(sys::cuDeviceGetCount(&mut count), "cuDeviceGetCount")?;
        }
        if count < 1 {
            return Err(no_card());
        }
        require(FUNCTIONS)?;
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

fn missing() -> Obstacle {
    // SAFETY: as in `Driver::start`. It is known to fail, and only the loader's reason is wanted.
    let reason = unsafe { libloading::Library::new(LIBRARY) }.err().map(|cause| search::detail(&cause));
    if let Some(reason) = reason.filter(|reason| !reason.starts_with(LIBRARY)) {
        return fault(format!("the NVIDIA driver's library cannot be loaded: {reason}"), "install the driver again");
    }
    let card = if has_nvidia_card() { ", though this machine has an NVIDIA card" } else { "" };
    absence(
        format!("the NVIDIA driver's library {LIBRARY} was not found{card}"),
        "to use a GPU, install NVIDIA's driver 525 or newer, and give a container the card (docker run --gpus all)",
    )
}

/// Whether the PCI bus has a display controller of NVIDIA's.
fn has_nvidia_card() -> bool {
    search::children(Path::new("/sys/bus/pci/devices"), "").iter().any(|device| {
        let starts = |file, start| fs::read_to_string(device.join(file)).is_ok_and(|text| text.starts_with(start));
        starts("vendor", "0x10de") && starts("class", "0x03")
    })
}

fn no_card() -> Obstacle {
    let cause = "the NVIDIA driver sees no card";
    match std::env::var("CUDA_VISIBLE_DEVICES") {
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
            "it is the toolkit's stub: take its folder off LD_LIBRARY_PATH, and install the real driver"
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
