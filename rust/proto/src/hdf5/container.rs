//! An open file's bytes and superblock. Errors are bare causes, to which the reader adds file and object.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use hdf5_core::jenkins_lookup3;
use hdf5_pure::{FormatError, Source};

use super::SIGNATURE;

pub type Parsed<T> = Result<T, String>;

pub enum Bytes {
    File { file: Mutex<File>, size: u64 },
    Memory(Vec<u8>),
}

impl Source for Bytes {
    fn len(&self) -> u64 {
        match self {
            Bytes::File { size, .. } => *size,
            Bytes::Memory(bytes) => bytes.len() as u64,
        }
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<(), FormatError> {
        self.check_range(offset, out.len() as u64).map_err(FormatError::Source)?;
        match self {
            Bytes::File { file, .. } => {
                let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
                let read = file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(out));
                read.map_err(|cause| FormatError::Source(cause.to_string()))?;
            }
            Bytes::Memory(bytes) => out.copy_from_slice(&bytes[offset as usize..][..out.len()]),
        }
        Ok(())
    }
}

impl Bytes {
    fn check_range(&self, offset: u64, length: u64) -> Parsed<()> {
        let fits = offset.saturating_add(length) <= self.len();
        if fits { Ok(()) } else { Err(format!("the file has no {length} bytes at offset {offset}")) }
    }

    pub fn read(&self, offset: u64, length: u64) -> Parsed<Vec<u8>> {
        self.check_range(offset, length)?;
        // Headers are small, unless the file is damaged.
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(length as usize).map_err(|_| format!("a header claims {length} bytes"))?;
        bytes.resize(length as usize, 0);
        self.read_at(offset, &mut bytes).map_err(|cause| cause.to_string())?;
        Ok(bytes)
    }
}

#[derive(Clone)]
pub struct Container {
    bytes: Arc<Bytes>,
    /// The widths of addresses and of lengths, in bytes.
    pub address_size: u64,
    pub length_size: u64,
    /// What addresses count from.
    base: u64,
    pub root: u64,
    superblock: Superblock,
}

#[derive(Clone)]
struct Superblock {
    offset: u64,
    /// Up to the root's address, and the checksum after it if there is one.
    bytes: Vec<u8>,
    root: Range<usize>,
}

impl Container {
    pub fn open(bytes: Arc<Bytes>) -> Parsed<Container> {
        // A user block, such as MATLAB writes, may come first.
        let mut offsets = std::iter::once(0).chain((9..63).map(|power| 1 << power)).take_while(|&at| at < bytes.len());
        let offset = offsets.find(|&at| bytes.read(at, 8).is_ok_and(|head| head == SIGNATURE));
        let offset = offset.ok_or("it lacks HDF5's signature")?;
        let head = bytes.read(offset, 16)?;
        let [address_size, length_size] = if head[8] < 2 { [head[13], head[14]] } else { [head[9], head[10]] };
        if ![address_size, length_size].iter().all(|size| [2, 4, 8].contains(size)) {
            return Err(format!("addresses of {address_size} bytes and lengths of {length_size}"));
        }
        let width = usize::from(address_size);
        let (base, base_to_root, checksum) = match head[8] {
            0 => (24, 4 * width + usize::from(length_size), 0),
            1 => (28, 4 * width + usize::from(length_size), 0),
            2 | 3 => (12, 3 * width, 4),
            version => return Err(format!("a superblock of version {version}")),
        };
        let root = base + base_to_root..base + base_to_root + width;
        let superblock = bytes.read(offset, (root.end + checksum) as u64)?;
        if checksum > 0 {
            without_checksum(&superblock)?;
        }
        Ok(Container {
            bytes,
            address_size: address_size.into(),
            length_size: length_size.into(),
            base: Fields(&superblock[base..]).number(address_size.into())?,
            root: Fields(&superblock[root.clone()]).number(address_size.into())?,
            superblock: Superblock { offset, bytes: superblock, root },
        })
    }

    pub fn read(&self, address: u64, length: u64) -> Parsed<Vec<u8>> {
        self.bytes.read(self.base.saturating_add(address), length)
    }

    /// The `length` bytes after the `signature` at `address`.
    pub fn read_signed(&self, signature: &str, address: u64, length: u64) -> Parsed<Vec<u8>> {
        let mut bytes = self.read(address, length.saturating_add(4))?;
        let is_signed = bytes.drain(..4).eq(signature.bytes());
        if is_signed { Ok(bytes) } else { Err(format!("there is no {signature} block at address {address}")) }
    }

    pub fn is_defined(&self, address: u64) -> bool {
        address != u64::MAX >> (64 - 8 * self.address_size)
    }

    /// The file as if the object at `address` were its root, for the library, which opens objects only by path.
    pub fn rooted_at(&self, address: u64) -> Container {
        let mut view = Container { root: address, ..self.clone() };
        let Superblock { bytes, root, .. } = &mut view.superblock;
        bytes[root.clone()].copy_from_slice(&address.to_le_bytes()[..root.len()]);
        let (covered, checksum) = bytes.split_at_mut(root.end);
        checksum.copy_from_slice(&jenkins_lookup3(covered).to_le_bytes()[..checksum.len()]);
        view
    }
}

impl Source for Container {
    fn len(&self) -> u64 {
        self.bytes.len()
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<(), FormatError> {
        self.bytes.read_at(offset, out)?;
        let start = offset.max(self.superblock.offset);
        let shown = self.superblock.bytes.iter().skip((start - self.superblock.offset) as usize);
        out.iter_mut().skip((start - offset) as usize).zip(shown).for_each(|(out, byte)| *out = *byte);
        Ok(())
    }
}

/// Checks the checksum with which `block` ends.
pub fn without_checksum(block: &[u8]) -> Parsed<&[u8]> {
    match block.split_last_chunk() {
        Some((covered, &checksum)) if jenkins_lookup3(covered) == u32::from_le_bytes(checksum) => Ok(covered),
        _ => Err("a checksum is wrong".into()),
    }
}

/// The unread rest of a structure.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn take(&mut self, length: u64) -> Parsed<&'a [u8]> {
        let length = usize::try_from(length).unwrap_or(usize::MAX);
        Ok(self.0.split_off(..length).ok_or("a structure ends too soon")?)
    }

    pub fn skip(&mut self, length: u64) -> Parsed<&mut Self> {
        self.take(length).map(|_| self)
    }

    /// A little-endian number of `width` bytes.
    pub fn number(&mut self, width: u64) -> Parsed<u64> {
        Ok(self.take(width)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    /// The bytes up to the next NUL.
    pub fn terminated(&mut self) -> Parsed<&'a [u8]> {
        let text = self.take(self.0.iter().position(|&byte| byte == 0).ok_or("a name has no end")? as u64)?;
        self.skip(1).map(|_| text)
    }
}
