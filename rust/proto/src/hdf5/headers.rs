//! Encodes all that precedes a file's values, in the format of HDF5 1.8. Every dataset is contiguous, as Caffe's are.

use std::collections::BTreeMap;
use std::io::{self, Write};

use hdf5_core::jenkins_lookup3;

use super::{SIGNATURE, message};
use crate::encoding;

/// A link's name must fit in a message, whose size has 16 bits.
pub const MAX_NAME_BYTES: usize = 65_000;
const SUPERBLOCK: usize = 48;
const UNDEFINED: [u8; 8] = [0xff; 8];

pub type Members = BTreeMap<String, Member>;

pub enum Member {
    Group(Members),
    Dataset(Array),
}

pub struct Array {
    pub element: Element,
    pub shape: Vec<usize>,
    /// Where its values start, counted from the end of the headers.
    pub offset: u64,
}

#[derive(Clone, Copy)]
pub enum Element {
    Float,
    Integer,
    String { bytes: u32 },
}

/// The start of a file in which `value_bytes` follow. Its length depends on no offset, and on no axis's size.
pub fn encode(root: &Members, value_bytes: u64) -> Vec<u8> {
    let encode_for = |values: u64| {
        let mut encoder = Encoder { bytes: vec![0; SUPERBLOCK], values };
        let root = encoder.group(root);
        // Version 2, addresses and lengths of 8 bytes, no flags, base address 0, no extension.
        let end = (values + value_bytes).to_le_bytes();
        let superblock = [*SIGNATURE, [2, 8, 8, 0, 0, 0, 0, 0]].concat();
        let superblock = [&superblock[..], &[0; 4], &UNDEFINED, &end, &root.to_le_bytes()].concat();
        encoder.bytes[..SUPERBLOCK].copy_from_slice(&with_checksum(superblock));
        encoder.bytes
    };
    encode_for(encode_for(0).len() as u64)
}

pub fn write_floats(values: &[f32], out: &mut dyn Write) -> io::Result<()> {
    values.chunks(1 << 14).try_for_each(|piece| {
        out.write_all(piece.iter().map(|value| value.to_le_bytes()).collect::<Vec<_>>().as_flattened())
    })
}

struct Encoder {
    bytes: Vec<u8>,
    /// The address at which the headers end.
    values: u64,
}

impl Encoder {
    fn group(&mut self, members: &Members) -> u64 {
        let mut messages = Vec::new();
        // The links are in the header itself, without a heap or an index.
        add_message(message::LINK_INFO, &[&[0, 0], &UNDEFINED, &UNDEFINED], &mut messages);
        add_message(message::GROUP_INFO, &[&[0, 0]], &mut messages);
        for (name, member) in members {
            let address = match member {
                Member::Group(members) => self.group(members),
                Member::Dataset(array) => self.dataset(array),
            };
            let is_utf8 = !name.is_ascii() && !encoding::has_raw_bytes(name);
            let name = encoding::bytes(name);
            // Version 1, with a character set and a length of two bytes.
            let (head, length) = ([1, 0x11, is_utf8.into()], (name.len() as u16).to_le_bytes());
            add_message(message::LINK, &[&head, &length, &name, &address.to_le_bytes()], &mut messages);
        }
        self.object(&messages)
    }

    fn dataset(&mut self, Array { element, shape, offset }: &Array) -> u64 {
        // Version 1 and the class, three bytes of flags, the size, and where the bits of a number lie.
        let (datatype, element_size) = match *element {
            Element::Float => (vec![0x11, 0x20, 31, 0, 4, 0, 0, 0, 0, 0, 32, 0, 23, 8, 0, 23, 127, 0, 0, 0], 4),
            Element::Integer => (vec![0x10, 0x08, 0, 0, 4, 0, 0, 0, 0, 0, 32, 0], 4),
            Element::String { bytes } => ([[0x13, 0, 0, 0], bytes.to_le_bytes()].concat(), bytes.into()),
        };
        let size = shape.iter().fold(element_size, |size: u64, &axis| size * axis as u64);
        let address = if size == 0 { UNDEFINED } else { (self.values + offset).to_le_bytes() };
        let axes: Vec<u8> = shape.iter().flat_map(|&axis| (axis as u64).to_le_bytes()).collect();
        let mut messages = Vec::new();
        add_message(
            message::DATASPACE,
            &[&[2, shape.len() as u8, 0, (!shape.is_empty()).into()], &axes],
            &mut messages,
        );
        add_message(message::DATATYPE, &[&datatype], &mut messages);
        // Version 3: HDF5's defaults, without a value.
        add_message(message::FILL_VALUE, &[&[3, 0x0a]], &mut messages);
        add_message(message::LAYOUT, &[&[3, 1], &address, &size.to_le_bytes()], &mut messages);
        self.object(&messages)
    }

    /// Appends a header of version 2 whose size has 8 bytes, and returns its address.
    fn object(&mut self, messages: &[u8]) -> u64 {
        let address = self.bytes.len() as u64;
        let header = [&b"OHDR\x02\x03"[..], &(messages.len() as u64).to_le_bytes(), messages].concat();
        self.bytes.extend(with_checksum(header));
        address
    }
}

fn add_message(kind: u8, parts: &[&[u8]], messages: &mut Vec<u8>) {
    let body = parts.concat();
    let [low, high] = (body.len() as u16).to_le_bytes();
    messages.extend([kind, low, high, 0]);
    messages.extend(body);
}

fn with_checksum(mut block: Vec<u8>) -> Vec<u8> {
    block.extend(jenkins_lookup3(&block).to_le_bytes());
    block
}
