//! Where the operating systems differ: what NVIDIA's libraries are called, where they are installed, and the loader.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

use std::env;
use std::path::PathBuf;

#[cfg(unix)]
pub use linux::*;
#[cfg(windows)]
pub use windows::*;

fn folder_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// The folders on the `PATH` that have this program.
fn folders_with(program: &str) -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).filter(|folder| folder.is_absolute() && folder.join(program).exists()).collect()
}
