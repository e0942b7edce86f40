//! Decodes and encodes image files with the conversions that OpenCV's `imread` and `imencode` apply.

use std::error::Error as StdError;
use std::io::Cursor;
use std::panic::catch_unwind;
use std::path::Path;

use ferrocaffe_proto::{files, limits};
use image::codecs::jpeg::JpegEncoder;
use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageDecoder, ImageFormat, ImageReader};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions};

use super::{Image, allocate, value_count};
use crate::{Error, Result};

/// The most pixels in one image. A header can claim any size in a few bytes.
pub const MAX_PIXELS: usize = 1 << 28;
/// OpenCV's default.
const JPEG_QUALITY: u8 = 95;

type Decoded = Result<Image, Box<dyn StdError>>;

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
}

/// A file format to encode images in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Encoding(ImageFormat);

impl Encoding {
    /// By a file name's extension, such as `jpg` or `png`.
    pub fn named(extension: &str) -> Result<Encoding> {
        match ImageFormat::from_extension(extension).filter(ImageFormat::writing_enabled) {
            Some(format) => Ok(Encoding(format)),
            None => Err(Error::Format(format!("unknown image type \"{extension}\": use jpg, png, bmp, ppm or tiff"))),
        }
    }

    /// Whether `bytes` start like a file in this format.
    pub fn matches(self, bytes: &[u8]) -> bool {
        image::guess_format(bytes).is_ok_and(|format| format == self.0)
    }
}

impl Image {
    pub fn read(path: &Path, mode: ColorMode) -> Result<Image> {
        Image::decode(&files::read_bytes(path)?, mode, &path.to_string_lossy())
    }

    /// Decodes JPEG, PNG, BMP, PNM or TIFF, told apart by content. `source` names the image in errors.
    pub fn decode(bytes: &[u8], mode: ColorMode, source: &str) -> Result<Image> {
        let decode = || match image::guess_format(bytes) {
            Ok(ImageFormat::Jpeg) => decode_jpeg(bytes, mode).inspect(|_| warn_if_cut_short(bytes, source)),
            Ok(format) => decode_other(bytes, format, mode),
            Err(_) if bytes.is_empty() => Err("it is empty (0 bytes)".into()),
            Err(_) => Err("it is not JPEG, PNG, BMP, PNM or TIFF".into()),
        };
        catch_unwind(decode)
            .unwrap_or_else(|_| Err("it is damaged".into()))
            .map_err(|cause| Error::format(source, format_args!("cannot decode the image: {cause}")))
    }

    pub fn encode(&self, encoding: Encoding) -> Result<Vec<u8>> {
        let color = match self.channels {
            1 => ColorType::L8,
            3 => ColorType::Rgb8,
            4 => ColorType::Rgba8,
            other => return Err(Error::Format(format!("an image file cannot hold {other} channels"))),
        };
        let pixels = self.clone().with_red_and_blue_swapped().pixels;
        let (width, height, mut out) = (self.width as u32, self.height as u32, Cursor::new(Vec::new()));
        match encoding.0 {
            ImageFormat::Jpeg => {
                JpegEncoder::new_with_quality(&mut out, JPEG_QUALITY).encode(&pixels, width, height, color.into())
            }
            ImageFormat::Pnm if self.channels < 4 => {
                let header = format!("P{}\n{width} {height}\n255\n", if self.channels == 1 { 5 } else { 6 });
                return Ok([header.as_bytes(), &pixels].concat());
            }
            format => image::write_buffer_with_format(&mut out, &pixels, width, height, color, format),
        }
        .map_err(|cause| Error::Format(format!("cannot encode the image: {cause}")))?;
        Ok(out.into_inner())
    }

    fn with_red_and_blue_swapped(mut self) -> Image {
        if self.channels >= 3 {
            self.pixels.chunks_exact_mut(self.channels).for_each(|pixel| pixel.swap(0, 2));
        }
        self
    }

    /// From gray or RGB, with or without alpha, to `channels` in OpenCV's order.
    fn converted(self, channels: usize, to_gray: fn([u32; 3]) -> u32) -> Result<Image> {
        if channels == self.channels {
            return Ok(self.with_red_and_blue_swapped());
        }
        let mut pixels = allocate(channels, self.height, self.width)?;
        for (target, source) in pixels.chunks_exact_mut(channels).zip(self.pixels.chunks_exact(self.channels)) {
            let [red, green, blue] = *source.first_chunk().unwrap_or(&[source[0]; 3]);
            match target {
                [gray] => *gray = to_gray([red, green, blue].map(u32::from)) as u8,
                _ => target.copy_from_slice(&[blue, green, red, source[source.len() - 1]][..channels]),
            }
        }
        Ok(Image { channels, pixels, ..self })
    }

