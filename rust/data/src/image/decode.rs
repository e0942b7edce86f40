//! Decodes image files to the pixels that OpenCV's `imread` gives.

use std::panic::catch_unwind;
use std::path::Path;

use ferrocaffe_proto::files;
use image::ImageFormat;

use super::formats::{self, Fault, bmp, gif, jpeg, png, pnm, tiff, webp};
use super::{FORMATS, Image, budget};
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ColorMode {
    /// Three channels, turned upright as the file's EXIF data says.
    Color,
    /// One channel, turned upright.
    Gray,
    /// One, three or, with transparency, four channels, as stored.
    Native,
}

impl ColorMode {
    pub fn color_if(is_color: bool) -> ColorMode {
        if is_color { ColorMode::Color } else { ColorMode::Gray }
    }

    pub(super) fn channels(self, native: usize) -> usize {
        match self {
            ColorMode::Color => 3,
            ColorMode::Gray => 1,
            ColorMode::Native => native,
        }
    }
}

impl Image {
    pub fn read(path: &Path, mode: ColorMode) -> Result<Image> {
        Image::decode(&files::read_bytes(path)?, mode, &path.to_string_lossy())
    }

    /// Tells the format by content, and refuses a file whose pixels are cut off. `source` names the image in errors.
    pub fn decode(bytes: &[u8], mode: ColorMode, source: &str) -> Result<Image> {
        match decode(bytes, mode, source)? {
            Decoded { is_truncated: true, .. } => Err(Fault::Truncated.of(source)),
            Decoded { image, .. } => Ok(image),
        }
    }

    /// As [`Image::decode`], but like Caffe's data layers it takes what there is of a truncated JPEG.
    pub fn decode_for_training(bytes: &[u8], mode: ColorMode, source: &str) -> Result<Image> {
        let Decoded { image, is_truncated } = decode(bytes, mode, source)?;
        if is_truncated {
            log::warn!("{source}: the JPEG file is truncated; what is there is used");
        }
        Ok(image)
    }
}

pub(super) struct Decoded {
    pub image: Image,
    pub is_truncated: bool,
}

fn decode(bytes: &[u8], mode: ColorMode, source: &str) -> Result<Decoded> {
    let decode = || {
        let image = match formats::of(bytes) {
            Some(ImageFormat::Jpeg) => return jpeg::decode(bytes, mode),
            Some(ImageFormat::Png) => png::decode(bytes, mode),
            Some(ImageFormat::Bmp) => bmp::decode(bytes, mode),
            Some(ImageFormat::Pnm) => pnm::decode(bytes, mode),
            Some(ImageFormat::Tiff) => tiff::decode(bytes, mode),
            Some(ImageFormat::WebP) => webp::decode(bytes, mode),
            Some(ImageFormat::Gif) => gif::decode(bytes, mode),
            Some(other) => Err(format!("it is {}, not {FORMATS}", other.to_mime_type()).into()),
            None if bytes.is_empty() => Err("it is empty (0 bytes)".into()),
            None => Err(format!("it is not {FORMATS}").into()),
        }?;
        Ok(Decoded { image, is_truncated: false })
    };
    let decoded = budget::with_chosen_max_pixels(|| catch_unwind(decode))?;
    decoded.unwrap_or_else(|_| Err("it is damaged".into())).map_err(|fault| fault.of(source))
}
