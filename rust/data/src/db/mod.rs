//! LMDB and LevelDB, as ordered lists of records.
//!
//! Libraries write both formats, but the readers are our own. LMDB maps its file and trusts it, so a damaged one
//! raises a signal; `rusty-leveldb` rewrites the directory that it opens and passes over damaged blocks in silence.
//! These readers check what they read, need no write permission, and hold up no writer.

mod leveldb;
mod lmdb;
mod platform;

use std::fs::{self, File};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use ferrocaffe_proto::headroom;

pub use ferrocaffe_proto::schema::data_parameter::Db as Backend;

use crate::{Error, Result};

const CHANGED: &str = "a writer has changed the records that were being read; wait for it, or read a copy. Only an \
                       LMDB on a local disk of Linux, with a lock.mdb that its readers may write, keeps the old \
                       records for them";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

impl Record {
    fn added_to(&self, checksum: u32) -> u32 {
        crc32c::crc32c_append(crc32c::crc32c_append(checksum, &self.key), &self.value)
    }
}

/// Reads `lmdb` or `leveldb`, in any case.
pub fn backend_named(name: &str) -> Result<Backend> {
    Backend::from_str_name(&name.to_ascii_uppercase())
        .ok_or_else(|| Error::Format(format!("unknown database backend \"{name}\": use lmdb or leveldb")))
}

/// The backend of the database at `path`, by the files in it.
pub fn backend_of(path: &Path) -> Result<Backend> {
    let metadata = fs::metadata(path).map_err(Error::io(path))?;
    let holds = |name: &str| path.join(name).try_exists().map_err(Error::io(path));
    if metadata.is_file() || holds(lmdb::DATA_FILE)? {
        Ok(Backend::Lmdb)
    } else if holds(leveldb::CURRENT_FILE)? {
        Ok(Backend::Leveldb)
    } else {
        Err(Error::format(path.display(), "is neither an LMDB (no data.mdb) nor a LevelDB (no CURRENT)"))
    }
}

/// Reads the records of a database in the order of their keys, as they were when it was opened. Any number of
/// cursors may read one database, also while it is added to.
pub struct Cursor {
    path: PathBuf,
    /// `None` after an error, until the next rewind.
    records: Option<Records>,
    /// Of the records since the latest rewind.
    checksum: u32,
    /// Of all records, once they have been read.
    expected_checksum: Option<u32>,
}

enum Records {
    Lmdb(lmdb::Reader),
    Leveldb(leveldb::Reader),
}

impl Records {
    fn next_record(&mut self) -> Result<Option<Record>> {
        match self {
            Records::Lmdb(reader) => reader.next_record(),
            Records::Leveldb(reader) => reader.next_record(),
        }
    }

    fn rewind(&mut self) -> Result<()> {
        match self {
            Records::Lmdb(reader) => reader.rewind(),
            Records::Leveldb(reader) => reader.rewind()?,
        }
        Ok(())
    }

    /// Whether a writer has discarded the state that was opened, so that the reader has had to go on in a later one.
    fn has_followed_writer(&self) -> bool {
        match self {
            Records::Lmdb(reader) => reader.has_followed_writer,
            Records::Leveldb(reader) => reader.has_followed_writer,
        }
    }

    fn checksum(&mut self) -> Result<u32> {
        self.rewind()?;
        std::iter::from_fn(|| self.next_record().transpose()).try_fold(0, |sum, record| Ok(record?.added_to(sum)))
    }
}

impl Cursor {
    /// Opens a database of either backend, before its first record.
    pub fn open(path: &Path) -> Result<Cursor> {
        let records = match backend_of(path)? {
            Backend::Lmdb => Records::Lmdb(lmdb::Reader::open(path)?),
            Backend::Leveldb => Records::Leveldb(leveldb::Reader::open(path)?),
        };
        Ok(Cursor { path: path.to_owned(), records: Some(records), checksum: 0, expected_checksum: None })
    }

    /// Opens one of so many runs of an LMDB's records, which together hold each record once, in order.
    pub fn open_part(path: &Path, part: usize, parts: NonZero<usize>) -> Result<Cursor> {
        let mut cursor = Cursor::open(path)?;
        let Some(Records::Lmdb(reader)) = &mut cursor.records else {
            return Err(Error::format(path.display(), "is a LevelDB; only an LMDB can be read in parts"));
        };
        reader.narrow(part, parts.get())?;
        Ok(cursor)
    }

    /// The next record, or `None` after the last.
    pub fn next_record(&mut self) -> Result<Option<Record>> {
        self.advance().inspect_err(|_| self.records = None)
    }

