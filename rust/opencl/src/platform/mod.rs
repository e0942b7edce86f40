//! Where each operating system has its OpenCL library, and what a driver must not do to the process there.

#[cfg(unix)]
mod signals;

#[cfg(unix)]
pub use signals::SignalGuard;

/// Windows has no signals to guard.
#[cfg(not(unix))]
pub struct SignalGuard(());

#[cfg(not(unix))]
impl SignalGuard {
    pub fn new() -> Self {
        Self(())
    }

    pub fn restore(&self) {}
}

/// The names for the system's loader, the preferred first.
pub const NAMES: &[&str] = if cfg!(windows) {
    &["OpenCL.dll"]
} else if cfg!(target_os = "macos") {
    &["/System/Library/Frameworks/OpenCL.framework/OpenCL"]
} else if cfg!(target_os = "android") {
    // Android has no loader of drivers. Arm's and Imagination's keep OpenCL in libraries of other names.
    &["libOpenCL.so", "libGLES_mali.so", "libmali.so", "libPVROCL.so"]
} else {
    &["libOpenCL.so.1", "libOpenCL.so"]
};

/// Where to look for those that the loader does not find.
pub const FOLDERS: &[&str] = if cfg!(target_os = "android") {
    &["/vendor/lib64", "/vendor/lib64/egl", "/system/vendor/lib64", "/system/vendor/lib64/egl", "/system/lib64"]
} else if cfg!(target_os = "linux") {
    &["/opt/rocm/lib", "/usr/local/cuda/lib64"]
} else {
    &[]
};

/// What gives a GPU to a process that finds none.
pub const REMEDY: &str = if cfg!(target_os = "android") {
    "use the CPU: not every phone's maker lets apps use OpenCL"
} else if cfg!(target_os = "linux") {
    "install the GPU's OpenCL driver and a loader (Debian: intel-opencl-icd or mesa-opencl-icd), and check with clinfo"
} else {
    "install the newest driver from the GPU's maker"
};
