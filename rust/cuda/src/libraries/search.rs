//! Finds a shared library: in the user's folders, NVIDIA's pip wheels, conda, the toolkit, and then the system's.

use std::env;
use std::path::{Path, PathBuf};

use ferrocaffe_engine::{Result, error, settings};
use libloading::Library;

/// A library that stays loaded until the process ends.
pub(crate) struct Loaded {
    library: &'static Library,
    /// Its full path, or its bare name if the system's loader found it.
    pub path: PathBuf,
}

impl Loaded {
    /// # Safety
    /// `T` must be the function's type.
    pub unsafe fn function<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.library.get::<T>(name) };
        symbol
            .map(|symbol| *symbol)
            .map_err(|_| error!(Device, "{} has no function {name}; it is too old", self.path.display()))
    }
}

/// Loads the first library of this file name. `companions` are the starts of the names of files beside it that it
/// opens by name later; loading them now keeps other versions out, and turns their absence into an error.
pub(crate) fn load(name: &str, companions: &[&str], remedy: &str) -> Result<Loaded> {
    let folders = folders();
    let Some(folder) = folders.iter().find(|folder| folder.join(name).is_file()) else {
        return open(Path::new(name)).map_err(|_| {
            error!(
                Device,
                "{name} was not found in FERROCAFFE_CUDA_PATH, NVIDIA's pip wheels, conda, the CUDA toolkit or the \
                 system's library path; {remedy}"
            )
        });
    };
    for companion in companions {
        children(folder, companion).first().map(|path| open(path)).transpose()?;
    }
    open(&folder.join(name))
}

pub(crate) fn open(path: &Path) -> Result<Loaded> {
    // SAFETY: NVIDIA's libraries have well-behaved initialisers, and are never unloaded.
    let library = unsafe { Library::new(path) }.map_err(|cause| {
        let detail = std::error::Error::source(&cause).map_or_else(|| cause.to_string(), ToString::to_string);
        error!(Device, "{} cannot be loaded: {detail}", path.display())
    })?;
    Ok(Loaded { library: Box::leak(Box::new(library)), path: path.to_owned() })
}

fn folders() -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).map(PathBuf::from);
    let mut folders = Vec::new();
    for root in settings::cuda_path() {
        folders.extend([root.clone(), root.join("lib"), root.join("lib64")]);
        folders.extend(wheel_folders(&root));
    }

    let path = env::var_os("PATH").unwrap_or_default();
    let pythons = env::split_paths(&path).filter(|bin| bin.is_absolute() && bin.join("python3").exists());
    let prefixes =
        [variable("VIRTUAL_ENV"), variable("CONDA_PREFIX"), variable("HOME").map(|home| home.join(".local"))];
    for prefix in prefixes.into_iter().flatten().chain(pythons.filter_map(|bin| bin.parent().map(Path::to_owned))) {
        for python in children(&prefix.join("lib"), "python3") {
            folders
                .extend(["site-packages", "dist-packages"].iter().flat_map(|site| wheel_folders(&python.join(site))));
        }
    }

    folders.extend(variable("CONDA_PREFIX").map(|prefix| prefix.join("lib")));
    let toolkits = [variable("CUDA_HOME"), variable("CUDA_PATH"), Some("/usr/local/cuda".into())];
    folders.extend(toolkits.into_iter().flatten().map(|toolkit| toolkit.join("lib64")));
    folders
}

fn wheel_folders(site_packages: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    children(&site_packages.join("nvidia"), "").into_iter().map(|package| package.join("lib"))
}

/// The entries of a folder whose names start so, sorted.
fn children(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(start))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}
