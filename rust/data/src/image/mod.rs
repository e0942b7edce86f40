//! Images as OpenCV hands them to Caffe: 8 bits, rows of interleaved channels, blue first.

mod codec;
mod marks;
mod resize;

use std::ops::Range;

use ferrocaffe_proto::limits;
use ferrocaffe_proto::schema::Datum;

use crate::{Error, Result};

pub use codec::{ColorMode, Encoding, MAX_PIXELS};
pub use marks::Mark;

#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    channels: usize,
    height: usize,
    width: usize,
    pixels: Vec<u8>,
}

impl Image {
    /// `pixels` holds `height` rows of `width` pixels of `channels` bytes.
    pub fn new(channels: usize, height: usize, width: usize, pixels: Vec<u8>) -> Result<Image> {
        match value_count(channels, height, width)? {
            count if count == pixels.len() => Ok(Image { channels, height, width, pixels }),
            count => Err(Error::Format(format!(
                "an image of {channels} x {height} x {width} needs {count} bytes, not {}",
                pixels.len()
            ))),
        }
    }

    /// Channels, height and width.
    pub fn shape(&self) -> [usize; 3] {
        [self.channels, self.height, self.width]
    }

    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }

    /// The pixels as a Datum stores them, one channel after another, without a label.
    pub fn to_datum(&self) -> Datum {
        let mut planes = vec![0; self.pixels.len()];
        for (channel, plane) in planes.chunks_exact_mut(self.height * self.width).enumerate() {
            for (value, pixel) in plane.iter_mut().zip(self.pixels.chunks_exact(self.channels)) {
                *value = pixel[channel];
            }
        }
        let [channels, height, width] = self.shape().map(|size| Some(size as i32));
        Datum { channels, height, width, data: Some(planes), encoded: Some(false), ..Datum::default() }
    }

    /// A part that is not empty and lies inside the image.
    pub fn crop(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Image> {
        if rows.is_empty() || columns.is_empty() || rows.end > self.height || columns.end > self.width {
            let (height, width) = (self.height, self.width);
            return Err(Error::Format(format!("a {height} x {width} image has no rows {rows:?}, columns {columns:?}")));
        }
        let part = columns.start * self.channels..columns.end * self.channels;
        let pixels = rows.clone().map(|row| &self.row(row)[part.clone()]).collect::<Vec<_>>().concat();
        Ok(Image { channels: self.channels, height: rows.len(), width: columns.len(), pixels })
    }

    fn row(&self, row: usize) -> &[u8] {
        &self.pixels[row * self.width * self.channels..][..self.width * self.channels]
    }
}

fn value_count(channels: usize, height: usize, width: usize) -> Result<usize> {
    if height.saturating_mul(width) > MAX_PIXELS {
        return Err(Error::Format(format!("{height} x {width} is beyond the limit of {MAX_PIXELS} pixels")));
    }
    match limits::element_count(&[channels, height, width]).map_err(Error::Format)? {
        0 => Err(Error::Format(format!("an image of {channels} x {height} x {width} is empty"))),
        count => Ok(count),
    }
}

/// Zeroed pixels for an image of this shape, or an error if it is beyond the limits or the memory.
fn allocate(channels: usize, height: usize, width: usize) -> Result<Vec<u8>> {
    let count = value_count(channels, height, width)?;
    let mut pixels = limits::try_with_capacity(count).map_err(Error::Format)?;
    pixels.resize(count, 0);
    Ok(pixels)
}
