//! Walks the B+ tree of an LMDB file (format 1, 64-bit little-endian) with checked reads.

use std::path::Path;

use crate::db::{DataFile, Record, number};
use crate::{Error, Result};

const MAGIC: u64 = 0xBEEF_C0DE;
const PAGE_HEADER: usize = 16;
const NODE_HEADER: usize = 8;
const META_SIZE: u64 = 152;
const NO_PAGE: u64 = u64::MAX;
const MAX_DEPTH: usize = 32;

const BRANCH_PAGE: u64 = 0x01;
const LEAF_PAGE: u64 = 0x02;
const OVERFLOW_PAGE: u64 = 0x04;
/// A node whose value lies on overflow pages.
const BIG_VALUE: u64 = 0x01;

/// One of the two pages that start the file. The one with the later transaction is in force.
#[derive(Clone, Copy, Default)]
struct Meta {
    page_size: u64,
    free_list: Tree,
    records: Tree,
    last_page: u64,
    transaction: u64,
}

#[derive(Clone, Copy, Default)]
struct Tree {
    count: u64,
    root: u64,
}

struct Page {
    number: u64,
    bytes: Vec<u8>,
    is_leaf: bool,
    node_count: usize,
    next_node: usize,
}

struct Node<'a> {
    /// A leaf's value size, or the low half of a branch's page number.
    low: u64,
    /// A leaf's flags, or the high part of a branch's page number.
    high: u64,
    key: &'a [u8],
    /// From the end of the key to the end of the page.
    rest: &'a [u8],
}

pub struct Reader {
    file: DataFile,
    meta: Meta,
    /// From the root to the current leaf.
    pages: Vec<Page>,
    /// At most so many records follow; exactly so many unless the reader is narrowed.
    remaining: u64,
    /// If it is narrowed, the roots of the subtrees still to walk, the last first.
    subtrees: Option<Vec<u64>>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Reader> {
        let file = DataFile::open(if path.is_dir() { path.join(super::DATA_FILE) } else { path.to_owned() })?;
        let mut reader = Reader { file, meta: Meta::default(), pages: Vec::new(), remaining: 0, subtrees: None };
        reader.rewind()?;
        // Free pages at the end need not exist, so only reading shows whether a short file has lost anything.
        if reader.file.size / reader.meta.page_size <= reader.meta.last_page {
            while reader.next_record()?.is_some() {}
            reader.rewind()?;
        }
        Ok(reader)
    }

    /// Starts again, with whatever has been committed since.
    pub fn rewind(&mut self) -> Result<()> {
        self.file.size = self.file.file.metadata().map_err(Error::io(&self.file.path))?.len();
        let first = self.read_meta(0)?;
        let second = self.read_meta(first.page_size)?;
        self.meta = if second.transaction > first.transaction { second } else { first };
        self.start(self.meta.records)
    }

    pub fn record_count(&self) -> u64 {
        self.meta.records.count
    }

    /// Reads the tree of free pages, which only writing needs.
    pub fn check_free_list(mut self) -> Result<()> {
        let pages = 2..=self.meta.last_page;
        if self.meta.last_page / 2 > self.file.size / self.meta.page_size {
            return Err(self.file.damaged("it claims far more pages than it has"));
        }
        self.start(self.meta.free_list)?;
        while let Some(Record { key, value }) = self.next_record()? {
            // A count, then that many page numbers.
            let listed = |index: u64| number(&value, 8 * index as usize, 8).is_some_and(|page| pages.contains(&page));
            if key.len() != 8 || !number(&value, 0, 8).is_some_and(|count| (1..=count).all(listed)) {
                return Err(self.file.damaged("its list of free pages is malformed"));
            }
        }
        Ok(())
    }

    /// Starts again, and reads only one of so many runs of records of about equal size. No other leaves are read.
    pub fn narrow(&mut self, part: usize, parts: usize) -> Result<()> {
        /// The more subtrees a run has, the more alike the runs are.
        const SUBTREES_PER_PART: usize = 32;
        self.start(self.meta.records)?;
        let mut level: Vec<u64> = self.pages.iter().map(|root| root.number).collect();
        for _ in 0..MAX_DEPTH {
            if level.len() / SUBTREES_PER_PART >= parts {
                break;
            }
            let Some(children) = self.children(&level)? else { break };
            level = children;
        }
        let run = level.get(level.len() * part / parts..level.len() * (part + 1) / parts).unwrap_or_default();
        self.subtrees = Some(run.iter().rev().copied().collect());
        self.pages.clear();
        Ok(())
    }

    /// The pages below those of one level, unless they are leaves.
    fn children(&mut self, level: &[u64]) -> Result<Option<Vec<u64>>> {
        let mut children = Vec::new();
        for &number in level {
            self.pages.clear();
            self.descend(number)?;
            let Some(page) = self.pages.pop().filter(|page| !page.is_leaf) else { return Ok(None) };
            for index in 0..page.node_count {
                let node = page.node(index).ok_or_else(|| self.malformed(number))?;
                children.push(node.high << 32 | node.low);
            }
        }
        Ok(Some(children))
    }

