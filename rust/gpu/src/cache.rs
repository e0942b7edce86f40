//! Compiled kernels and autotuning results on disk. No state of the cache can fail a job: whatever is wrong with an
//! entry, it is a miss.
//!
//! Processes share the folder without locks. Entries appear whole, by renaming, and any of them may vanish at any time.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use ferrocaffe_engine::{Result, error};
use ferrocaffe_proto::files;
use once_cell::sync::Lazy;
use parking_lot::Mutex;
use twox_hash::XxHash64;

/// The subfolders with entries.
pub const SECTIONS: [&str; 2] = ["kernels", "tuning"];

/// The subfolder into which Java unpacks the class path's CUDA libraries, one folder for each JAR.
const LIBRARIES: &str = "libraries";

/// What each section may hold. The kernels of a large net take about 16 MiB.
pub const SECTION_LIMIT_BYTES: u64 = 512 << 20;
const MAX_ENTRY_BYTES: u64 = 16 << 20;

/// Even the smallest file takes this much of a disk.
const BLOCK_BYTES: u64 = 4096;

/// A process counts a section at its first write, and again whenever it has written this share of the limit.
const RECOUNT_SHARE: u64 = 16;

/// A draft lives for a moment; one of this age was left by a killed process.
const ABANDONED: Duration = Duration::from_secs(600);

/// How exactly an entry's time tells its latest use. Finer would make every reader a writer.
const USE_RESOLUTION: Duration = Duration::from_secs(3600);

/// One section. An entry is a checksum of the rest, the length of its key, the whole key, and the contents.
pub struct Cache {
    folder: Option<PathBuf>,
    limit: u64,
}

pub(crate) fn digest(bytes: &[u8]) -> [u8; 8] {
    XxHash64::oneshot(0, bytes).to_le_bytes()
}

fn age(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_default()
}

fn set_time(path: &Path, time: SystemTime) -> io::Result<()> {
    // Windows lets only a writer do that.
    fs::File::options().write(true).open(path)?.set_modified(time)
}

fn on_disk(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of(BLOCK_BYTES)
}

/// The key and the contents of an entry that is whole.
fn read_entry(path: &Path) -> Option<(String, Vec<u8>)> {
    // Opening a pipe would wait for ever.
    fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let entry = files::read_at_most(path, MAX_ENTRY_BYTES).ok()?;
    let (_, rest) = entry.split_first_chunk::<8>().filter(|(checksum, rest)| **checksum == digest(rest))?;
    let (length, rest) = rest.split_first_chunk::<8>()?;
    let (key, contents) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
    Some((str::from_utf8(key).ok()?.to_owned(), contents.to_vec()))
}

impl Cache {
    /// One of the [`SECTIONS`] of the root. Without a root, nothing is kept.
    pub fn new(root: Option<PathBuf>, section: &str) -> Self {
        Self { folder: root.map(|root| root.join(section)), limit: SECTION_LIMIT_BYTES }
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{:016x}.bin", u64::from_le_bytes(digest(key.as_bytes())))))
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let path = self.path(key)?;
        let (_, contents) = read_entry(&path).filter(|(stored, _)| stored == key)?;
        if fs::metadata(&path).and_then(|entry| entry.modified()).is_ok_and(|used| age(used) > USE_RESOLUTION) {
            let _ = set_time(&path, SystemTime::now());
        }
        Some(contents)
    }

    pub fn put(&self, key: &str, contents: &[u8]) {
        let (Some(folder), Some(path)) = (&self.folder, self.path(key)) else { return };
        let rest = [&(key.len() as u64).to_le_bytes(), key.as_bytes(), contents].concat();
        let entry = [&digest(&rest), &rest[..]].concat();
        let _ = fs::create_dir_all(folder);
        // The writer would follow a link, and wait for a pipe.
        if fs::symlink_metadata(&path).is_ok_and(|obstacle| !obstacle.is_file()) && remove(&path).is_err() {
            return;
        }
        if self.is_due_for_count(folder, on_disk(entry.len() as u64)) {
            self.trim();
        }
        if let Err(cause) = files::write_atomically(&path, &entry) {
            log::debug!("The cache was not written: {cause}");
        }
    }

    /// The keys of the entries that are whole.
    pub fn keys(&self) -> Vec<String> {
        self.items().iter().filter_map(|item| Some(read_entry(&item.path)?.0)).collect()
    }

    fn items(&self) -> Vec<Item> {
        self.folder.as_deref().map(|folder| items(folder, |name| is_entry(name) || is_draft(name))).unwrap_or_default()
    }

    fn is_due_for_count(&self, folder: &Path, bytes: u64) -> bool {
        static UNCOUNTED: Lazy<Mutex<HashMap<PathBuf, u64>>> = Lazy::new(Mutex::default);
        let (mut uncounted, allowance) = (UNCOUNTED.lock(), self.limit / RECOUNT_SHARE);
        let written = uncounted.entry(folder.to_owned()).or_insert(allowance);
        let is_due = *written + bytes > allowance;
        *written = if is_due { bytes } else { *written + bytes };
        is_due
    }

