use std::ffi::{OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::{self, Path, PathBuf};
use std::{io, ptr};

use ferrocaffe_engine::Result;
use libloading::Library;
use libloading::os::windows::{self, LOAD_WITH_ALTERED_SEARCH_PATH};
use windows_sys::Win32::Foundation::ERROR_MOD_NOT_FOUND;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT, GetModuleFileNameW,
    GetModuleHandleExW,
};

use super::{folder_in, folders_with};
use crate::libraries::CUDA_MAJORS;
use crate::libraries::search::{children, detail};

pub const DRIVER: &str = "nvcuda.dll";

pub const NCCL: Option<&str> = None;

pub const PREFIX: &str = "";

/// CUDA 13 has the second in its toolkit, and the third in its wheels.
pub const SUBFOLDERS: [&str; 3] = ["bin", r"bin\x64", r"bin\x86_64"];

pub fn suffix(major: usize) -> String {
    format!("64_{major}.dll")
}

pub fn nvrtc_name(major: usize) -> String {
    format!("nvrtc64_{major}0_0.dll")
}

pub fn start_of_nvrtc_builtins(major: usize) -> String {
    format!("nvrtc-builtins64_{major}")
}

/// The toolkit has no stub that could hide the driver.
pub fn driver_folders() -> Vec<PathBuf> {
    Vec::new()
}

pub fn site_packages() -> Vec<PathBuf> {
    let prefixes = [folder_in("VIRTUAL_ENV"), folder_in("CONDA_PREFIX")].into_iter().flatten();
    let libs = prefixes.chain(folders_with("python.exe")).map(|prefix| prefix.join("Lib"));
    let users = folder_in("APPDATA").into_iter().flat_map(|data| children(&data.join("Python"), "Python3"));
    libs.chain(users).map(|lib| lib.join("site-packages")).collect()
}

pub fn toolkits() -> Vec<Vec<PathBuf>> {
    let conda = folder_in("CONDA_PREFIX").map(|prefix| prefix.join("Library"));
    let roots = [conda, folder_in("CUDA_HOME"), folder_in("CUDA_PATH")].into_iter().flatten();
    let mut toolkits: Vec<Vec<PathBuf>> = roots.map(|root| SUBFOLDERS.map(|bin| root.join(bin)).into()).collect();
    // cuDNN's installer makes `v9.8\bin\12.8`, with a folder for each CUDA generation. It belongs to the toolkit
    // that has that generation's cuBLASLt.
    let cudnn = folder_in("ProgramFiles").map(|programs| programs.join(r"NVIDIA\CUDNN"));
    let versions = cudnn.map(|cudnn| children(&cudnn, "v9.")).unwrap_or_default();
    for toolkit in &mut toolkits {
        let has = |major: &usize| toolkit.iter().any(|bin| bin.join(crate::libraries::cublas_name(*major)).is_file());
        let Some(major) = CUDA_MAJORS.into_iter().find(has) else { continue };
        let folders = versions.iter().flat_map(|version| children(&version.join("bin"), &format!("{major}.")));
        toolkit.extend(folders.flat_map(|folder| [folder.join("x64"), folder]));
    }
    toolkits
}

/// # Safety
/// The library's initialisers run.
pub unsafe fn open(path: &Path) -> Result<Library, libloading::Error> {
    // With this flag, what it imports is found beside it. That needs a full path, with backslashes.
    let full = path::absolute(path).unwrap_or_else(|_| path.to_owned());
    // SAFETY: by the caller.
    unsafe { windows::Library::load_with_flags(&full, LOAD_WITH_ALTERED_SEARCH_PATH) }.map(Library::from)
}

pub fn already_loaded(name: &str) -> Option<Library> {
    windows::Library::open_already_loaded(name).ok().map(Library::from)
}

/// The loader says the same if it lacks a library that this one needs.
pub fn is_absent(_name: &str, cause: &libloading::Error) -> bool {
    detail(cause) == io::Error::from_raw_os_error(ERROR_MOD_NOT_FOUND as i32).to_string()
}

pub fn file_at(address: *const c_void) -> Option<PathBuf> {
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    let (mut module, mut name) = (ptr::null_mut(), vec![0; 1 << 15]);
    // SAFETY: the address is only looked up, and the name has the length that is given.
    let length = unsafe {
        let is_known = GetModuleHandleExW(flags, address.cast(), &raw mut module) != 0;
        is_known.then(|| GetModuleFileNameW(module, name.as_mut_ptr(), name.len() as u32))?
    };
    (length > 0).then(|| OsString::from_wide(&name[..length as usize]).into())
}

/// None is of interest: a library that is loaded answers to the only name that it has.
pub fn mapped_files() -> Vec<PathBuf> {
    Vec::new()
}

/// It is not looked for: Windows installs a driver for any card.
pub fn has_nvidia_card() -> bool {
    false
}

/// The loader itself refuses a file that is cut short.
pub fn check_whole(_: &Path) -> Result<()> {
    Ok(())
}