    pub fn next_record(&mut self) -> Result<Option<Record>> {
        loop {
            if let Some(record) = self.next_in_subtree()? {
                return Ok(Some(record));
            }
            match (self.subtrees.as_mut().map(Vec::pop), self.remaining) {
                (Some(Some(root)), _) => self.descend(root)?,
                (Some(None), _) | (None, 0) => return Ok(None),
                (None, missing) => return Err(self.file.damaged(format_args!("{missing} records are missing"))),
            }
        }
    }

    fn next_in_subtree(&mut self) -> Result<Option<Record>> {
        while let Some(page) = self.pages.last_mut() {
            if page.next_node == page.node_count {
                self.pages.pop();
                continue;
            }
            page.next_node += 1;
            let page = &self.pages[self.pages.len() - 1];
            let node = page.node(page.next_node - 1).ok_or_else(|| self.malformed(page.number))?;
            if !page.is_leaf {
                self.descend(node.high << 32 | node.low)?;
                continue;
            }
            let record = Record { key: node.key.to_vec(), value: self.value(page.number, &node)? };
            let remaining = self.remaining.checked_sub(1);
            self.remaining = remaining.ok_or_else(|| self.file.damaged("it holds more records than it claims"))?;
            return Ok(Some(record));
        }
        Ok(None)
    }

    fn start(&mut self, tree: Tree) -> Result<()> {
        // The count ends the walk of a tree whose pages point back at each other, so it must be believable.
        if tree.count > self.file.size / NODE_HEADER as u64 {
            return Err(self.file.damaged(format_args!("it claims {} records", tree.count)));
        }
        self.pages.clear();
        (self.remaining, self.subtrees) = (tree.count, None);
        if tree.root == NO_PAGE { Ok(()) } else { self.descend(tree.root) }
    }

    fn read_meta(&self, offset: u64) -> Result<Meta> {
        let bytes = self.file.read(offset, META_SIZE)?;
        let field = |offset, width| number(&bytes, offset, width).unwrap_or(0);
        let tree = |offset: usize| Tree { count: field(offset + 32, 8), root: field(offset + 40, 8) };
        let refuse = |cause: &str| Err(Error::format(self.file.path.display(), cause));
        match (field(16, 4), field(20, 4), field(40, 4)) {
            (MAGIC, 1, page_size @ 512..=65536) if page_size.is_power_of_two() => {
                let (last_page, transaction) = (field(136, 8), field(144, 8));
                Ok(Meta { page_size, free_list: tree(40), records: tree(88), last_page, transaction })
            }
            (MAGIC, 1, _) => Err(self.file.damaged("its page size is impossible")),
            (MAGIC, version, _) => refuse(&format!("has LMDB's data format {version}; Caffe's is 1")),
            _ if field(12, 4) == MAGIC => refuse("is an LMDB from a 32-bit system; copy it with mdb_dump and mdb_load"),
            _ => refuse("is not an LMDB, or its header is damaged"),
        }
    }

    /// Reads the first `length` bytes from the page `page_number` on, and returns them with the page's flags.
    fn read_page(&self, page_number: u64, length: u64) -> Result<(Vec<u8>, u64)> {
        let bytes = self.file.read(page_number.saturating_mul(self.meta.page_size), length)?;
        match (number(&bytes, 0, 8), number(&bytes, 10, 2)) {
            (Some(own), Some(flags)) if own == page_number && own <= self.meta.last_page => Ok((bytes, flags)),
            _ => Err(self.malformed(page_number)),
        }
    }

    fn descend(&mut self, page_number: u64) -> Result<()> {
        let (bytes, flags) = self.read_page(page_number, self.meta.page_size)?;
        let node_count = (number(&bytes, 12, 2).unwrap_or(0) as usize).saturating_sub(PAGE_HEADER) / 2;
        if flags & (BRANCH_PAGE | LEAF_PAGE) == 0 || node_count == 0 || self.pages.len() == MAX_DEPTH {
            return Err(self.malformed(page_number));
        }
        self.pages.push(Page { number: page_number, bytes, is_leaf: flags & LEAF_PAGE != 0, node_count, next_node: 0 });
        Ok(())
    }

    fn value(&self, page_number: u64, node: &Node) -> Result<Vec<u8>> {
        match node.high {
            0 => Ok(node.rest.get(..node.low as usize).ok_or_else(|| self.malformed(page_number))?.to_vec()),
            BIG_VALUE => {
                let first_page = number(node.rest, 0, 8).ok_or_else(|| self.malformed(page_number))?;
                let (mut bytes, flags) = self.read_page(first_page, PAGE_HEADER as u64 + node.low)?;
                if flags & OVERFLOW_PAGE == 0 {
                    return Err(self.malformed(first_page));
                }
                bytes.drain(..PAGE_HEADER);
                Ok(bytes)
            }
            _ => Err(Error::format(self.file.path.display(), "has named databases or duplicate keys, or is damaged")),
        }
    }

    fn malformed(&self, page_number: u64) -> Error {
        self.file.damaged(format_args!("page {page_number} is malformed"))
    }
}

impl Page {
    fn node(&self, index: usize) -> Option<Node<'_>> {
        let bytes = self.bytes.get(number(&self.bytes, PAGE_HEADER + 2 * index, 2)? as usize..)?;
        let (key, rest) = bytes.get(NODE_HEADER..)?.split_at_checked(number(bytes, 6, 2)? as usize)?;
        Some(Node { low: number(bytes, 0, 4)?, high: number(bytes, 4, 2)?, key, rest })
    }
}