    /// Removes abandoned drafts, and the least recently used entries until there is room up to the next count.
    fn trim(&self) {
        let (mut items, mut kept) = (self.items(), 0);
        items.sort_by_key(|item| std::cmp::Reverse(item.used));
        for item in items {
            kept += item.bytes;
            let is_surplus = match item.is_draft() {
                true => age(item.used) > ABANDONED,
                false => kept > self.limit - self.limit / RECOUNT_SHARE,
            };
            if is_surplus {
                let _ = remove(&item.path);
            }
        }
    }
}

/// A file or folder that is ours. The user may have chosen a root that holds other things.
struct Item {
    path: PathBuf,
    bytes: u64,
    used: SystemTime,
}

impl Item {
    fn is_draft(&self) -> bool {
        self.path.file_name().and_then(|name| name.to_str()).is_some_and(is_draft)
    }
}

fn is_hash(name: &str) -> bool {
    name.len() == 16 && name.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn is_entry(name: &str) -> bool {
    name.strip_suffix(".bin").is_some_and(is_hash)
}

fn is_draft(name: &str) -> bool {
    name.starts_with(".ferrocaffe-") && name.ends_with(".tmp")
}

fn items(folder: &Path, is_ours: fn(&str) -> bool) -> Vec<Item> {
    let item = |entry: fs::DirEntry| {
        entry.file_name().to_str().filter(|name| is_ours(name))?;
        let (path, metadata) = (entry.path(), entry.metadata().ok()?);
        let bytes = match metadata.is_dir() {
            true => items(&path, |_| true).iter().map(|item| item.bytes).sum(),
            false => on_disk(metadata.len()),
        };
        Some(Item { path, bytes, used: metadata.modified().ok()? })
    };
    folder.read_dir().into_iter().flatten().flatten().filter_map(item).collect()
}

/// Another process may have been quicker.
fn remove(path: &Path) -> io::Result<()> {
    let removed = fs::symlink_metadata(path)
        .and_then(|metadata| if metadata.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) });
    removed.or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}

fn subfolders(root: &Path) -> [(&'static str, Vec<Item>); 3] {
    let [kernels, tuning] = SECTIONS.map(|section| (section, Cache::new(Some(root.to_owned()), section).items()));
    [kernels, tuning, (LIBRARIES, items(&root.join(LIBRARIES), is_hash))]
}

/// What one subfolder holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub name: &'static str,
    pub entries: usize,
    pub bytes: u64,
}

/// What the kernels, the autotuning results and the unpacked libraries take.
pub fn usage(root: &Path) -> [Usage; 3] {
    subfolders(root).map(|(name, items)| Usage {
        name,
        entries: items.iter().filter(|item| !item.is_draft()).count(),
        bytes: items.iter().map(|item| item.bytes).sum(),
    })
}

/// How many entries fail their checksums, and will be made again.
pub fn damaged(root: &Path) -> usize {
    let items = SECTIONS.iter().flat_map(|section| Cache::new(Some(root.to_owned()), section).items());
    items.filter(|item| !item.is_draft() && read_entry(&item.path).is_none() && item.path.exists()).count()
}

/// Removes all that is ours, and nothing else, and returns the bytes freed. Running jobs are not disturbed.
pub fn clear(root: &Path) -> Result<u64> {
    let remove = |item: Item| match remove(&item.path) {
        Ok(()) => Ok(item.bytes),
        Err(cause) => Err(error!(File, "cannot remove {}: {cause}", item.path.display())),
    };
    // A failure must not spare the rest.
    let outcomes: Vec<_> = subfolders(root).into_iter().flat_map(|(_, items)| items).map(remove).collect();
    outcomes.into_iter().sum()
}

/// Fails unless new entries can be written.
pub fn check_writable(root: &Path) -> Result<()> {
    SECTIONS.iter().map(|section| root.join(section)).try_for_each(|folder| {
        fs::create_dir_all(&folder).map_err(|cause| error!(File, "{}: {cause}", folder.display()))?;
        let trial = folder.join(format!(".ferrocaffe-{}-trial.tmp", std::process::id()));
        let written = fs::write(&trial, [0]).map_err(|cause| error!(File, "{}: {cause}", folder.display()));
        let _ = remove(&trial);
        written
    })
}

#[cfg(test)]
mod tests {
    use ferrocaffe_engine::random::Rng;
    use tempfile::TempDir;

    use super::*;

    fn kernels(limit: u64) -> (TempDir, Cache) {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache { limit, ..Cache::new(Some(root.path().to_owned()), "kernels") };
        (root, cache)
    }

    fn backdate(path: &Path, hours: u64) {
        set_time(path, SystemTime::now() - Duration::from_hours(hours)).unwrap();
    }

