//! Cached program binaries for a driver that may crash on them.
//!
//! While a driver reads a binary, a locked *marker* lies in the cache. One that nobody has locked was left by a process
//! that died there. A driver that crashes on one binary may crash on all, so it is then given none again, until it is
//! upgraded or the cache is cleared.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::cache::{Cache, digest};

/// The binaries of one device under one driver.
pub struct Binaries {
    cache: Cache,
    /// The device, and the versions of its driver.
    identity: String,
    has_crashed: bool,
}

impl Binaries {
    pub fn open(root: Option<PathBuf>, identity: String) -> Self {
        let mut binaries = Self { cache: Cache::new(root, "kernels"), identity, has_crashed: false };
        let (record, prefix) = (binaries.key("crashes on cached binaries"), binaries.marker_prefix());
        let entries = binaries.cache.folder().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
        let markers = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
        let abandoned = Vec::from_iter(markers.map(|entry| entry.path()).filter(|marker| is_abandoned(marker)));
        if !abandoned.is_empty() {
            binaries.cache.put(&record, &[]);
        }
        let is_recorded = binaries.cache.get(&record).is_some();
        for marker in abandoned.iter().filter(|_| is_recorded) {
            let _ = fs::remove_file(marker);
        }
        binaries.has_crashed = is_recorded || !abandoned.is_empty();
        binaries
    }

    /// Whether a process has died while this driver was reading a binary.
    pub fn has_crashed(&self) -> bool {
        self.has_crashed
    }

    /// What `load` makes of the binary for a source, unless there is none that is whole and may be tried.
    pub fn load<T>(&self, source: &str, load: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        let binary = (!self.has_crashed).then(|| self.cache.get(&self.key(source)))??;
        // Without a marker a crash would come again at every start.
        let _marker = Marker::create(self.cache.folder()?, &self.marker_prefix())?;
        load(&binary)
    }

    /// Keeps a source's binary, in place of any earlier one. `binary` is called only if it could be used.
    pub fn store(&self, source: &str, binary: impl FnOnce() -> Option<Vec<u8>>) {
        if !self.has_crashed
            && self.cache.folder().is_some()
            && let Some(binary) = binary()
        {
            self.cache.put(&self.key(source), &binary);
        }
    }

    fn key(&self, source: &str) -> String {
        format!("{}\n{source}", self.identity)
    }

    /// To the rest of the cache a marker is a draft.
    fn marker_prefix(&self) -> String {
        format!(".ferrocaffe-loading-{:016x}-", u64::from_le_bytes(digest(self.identity.as_bytes())))
    }
}

/// A marker has contents only while its process holds the lock, or after that process has died.
struct Marker {
    file: File,
    path: PathBuf,
}

impl Marker {
    fn create(folder: &Path, prefix: &str) -> Option<Self> {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let path = folder.join(format!("{prefix}{}-{serial}.tmp", std::process::id()));
        let mut marker = Self { file: File::create_new(&path).ok()?, path };
        // Where files have no locks, a start beside this one takes it for a crash, which costs only time.
        let _ = marker.file.lock();
        marker.file.write_all(b"loading").ok()?;
        Some(marker)
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        let _ = self.file.set_len(0);
        let _ = fs::remove_file(&self.path);
    }
}

fn is_abandoned(marker: &Path) -> bool {
    // Opening a pipe would wait for ever.
    let Some(Ok(file)) = marker.is_file().then(|| File::open(marker)) else { return false };
    let is_held = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    !is_held && file.metadata().is_ok_and(|metadata| metadata.len() > 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache;

    #[test]
    fn a_death_while_loading_ends_the_use_of_one_drivers_binaries_until_the_cache_is_cleared() {
        let root = tempfile::tempdir().unwrap();
        let open = |identity: &str| Binaries::open(Some(root.path().to_owned()), identity.to_owned());
        let read = |binaries: &Binaries| binaries.load("source", |binary| Some(binary.to_vec()));
        let store = |binaries: &Binaries| binaries.store("source", || Some(binaries.identity.clone().into()));
        ["old", "new"].into_iter().for_each(|identity| store(&open(identity)));

        let left_behind = open("old").load("source", |_| {
            assert!(!open("old").has_crashed(), "a start beside a load is no crash");
            let mut files = root.path().join("kernels").read_dir().unwrap().map(|entry| entry.unwrap().path());
            files.find(|path| path.extension().unwrap() == "tmp")
        });
        assert_eq!(read(&open("old")).unwrap(), b"old");
        fs::write(left_behind.unwrap(), "loading").unwrap();
        for _ in 0..2 {
            let binaries = open("old");
            store(&binaries);
            assert_eq!((binaries.has_crashed(), read(&binaries)), (true, None));
        }
        assert_eq!(read(&open("new")).unwrap(), b"new");

        cache::clear(root.path()).unwrap();
        store(&open("old"));
        assert_eq!(read(&open("old")).unwrap(), b"old");
    }
}
