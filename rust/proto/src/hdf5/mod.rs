//! The part of HDF5 that Caffe uses: groups of numeric arrays.

mod reader;
mod writer;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use reader::{Dataset, Group, Reader};
pub use writer::Writer;

const SIGNATURE: &[u8; 8] = b"\x89HDF\r\n\x1a\n";

pub(crate) fn is_hdf5(bytes: &[u8]) -> bool {
    bytes.starts_with(SIGNATURE)
}

/// False for a pipe, whose first bytes cannot be read twice.
pub(crate) fn is_hdf5_file(path: &Path) -> bool {
    let mut head = [0; SIGNATURE.len()];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut head)).is_ok() && is_hdf5(&head)
}
