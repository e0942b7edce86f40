//! Reads a LevelDB as the merger of its write-ahead logs and the tables that its manifest lists.
//!
//! Every write has a sequence number, so those made since the opening can be left out, in whichever files a writer has
//! put them.

mod journal;
mod manifest;
mod table;
mod writer;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrocaffe_proto::headroom;

use super::{DataFile, Record, damaged, number};
use crate::{Error, Result};
use manifest::{Manifest, TableFile};
use table::Table;

pub use writer::Writer;

pub const CURRENT_FILE: &str = "CURRENT";
/// A writer has an exclusive lock on it.
const LOCK_FILE: &str = "LOCK";

/// So many tables are kept open, the newest first. A large database has more than a process may open.
const HELD_TABLES: usize = 32;

/// One write to a key. The one with the highest sequence number is in force.
#[derive(Clone)]
struct Entry {
    key: Vec<u8>,
    sequence: u64,
    /// `None` is a deletion.
    value: Option<Vec<u8>>,
}

impl Entry {
    fn order(&self) -> (&[u8], Reverse<u64>) {
        (&self.key, Reverse(self.sequence))
    }
}

/// Entries in order.
enum Run {
    Logged {
        entries: Vec<Entry>,
        next: usize,
    },
    /// Tables that do not overlap, of which one is open at a time.
    Tables {
        files: Vec<TableFile>,
        next: usize,
        open: Option<Table>,
    },
}

pub struct Reader {
    directory: PathBuf,
    files: Files,
    /// That of the latest write when it was opened.
    sequence: u64,
    /// The key of the latest record, since the latest rewind.
    previous: Option<Vec<u8>>,
    /// The files were opened again, and may still give records up to that key.
    is_catching_up: bool,
    pub has_followed_writer: bool,
}

impl Reader {
    pub fn open(directory: &Path) -> Result<Reader> {
        let files = Files::open(directory, None)?;
        let (directory, sequence) = (directory.to_owned(), files.last_sequence);
        Ok(Reader { directory, files, sequence, previous: None, is_catching_up: false, has_followed_writer: false })
    }

    pub fn rewind(&mut self) -> Result<()> {
        self.previous = None;
        self.files.seek(None).or_else(|error| self.follow_writer(error))
    }

    pub fn next_record(&mut self) -> Result<Option<Record>> {
        loop {
            match self.files.next_record(self.sequence) {
                Ok(Some(record)) if self.is_catching_up && Some(&record.key) <= self.previous.as_ref() => {}
                Ok(Some(record)) => {
                    self.is_catching_up = false;
                    self.previous.get_or_insert_default().clone_from(&record.key);
                    return Ok(Some(record));
                }
                Ok(None) => return Ok(None),
                Err(error) => self.follow_writer(error)?,
            }
        }
    }

    /// Goes on in the current files, if the error can be that of a table which a writer has merged into others.
    fn follow_writer(&mut self, error: Error) -> Result<()> {
        if manifest::version(&self.directory) == self.files.version {
            return Err(error);
        }
        self.is_catching_up = true;
        self.has_followed_writer = true;
        Files::open(&self.directory, self.previous.as_deref()).map(|files| self.files = files)
    }
}

/// The logs and the tables of one version of the manifest.
struct Files {
    version: Option<(PathBuf, u64)>,
    last_sequence: u64,
    /// Each run with its next entry.
    runs: Vec<(Run, Option<Entry>)>,
}

impl Files {
    /// Opens them at or before a key, and again if a writer has changed the manifest meanwhile.
    fn open(directory: &Path, key: Option<&[u8]>) -> Result<Files> {
        loop {
            let version = manifest::version(directory);
            let files = Files::read(directory, version.clone()).and_then(|mut files| files.seek(key).map(|()| files));
            if manifest::version(directory) == version {
                return files;
            }
        }
    }

    fn read(directory: &Path, version: Option<(PathBuf, u64)>) -> Result<Files> {
        let manifest = Manifest::read(directory)?;
        let mut entries = Vec::new();
        for log in log_files(directory, &manifest)? {
            let size = fs::metadata(&log).map_err(Error::io(&log))?.len() as usize;
            let _room = headroom::claim(4 * size, size / 16)?;
            journal::read(&log, |batch| read_batch(batch, &mut entries))?;
        }
        entries.sort_by(|left, right| left.order().cmp(&right.order()));
        let last_sequence = entries.iter().map(|entry| entry.sequence).fold(manifest.last_sequence, u64::max);
        let mut tables = manifest.runs(directory)?;
        for table in tables.iter_mut().flatten().take(HELD_TABLES) {
            table.held = Some(Arc::new(DataFile::open(table.path.clone())?));
        }
        let tables = tables.into_iter().map(|files| Run::Tables { files, next: 0, open: None });
        let runs = tables.chain([Run::Logged { entries, next: 0 }]).map(|run| (run, None)).collect();
        Ok(Files { version, last_sequence, runs })
    }

