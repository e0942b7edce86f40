//! TIFF and BigTIFF: the first page, as libtiff's RGBA interface converts it.
//!
//! The `tiff` crate reads the directory. It refuses the pixels of palette, Group 3 and subsampled files, so strips and
//! tiles go to the decompressors from here.

mod blocks;
mod colors;
mod compression;

use std::io::Cursor;

use ferrocaffe_proto::headroom;
use image::metadata::Orientation;
use tiff::TiffError;
use tiff::decoder::Decoder;
use tiff::decoder::ifd::Value;
use tiff::tags::Tag;

use super::Fault;
use crate::image::convert::opencv_gray;
use crate::image::{ColorMode, Image, LIBRARY_ALLOCATIONS, allocate};
use blocks::Blocks;
use colors::Colors;

const BIG_TIFF: usize = 43;
/// ReferenceBlackWhite.
const LAST_PIXEL_TAG: usize = 532;

impl From<TiffError> for Fault {
    fn from(cause: TiffError) -> Fault {
        match cause {
            TiffError::IoError(cause) => cause.into(),
            other => other.to_string().into(),
        }
    }
}

struct Directory<'a>(Decoder<Cursor<&'a [u8]>>);

impl Directory<'_> {
    fn number(&mut self, tag: Tag, default: usize) -> Result<usize, Fault> {
        Ok(self.numbers(tag)?.first().copied().unwrap_or(default))
    }

    fn numbers<T: TryFrom<u64>>(&mut self, tag: Tag) -> Result<Vec<T>, Fault> {
        Ok(self.0.find_tag_unsigned_vec(tag)?.unwrap_or_default())
    }

    fn fractions<const N: usize>(&mut self, tag: Tag, default: [f32; N]) -> Result<[f32; N], Fault> {
        let Some(Value::List(values)) = self.0.find_tag(tag)? else { return Ok(default) };
        let fraction = |value: &Value| match *value {
            Value::Rational(above, below) => Some((f64::from(above) / f64::from(below.max(1))) as f32),
            _ => value.clone().into_u32().ok().map(|whole| whole as f32),
        };
        Ok(values.iter().take(N).filter_map(fraction).collect::<Vec<_>>().try_into().unwrap_or(default))
    }
}

pub fn decode(bytes: &[u8], mode: ColorMode) -> Result<Image, Fault> {
    let values = directory_values(bytes).ok_or(Fault::Truncated)?;
    let _claim = headroom::claim(values.saturating_mul(2 * size_of::<Value>()), LIBRARY_ALLOCATIONS)?;
    let mut directory = Directory(Decoder::new(Cursor::new(bytes))?);
    let blocks = Blocks::new(&mut directory, bytes)?;
    let colors = Colors::new(&mut directory, &blocks, mode)?;
    let mut image = Image::zeros(colors.channels(), blocks.image_height, blocks.image_width)?;
    let (channels, row_length) = (image.channels, blocks.width * blocks.samples);
    let mut samples = allocate(blocks.samples, blocks.height, blocks.width)?;
    for index in 0..blocks.count() {
        let (rows, left) = blocks.place(index);
        blocks.read(index, &mut samples[..rows.len() * row_length])?;
        for (row, samples) in rows.zip(samples.chunks_exact(row_length)) {
            colors.convert(samples, &mut image.row_mut(row)[left * channels..]);
        }
    }
    let orientation = directory.number(Tag::Orientation, 1).ok().and_then(|code| u8::try_from(code).ok());
    // To OpenCV, two colours are gray.
    let native = if blocks.bits * blocks.samples == 1 { 1 } else { channels };
    Ok(image.converted(mode.channels(native), opencv_gray)?.upright(orientation.and_then(Orientation::from_exif))?)
}

/// How many values the first directory announces for the tags that describe pixels. The crate allocates them unread.
fn directory_values(bytes: &[u8]) -> Option<usize> {
    let number = |at: usize, size: usize| {
        let (field, append) = (bytes.get(at..)?.get(..size)?, |sum: u64, &byte: &u8| sum << 8 | u64::from(byte));
        usize::try_from(if bytes[0] == b'I' { field.iter().rfold(0, append) } else { field.iter().fold(0, append) })
            .ok()
    };
    let (offset_size, count_size) = if number(2, 2)? == BIG_TIFF { (8, 8) } else { (4, 2) };
    let start = number(offset_size, offset_size)?;
    (0..number(start, count_size)?).try_fold(0usize, |sum, index| {
        let entry = start + count_size + index * (4 + 2 * offset_size);
        let count = number(entry + 4, offset_size)?;
        Some(if number(entry, 2)? <= LAST_PIXEL_TAG { sum.saturating_add(count) } else { sum })
    })
}