    fn advance(&mut self) -> Result<Option<Record>> {
        let refusal = |cause| Error::format(self.path.display(), cause);
        let records = self.records.as_mut().ok_or_else(|| refusal("cannot be read past an earlier error"))?;
        if let Some(record) = records.next_record()? {
            self.checksum = record.added_to(self.checksum);
            return Ok(Some(record));
        }
        // A later state may have other records among ours. Then no two passes are alike.
        let expected = match self.expected_checksum {
            Some(expected) => expected,
            None if records.has_followed_writer() => records.checksum()?,
            None => self.checksum,
        };
        self.expected_checksum = Some(expected);
        (self.checksum == expected).then_some(None).ok_or_else(|| refusal(CHANGED))
    }

    /// Goes back to before the first record.
    pub fn rewind(&mut self) -> Result<()> {
        self.checksum = 0;
        let rewound = match &mut self.records {
            Some(records) => records.rewind(),
            None => Cursor::open(&self.path).map(|reopened| *self = reopened),
        };
        rewound.inspect_err(|_| self.records = None)
    }

    /// The number of records, if the backend stores it.
    pub fn record_count(&self) -> Option<u64> {
        if let Some(Records::Lmdb(reader)) = &self.records { Some(reader.record_count()) } else { None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Adds records to a database.
pub struct Writer(Sink);

enum Sink {
    Lmdb(lmdb::Writer),
    Leveldb(leveldb::Writer),
}

impl Writer {
    /// Creates a database in the new directory `path`.
    pub fn create(path: &Path, backend: Backend) -> Result<Writer> {
        fs::create_dir(path).map_err(Error::io(path))?;
        Writer::open(path, backend).inspect_err(|_| drop(fs::remove_dir(path)))
    }

    /// Opens a database to add to it, or creates it. What exists is read through first, because the libraries that
    /// write trust it.
    pub fn append(path: &Path, backend: Backend) -> Result<Writer> {
        if !path.exists() {
            return Writer::create(path, backend);
        }
        if fs::read_dir(path).map_err(Error::io(path))?.next().is_some() {
            let actual = backend_of(path)?;
            if actual != backend {
                let (actual, wanted) = (actual.as_str_name(), backend.as_str_name());
                return Err(Error::format(path.display(), format_args!("its backend is {actual}, not {wanted}")));
            }
            let mut cursor = Cursor::open(path)?;
            while cursor.next_record()?.is_some() {}
            if backend == Backend::Lmdb {
                lmdb::Reader::open(path)?.check_for_writing()?;
            }
        }
        Writer::open(path, backend)
    }

    fn open(path: &Path, backend: Backend) -> Result<Writer> {
        Ok(Writer(match backend {
            Backend::Lmdb => Sink::Lmdb(lmdb::Writer::open(path)?),
            Backend::Leveldb => Sink::Leveldb(leveldb::Writer::open(path)?),
        }))
    }

    /// Stores all of `records` or none, and returns once they are on disk. A record replaces one with the same key.
    pub fn commit(&mut self, records: &[Record]) -> Result<()> {
        // The libraries copy the records into a batch and again into pages or a table, which grow by doubling.
        let bytes: usize = records.iter().map(|record| record.key.len() + record.value.len() + 128).sum();
        let _room = headroom::claim(4 * bytes, 4 * records.len())?;
        match &mut self.0 {
            Sink::Lmdb(writer) => writer.commit(records),
            Sink::Leveldb(writer) => writer.commit(records),
        }
    }
}

fn damaged(path: &Path, cause: impl fmt::Display) -> Error {
    Error::format(path.display(), format_args!("the database is truncated or damaged: {cause}"))
}

/// A file that is read at offsets which it gave itself, and which therefore cannot be trusted.
struct DataFile {
    file: File,
    path: PathBuf,
    size: u64,
}

impl DataFile {
    fn open(path: PathBuf) -> Result<DataFile> {
        let file = File::open(&path).map_err(Error::io(&path))?;
        let size = file.metadata().map_err(Error::io(&path))?.len();
        Ok(DataFile { file, path, size })
    }

    /// A writer may have added to it since it was opened.
    fn current_size(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(Error::io(&self.path))?.len())
    }

    fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        use io::{Read, Seek};
        let missing = || self.damaged(format_args!("it has no {length} bytes at offset {offset}"));
        if offset.saturating_add(length) > self.size {
            return Err(missing());
        }
        let mut bytes = headroom::try_with_capacity(length as usize)?;
        (&self.file).seek(io::SeekFrom::Start(offset)).map_err(Error::io(&self.path))?;
        (&self.file).take(length).read_to_end(&mut bytes).map_err(Error::io(&self.path))?;
        if bytes.len() as u64 == length { Ok(bytes) } else { Err(missing()) }
    }

    fn damaged(&self, cause: impl fmt::Display) -> Error {
        damaged(&self.path, cause)
    }
}

/// The little-endian number in `bytes[offset..offset + width]`, for a width of up to 8.
fn number(bytes: &[u8], offset: usize, width: usize) -> Option<u64> {
    Some(bytes.get(offset..)?.get(..width)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}
