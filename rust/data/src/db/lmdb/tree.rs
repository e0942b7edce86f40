//! Walks the B+ trees of one state of an LMDB file, with checked reads.

use std::cell::Cell;
use std::cmp::Ordering;
use std::ops::Bound;

use super::meta::{Format, Meta, Root};
use crate::db::{DataFile, Record, number};
use crate::{Error, Result};

const NODE_HEADER: usize = 8;
const NO_PAGE: u64 = u64::MAX;
const MAX_DEPTH: usize = 32;

const BRANCH_PAGE: u64 = 0x01;
const LEAF_PAGE: u64 = 0x02;
const OVERFLOW_PAGE: u64 = 0x04;
/// A node whose value lies on overflow pages.
const BIG_VALUE: u64 = 0x01;

struct Page {
    number: u64,
    bytes: Vec<u8>,
    format: Format,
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

pub struct Tree {
    pub file: DataFile,
    pub meta: Meta,
    /// From the root to the current leaf.
    pages: Vec<Page>,
    /// At most so many records follow.
    remaining: u64,
    /// Exactly so many do: the walk began at the first.
    is_counted: bool,
    pages_read: Cell<u64>,
}

impl Tree {
    pub fn new(file: DataFile, meta: Meta) -> Tree {
        Tree { file, meta, pages: Vec::new(), remaining: 0, is_counted: false, pages_read: Cell::new(0) }
    }

    /// How often it has turned to the file.
    pub fn pages_read(&self) -> u64 {
        self.pages_read.get()
    }

    /// Whether the file ends before its last page.
    pub fn is_short(&self) -> bool {
        self.file.size / self.meta.page_size <= self.meta.last_page
    }

    pub fn order(&self, left: &[u8], right: &[u8]) -> Ordering {
        if self.meta.records.is_ordered_from_the_end {
            left.iter().rev().cmp(right.iter().rev())
        } else {
            left.cmp(right)
        }
    }

    /// Reads the tree of free pages.
    pub fn check_free_list(&mut self) -> Result<()> {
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

    /// The first and the last key of one of so many runs of records of about equal size, unless that run is empty.
    pub fn span(&mut self, part: usize, parts: usize) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
        /// The more subtrees a run has, the more alike the runs are.
        const SUBTREES_PER_PART: usize = 32;
        self.start(self.meta.records)?;
        let mut level: Vec<u64> = self.pages.iter().map(|root| root.number).collect();
        for _ in 0..MAX_DEPTH {
            if parts == 1 || level.len() / SUBTREES_PER_PART >= parts {
                break;
            }
            let Some(children) = self.children(&level)? else { break };
            level = children;
        }
        let run = level.get(level.len() * part / parts..level.len() * (part + 1) / parts).unwrap_or_default();
        let (Some(&first), Some(&last)) = (run.first(), run.last()) else {
            // A tree without a root must not claim any records.
            return if level.is_empty() { self.next_record().map(|_| None) } else { Ok(None) };
        };
        Ok(Some((self.key_below(first, |_| 0)?, self.key_below(last, |page| page.node_count - 1)?)))
    }

