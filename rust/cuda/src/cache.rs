//! Compiled kernels and tuning verdicts on disk. No state of the cache can fail a job: whatever is wrong with an entry, it is a miss.

use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;

use ferrocaffe_proto::files;

const MAX_ENTRY_BYTES: u64 = 16 << 20;

/// An entry is a checksum of the rest, the whole key, and the contents.
pub(crate) struct Cache {
    folder: Option<PathBuf>,
}

fn digest(bytes: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish().to_le_bytes()
}

fn framed(key: &str) -> Vec<u8> {
    [&(key.len() as u64).to_le_bytes(), key.as_bytes()].concat()
}

impl Cache {
    /// The cache in one subfolder of the root.
    pub fn new(root: Option<PathBuf>, name: &str) -> Self {
        Self { folder: root.map(|root| root.join(name)) }
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{:016x}.bin", u64::from_le_bytes(digest(key.as_bytes())))))
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let entry = files::read_at_most(&self.path(key)?, MAX_ENTRY_BYTES).ok()?;
        let (checksum, rest) = entry.split_first_chunk::<8>()?;
        rest.strip_prefix(&framed(key)[..]).filter(|_| *checksum == digest(rest)).map(<[u8]>::to_vec)
    }

    pub fn put(&self, key: &str, contents: &[u8]) {
        let (Some(folder), Some(path)) = (&self.folder, self.path(key)) else { return };
        let rest = [&framed(key), contents].concat();
        let _ = std::fs::create_dir_all(folder);
        if let Err(cause) = files::write_atomically(&path, &[&digest(&rest), &rest[..]].concat()) {
            log::debug!("The cache was not written: {cause}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damage_is_a_miss_and_heals() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(Some(root.path().to_owned()), "kernels");
        assert_eq!(cache.get("key"), None);
        cache.put("key", b"cubin");
        let path = cache.path("key").unwrap();
        let whole = std::fs::read(&path).unwrap();
        for position in 0..whole.len() {
            let mut garbled = whole.clone();
            garbled[position] ^= 1;
            for damaged in [&garbled[..], &whole[..position]] {
                std::fs::write(&path, damaged).unwrap();
                assert_eq!(cache.get("key"), None);
            }
        }
        cache.put("key", b"cubin");
        assert_eq!(cache.get("key").as_deref(), Some(&b"cubin"[..]));
    }

    #[test]
    fn an_entry_under_another_name_is_a_miss() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(Some(root.path().to_owned()), "kernels");
        cache.put("old", b"cubin");
        std::fs::rename(cache.path("old").unwrap(), cache.path("new").unwrap()).unwrap();
        assert_eq!(cache.get("new"), None);
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_harmless() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache::new(Some(file.path().to_owned()), "kernels");
        cache.put("key", b"cubin");
        assert_eq!(cache.get("key"), None);
    }
}
