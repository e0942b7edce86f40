//! cuDNN is several files that open each other by name, so that the system may hand one of them another version's.
//! Here they all come from one folder.

use std::fs;
use std::path::{Path, PathBuf};

use ferrocaffe_engine::{Result, ensure, error};

use super::CUDA_MAJORS;
use super::search::{self, Loaded};
use crate::platform;

const MAJOR: usize = 9;

const FRONT: &str = "cudnn";

/// What the graph API cannot do without; cuDNN aborts the process if some are missing. The others need the first.
const MEMBERS: [&str; 4] =
    ["cudnn_graph", "cudnn_engines_precompiled", "cudnn_engines_runtime_compiled", "cudnn_heuristic"];

/// A function of the front library and of the first member.
const VERSION_FUNCTION: &str = "cudnnGetVersion";

fn file_name(library: &str) -> String {
    format!("{}{library}{}", platform::PREFIX, platform::suffix(MAJOR))
}

/// Loads a whole family, and returns its front library.
pub(super) fn load(driver_major: usize) -> Result<Loaded> {
    let folder = already_loaded().map_or_else(|| choose(driver_major), Ok)?;
    check_complete(&folder)?;
    // Later versions have further engines.
    let is_soname = |path: &PathBuf| path.as_os_str().as_encoded_bytes().ends_with(platform::suffix(MAJOR).as_bytes());
    let engines =
        search::children(&folder, &format!("{}cudnn_engines_", platform::PREFIX)).into_iter().filter(is_soname);
    for member in MEMBERS.iter().map(|member| folder.join(file_name(member))).chain(engines) {
        search::open(&member)?;
    }
    search::open(&folder.join(file_name(FRONT)))
}

fn folder_of(file: PathBuf) -> Option<PathBuf> {
    file.parent().map(Path::to_owned)
}

/// A family that other code in this process has loaded answers to the names, and leaves no choice.
fn already_loaded() -> Option<PathBuf> {
    folder_of(search::file_of(&platform::already_loaded(&file_name(MEMBERS[0]))?, VERSION_FUNCTION)?)
}

/// The first family that is complete and may suit the driver; or else the first, whose fault will then be named.
fn choose(driver_major: usize) -> Result<PathBuf> {
    let mut passed_over = None;
    for installation in search::installations() {
        for folder in installation.iter().filter(|folder| folder.join(file_name(FRONT)).is_file()) {
            if check_complete(folder).is_ok() && !looks_too_new(&installation, driver_major) {
                return Ok(folder.clone());
            }
            log::debug!("The cuDNN in {} is incomplete, or too new for the driver", folder.display());
            passed_over.get_or_insert_with(|| folder.clone());
        }
    }
    let system =
        search::from_system(&file_name(FRONT)).map(|front| folder_of(front.file(VERSION_FUNCTION)).unwrap_or_default());
    system.or_else(|absent| passed_over.ok_or(absent))
}

fn check_complete(folder: &Path) -> Result<()> {
    match MEMBERS.map(file_name).iter().find(|member| !folder.join(member).is_file()) {
        Some(member) => Err(error!(Device, "the cuDNN in {} is incomplete: it lacks {member}", folder.display())),
        None => Ok(()),
    }
}

/// Only a loaded cuDNN tells its CUDA generation, and it cannot be unloaded. The cuBLASLt that came with it has the
/// generation in its name.
fn looks_too_new(installation: &[PathBuf], driver_major: usize) -> bool {
    let has = |major: &usize| installation.iter().any(|folder| folder.join(super::cublas_name(*major)).is_file());
    CUDA_MAJORS.into_iter().filter(has).min().is_some_and(|oldest| oldest > driver_major)
}

/// Fails if cuDNN has since opened a file of another build. It asks for its members under their full versions first,
/// which may lead to a build of that version for another CUDA.
pub(crate) fn check_unmixed(front: &Path) -> Result<()> {
    let members = MEMBERS.map(file_name);
    let size = |path: &Path| fs::metadata(path).map(|metadata| metadata.len()).ok();
    for mapped in &platform::mapped_files() {
        let name = mapped.file_name().unwrap_or_default().to_string_lossy();
        let Some(member) = members.iter().find(|&member| name.starts_with(member)) else { continue };
        let ours = front.with_file_name(member);
        ensure!(
            size(mapped).zip(size(&ours)).is_none_or(|(mapped, ours)| mapped == ours),
            Device,
            "two builds of cuDNN are mixed: {} and {}; name the folder of the first in FERROCAFFE_CUDA_PATH, or take \
             it off the system's library path",
            mapped.display(),
            ours.display()
        );
    }
    Ok(())
}
