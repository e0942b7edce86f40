use std::env;
use std::ffi::{CStr, OsStr, c_void};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ferrocaffe_engine::{Result, error};
use libloading::Library;
use libloading::os::unix::{self, RTLD_LAZY};

use super::{folder_in, folders_with};
use crate::libraries::search::{children, detail};

/// The name that every driver has, and by which NVIDIA's libraries ask for it.
pub const DRIVER: &str = "libcuda.so.1";

pub const NCCL: Option<&str> = Some("libnccl.so.2");

/// A library's file is called this, its name, and its [`suffix`].
pub const PREFIX: &str = "lib";

/// Where an installation or a wheel has its libraries.
pub const SUBFOLDERS: [&str; 2] = ["lib", "lib64"];

pub fn suffix(major: usize) -> String {
    format!(".so.{major}")
}

pub fn nvrtc_name(major: usize) -> String {
    format!("libnvrtc.so.{major}")
}

/// The minor version follows.
pub fn start_of_nvrtc_builtins(major: usize) -> String {
    format!("libnvrtc-builtins.so.{major}.")
}

/// The loader's own folders, and those where distributions, container runtimes and WSL put the driver.
pub fn driver_folders() -> Vec<PathBuf> {
    let usual = [
        "/usr/lib/x86_64-linux-gnu",
        "/usr/lib/aarch64-linux-gnu",
        "/usr/lib64",
        "/usr/lib",
        "/usr/local/nvidia/lib64",
        "/usr/lib/wsl/lib",
    ];
    env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap_or_default()).chain(usual.map(PathBuf::from)).collect()
}

/// Where pip installs.
pub fn site_packages() -> Vec<PathBuf> {
    let user = folder_in("HOME").map(|home| home.join(".local"));
    let pythons = folders_with("python3").into_iter().filter_map(|bin| bin.parent().map(Path::to_owned));
    let prefixes = [folder_in("VIRTUAL_ENV"), folder_in("CONDA_PREFIX"), user].into_iter().flatten().chain(pythons);
    // Debian's pip installs under `local`.
    let libs = prefixes.flat_map(|prefix| ["lib", "local/lib"].map(|lib| prefix.join(lib)));
    let versions = libs.flat_map(|lib| children(&lib, "python3"));
    versions.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site))).collect()
}

/// The folders of conda and of the toolkits, grouped by what was installed together.
pub fn toolkits() -> Vec<Vec<PathBuf>> {
    let toolkits = [folder_in("CUDA_HOME"), folder_in("CUDA_PATH"), Some("/usr/local/cuda".into())];
    let toolkits = toolkits.into_iter().flatten().map(|toolkit| toolkit.join("lib64"));
    let conda = folder_in("CONDA_PREFIX").map(|prefix| prefix.join("lib"));
    conda.into_iter().chain(toolkits).map(|folder| vec![folder]).collect()
}

/// # Safety
/// The library's initialisers run.
pub unsafe fn open(path: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: by the caller.
    unsafe { Library::new(path) }
}

/// The library of this name, if the process has it already.
pub fn already_loaded(name: &str) -> Option<Library> {
    // SAFETY: with this flag nothing is loaded.
    unsafe { unix::Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok().map(Library::from)
}

/// The loader names the file that it lacks, which may instead be one that this library needs.
pub fn is_absent(name: &str, cause: &libloading::Error) -> bool {
    detail(cause).starts_with(&format!("{name}: "))
}

/// The file of the library that holds an address.
pub fn file_at(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: the address is only looked up, and the loader's name lasts as long as the library.
    unsafe {
        let mut place: libc::Dl_info = std::mem::zeroed();
        let is_known = libc::dladdr(address, &mut place) != 0 && !place.dli_fname.is_null();
        is_known.then(|| OsStr::from_bytes(CStr::from_ptr(place.dli_fname).to_bytes()).into())
    }
}

/// The files that this process has mapped, which may be several builds of one library.
pub fn mapped_files() -> Vec<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    maps.lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect()
}

/// Whether the PCI bus has a display controller of NVIDIA's.
pub fn has_nvidia_card() -> bool {
    children(Path::new("/sys/bus/pci/devices"), "").iter().any(|device| {
        let starts = |file, start| fs::read_to_string(device.join(file)).is_ok_and(|text| text.starts_with(start));
        starts("vendor", "0x10de") && starts("class", "0x03")
    })
}

/// The loader maps a file that an interrupted download cut short, and the process dies on touching the missing part.
/// An ELF file's header says where its last table ends.
pub fn check_whole(path: &Path) -> Result<()> {
    let sizes = || {
        let (file, mut header) = (File::open(path).ok()?, [0; 64]);
        file.read_exact_at(&mut header, 0).ok().filter(|()| header.starts_with(b"\x7fELF\x02\x01"))?;
        let field = |bytes: &[u8]| bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
        let (start, entry_size, entries) = (field(&header[40..48]), field(&header[58..60]), field(&header[60..62]));
        Some((file.metadata().ok()?.len(), start.saturating_add(entry_size * entries)))
    };
    match sizes() {
        Some((has, needs)) if has < needs => {
            Err(error!(Device, "{} is cut short: it has {has} of {needs} bytes", path.display()))
        }
        _ => Ok(()),
    }
}
