//! Where the operating systems differ: names, devices, locks and limits.

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;

#[cfg(unix)]
mod unix {
    use std::ffi::OsStr;
    use std::fs::{self, File, TryLockError};
    use std::io;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::FileTypeExt;
    use std::path::{Path, PathBuf};

    pub fn path_from(bytes: &[u8]) -> PathBuf {
        OsStr::from_bytes(bytes).into()
    }

    /// Opens a file to read it. `None` for a device, which may never end.
    pub fn open_file(path: &Path) -> io::Result<Option<File>> {
        let file = File::open(path)?;
        Ok((!file.metadata()?.file_type().is_char_device()).then_some(file))
    }

    /// Whether it is a pipe or a device.
    pub fn is_stream(path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
    }

    /// Takes a lock that hinders nothing but [`File::try_lock_shared`] and its like.
    pub fn try_lock(file: &File) -> Result<(), TryLockError> {
        file.try_lock()
    }

    pub fn unlock(file: &File) {
        let _ = file.unlock();
    }

    /// Renames a file over another, and makes the new name durable where directories can be synced.
    pub fn replace(from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)?;
        let _ = to.parent().map(|directory| File::open(directory)?.sync_all());
        Ok(())
    }
}

#[cfg(windows)]
mod windows {
    use std::fs::{self, File, TryLockError};
    use std::os::windows::io::AsRawHandle;
    use std::path::{self, Component, Path, PathBuf, Prefix};
    use std::time::{Duration, Instant};
    use std::{io, thread};

    use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_LOCK_VIOLATION, ERROR_SHARING_VIOLATION};
    use windows_sys::Win32::Storage::FileSystem::{FILE_TYPE_CHAR, GetFileType, LockFile, UnlockFile};

    /// Locks here keep readers out, so ours is on a byte beyond any file's end: the upper half of its offset.
    const FAR_BYTE: u32 = 1 << 30;

    /// Virus scanners, indexers and viewers open a file for a moment, and until they close it nothing can replace it.
    const PATIENCE: Duration = Duration::from_secs(5);

    fn has_code(error: &io::Error, code: u32) -> bool {
        error.raw_os_error() == Some(code as i32)
    }

    pub fn path_from(bytes: &[u8]) -> PathBuf {
        crate::encoding::string(bytes).into()
    }

    pub fn open_file(path: &Path) -> io::Result<Option<File>> {
        // Of a folder the system says only that access is denied.
        let name_cause = |cause| if path.is_dir() { io::ErrorKind::IsADirectory.into() } else { cause };
        let file = File::open(path).map_err(name_cause)?;
        // SAFETY: the handle is open.
        Ok((unsafe { GetFileType(file.as_raw_handle()) } != FILE_TYPE_CHAR).then_some(file))
    }

    /// In full, `NUL` is `\\.\NUL` and a pipe is `\\.\pipe\NAME`; but `\\.\C:` starts the names of files.
    pub fn is_stream(path: &Path) -> bool {
        let Ok(path) = path::absolute(path) else { return false };
        let Some(Component::Prefix(prefix)) = path.components().next() else { return false };
        matches!(prefix.kind(), Prefix::DeviceNS(name) if !name.as_encoded_bytes().ends_with(b":"))
    }

    pub fn try_lock(file: &File) -> Result<(), TryLockError> {
        // SAFETY: the handle is open.
        if unsafe { LockFile(file.as_raw_handle(), 0, FAR_BYTE, 1, 0) } != 0 {
            return Ok(());
        }
        let error = io::Error::last_os_error();
        Err(if has_code(&error, ERROR_LOCK_VIOLATION) { TryLockError::WouldBlock } else { TryLockError::Error(error) })
    }

    pub fn unlock(file: &File) {
        // SAFETY: the handle is open.
        unsafe { UnlockFile(file.as_raw_handle(), 0, FAR_BYTE, 1, 0) };
    }

    pub fn replace(from: &Path, to: &Path) -> io::Result<()> {
        let start = Instant::now();
        loop {
            match fs::rename(from, to) {
                Err(error) if has_code(&error, ERROR_ACCESS_DENIED) || has_code(&error, ERROR_SHARING_VIOLATION) => {
                    if start.elapsed() > PATIENCE {
                        let cause = format!("{error}; it is read-only, or another program has it open");
                        return Err(io::Error::new(error.kind(), cause));
                    }
                    thread::sleep(Duration::from_millis(10));
                }
                outcome => return outcome,
            }
        }
    }
}

/// What the process may still map, if it has a limit. A trial allocation would take that room from other threads.
#[cfg(target_os = "linux")]
pub fn spare_bytes() -> Option<usize> {
    use std::io::Read;

    let spare = |(resource, column)| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: the pointer is to a live value of the right type.
        unsafe { libc::getrlimit(resource, &raw mut limit) };
        if limit.rlim_cur == libc::RLIM_INFINITY {
            return None;
        }
        let mut line = [0; 256];
        let length = std::fs::File::open("/proc/self/statm").ok()?.read(&mut line).ok()?;
        let pages: usize = str::from_utf8(&line[..length]).ok()?.split(' ').nth(column)?.parse().ok()?;
        // SAFETY: it only reads a constant of the system.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        Some(usize::try_from(limit.rlim_cur).ok()?.saturating_sub(pages * page))
    };
    [(libc::RLIMIT_AS, 0), (libc::RLIMIT_DATA, 5)].into_iter().filter_map(spare).min()
}

#[cfg(not(target_os = "linux"))]
pub fn spare_bytes() -> Option<usize> {
    None
}
