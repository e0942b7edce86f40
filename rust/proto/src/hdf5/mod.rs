//! The part of HDF5 that Caffe uses: groups of numeric arrays.
//!
//! `hdf5-pure` decodes datasets, with their layouts, types and filters. Groups are read here, because it lists no soft
//! or external link and takes only UTF-8 names. Files are written here too: it copies all values first, and appends
//! only to datasets of one axis.

mod appender;
mod container;
mod dense;
mod headers;
mod links;
mod object;
mod reader;
mod writer;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use appender::{Appender, Rows};
pub use reader::{Dataset, Group, Reader};
pub use writer::Writer;

const SIGNATURE: &[u8; 8] = b"\x89HDF\r\n\x1a\n";

/// The types of the messages in an object's header.
mod message {
    pub const DATASPACE: u8 = 0x01;
    pub const LINK_INFO: u8 = 0x02;
    pub const DATATYPE: u8 = 0x03;
    pub const FILL_VALUE: u8 = 0x05;
    pub const LINK: u8 = 0x06;
    pub const LAYOUT: u8 = 0x08;
    pub const GROUP_INFO: u8 = 0x0a;
    pub const CONTINUATION: u8 = 0x10;
    pub const SYMBOL_TABLE: u8 = 0x11;
}

pub(crate) fn is_hdf5(bytes: &[u8]) -> bool {
    bytes.starts_with(SIGNATURE)
}

/// False for a pipe, whose first bytes cannot be read twice.
pub(crate) fn is_hdf5_file(path: &Path) -> bool {
    let mut head = [0; SIGNATURE.len()];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut head)).is_ok() && is_hdf5(&head)
}