    /// The key that is reached from a page by choosing a node in each.
    fn key_below(&mut self, mut number: u64, choose: impl Fn(&Page) -> usize) -> Result<Vec<u8>> {
        self.pages.clear();
        loop {
            self.descend(number)?;
            let page = &self.pages[self.pages.len() - 1];
            let node = page.node(choose(page)).ok_or_else(|| self.malformed(number))?;
            if page.is_leaf {
                return Ok(node.key.to_vec());
            }
            number = node.child();
        }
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
                children.push(node.child());
            }
        }
        Ok(Some(children))
    }

    /// Goes to before the first record within the bound.
    pub fn seek(&mut self, bound: Bound<&Vec<u8>>) -> Result<()> {
        self.start(self.meta.records)?;
        let (Bound::Included(key) | Bound::Excluded(key)) = bound else { return Ok(()) };
        self.is_counted = false;
        while let Some(page) = self.pages.last() {
            // A branch's first key is left out; each other is the least that its subtree may hold.
            let passes_equal = !page.is_leaf || matches!(bound, Bound::Excluded(_));
            let is_passed = |node: Node| self.order(node.key, key).is_lt() || passes_equal && node.key == &key[..];
            let first = usize::from(!page.is_leaf);
            let next = (first..page.node_count).find(|&index| !page.node(index).is_some_and(is_passed));
            let next = next.unwrap_or(page.node_count);
            let child = (!page.is_leaf).then(|| page.node(next - 1).ok_or_else(|| self.malformed(page.number)));
            let (child, depth) = (child.transpose()?.map(|node| node.child()), self.pages.len());
            self.pages[depth - 1].next_node = next;
            let Some(child) = child else { break };
            self.descend(child)?;
        }
        Ok(())
    }

    pub fn next_record(&mut self) -> Result<Option<Record>> {
        while let Some(page) = self.pages.last_mut() {
            if page.next_node == page.node_count {
                self.pages.pop();
                continue;
            }
            page.next_node += 1;
            let page = &self.pages[self.pages.len() - 1];
            let node = page.node(page.next_node - 1).ok_or_else(|| self.malformed(page.number))?;
            if !page.is_leaf {
                self.descend(node.child())?;
                continue;
            }
            let record = Record { key: node.key.to_vec(), value: self.value(page.number, &node)? };
            let remaining = self.remaining.checked_sub(1);
            self.remaining = remaining.ok_or_else(|| self.file.damaged("it holds more records than it claims"))?;
            return Ok(Some(record));
        }
        match self.remaining {
            missing @ 1.. if self.is_counted => Err(self.file.damaged(format_args!("{missing} records are missing"))),
            _ => Ok(None),
        }
    }

    fn start(&mut self, tree: Root) -> Result<()> {
        // The count ends the walk of a tree whose pages point back at each other, so it must be believable.
        if tree.count > self.file.size / NODE_HEADER as u64 {
            return Err(self.file.damaged(format_args!("it claims {} records", tree.count)));
        }
        self.pages.clear();
        (self.remaining, self.is_counted) = (tree.count, true);
        if tree.page == NO_PAGE { Ok(()) } else { self.descend(tree.page) }
    }

    /// Reads the first `length` bytes from the page `page_number` on, and returns them with the page's flags.
    fn read_page(&self, page_number: u64, length: u64) -> Result<(Vec<u8>, u64)> {
        self.pages_read.update(|count| count + 1);
        let bytes = self.file.read(page_number.saturating_mul(self.meta.page_size), length)?;
        match (number(&bytes, 0, 8), number(&bytes, self.meta.format.page_header() - 6, 2)) {
            (Some(own), Some(flags)) if own == page_number && own <= self.meta.last_page => Ok((bytes, flags)),
            _ => Err(self.malformed(page_number)),
        }
    }

    fn descend(&mut self, page_number: u64) -> Result<()> {
        let (bytes, flags) = self.read_page(page_number, self.meta.page_size)?;
        let (format, header) = (self.meta.format, self.meta.format.page_header());
        let offsets_end = format.page_base() + number(&bytes, header - 4, 2).unwrap_or(0) as usize;
        let node_count = offsets_end.saturating_sub(header) / 2;
        if flags & (BRANCH_PAGE | LEAF_PAGE) == 0 || node_count == 0 || self.pages.len() == MAX_DEPTH {
            return Err(self.malformed(page_number));
        }
        let is_leaf = flags & LEAF_PAGE != 0;
        self.pages.push(Page { number: page_number, bytes, format, is_leaf, node_count, next_node: 0 });
        Ok(())
    }

    fn value(&self, page_number: u64, node: &Node) -> Result<Vec<u8>> {
        match node.high {
            0 => Ok(node.rest.get(..node.low as usize).ok_or_else(|| self.malformed(page_number))?.to_vec()),
            BIG_VALUE => {
                let first_page = number(node.rest, 0, 8).ok_or_else(|| self.malformed(page_number))?;
                let header = self.meta.format.page_header();
                let (mut bytes, flags) = self.read_page(first_page, header as u64 + node.low)?;
                if flags & OVERFLOW_PAGE == 0 {
                    return Err(self.malformed(first_page));
                }
                bytes.drain(..header);
                Ok(bytes)
            }
            _ => Err(Error::format(self.file.path.display(), "has named databases or duplicate keys, or is damaged")),
        }
    }

    fn malformed(&self, page_number: u64) -> Error {
        self.file.damaged(format_args!("page {page_number} is malformed"))
    }
}

impl Node<'_> {
    fn child(&self) -> u64 {
        self.high << 32 | self.low
    }
}

impl Page {
    fn node(&self, index: usize) -> Option<Node<'_>> {
        let offset = number(&self.bytes, self.format.page_header() + 2 * index, 2)? as usize;
        let bytes = self.bytes.get(self.format.page_base() + offset..)?;
        let (key, rest) = bytes.get(NODE_HEADER..)?.split_at_checked(number(bytes, 6, 2)? as usize)?;
        Some(Node { low: number(bytes, 0, 4)?, high: number(bytes, 4, 2)?, key, rest })
    }
}
