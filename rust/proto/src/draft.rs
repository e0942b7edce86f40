//! The temporary file behind an atomic write, and the removal of those that killed processes left.
//!
//! A writer locks its draft, and the system lifts the lock however the process ends. No name is used twice, so a name
//! that was found unlocked never comes to mean a live draft.

use std::collections::BTreeMap;
use std::fs::{self, DirEntry, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{MAIN_SEPARATOR_STR, Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::{encoding, platform};

const PREFIX: &str = ".ferrocaffe-";
const SUFFIX: &str = ".tmp";
/// Some network file systems keep each host's locks to itself, so another host's draft must also have rested so long.
const ABANDONED: Duration = Duration::from_secs(600);
/// A folder is searched again after so many times as long as its last search took.
const SEARCH_PAUSE: u32 = 100;

/// How the names of this host's drafts start.
static OWN_PREFIX: LazyLock<String> = LazyLock::new(|| {
    let host = hdf5_core::jenkins_lookup3(gethostname::gethostname().as_encoded_bytes());
    format!("{PREFIX}{host:08x}-")
});

/// A temporary file that is removed unless it is published.
pub struct Draft {
    pub file: File,
    path: PathBuf,
    target: PathBuf,
    is_published: bool,
}

impl Draft {
    pub fn beside(target: &Path) -> io::Result<Draft> {
        if target.to_str().is_some_and(encoding::has_raw_bytes) {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        // Through a symbolic link, the file that it points to is replaced.
        let target = fs::canonicalize(target).or_else(|_| std::path::absolute(target))?;
        if target.is_dir() || target.as_os_str().as_encoded_bytes().ends_with(MAIN_SEPARATOR_STR.as_bytes()) {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        if let Err(error) = fs::metadata(&target)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
        if let Some(folder) = target.parent() {
            remove_abandoned(folder);
        }
        loop {
            let random = RandomState::new().hash_one(std::process::id());
            let path = target.with_file_name(format!("{}{random:016x}{SUFFIX}", *OWN_PREFIX));
            let file = File::create_new(&path)?;
            let draft = Draft { file, path, target: target.clone(), is_published: false };
            // Until it is locked, a search may take it for abandoned. Where locks fail, they fail for searches too.
            if !matches!(platform::try_lock(&draft.file), Err(TryLockError::WouldBlock)) && draft.path.try_exists()? {
                return Ok(draft);
            }
        }
    }

    pub fn publish(mut self) -> io::Result<()> {
        if let Ok(old) = fs::metadata(&self.target) {
            // Some file systems have no permissions to keep.
            let _ = self.file.set_permissions(old.permissions());
        }
        self.file.sync_all()?;
        platform::replace(&self.path, &self.target)?;
        self.is_published = true;
        // The HDF5 library refuses to read a locked file.
        platform::unlock(&self.file);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_published {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Searches `folder` at the first write to it, and later for a hundredth of the time at most, however large it is.
fn remove_abandoned(folder: &Path) {
    static PAUSED_UNTIL: Mutex<BTreeMap<PathBuf, Instant>> = Mutex::new(BTreeMap::new());
    let pauses = || PAUSED_UNTIL.lock().unwrap_or_else(PoisonError::into_inner);
    let start = Instant::now();
    pauses().retain(|_, until| *until > start);
    if pauses().contains_key(folder) {
        return;
    }
    for entry in folder.read_dir().into_iter().flatten().map_while(Result::ok) {
        // What cannot be removed, such as another user's draft, is no reason to fail a write.
        let _ = remove_if_abandoned(&entry);
    }
    pauses().insert(folder.to_owned(), start + SEARCH_PAUSE * start.elapsed());
}

fn remove_if_abandoned(entry: &DirEntry) -> io::Result<()> {
    let name = entry.file_name();
    let Some(name) = name.to_str().filter(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX)) else {
        return Ok(());
    };
    let metadata = entry.metadata()?;
    let has_rested = metadata.modified()?.elapsed().is_ok_and(|age| age > ABANDONED);
    if metadata.is_file() && (has_rested || name.starts_with(&*OWN_PREFIX)) {
        let file = File::open(entry.path())?;
        match file.try_lock_shared() {
            // As on Android, where only its age can tell.
            Err(TryLockError::Error(error)) if has_rested && error.kind() == io::ErrorKind::Unsupported => {}
            locked => locked?,
        }
        fs::remove_file(entry.path())?;
    }
    Ok(())
}
