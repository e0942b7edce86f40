//! Mean images, as a binaryproto file or as the NumPy file that Caffe's Python tools use.

use std::path::Path;

use ferrocaffe_proto::weights::{self, StoredBlob};
use ferrocaffe_proto::{files, headroom, limits};

use crate::{Error, Result};

const NUMPY_MAGIC: &[u8] = b"\x93NUMPY";

/// Reads either format, told apart by content.
pub fn read(path: &Path) -> Result<StoredBlob> {
    match files::read_bytes(path)?.strip_prefix(NUMPY_MAGIC) {
        Some(array) => {
            let _room = headroom::claim(array.len(), 1)?;
            from_numpy(array).map_err(|cause| Error::format(path.display(), cause))
        }
        None => weights::read_blob(path),
    }
}

fn from_numpy(file: &[u8]) -> Result<StoredBlob, String> {
    let (header, body) = match file {
        [1, _, low, high, rest @ ..] => rest.split_at_checked(u16::from_le_bytes([*low, *high]).into()),
        [2 | 3, _, a, b, c, d, rest @ ..] => rest.split_at_checked(u32::from_le_bytes([*a, *b, *c, *d]) as usize),
        _ => None,
    }
    .ok_or("its NumPy header is damaged")?;
    let header = String::from_utf8_lossy(header).replace([' ', 'L'], "");
    let sizes = header.split_once("'shape':(").and_then(|(_, rest)| rest.split_once(')')).ok_or("it has no shape")?.0;
    let shape = sizes.split_terminator(',').map(str::parse).collect::<Result<Vec<usize>, _>>();
    let shape = shape.map_err(|_| format!("its shape is ({sizes})"))?;
    let data: Vec<f32> = match header.contains("'fortran_order':False") {
        true if header.contains("'<f4'") => body.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        true if header.contains("'<f8'") => {
            body.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as f32).collect()
        }
        _ => return Err("a mean must be an array of float32 or float64 in C order".to_owned()),
    };
    if data.len() != limits::element_count(&shape)? {
        return Err(format!("it has {} values for the shape ({sizes})", data.len()));
    }
    Ok(StoredBlob { shape, data, ..StoredBlob::default() })
}