    /// Starts again, without the tables that end before the key.
    fn seek(&mut self, key: Option<&[u8]>) -> Result<()> {
        for (run, head) in &mut self.runs {
            match run {
                Run::Logged { next, .. } => *next = 0,
                Run::Tables { files, next, open } => {
                    (*next, *open) = (files.partition_point(|file| Some(&file.last_key[..]) < key), None);
                }
            }
            *head = run.next_entry()?;
        }
        Ok(())
    }

    /// The next record that there was at a sequence number.
    fn next_record(&mut self, sequence: u64) -> Result<Option<Record>> {
        loop {
            let heads = self.runs.iter().enumerate().filter_map(|(index, run)| Some((run.1.as_ref()?.order(), index)));
            let Some((_, first)) = heads.min() else { return Ok(None) };
            let (run, head) = &mut self.runs[first];
            let entry = std::mem::replace(head, run.next_entry()?).filter(|entry| entry.sequence <= sequence);
            let Some(Entry { key, value, .. }) = entry else { continue };
            for (run, head) in &mut self.runs {
                while head.as_ref().is_some_and(|older| older.key == key) {
                    *head = run.next_entry()?;
                }
            }
            if let Some(value) = value {
                return Ok(Some(Record { key, value }));
            }
        }
    }
}

impl Run {
    fn next_entry(&mut self) -> Result<Option<Entry>> {
        match self {
            Run::Logged { entries, next } => {
                let Some(entry) = entries.get(*next) else { return Ok(None) };
                let _room = headroom::claim(entry.key.len() + entry.value.as_ref().map_or(0, Vec::len), 2)?;
                *next += 1;
                Ok(Some(entry.clone()))
            }
            Run::Tables { files, next, open } => loop {
                if let Some(entry) = open.as_mut().map(Table::next_entry).transpose()?.flatten() {
                    return Ok(Some(entry));
                }
                let Some(file) = files.get(*next) else { return Ok(None) };
                *open = Some(Table::open(file)?);
                *next += 1;
            },
        }
    }
}

/// The write-ahead logs whose entries are not in a table yet.
fn log_files(directory: &Path, manifest: &Manifest) -> Result<Vec<PathBuf>> {
    let mut logs = BTreeMap::new();
    for entry in fs::read_dir(directory).map_err(Error::io(directory))? {
        let path = entry.map_err(Error::io(directory))?.path();
        let number = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".log")?.parse::<u64>().ok());
        let is_live = |&number: &u64| number >= manifest.log_number || number == manifest.previous_log_number;
        logs.extend(number.filter(is_live).map(|number| (number, path)));
    }
    if logs.is_empty() {
        return Err(damaged(directory, "its *.log file is missing (did an ignore rule leave it out?)"));
    }
    Ok(logs.into_values().collect())
}

fn read_batch(batch: &[u8], entries: &mut Vec<Entry>) -> Option<()> {
    let (first_sequence, count) = (number(batch, 0, 8)?, number(batch, 8, 4)?);
    let mut input = Input(&batch[12..]);
    for index in 0..count {
        let (kind, key) = (input.varint()?, input.sized()?.to_vec());
        let value = match kind {
            0 => None,
            1 => Some(input.sized()?.to_vec()),
            _ => return None,
        };
        entries.push(Entry { key, sequence: first_sequence.checked_add(index)?, value });
    }
    input.0.is_empty().then_some(())
}

/// The checksum that LevelDB stores: a CRC-32C, rotated and offset.
fn checksum(bytes: &[u8]) -> u64 {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).into()
}

/// The unread rest of a record or block. `None` means that it is malformed.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn varint(&mut self) -> Option<u64> {
        prost::encoding::decode_varint(&mut self.0).ok()
    }

    fn bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).ok()?)
    }

    fn sized(&mut self) -> Option<&'a [u8]> {
        let length = self.varint()?;
        self.bytes(length)
    }
}
