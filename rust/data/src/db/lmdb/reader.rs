//! Reads the state that an LMDB had when it was opened, whatever is committed meanwhile.
//!
//! A slot in the lock file keeps writers from reusing that state's pages. Where there can be none, each read is checked
//! afterwards; if its pages may have been reused, the reader goes on in the latest state, within the keys that it had.

use std::ops::Bound;
use std::path::Path;

use super::lock_file::Slot;
use super::meta::{Format, Meta};
use super::tree::Tree;
use crate::db::{DataFile, Record};
use crate::{Error, Result};

pub struct Reader {
    tree: Tree,
    slot: Option<Slot>,
    /// The number of records when it was opened.
    count: u64,
    /// The first and the last key to read, unless there is none.
    span: Option<(Vec<u8>, Vec<u8>)>,
    /// The key of the latest record, since the latest rewind.
    previous: Option<Vec<u8>>,
    /// The span is all of the tree, whose records can then be counted.
    is_whole: bool,
    /// The tree stands before the record that follows `previous`.
    is_placed: bool,
    pub has_followed_writer: bool,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Reader> {
        let mut file = DataFile::open(if path.is_dir() { path.join(super::DATA_FILE) } else { path.to_owned() })?;
        let (meta, slot) = hold_latest(&mut file)?;
        let tree = Tree::new(file, meta);
        let mut reader = Reader {
            tree,
            slot,
            count: 0,
            span: None,
            previous: None,
            is_whole: true,
            is_placed: false,
            has_followed_writer: false,
        };
        reader.narrow(0, 1)?;
        // Free pages at the end need not exist, so only reading shows whether a short file has lost anything.
        if reader.tree.is_short() {
            while reader.next_record()?.is_some() {}
            reader.rewind();
        }
        Ok(reader)
    }

    pub fn rewind(&mut self) {
        (self.previous, self.is_placed) = (None, false);
    }

    pub fn record_count(&self) -> u64 {
        self.count
    }

    /// Starts again, and reads only one of so many runs of records of about equal size.
    pub fn narrow(&mut self, part: usize, parts: usize) -> Result<()> {
        self.span = self.consistently(|reader| reader.tree.span(part, parts))?;
        (self.count, self.is_whole) = (self.tree.meta.records.count, parts == 1);
        self.rewind();
        Ok(())
    }

    /// Checks what only writing needs.
    pub fn check_for_writing(mut self) -> Result<()> {
        if self.tree.meta.format != Format::Classic {
            let cause = "is in the format of LMDB 1.0, which can be read but not added to; copy it with mdb_dump, and \
                         mdb_load of LMDB 0.9";
            return Err(Error::format(self.tree.file.path.display(), cause));
        }
        self.consistently(|reader| reader.tree.check_free_list())
    }

    pub fn next_record(&mut self) -> Result<Option<Record>> {
        let record = self.consistently(Reader::advance)?;
        if let Some(record) = &record {
            self.previous.get_or_insert_default().clone_from(&record.key);
        }
        Ok(record)
    }

    fn advance(&mut self) -> Result<Option<Record>> {
        let Some((first, last)) = &self.span else { return Ok(None) };
        if !self.is_placed {
            self.tree.seek(match &self.previous {
                Some(previous) => Bound::Excluded(previous),
                None if self.is_whole => Bound::Unbounded,
                None => Bound::Included(first),
            })?;
            self.is_placed = true;
        }
        let record = self.tree.next_record()?;
        Ok(record.filter(|record| self.is_whole || self.tree.order(&record.key, last).is_le()))
    }

    /// Repeats a read until no page can have been reused under it. Only then does an error mean damage.
    fn consistently<T>(&mut self, read: impl Fn(&mut Reader) -> Result<T>) -> Result<T> {
        loop {
            let pages_read = self.tree.pages_read();
            let outcome = read(self);
            if self.tree.pages_read() == pages_read {
                return outcome;
            }
            let Tree { file, meta, .. } = &mut self.tree;
            let Some(successor) = meta.successor(file)? else { return outcome };
            if successor.transaction < meta.transaction {
                return Err(Error::format(file.path.display(), "was replaced while it was being read"));
            }
            if self.slot.as_ref().is_some_and(|slot| slot.is_heeded_by(successor.transaction)) {
                return outcome;
            }
            self.slot = None;
            (*meta, self.slot) = hold_latest(file)?;
            (self.is_whole, self.is_placed) = (false, false);
            self.has_followed_writer = true;
        }
    }
}

fn hold_latest(file: &mut DataFile) -> Result<(Meta, Option<Slot>)> {
    // LMDB 1.0 could not open a lock file that is laid out for 0.9.
    let is_classic = Meta::latest(file)?.format == Format::Classic;
    let latest = || Meta::latest(file).ok().map(|meta| meta.transaction);
    let slot = is_classic.then(|| Slot::take(&file.path, latest)).flatten();
    // A slot protects later states too.
    let meta = Meta::latest(file)?;
    file.size = file.current_size()?;
    Ok((meta, slot))
}