    fn upright(self, orientation: Orientation) -> Result<Image> {
        // The flips apply to the stored image, before it is transposed.
        let (transpose, flip_rows, flip_columns) = match orientation {
            Orientation::NoTransforms => return Ok(self),
            Orientation::FlipHorizontal => (false, false, true),
            Orientation::Rotate180 => (false, true, true),
            Orientation::FlipVertical => (false, true, false),
            Orientation::Rotate90FlipH => (true, false, false),
            Orientation::Rotate90 => (true, true, false),
            Orientation::Rotate270FlipH => (true, true, true),
            Orientation::Rotate270 => (true, false, true),
        };
        let (height, width) = if transpose { (self.width, self.height) } else { (self.height, self.width) };
        let mut pixels = allocate(self.channels, height, width)?;
        for (index, pixel) in pixels.chunks_exact_mut(self.channels).enumerate() {
            let (row, column) = if transpose { (index % width, index / width) } else { (index / width, index % width) };
            let row = if flip_rows { self.height - 1 - row } else { row };
            let column = if flip_columns { self.width - 1 - column } else { column };
            pixel.copy_from_slice(&self.row(row)[column * self.channels..][..self.channels]);
        }
        Ok(Image { channels: self.channels, height, width, pixels })
    }
}

/// libpng's weights, which truncate.
fn png_gray([red, green, blue]: [u32; 3]) -> u32 {
    (9797 * red + 19234 * green + 3737 * blue) >> 15
}

/// OpenCV's own weights, which round.
fn opencv_gray([red, green, blue]: [u32; 3]) -> u32 {
    (4899 * red + 9617 * green + 1868 * blue + (1 << 13)) >> 14
}

fn output_channels(mode: ColorMode, stored: usize) -> usize {
    match (mode, stored) {
        (ColorMode::Gray, _) | (ColorMode::Native, 1) => 1,
        (ColorMode::Color, _) | (ColorMode::Native, 3) => 3,
        (ColorMode::Native, _) => 4,
    }
}

/// A decoder allocates its working memory infallibly, so the allocation is tried first.
fn check_memory(bytes_per_pixel: usize, height: usize, width: usize) -> Result<()> {
    let wanted = value_count(1, height, width)?.saturating_mul(bytes_per_pixel);
    limits::try_with_capacity::<u8>(wanted).map(drop).map_err(Error::Format)
}

fn decode_jpeg(bytes: &[u8], mode: ColorMode) -> Decoded {
    let options = DecoderOptions::default().set_max_width(u16::MAX.into()).set_max_height(u16::MAX.into());
    // Like libjpeg, make the best of a file with flaws: real data sets have them.
    let options = options.set_strict_mode(false);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers()?;
    let (width, height) = decoder.dimensions().ok_or("it has no frame")?;
    check_memory(12, height, width)?;
    // Gray is the stored luminance, not a mix of the decoded colours.
    let (space, channels) = match (decoder.input_colorspace(), mode) {
        (Some(ColorSpace::Luma), _) | (Some(ColorSpace::YCbCr), ColorMode::Gray) => (ColorSpace::Luma, 1),
        _ => (ColorSpace::RGB, 3),
    };
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.jpeg_set_out_colorspace(space));
    let image = Image::new(channels, height, width, decoder.decode()?)?;
    let image = image.converted(output_channels(mode, channels), opencv_gray)?;
    Ok(image.upright(orientation.filter(|_| mode != ColorMode::Native).unwrap_or(Orientation::NoTransforms))?)
}

fn warn_if_cut_short(jpeg: &[u8], source: &str) {
    const START_OF_SCAN: &[u8] = b"\xff\xda";
    const END_OF_IMAGE: &[u8] = b"\xff\xd9";
    if jpeg.windows(2).rfind(|marker| [START_OF_SCAN, END_OF_IMAGE].contains(marker)) == Some(START_OF_SCAN) {
        log::warn!("{source}: the JPEG file is truncated; what is there is used");
    }
}

fn decode_other(bytes: &[u8], format: ImageFormat, mode: ColorMode) -> Decoded {
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
    let (width, height) = decoder.dimensions();
    let (height, width, color) = (height as usize, width as usize, decoder.color_type());
    check_memory(2 * usize::from(color.bytes_per_pixel()), height, width)?;
    let channels = usize::from(color.channel_count());
    let orientation = decoder.orientation().ok().filter(|_| mode != ColorMode::Native || format == ImageFormat::Tiff);
    let stored = DynamicImage::from_decoder(decoder)?.into_bytes();
    let pixels = match usize::from(color.bytes_per_pixel()) / channels {
        1 => stored,
        2 => stored.as_chunks().0.iter().map(|&value| (u16::from_ne_bytes(value) >> 8) as u8).collect(),
        _ => return Err("it holds floating-point samples".into()),
    };
    let to_gray = if format == ImageFormat::Png { png_gray } else { opencv_gray };
    let image = Image::new(channels, height, width, pixels)?.converted(output_channels(mode, channels), to_gray)?;
    Ok(image.upright(orientation.unwrap_or(Orientation::NoTransforms))?)
}
