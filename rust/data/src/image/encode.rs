//! Encodes image files with the settings of OpenCV's `imencode`.

use std::io::{Cursor, Write};

use image::codecs::jpeg::JpegEncoder;
use image::{ColorType, ImageFormat};

use super::convert::opencv_gray;
use super::{Image, claim, formats};
use crate::{Error, Result};

/// OpenCV's default.
const JPEG_QUALITY: u8 = 95;
/// Covers the encoders' copies of the pixels, and the file as it grows.
const WORKING_BYTES_PER_PIXEL: usize = 20;

/// A file format to encode images in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Encoding(ImageFormat);

impl Encoding {
    /// By a file name's extension, such as `jpg` or `png`.
    pub fn named(extension: &str) -> Result<Encoding> {
        let unknown = || format!("unknown image type \"{extension}\": use jpg, png, bmp, ppm, tiff, webp or gif");
        let format = ImageFormat::from_extension(extension).filter(ImageFormat::writing_enabled);
        format.map(Encoding).ok_or_else(|| Error::Format(unknown()))
    }

    /// Whether `bytes` start like a file in this format.
    pub fn matches(self, bytes: &[u8]) -> bool {
        formats::of(bytes) == Some(self.0)
    }
}

impl Image {
    pub fn encode(&self, Encoding(format): Encoding) -> Result<Vec<u8>> {
        let color = match self.channels {
            1 if format != ImageFormat::Gif => ColorType::L8,
            1 | 3 => ColorType::Rgb8,
            4 => ColorType::Rgba8,
            other => return Err(Error::Format(format!("an image file cannot hold {other} channels"))),
        };
        // Swapping red and blue is its own inverse.
        let copy = self.crop(0..self.height, 0..self.width)?;
        let pixels = copy.converted(color.channel_count().into(), opencv_gray)?.pixels;
        let mut out = Cursor::new(Vec::new());
        let _claim = claim(WORKING_BYTES_PER_PIXEL, self.height, self.width)?;
        let (width, height) = (self.width as u32, self.height as u32);
        match format {
            ImageFormat::Jpeg => {
                JpegEncoder::new_with_quality(&mut out, JPEG_QUALITY).encode(&pixels, width, height, color.into())
            }
            ImageFormat::Pnm if self.channels < 4 => {
                let header = write!(out, "P{}\n{width} {height}\n255\n", if self.channels == 1 { 5 } else { 6 });
                header.and_then(|()| out.write_all(&pixels)).map_err(Into::into)
            }
            _ => image::write_buffer_with_format(&mut out, &pixels, width, height, color, format),
        }
        .map_err(|cause| Error::Format(format!("cannot encode the image: {cause}")))?;
        Ok(out.into_inner())
    }
}
