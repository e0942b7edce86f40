//! Strips and tiles, and how samples lie in them.

use std::ops::Range;

use tiff::tags::{ByteOrder, PhotometricInterpretation, SampleFormat, Tag};

use super::compression::Compression;
use super::{Directory, Fault};
use crate::image::{value_count, zeros};

const SEPARATE_PLANES: usize = 2;
const HORIZONTAL_DIFFERENCES: usize = 2;

pub struct Blocks<'a> {
    pub image_height: usize,
    pub image_width: usize,
    pub height: usize,
    pub width: usize,
    /// In a pixel.
    pub samples: usize,
    /// In a sample.
    pub bits: usize,
    pub planes: usize,
    pub photometric: PhotometricInterpretation,
    /// The columns and rows that share their chroma samples.
    subsampling: [usize; 2],
    is_little_endian: bool,
    holds_differences: bool,
    compression: Compression,
    file: &'a [u8],
    offsets: Vec<usize>,
    lengths: Vec<usize>,
}

impl<'a> Blocks<'a> {
    pub fn new(directory: &mut Directory, file: &'a [u8]) -> Result<Blocks<'a>, Fault> {
        let ((image_width, image_height), (width, height)) =
            (directory.0.dimensions()?, directory.0.chunk_dimensions());
        let [image_height, image_width, height, width] =
            [image_height, image_width, height.min(image_height), width].map(|size| size as usize);
        let (samples, bits) = (directory.number(Tag::SamplesPerPixel, 1)?, directory.number(Tag::BitsPerSample, 1)?);
        // A tile may be wider than the image.
        value_count(samples, image_height, image_width.max(width))?;
        if directory.number(Tag::SampleFormat, 1)? == SampleFormat::IEEEFP.to_u16().into() {
            return Err("it holds floating-point samples".into());
        }
        if bits > 16 {
            return Err(format!("its samples have {bits} bits; the limit is 16").into());
        }
        let stored = PhotometricInterpretation::from_u16(directory.0.get_tag_unsigned(Tag::PhotometricInterpretation)?);
        let mut photometric = stored.ok_or("its colour space is unknown")?;
        let planes = if directory.number(Tag::PlanarConfiguration, 1)? == SEPARATE_PLANES { samples } else { 1 };
        let is_ycbcr = photometric == PhotometricInterpretation::YCbCr;
        let compression = Compression::new(directory, is_ycbcr && planes == 1)?;
        let mut subsampling = [1, 1];
        if compression.gives_rgb() {
            photometric = PhotometricInterpretation::RGB;
        } else if is_ycbcr {
            subsampling = directory.numbers(Tag::ChromaSubsampling)?.try_into().unwrap_or([2, 2]);
            let is_known = subsampling.iter().all(|step| [1, 2, 4].contains(step));
            if !is_known || subsampling != [1, 1] && (samples, bits, planes) != (3, 8, 1) {
                return Err(format!("its samples cannot have the chroma subsampling {subsampling:?}").into());
            }
        }
        let [offsets, lengths] = match directory.0.find_tag(Tag::TileOffsets)? {
            Some(_) => [Tag::TileOffsets, Tag::TileByteCounts],
            None => [Tag::StripOffsets, Tag::StripByteCounts],
        };
        Ok(Blocks {
            image_height,
            image_width,
            height,
            width,
            samples,
            bits,
            planes,
            photometric,
            subsampling,
            is_little_endian: directory.0.byte_order() == ByteOrder::LittleEndian,
            holds_differences: compression.has_predictor()
                && directory.number(Tag::Predictor, 1)? == HORIZONTAL_DIFFERENCES,
            compression,
            file,
            offsets: directory.numbers(offsets)?,
            lengths: directory.numbers(lengths)?,
        })
    }

    /// In one plane.
    pub fn count(&self) -> usize {
        self.offsets.len() / self.planes
    }

    /// A block's rows in the image, and its first column.
    pub fn place(&self, index: usize) -> (Range<usize>, usize) {
        let across = self.image_width.div_ceil(self.width);
        let top = index / across * self.height;
        (top..self.image_height.min(top + self.height), index % across * self.width)
    }

    /// Fills `out` with the first rows of a block, with the samples of all planes interleaved.
    pub fn read(&self, index: usize, out: &mut [u16]) -> Result<(), Fault> {
        let (row_length, [across, down]) = (self.width * self.samples, self.subsampling);
        let row_bytes = match self.subsampling {
            [1, 1] => (row_length / self.planes * self.bits).div_ceil(8),
            _ => self.width.div_ceil(across) * (across * down + 2),
        };
        let mut bytes = zeros((out.len() / row_length).div_ceil(down) * row_bytes)?;
        for plane in 0..self.planes {
            let block = plane * self.count() + index;
            let rest = self.file.get(self.offsets[block]..).ok_or(Fault::Truncated)?;
            // Some writers overstate the length of plain data.
            let length = if self.compression.is_none() { bytes.len() } else { self.lengths[block] };
            self.compression.expand(rest.get(..length).ok_or(Fault::Truncated)?, self.width, row_bytes, &mut bytes)?;
            for (rows, stored) in out.chunks_mut(down * row_length).zip(bytes.chunks_exact(row_bytes)) {
                match (self.subsampling, self.planes) {
                    ([1, 1], 1) => self.unpack(stored, rows.iter_mut()),
                    ([1, 1], _) => self.unpack(stored, rows[plane..].iter_mut().step_by(self.planes)),
                    _ => self.spread_chroma(stored, rows),
                }
            }
        }
        if self.holds_differences {
            let mask = u16::MAX >> (16 - self.bits);
            for row in out.chunks_exact_mut(row_length) {
                (self.samples..row_length).for_each(|at| row[at] = row[at].wrapping_add(row[at - self.samples]) & mask);
            }
        }
        Ok(())
    }

    fn unpack<'b>(&self, row: &[u8], out: impl Iterator<Item = &'b mut u16>) {
        match self.bits {
            8 => out.zip(row).for_each(|(sample, &byte)| *sample = byte.into()),
            16 => out.zip(row.as_chunks().0).for_each(|(sample, &pair)| {
                *sample = if self.is_little_endian { u16::from_le_bytes(pair) } else { u16::from_be_bytes(pair) };
            }),
            bits => {
                let (mut bytes, mut held, mut count) = (row.iter(), 0u32, 0);
                for sample in out {
                    while count < bits {
                        (held, count) = (held << 8 | u32::from(*bytes.next().unwrap_or(&0)), count + 8);
                    }
                    count -= bits;
                    *sample = (held >> count) as u16 & ((1 << bits) - 1);
                }
            }
        }
    }

    /// Each unit of `stored` is a rectangle of luma samples and their two chroma samples.
    fn spread_chroma(&self, stored: &[u8], rows: &mut [u16]) {
        let [across, down] = self.subsampling;
        for (row, pixels) in rows.as_chunks_mut().0.chunks_exact_mut(self.width).enumerate() {
            for (pixels, unit) in pixels.chunks_mut(across).zip(stored.chunks_exact(across * down + 2)) {
                for (pixel, &luma) in pixels.iter_mut().zip(&unit[row * across..]) {
                    *pixel = [luma, unit[across * down], unit[across * down + 1]].map(u16::from);
                }
            }
        }
    }
}
