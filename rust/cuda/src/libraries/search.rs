//! Finds a shared library: in the user's folders, the class path, NVIDIA's pip wheels, conda, the toolkit, and then the
//! system's.

use std::ffi::c_void;
use std::iter;
use std::path::{Path, PathBuf};

use ferrocaffe_engine::{Error, Result, error, settings};
use libloading::Library;

use crate::platform;

/// A library that stays loaded until the process ends.
pub(crate) struct Loaded {
    library: &'static Library,
    /// Its full path, or its bare name if the system's loader found it.
    pub path: PathBuf,
}

impl Loaded {
    pub fn keep(library: Library, path: &Path) -> Self {
        Self { library: Box::leak(Box::new(library)), path: path.to_owned() }
    }

    /// # Safety
    /// `T` must be the function's type.
    pub unsafe fn function<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.library.get::<T>(name) };
        symbol
            .map(|symbol| *symbol)
            .map_err(|_| error!(Device, "{} has no function {name}; it is too old", self.path.display()))
    }

    /// Its full path, wherever it was found. The loader tells that only of an address, such as one of its functions'.
    pub fn file(&self, function: &str) -> PathBuf {
        file_of(self.library, function).unwrap_or_else(|| self.path.clone())
    }
}

/// The file that gave a library this function.
pub(crate) fn file_of(library: &Library, function: &str) -> Option<PathBuf> {
    // SAFETY: the address is only looked up.
    platform::file_at(*unsafe { library.get::<*const c_void>(function) }.ok()?)
}

/// Loads the first library of this file name. `companions` are the starts of the names of files beside it that it
/// opens by name later; loading them now keeps other versions out.
pub(crate) fn load(name: &str, companions: &[&str]) -> Result<Loaded> {
    let Some(folder) = installations().flatten().find(|folder| folder.join(name).is_file()) else {
        return from_system(name);
    };
    for companion in companions {
        children(&folder, companion).first().map(|path| open(path)).transpose()?;
    }
    open(&folder.join(name))
}

/// Leaves the search to the system's loader, as the last resort.
pub(crate) fn from_system(name: &str) -> Result<Loaded> {
    // SAFETY: as in `open`.
    match unsafe { Library::new(name) } {
        Ok(library) => Ok(Loaded::keep(library, name.as_ref())),
        Err(cause) if !platform::is_absent(name, &cause) => Err(unloadable(Path::new(name), &cause)),
        Err(_) => Err(error!(
            Device,
            "{name} was not found in FERROCAFFE_CUDA_PATH, the class path, NVIDIA's pip wheels, conda, the CUDA \
             toolkit or the system's library path"
        )),
    }
}

pub(crate) fn open(path: &Path) -> Result<Loaded> {
    platform::check_whole(path)?;
    // SAFETY: NVIDIA's libraries have well-behaved initialisers, and are never unloaded.
    let library = unsafe { platform::open(path) }.map_err(|cause| unloadable(path, &cause))?;
    Ok(Loaded::keep(library, path))
}

/// The loader's own words.
pub(crate) fn detail(cause: &libloading::Error) -> String {
    std::error::Error::source(cause).map_or_else(|| cause.to_string(), ToString::to_string)
}

fn unloadable(path: &Path, cause: &libloading::Error) -> Error {
    error!(Device, "{} cannot be loaded: {}", path.display(), detail(cause))
}

/// The folders to search, in order, grouped by what was installed together.
pub(crate) fn installations() -> impl Iterator<Item = Vec<PathBuf>> {
    let named = settings::folders(super::PATH_SETTING)
        .into_iter()
        .map(|root| iter::once(root.clone()).chain(subfolders(&root)).chain(wheel_folders(&root)).collect());
    // The class path's libraries are unpacked only if the search comes this far.
    let bundled = || {
        let with_wheels = |root: PathBuf| iter::once(root.clone()).chain(wheel_folders(&root));
        settings::bundled_libraries().into_iter().flat_map(with_wheels).collect()
    };
    named.chain(iter::once_with(bundled)).chain(iter::once_with(usual_places).flatten())
}

fn usual_places() -> Vec<Vec<PathBuf>> {
    let wheels = platform::site_packages().into_iter().map(|site| wheel_folders(&site).collect());
    wheels.chain(platform::toolkits()).collect()
}

fn subfolders(root: &Path) -> Vec<PathBuf> {
    platform::SUBFOLDERS.map(|subfolder| root.join(subfolder)).into()
}

fn wheel_folders(site_packages: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    children(&site_packages.join("nvidia"), "").into_iter().flat_map(|package| subfolders(&package))
}

/// The entries of a folder whose names start so, sorted.
pub(crate) fn children(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(start))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}
