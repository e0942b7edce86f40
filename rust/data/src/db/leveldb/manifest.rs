//! The manifest: a journal of edits that, replayed, says which files make up the database.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrocaffe_proto::files;

use super::table::split_key;
use super::{CURRENT_FILE, Input, journal};
use crate::db::{DataFile, damaged};
use crate::{Error, Result};

const LEVELS: u64 = 7;
const BYTEWISE: &[u8] = b"leveldb.BytewiseComparator";

#[derive(Default)]
pub struct Manifest {
    pub log_number: u64,
    pub previous_log_number: u64,
    pub last_sequence: u64,
    comparator: Option<Vec<u8>>,
    is_complete: bool,
    /// By level and file number.
    tables: BTreeMap<(u64, u64), Listing>,
}

struct Listing {
    size: u64,
    first_key: (Vec<u8>, Reverse<u64>),
    last_key: Vec<u8>,
}

pub struct TableFile {
    pub path: PathBuf,
    pub size: u64,
    pub last_key: Vec<u8>,
    /// While it is open, it can be read even after a writer has removed it.
    pub held: Option<Arc<DataFile>>,
}

/// The name and the size of the manifest, which change whenever the set of files does.
pub fn version(directory: &Path) -> Option<(PathBuf, u64)> {
    let path = current(directory).ok()?;
    let size = fs::metadata(&path).map_or(0, |metadata| metadata.len());
    Some((path, size))
}

fn current(directory: &Path) -> Result<PathBuf> {
    let current = directory.join(CURRENT_FILE);
    let name = String::from_utf8_lossy(&files::read_at_most(&current, 4096)?).trim_end().to_owned();
    if name.strip_prefix("MANIFEST-").is_none_or(|number| number.parse::<u64>().is_err()) {
        return Err(damaged(&current, "it does not name a manifest"));
    }
    Ok(directory.join(name))
}

impl Manifest {
    pub fn read(directory: &Path) -> Result<Manifest> {
        let (path, mut manifest) = (current(directory)?, Manifest::default());
        journal::read(&path, |edit| manifest.apply(Input(edit)))?;
        if let Some(comparator) = manifest.comparator.as_ref().filter(|name| *name != BYTEWISE) {
            let cause = format!("its keys are ordered by \"{}\", not bytewise", comparator.escape_ascii());
            return Err(Error::format(directory.display(), cause));
        }
        if manifest.is_complete { Ok(manifest) } else { Err(damaged(&path, "the manifest is incomplete")) }
    }

    fn apply(&mut self, mut edit: Input) -> Option<()> {
        while !edit.0.is_empty() {
            match edit.varint()? {
                1 => self.comparator = Some(edit.sized()?.to_vec()),
                2 => self.log_number = edit.varint()?,
                3 => _ = edit.varint()?, // The next file's number.
                4 => (self.last_sequence, self.is_complete) = (edit.varint()?, true),
                5 => _ = (edit.varint()?, edit.sized()?), // Where compaction goes on.
                6 => _ = self.tables.remove(&(edit.varint()?, edit.varint()?)),
                7 => {
                    let (level, number) = (edit.varint().filter(|&level| level < LEVELS)?, edit.varint()?);
                    let (size, (key, tag)) = (edit.varint()?, split_key(edit.sized()?)?);
                    let (first_key, last_key) = ((key.to_vec(), Reverse(tag)), split_key(edit.sized()?)?.0.to_vec());
                    self.tables.insert((level, number), Listing { size, first_key, last_key });
                }
                9 => self.previous_log_number = edit.varint()?,
                _ => return None,
            }
        }
        Some(())
    }

    /// The tables, in groups that are each in order: every table of level 0 alone, and every other level whole.
    pub fn runs(&self, directory: &Path) -> Result<Vec<Vec<TableFile>>> {
        let mut tables: Vec<_> = self.tables.iter().collect();
        tables.sort_by_key(|((level, _), listing)| (*level, &listing.first_key));
        let runs = tables.chunk_by(|((left, _), _), ((right, _), _)| left == right && *left > 0);
        runs.map(|run| run.iter().map(|((_, number), listing)| find(directory, *number, listing)).collect()).collect()
    }
}

fn find(directory: &Path, number: u64, &Listing { size, ref last_key, .. }: &Listing) -> Result<TableFile> {
    let [current, old] = ["ldb", "sst"].map(|extension| directory.join(format!("{number:06}.{extension}")));
    let path = if !current.exists() && old.exists() { old } else { current };
    match fs::metadata(&path).map_err(Error::io(&path))?.len() {
        actual if actual < size => Err(damaged(&path, format_args!("it has {actual} of its {size} bytes"))),
        _ => Ok(TableFile { path, size, last_key: last_key.clone(), held: None }),
    }
}