    #[test]
    fn any_damage_is_a_miss_and_heals() {
        let (root, cache) = kernels(SECTION_LIMIT_BYTES);
        assert_eq!(cache.get("key"), None);
        cache.put("key", b"cubin");
        let path = cache.path("key").unwrap();
        let whole = fs::read(&path).unwrap();
        for position in 0..whole.len() {
            let mut garbled = whole.clone();
            garbled[position] ^= 1;
            for entry in [&garbled[..], &whole[..position]] {
                fs::write(&path, entry).unwrap();
                assert_eq!((cache.get("key"), damaged(root.path())), (None, 1));
            }
        }
        cache.put("key", b"cubin");
        assert_eq!((cache.get("key").as_deref(), damaged(root.path())), (Some(&b"cubin"[..]), 0));
    }

    #[test]
    fn an_entry_under_another_name_is_a_miss() {
        let (_root, cache) = kernels(SECTION_LIMIT_BYTES);
        cache.put("old", b"cubin");
        fs::rename(cache.path("old").unwrap(), cache.path("new").unwrap()).unwrap();
        assert_eq!(cache.get("new"), None);
    }

    #[test]
    #[cfg(unix)]
    fn a_folder_a_link_or_a_pipe_in_an_entrys_place_is_replaced() {
        let (root, cache) = kernels(SECTION_LIMIT_BYTES);
        let (path, precious) = (cache.path("key").unwrap(), root.path().join("precious"));
        fs::write(&precious, "kept").unwrap();
        let obstacles: [&dyn Fn(); 3] = [
            &|| fs::create_dir_all(path.join("inner")).unwrap(),
            &|| std::os::unix::fs::symlink(&precious, &path).unwrap(),
            &|| assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success()),
        ];
        for place in obstacles {
            place();
            assert_eq!(cache.get("key"), None);
            cache.put("key", b"cubin");
            assert_eq!(cache.get("key").as_deref(), Some(&b"cubin"[..]));
            fs::remove_file(&path).unwrap();
        }
        assert_eq!(fs::read(&precious).unwrap(), b"kept");
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_harmless() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache::new(Some(file.path().to_owned()), "kernels");
        cache.put("key", b"cubin");
        assert_eq!(cache.get("key"), None);
        assert!(check_writable(file.path()).is_err());
    }

    #[test]
    fn the_size_stays_within_the_limit_and_what_is_used_stays() {
        let limit = 64 * BLOCK_BYTES;
        let ((root, cache), mut rng) = (kernels(limit), Rng::new(1));
        cache.put("favourite", b"cubin");
        let draft = cache.path("favourite").unwrap().with_file_name(".ferrocaffe-1-0.tmp");
        fs::write(&draft, "half").unwrap();
        backdate(&draft, 1);
        for serial in 0..100 {
            let key = serial.to_string();
            cache.put(&key, &vec![0; rng.below(3 * BLOCK_BYTES as usize)]);
            backdate(&cache.path(&key).unwrap(), 200 - serial);
            backdate(&cache.path("favourite").unwrap(), 300);
            assert!(cache.get("favourite").is_some());
            assert!(usage(root.path())[0].bytes <= limit);
        }
        assert!(usage(root.path())[0].bytes > limit / 2);
        assert!(cache.get("0").is_none() && cache.get("99").is_some() && !draft.exists());
    }

    #[test]
    fn readers_see_whole_entries_while_others_write_trim_and_clear() {
        let (root, cache) = kernels(32 * BLOCK_BYTES);
        let contents = |key: usize| vec![key as u8; 1000 * key];
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let (root, cache, mut rng) = (&root, &cache, Rng::new(seed));
                scope.spawn(move || {
                    for key in std::iter::repeat_with(|| rng.below(20)).take(60) {
                        match cache.get(&key.to_string()) {
                            Some(_) if key == 0 => drop(clear(root.path()).unwrap()),
                            Some(found) => assert_eq!(found, contents(key)),
                            None => cache.put(&key.to_string(), &contents(key)),
                        }
                    }
                });
            }
        });
        assert_eq!(damaged(root.path()), 0);
    }

    #[test]
    fn clearing_spares_what_is_not_ours() {
        let (root, cache) = kernels(SECTION_LIMIT_BYTES);
        cache.put("key", b"cubin");
        let foreign = ["kernels/map.cu", "kernels/weights.bin", "libraries/mine/libz.so", "notes"];
        for name in foreign.iter().chain(&["libraries/0123456789abcdef/libcudnn.so.9"]) {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), "text").unwrap();
        }
        assert_eq!(usage(root.path()).map(|usage| usage.entries), [1, 0, 1]);
        assert_eq!(clear(root.path()), Ok(2 * BLOCK_BYTES));
        assert_eq!(usage(root.path()).map(|usage| usage.bytes), [0; 3]);
        assert!(foreign.iter().all(|name| root.path().join(name).exists()));
    }
}
