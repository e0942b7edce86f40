//! Where the operating systems differ: how processes share a database.

#[cfg(target_os = "linux")]
mod linux;

#[cfg(target_os = "linux")]
pub use linux::*;
pub use locks::*;

#[derive(Clone, Copy)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub enum Lock {
    None,
    Shared,
    Exclusive,
}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod locks {
    use std::fs::File;
    use std::mem;
    use std::os::fd::AsRawFd;

    use super::Lock;

    /// Sets the lock on one byte. It belongs to the open file, and conflicts with those that C libraries take with
    /// `fcntl`.
    pub fn try_lock(file: &File, byte: u32, lock: Lock) -> bool {
        control_lock(file, libc::F_OFD_SETLK, byte, lock).is_some()
    }

    /// Whether another open file has an exclusive lock on the first byte. It takes none itself.
    pub fn is_locked(file: &File) -> bool {
        control_lock(file, libc::F_OFD_GETLK, 0, Lock::Shared).is_some_and(|other| other.l_type != libc::F_UNLCK as _)
    }

    fn control_lock(file: &File, command: libc::c_int, byte: u32, lock: Lock) -> Option<libc::flock> {
        let kind = match lock {
            Lock::None => libc::F_UNLCK,
            Lock::Shared => libc::F_RDLCK,
            Lock::Exclusive => libc::F_WRLCK,
        };
        // SAFETY: all zeros are a valid range, and the pointer is to a local.
        unsafe {
            let mut range = libc::flock { l_type: kind as _, l_start: byte.into(), l_len: 1, ..mem::zeroed() };
            (libc::fcntl(file.as_raw_fd(), command, &raw mut range) == 0).then_some(range)
        }
    }
}

/// On macOS and Windows all kinds of locks conflict. Those of the libraries are enough, and ours would hinder them.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod locks {
    use std::fs::{File, TryLockError};

    pub fn try_lock(_: &File, _byte: u32, _: super::Lock) -> bool {
        false
    }

    pub fn is_locked(file: &File) -> bool {
        let outcome = file.try_lock_shared();
        let _ = file.unlock();
        matches!(outcome, Err(TryLockError::WouldBlock))
    }
}
