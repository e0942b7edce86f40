//! The limits on input. Each is checked before the memory that it guards is allocated.

use crate::headroom::{self, Claim};
use crate::schema::LayerParameter;

/// Bytes in a binary protobuf file: protobuf's own limit.
pub const MAX_BINARY_BYTES: u64 = i32::MAX as u64;
/// Bytes in a prototxt.
pub const MAX_TEXT_BYTES: u64 = 256 << 20;
/// Layers in one file. An empty layer is 3 bytes on disk and kilobytes in memory.
pub const MAX_LAYERS: usize = 100_000;
/// Nested messages, strings and repeated integers in one file. Each takes more room in memory than on disk.
pub const MAX_ENTRIES: usize = 2_000_000;
/// Axes of a blob, as in Caffe.
pub const MAX_AXES: usize = 32;
/// Elements of a blob, as in Caffe.
pub const MAX_ELEMENTS: usize = i32::MAX as usize;
/// Pixels in one image, unless a setting says fewer. A header can claim any size in a few bytes.
pub const MAX_PIXELS: usize = 1 << 28;

/// The number of elements of `shape`, or why no blob can have that shape.
pub fn element_count(shape: &[usize]) -> Result<usize, String> {
    if shape.len() > MAX_AXES {
        return Err(format!("the shape has {} axes; the limit is {MAX_AXES}", shape.len()));
    }
    // Empty axes are left out of the test, so that every partial product fits too.
    let extent = shape.iter().fold(1usize, |product, &size| product.saturating_mul(size.max(1)));
    if extent > MAX_ELEMENTS {
        return Err(format!("the shape {shape:?} is beyond the limit of {MAX_ELEMENTS} elements"));
    }
    Ok(shape.iter().product())
}

/// Counts what one file holds against [`MAX_LAYERS`] and [`MAX_ENTRIES`].
#[derive(Default)]
pub(crate) struct Budget {
    layers: usize,
    entries: usize,
}

impl Budget {
    /// Claims room for decoding a message of so many bytes that has what was counted. Vectors grow by doubling.
    pub fn claim(&self, bytes: usize) -> crate::Result<Claim> {
        const ENTRY_BYTES: usize = 384;
        let layers = self.layers * size_of::<LayerParameter>();
        headroom::claim(3 * (bytes + layers) + ENTRY_BYTES * self.entries, 2 * self.entries)
    }

    pub fn add_layer(&mut self) -> Result<(), String> {
        self.layers += 1;
        if self.layers > MAX_LAYERS { Err(format!("beyond the limit of {MAX_LAYERS} layers")) } else { Ok(()) }
    }

    pub fn add_entries(&mut self, count: usize) -> Result<(), String> {
        self.entries += count;
        if self.entries > MAX_ENTRIES {
            return Err(format!("beyond the limit of {MAX_ENTRIES} messages, strings and integers"));
        }
        Ok(())
    }
}
