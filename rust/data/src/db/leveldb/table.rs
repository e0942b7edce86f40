//! A sorted table: checksummed blocks of prefix-compressed entries, an index block, and a footer.

use std::sync::Arc;

use ferrocaffe_proto::headroom;

use super::manifest::TableFile;
use super::{Entry, Input, checksum};
use crate::Result;
use crate::db::{DataFile, number};

const FOOTER_SIZE: u64 = 48;
const MAGIC: u64 = 0xdb47_7524_8b80_fb57;
/// The compression type and the checksum that follow each block.
const TRAILER_SIZE: usize = 5;
/// Snappy's densest element turns 3 bytes into 64.
const MAX_EXPANSION: usize = 22;

pub struct Table {
    file: Arc<DataFile>,
    index: Block,
    block: Block,
}

#[derive(Default)]
struct Block {
    entries: Vec<u8>,
    offset: usize,
    key: Vec<u8>,
}

impl Table {
    pub fn open(listed: &TableFile) -> Result<Table> {
        let file = listed.held.clone().map_or_else(|| DataFile::open(listed.path.clone()).map(Arc::new), Ok)?;
        let footer = file.read(listed.size.saturating_sub(FOOTER_SIZE), FOOTER_SIZE)?;
        let mut handles = Input(&footer);
        let index = handle(&mut handles).and_then(|_meta_index| handle(&mut handles));
        let index = index.filter(|_| number(&footer, 40, 8) == Some(MAGIC));
        let index = read_block(&file, index.ok_or_else(|| file.damaged("the footer is malformed"))?)?;
        Ok(Table { file, index, block: Block::default() })
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let malformed = || self.file.damaged("a block is malformed");
        while self.block.is_finished() {
            if self.index.is_finished() {
                return Ok(None);
            }
            let next = self.index.advance().and_then(|(_, value)| handle(&mut Input(value)));
            self.block = read_block(&self.file, next.ok_or_else(malformed)?)?;
        }
        let (key, value) = self.block.advance().ok_or_else(malformed)?;
        let (key, tag) = split_key(key).ok_or_else(malformed)?;
        let _room = headroom::claim(key.len() + value.len(), 2)?;
        Ok(Some(Entry { key: key.to_vec(), sequence: tag >> 8, value: (tag & 0xff != 0).then(|| value.to_vec()) }))
    }
}

/// Splits a stored key into the user's key and a tag: the sequence number, and a low byte that is 0 for a deletion.
pub fn split_key(stored: &[u8]) -> Option<(&[u8], u64)> {
    stored.split_last_chunk().map(|(key, tag)| (key, u64::from_le_bytes(*tag)))
}

/// A block's offset and size.
fn handle(input: &mut Input) -> Option<(u64, u64)> {
    Some((input.varint()?, input.varint()?))
}

fn read_block(file: &DataFile, (offset, size): (u64, u64)) -> Result<Block> {
    let fail = |cause: &str| file.damaged(format_args!("the block at offset {offset} {cause}"));
    let mut bytes = file.read(offset, size.saturating_add(TRAILER_SIZE as u64))?;
    let size = bytes.len() - TRAILER_SIZE;
    if number(&bytes, size + 1, 4) != Some(checksum(&bytes[..=size])) {
        return Err(fail("fails its checksum"));
    }
    let compression = bytes[size];
    bytes.truncate(size);
    let mut entries = match compression {
        0 => bytes,
        1 => decompress(&bytes)?.ok_or_else(|| fail("cannot be decompressed"))?,
        _ => return Err(fail("is compressed, but not with Snappy")),
    };
    // The block ends with the offsets of its restart points, and their number; reading in order needs neither.
    let end = entries.len().checked_sub(4).and_then(|end| end.checked_sub(4 * number(&entries, end, 4)? as usize));
    entries.truncate(end.ok_or_else(|| fail("is malformed"))?);
    Ok(Block { entries, ..Block::default() })
}

/// `None` if it is malformed.
fn decompress(compressed: &[u8]) -> Result<Option<Vec<u8>>> {
    let size = snap::raw::decompress_len(compressed).ok().filter(|size| size / MAX_EXPANSION <= compressed.len());
    let Some(size) = size else { return Ok(None) };
    let mut bytes = headroom::try_with_capacity(size)?;
    bytes.resize(size, 0);
    Ok(snap::raw::Decoder::new().decompress(compressed, &mut bytes).ok().map(|_| bytes))
}

impl Block {
    fn is_finished(&self) -> bool {
        self.offset == self.entries.len()
    }

    /// The next key and value.
    fn advance(&mut self) -> Option<(&[u8], &[u8])> {
        let mut input = Input(&self.entries[self.offset..]);
        let shared = input.varint().filter(|&shared| shared <= self.key.len() as u64)?;
        let (unshared, value_size) = (input.varint()?, input.varint()?);
        self.key.truncate(shared as usize);
        self.key.extend_from_slice(input.bytes(unshared)?);
        let value = input.bytes(value_size)?;
        self.offset = self.entries.len() - input.0.len();
        Some((&self.key, value))
    }
}
