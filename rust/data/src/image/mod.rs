//! Images as OpenCV hands them to Caffe: 8 bits, rows of interleaved channels, blue first.

mod budget;
mod convert;
mod cutout;
mod decode;
mod encode;
mod formats;
mod marks;
mod pixels;
mod resample;
mod resize;

use std::fmt::Display;
use std::ops::Range;

use ferrocaffe_proto::headroom::{self, Claim, try_with_capacity};
use ferrocaffe_proto::limits;
use ferrocaffe_proto::schema::Datum;

use crate::{Error, Result};

pub(crate) use budget::{read_file, with_max_pixels, within_budget};
pub(crate) use cutout::{Cutout, Encoded, Picture};
pub use decode::ColorMode;
pub use encode::Encoding;
pub use marks::Mark;
pub use pixels::{ChannelOrder, PixelLayout, Pixels};
pub(crate) use resample::Window;
pub(crate) use resize::Scaling;

/// The formats that are decoded, for messages.
pub const FORMATS: &str = "JPEG, PNG, BMP, PNM, TIFF, WebP or GIF";
/// About as many as a decoder or an encoder holds at a time.
const LIBRARY_ALLOCATIONS: usize = 64;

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

    fn zeros(channels: usize, height: usize, width: usize) -> Result<Image> {
        Ok(Image { channels, height, width, pixels: allocate(channels, height, width)? })
    }

    /// Channels, height and width.
    pub fn shape(&self) -> [usize; 3] {
        [self.channels, self.height, self.width]
    }

    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }

    pub(crate) fn into_pixels(self) -> Vec<u8> {
        self.pixels
    }

    /// The pixels, one channel after another.
    fn planes(&self) -> Result<Vec<u8>> {
        let mut planes = zeros(self.pixels.len())?;
        for (channel, plane) in planes.chunks_exact_mut(self.height * self.width).enumerate() {
            for (value, pixel) in plane.iter_mut().zip(self.pixels.chunks_exact(self.channels)) {
                *value = pixel[channel];
            }
        }
        Ok(planes)
    }

    /// The image in a raw Datum of bytes.
    pub fn from_datum(datum: &Datum) -> Result<Image> {
        let [channels, height, width] = crate::datum::shape(datum)?;
        if datum.data().is_empty() || !matches!(channels, 1 | 3) {
            return Err(Error::Format("the Datum holds no image: that is one or three channels of bytes".to_owned()));
        }
        let mut image = Image::zeros(channels, height, width)?;
        for (channel, plane) in datum.data().chunks_exact(height * width).take(channels).enumerate() {
            image.pixels.chunks_exact_mut(channels).zip(plane).for_each(|(pixel, &value)| pixel[channel] = value);
        }
        Ok(image)
    }

    /// A raw Datum without a label.
    pub fn to_datum(&self) -> Result<Datum> {
        let [channels, height, width] = self.shape().map(|size| Some(size as i32));
        Ok(Datum { channels, height, width, data: Some(self.planes()?), encoded: Some(false), ..Datum::default() })
    }

    /// A part that is not empty and lies inside the image.
    pub fn crop(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Image> {
        if rows.is_empty() || columns.is_empty() || rows.end > self.height || columns.end > self.width {
            let (height, width) = (self.height, self.width);
            return Err(Error::Format(format!("a {height} x {width} image has no rows {rows:?}, columns {columns:?}")));
        }
        let part = columns.start * self.channels..columns.end * self.channels;
        let mut pixels = try_with_capacity(rows.len() * part.len())?;
        rows.clone().for_each(|row| pixels.extend_from_slice(&self.row(row)[part.clone()]));
        Ok(Image { channels: self.channels, height: rows.len(), width: columns.len(), pixels })
    }

    fn row(&self, row: usize) -> &[u8] {
        &self.pixels[row * self.width * self.channels..][..self.width * self.channels]
    }

    fn row_mut(&mut self, row: usize) -> &mut [u8] {
        &mut self.pixels[row * self.width * self.channels..][..self.width * self.channels]
    }
}

fn value_count(channels: usize, height: usize, width: usize) -> Result<usize> {
    let limit = budget::max_pixels();
    if height.saturating_mul(width) > limit {
        return Err(Error::Format(format!("{height} x {width} is beyond the limit of {limit} pixels")));
    }
    match limits::element_count(&[channels, height, width]).map_err(Error::Format)? {
        0 => Err(Error::Format(format!("an image of {channels} x {height} x {width} is empty"))),
        count => Ok(count),
    }
}

/// Zeroed samples for an image of this shape, or an error if it is beyond the limits or the memory.
fn allocate<T: Clone + Default>(channels: usize, height: usize, width: usize) -> Result<Vec<T>> {
    zeros(value_count(channels, height, width)?)
}

fn zeros<T: Clone + Default>(count: usize) -> Result<Vec<T>> {
    budget::take(count.saturating_mul(size_of::<T>()));
    let mut items = try_with_capacity(count)?;
    items.resize(count, T::default());
    Ok(items)
}

pub(crate) fn joined(parts: &[&[u8]]) -> Result<Vec<u8>> {
    let mut bytes = try_with_capacity(parts.iter().map(|part| part.len()).sum())?;
    parts.iter().for_each(|part| bytes.extend_from_slice(part));
    Ok(bytes)
}

/// Claims the working memory of a library, which allocates it infallibly.
fn claim(bytes_per_pixel: usize, height: usize, width: usize) -> Result<Claim> {
    let bytes = value_count(1, height, width)?.saturating_mul(bytes_per_pixel);
    budget::take(bytes);
    headroom::claim(bytes, LIBRARY_ALLOCATIONS)
}

/// Names the image that an error is about. A lack of memory stays one.
pub(crate) fn within(source: impl Display, cause: Error) -> Error {
    match cause {
        Error::OutOfMemory(cause) => Error::OutOfMemory(format!("{source}: {cause}")),
        other => Error::format(source, other),
    }
}
