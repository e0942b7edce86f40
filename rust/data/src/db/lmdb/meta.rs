//! The two pages that start an LMDB file (64-bit little-endian). Commits overwrite them in turn.

use super::MAGIC;
use crate::db::{DataFile, number};
use crate::{Error, Result};

/// The flag of an LMDB 1.0 whose pages are encrypted.
const ENCRYPTED: u64 = 0x2000;
/// The flags of a tree whose keys are reversed strings, or integers.
const ORDERED_FROM_THE_END: u64 = 0x02 | 0x08;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// That of LMDB 0.9, and so Caffe's.
    Classic,
    /// That of LMDB 1.0. Each page's header also names a transaction.
    Stamped,
}

impl Format {
    /// Its last six bytes are the page's flags and the bounds of its free space.
    pub fn page_header(self) -> usize {
        if self == Format::Classic { 16 } else { 24 }
    }

    /// From where in a page its offsets count.
    pub fn page_base(self) -> usize {
        if self == Format::Classic { 0 } else { self.page_header() }
    }

    fn version(self) -> u64 {
        if self == Format::Classic { 1 } else { 3 }
    }
}

/// One committed state of the database.
#[derive(Clone, Copy, PartialEq)]
pub struct Meta {
    /// Where in the file it was read.
    offset: u64,
    pub format: Format,
    pub page_size: u64,
    pub free_list: Root,
    pub records: Root,
    pub last_page: u64,
    pub transaction: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Root {
    pub count: u64,
    pub page: u64,
    pub is_ordered_from_the_end: bool,
}

impl Meta {
    pub fn latest(file: &DataFile) -> Result<Meta> {
        loop {
            let first = Meta::read(file, 0)?;
            let second = Meta::read(file, first.page_size)?;
            let latest = if second.transaction > first.transaction { second } else { first };
            // A commit may have been writing it.
            if latest.successor(file)?.is_none() {
                return Ok(latest);
            }
        }
    }

    /// What has overwritten it. Until then, no writer reuses a page of its state.
    pub fn successor(&self, file: &DataFile) -> Result<Option<Meta>> {
        Ok(Some(Meta::read(file, self.offset)?).filter(|now| now != self))
    }

    fn read(file: &DataFile, offset: u64) -> Result<Meta> {
        const MOST_BYTES: u64 = 160;
        let bytes = file.read(offset, MOST_BYTES)?;
        let refuse = |cause: &str| Err(Error::format(file.path.display(), cause));
        let has_magic = |offset| number(&bytes, offset, 4) == Some(MAGIC);
        let format = match [Format::Classic, Format::Stamped].into_iter().find(|it| has_magic(it.page_header())) {
            Some(format) => format,
            None if has_magic(12) => {
                return refuse("is an LMDB from a 32-bit system; copy it with mdb_dump and mdb_load");
            }
            None => return refuse("is not an LMDB, or its header is damaged"),
        };
        let field = |offset, width| number(&bytes, format.page_header() + offset, width).unwrap_or(0);
        let root = |offset: usize| Root {
            count: field(offset + 32, 8),
            page: field(offset + 40, 8),
            is_ordered_from_the_end: field(offset + 4, 2) & ORDERED_FROM_THE_END != 0,
        };
        let (version, page_size, flags) = (field(4, 4), field(24, 4), field(28, 2));
        if version != format.version() {
            return refuse(&format!(
                "has LMDB's data format {version}; copy it with mdb_dump, and mdb_load of LMDB 0.9"
            ));
        }
        if format == Format::Stamped && flags & ENCRYPTED != 0 {
            return refuse("is an encrypted LMDB; copy it with mdb_dump and mdb_load");
        }
        if !(512..=65536).contains(&page_size) || !page_size.is_power_of_two() {
            return Err(file.damaged("its page size is impossible"));
        }
        let (last_page, transaction) = (field(120, 8), field(128, 8));
        Ok(Meta { offset, format, page_size, free_list: root(24), records: root(72), last_page, transaction })
    }
}
