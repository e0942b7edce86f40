//! Finds a shared library: in the user's folders, the class path, NVIDIA's pip wheels, conda, the toolkit, and then the
//! system's.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, iter};

use ferrocaffe_engine::{Error, Result, error, settings};
use libloading::Library;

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
    // SAFETY: the address is only looked up, and the loader's name lasts as long as the library.
    unsafe {
        let mut place: libc::Dl_info = std::mem::zeroed();
        let address = *library.get::<*const c_void>(function).ok()?;
        let is_known = libc::dladdr(address, &mut place) != 0 && !place.dli_fname.is_null();
        is_known.then(|| OsStr::from_bytes(CStr::from_ptr(place.dli_fname).to_bytes()).into())
    }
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
        // The loader names the file that it lacks, which may instead be one that this library needs.
        Err(cause) if !detail(&cause).starts_with(&format!("{name}: ")) => Err(unloadable(Path::new(name), &cause)),
        Err(_) => Err(error!(
            Device,
            "{name} was not found in FERROCAFFE_CUDA_PATH, the class path, NVIDIA's pip wheels, conda, the CUDA \
             toolkit or the system's library path"
        )),
    }
}

pub(crate) fn open(path: &Path) -> Result<Loaded> {
    check_whole(path)?;
    // SAFETY: NVIDIA's libraries have well-behaved initialisers, and are never unloaded.
    let library = unsafe { Library::new(path) }.map_err(|cause| unloadable(path, &cause))?;
    Ok(Loaded::keep(library, path))
}

/// The loader maps a file that an interrupted download cut short, and the process dies on touching the missing part.
/// An ELF file's header says where its last table ends.
fn check_whole(path: &Path) -> Result<()> {
    use std::os::unix::fs::FileExt;
    let sizes = || {
        let (file, mut header) = (std::fs::File::open(path).ok()?, [0; 64]);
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

/// The loader's own words.
pub(crate) fn detail(cause: &libloading::Error) -> String {
    std::error::Error::source(cause).map_or_else(|| cause.to_string(), ToString::to_string)
}

fn unloadable(path: &Path, cause: &libloading::Error) -> Error {
    error!(Device, "{} cannot be loaded: {}", path.display(), detail(cause))
}

/// The folders to search, in order, grouped by what was installed together.
pub(crate) fn installations() -> impl Iterator<Item = Vec<PathBuf>> {
    let named = settings::folders(super::PATH_SETTING).into_iter().map(|root| {
        [root.clone(), root.join("lib"), root.join("lib64")].into_iter().chain(wheel_folders(&root)).collect()
    });
    // The class path's libraries are unpacked only if the search comes this far.
    named.chain(iter::once_with(settings::bundled_libraries)).chain(iter::once_with(usual_places).flatten())
}

fn usual_places() -> Vec<Vec<PathBuf>> {
    let variable = |name: &str| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let mut places = Vec::new();
    let path = env::var_os("PATH").unwrap_or_default();
    let pythons = env::split_paths(&path).filter(|bin| bin.is_absolute() && bin.join("python3").exists());
    let prefixes =
        [variable("VIRTUAL_ENV"), variable("CONDA_PREFIX"), variable("HOME").map(|home| home.join(".local"))];
    // Debian's pip installs under `local`.
    let prefixes = prefixes.into_iter().flatten().chain(pythons.filter_map(|bin| bin.parent().map(Path::to_owned)));
    for lib in prefixes.flat_map(|prefix| ["lib", "local/lib"].map(|lib| prefix.join(lib))) {
        for python in children(&lib, "python3") {
            places.extend(["site-packages", "dist-packages"].map(|site| wheel_folders(&python.join(site)).collect()));
        }
    }

    places.extend(variable("CONDA_PREFIX").map(|prefix| vec![prefix.join("lib")]));
    let toolkits = [variable("CUDA_HOME"), variable("CUDA_PATH"), Some("/usr/local/cuda".into())];
    places.extend(toolkits.into_iter().flatten().map(|toolkit| vec![toolkit.join("lib64")]));
    places
}

fn wheel_folders(site_packages: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    children(&site_packages.join("nvidia"), "").into_iter().map(|package| package.join("lib"))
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
