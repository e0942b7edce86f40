//! What LMDB's table of readers needs of Linux.

use std::fs::File;
use std::mem::{self, MaybeUninit};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};
use std::{io, ptr};

pub fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Whether all who map the file see the same memory, unlike on a file system that several hosts share.
pub fn is_local(file: &File) -> bool {
    const NETWORKED: [(&str, u32); 11] = [
        ("9P", 0x0102_1997),
        ("AFS", 0x5346_414f),
        ("BeeGFS", 0x1983_0326),
        ("Ceph", 0x00c3_6400),
        ("CIFS", 0xff53_4d42),
        ("FUSE", 0x6573_5546),
        ("GPFS", 0x4750_4653),
        ("Lustre", 0x0bd0_0bd0),
        ("NFS", 0x6969),
        ("SMB", 0x517b),
        ("SMB2", 0xfe53_4d42),
    ];
    // SAFETY: all zeros are a valid answer, and the pointer is to a local.
    unsafe {
        let mut system: libc::statfs = mem::zeroed();
        libc::fstatfs(file.as_raw_fd(), &mut system) == 0
            && NETWORKED.iter().all(|&(_, kind)| kind != system.f_type as u32)
    }
}

/// A mutex in a file, which outlives the death of its owner.
pub type SharedMutex = libc::pthread_mutex_t;

/// The bytes of one that is unlocked.
pub fn new_shared_mutex() -> Option<[u8; size_of::<SharedMutex>()]> {
    let (mut attributes, mut mutex) = (MaybeUninit::uninit(), MaybeUninit::<SharedMutex>::zeroed());
    // SAFETY: the pointers are to locals, each initialised before it is used. Such a mutex holds no address.
    unsafe {
        let is_made = libc::pthread_mutexattr_init(attributes.as_mut_ptr()) == 0
            && libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED) == 0
            && libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST) == 0
            && libc::pthread_mutex_init(mutex.as_mut_ptr(), attributes.as_ptr()) == 0;
        is_made.then(|| mutex.as_ptr().cast::<[u8; _]>().read())
    }
}

/// Does the work while it has the mutex at this aligned offset. `None` if that cannot be had in time.
pub fn with_shared_mutex<T>(file: &File, offset: usize, patience: Duration, work: impl FnOnce() -> T) -> Option<T> {
    let length = offset + size_of::<SharedMutex>();
    file.metadata().ok().filter(|metadata| metadata.len() >= length as u64)?;
    let deadline = (SystemTime::now() + patience).duration_since(SystemTime::UNIX_EPOCH).ok()?;
    let deadline = libc::timespec { tv_sec: deadline.as_secs() as _, tv_nsec: deadline.subsec_nanos().into() };
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the mutex lies within the file and the map, and is unlocked before that ends.
    unsafe {
        let map = libc::mmap(ptr::null_mut(), length, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
        let mutex = (map != libc::MAP_FAILED).then(|| map.byte_add(offset).cast())?;
        let status = libc::pthread_mutex_timedlock(mutex, &deadline);
        if status == libc::EOWNERDEAD {
            libc::pthread_mutex_consistent(mutex);
        }
        let outcome = matches!(status, 0 | libc::EOWNERDEAD).then(work);
        if outcome.is_some() {
            libc::pthread_mutex_unlock(mutex);
        }
        libc::munmap(map, length);
        outcome
    }
}
