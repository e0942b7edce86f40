//! Weights files (`.caffemodel`, binary or HDF5) and mean files.

mod binary;
mod hdf5_file;
mod quantized;

use std::path::Path;

use crate::schema::{BlobProto, BlobShape};
use crate::{Error, Result, files, hdf5, headroom, limits, sniff};

pub(crate) use binary::blob as decode_blob;
pub use hdf5_file::write_hdf5;
pub use quantized::{Quantization, QuantizedWeights, WeightScale, append_layer};

/// A blob as a file holds it, in single precision.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredBlob {
    pub shape: Vec<usize>,
    /// The shape came from `num`, `channels`, `height` and `width`: it matches any shape that leading ones pad to it.
    pub legacy_shape: bool,
    pub data: Vec<f32>,
    /// Empty if the file has none.
    pub diff: Vec<f32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredLayer {
    pub name: String,
    /// An HDF5 file omits shared parameters: they are `None`, or missing from the end.
    pub blobs: Vec<Option<StoredBlob>>,
    /// For an int8 layer, how its input is quantised. Its first blob has the numbers that its codes stand for.
    pub input: Option<Quantization>,
}

impl StoredBlob {
    /// Checks the shape and that the values fill it.
    pub fn from_proto(proto: &BlobProto) -> Result<Self> {
        let values = |single: &[f32], double: &[f64]| match double {
            [] => headroom::try_copy(single),
            _ => {
                let mut values = headroom::try_with_capacity(double.len())?;
                values.extend(double.iter().map(|&value| value as f32));
                Ok(values)
            }
        };
        let legacy = [proto.num, proto.channels, proto.height, proto.width];
        let dims = proto.shape.as_ref().map_or(&[][..], |shape| &shape.dim);
        let (data, diff) = (values(&proto.data, &proto.double_data)?, values(&proto.diff, &proto.double_diff)?);
        Self::checked(legacy, dims, data, diff).map_err(Error::Format)
    }

    pub fn into_proto(self) -> BlobProto {
        let mut proto = BlobProto { data: self.data, diff: self.diff, ..Default::default() };
        match <[usize; 4]>::try_from(&self.shape[..]) {
            Ok(legacy) if self.legacy_shape => {
                [proto.num, proto.channels, proto.height, proto.width] = legacy.map(|size| Some(size as i32));
            }
            _ => proto.shape = Some(BlobShape { dim: self.shape.iter().map(|&size| size as i64).collect() }),
        }
        proto
    }

    fn checked(legacy: [Option<i32>; 4], dims: &[i64], data: Vec<f32>, diff: Vec<f32>) -> Result<Self, String> {
        let legacy_shape = legacy.iter().any(Option::is_some);
        let legacy_dims = legacy.map(|size| i64::from(size.unwrap_or(0)));
        let shape = if legacy_shape { &legacy_dims } else { dims }
            .iter()
            .map(|&size| usize::try_from(size).map_err(|_| format!("the shape has an axis of size {size}")))
            .collect::<Result<Vec<_>, _>>()?;
        let blob = StoredBlob { shape, legacy_shape, data, diff };
        blob.check_counts()?;
        Ok(blob)
    }

    fn check_counts(&self) -> Result<(), String> {
        let count = limits::element_count(&self.shape)?;
        let mismatch =
            |found, part| format!("the shape {:?} needs {count} values, but its {part} has {found}", self.shape);
        match (self.data.len(), self.diff.len()) {
            (found, _) if found != count => Err(mismatch(found, "data")),
            (_, found) if found != count && found != 0 => Err(mismatch(found, "diff")),
            _ => Ok(()),
        }
    }
}

/// Decodes a weights file of any version, binary or HDF5. `source` names it in errors.
/// Layers without blobs are listed too, if the file lists them.
pub fn decode(bytes: &[u8], source: &str) -> Result<Vec<StoredLayer>> {
    if hdf5::is_hdf5(bytes) {
        return hdf5_file::read(&hdf5::Reader::from_bytes(bytes, source)?);
    }
    decode_as(sniff::WEIGHTS, bytes, source, binary::layers)
}

/// [`decode`] for a file.
pub fn read(path: &Path) -> Result<Vec<StoredLayer>> {
    if hdf5::is_hdf5_file(path) {
        return hdf5_file::read(&hdf5::Reader::open(path)?);
    }
    if let Some(layers) = binary::stream_layers(path) {
        return Ok(layers);
    }
    decode(&files::read_bytes(path)?, &path.to_string_lossy())
}

/// Reads a file that holds one `BlobProto`, such as a mean file.
pub fn read_blob(path: &Path) -> Result<StoredBlob> {
    decode_as(sniff::BLOB, &files::read_bytes(path)?, &path.to_string_lossy(), binary::blob)
}

fn decode_as<T>(wanted: &str, bytes: &[u8], source: &str, decode: fn(&[u8]) -> Result<T>) -> Result<T> {
    if let Some(actual) = sniff::binary_kind(bytes).filter(|&actual| actual != wanted) {
        return Err(sniff::mistaken(source, wanted, sniff::identify(bytes).unwrap_or(actual)));
    }
    crate::binary::check_size(bytes)
        .map_err(Error::Format)
        .and_then(|()| decode(bytes))
        .map_err(|error| error.restate(|cause| sniff::explain(bytes, source, wanted, cause)))
}
