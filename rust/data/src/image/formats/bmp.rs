//! BMP.

use std::io::Cursor;

use ferrocaffe_proto::headroom::try_copy;
use image::ImageDecoder;
use image::codecs::bmp::BmpDecoder;

use super::Fault;
use crate::image::convert::opencv_gray;
use crate::image::{ColorMode, Image, claim};

const FILE_HEADER_BYTES: usize = 14;
const OS2_HEADER_BYTES: u32 = 12;
/// Of the shortest header that holds all four masks.
const MASKS_HEADER_BYTES: u32 = 56;
const RUN_LENGTHS: [u32; 2] = [1, 2];
const BIT_FIELDS: u32 = 3;
const SIX_BITS_OF_GREEN: u32 = 0x7e0;

pub fn decode(bytes: &[u8], mode: ColorMode) -> Result<Image, Fault> {
    let decoder = BmpDecoder::new(Cursor::new(bytes))?;
    let field = |at: usize| bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |&field| u32::from_le_bytes(field));
    let (header_bytes, green_mask) = (field(FILE_HEADER_BYTES), field(58));
    let bits = field(if header_bytes == OS2_HEADER_BYTES { 22 } else { 26 }) >> 16;
    let compression = if header_bytes == OS2_HEADER_BYTES { 0 } else { field(30) };
    let (has_masks, palette) = (compression == BIT_FIELDS, decoder.get_palette().unwrap_or_default());
    let (channels, (width, height)) = (usize::from(decoder.color_type().channel_count()), decoder.dimensions());
    let mut image = Image::zeros(channels, height as usize, width as usize)?;
    let _claim = claim(4, 1, image.width)?;
    let is_gray = bits <= 8 && palette.iter().take(1 << bits).all(|color| *color == [color[0]; 3]);
    // OpenCV takes every OS/2 file for gray.
    let native = if is_gray || header_bytes == OS2_HEADER_BYTES {
        1
    } else if bits == 32 && has_masks {
        4
    } else {
        3
    };

    if RUN_LENGTHS.contains(&compression) {
        // Pixels that the runs pass over have the first colour. The library makes them black, so it is given indices.
        let (mut file, pixels_at) = (try_copy(bytes)?, bytes.len().min(field(10) as usize));
        let entries = file.get_mut(FILE_HEADER_BYTES + header_bytes as usize..pixels_at).unwrap_or_default();
        entries.as_chunks_mut::<4>().0.iter_mut().zip(0..=u8::MAX).for_each(|(entry, index)| entry.fill(index));
        BmpDecoder::new(Cursor::new(file))?.read_image(&mut image.pixels)?;
        image.pixels.as_chunks_mut().0.iter_mut().for_each(|pixel| *pixel = palette[usize::from(pixel[0])]);
    } else {
        decoder.read_image(&mut image.pixels)?;
    }
    if bits == 16 {
        // OpenCV fills the low bits with zeros.
        let kept = [0xf8, if has_masks && green_mask == SIX_BITS_OF_GREEN { 0xfc } else { 0xf8 }, 0xf8];
        for pixel in image.pixels.chunks_exact_mut(channels) {
            pixel.iter_mut().zip(kept).for_each(|(value, kept)| *value &= kept);
        }
    }
    let to_gray = if native == 4 && header_bytes >= MASKS_HEADER_BYTES { float_gray } else { opencv_gray };
    Ok(image.converted(mode.channels(native), to_gray)?)
}

fn float_gray([red, green, blue]: [u32; 3]) -> u32 {
    (0.299 * red as f32 + 0.587 * green as f32 + 0.114 * blue as f32) as u32
}
