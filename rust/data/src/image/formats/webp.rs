//! WebP. Of an animation it is the first frame.

use std::borrow::Cow;
use std::io::Cursor;

use image_webp::{DecodingError, WebPDecoder};

use super::Fault;
use crate::image::convert::cvt_color_gray;
use crate::image::{ColorMode, Image, claim, joined};

const FILE_HEADER_BYTES: usize = 12;
const CHUNK_HEADER_BYTES: usize = 8;
const FRAME_FLAGS_AT: usize = CHUNK_HEADER_BYTES + 15;
const DO_NOT_BLEND: u8 = 2;

impl From<DecodingError> for Fault {
    fn from(cause: DecodingError) -> Fault {
        cause.to_string().into()
    }
}

pub fn decode(bytes: &[u8], mode: ColorMode) -> Result<Image, Fault> {
    if chunk_end(bytes, 0).is_none_or(|end| end > bytes.len()) {
        return Err(Fault::Truncated);
    }
    let bytes = without_blending(bytes)?;
    let mut decoder = WebPDecoder::new(Cursor::new(&bytes[..]))?;
    decoder.set_memory_limit(bytes.len());
    let (channels, (width, height)) = (if decoder.has_alpha() { 4 } else { 3 }, decoder.dimensions());
    let mut image = Image::zeros(channels, height as usize, width as usize)?;
    // The decoder holds the frame, its transparency, and an animation's canvas.
    let _claim = claim(if decoder.is_animated() { 16 } else { 8 }, image.height, image.width)?;
    decoder.read_image(&mut image.pixels)?;
    let exif = decoder.exif_metadata().ok().flatten();
    Ok(image.converted(mode.channels(channels), cvt_color_gray)?.upright_by_exif(exif.as_deref(), mode)?)
}

fn chunk_end(bytes: &[u8], start: usize) -> Option<usize> {
    let length = u32::from_le_bytes(*bytes.get(start + 4..)?.first_chunk()?);
    (start + CHUNK_HEADER_BYTES).checked_add(length as usize)
}

/// libwebp copies an animation's first frame. The library would blend it with the empty canvas, which rounds.
fn without_blending(bytes: &[u8]) -> crate::Result<Cow<'_, [u8]>> {
    let next = |&start: &usize| chunk_end(bytes, start).filter(|&end| end < bytes.len()).map(|end| end + end % 2);
    let mut chunks = std::iter::successors(Some(FILE_HEADER_BYTES), next);
    let frame = chunks.find(|&start| bytes.get(start..start + 4) == Some(b"ANMF"));
    Ok(match frame.and_then(|start| bytes.split_at_checked(start + FRAME_FLAGS_AT)) {
        Some((head, [flags, tail @ ..])) => joined(&[head, &[flags | DO_NOT_BLEND], tail])?.into(),
        _ => bytes.into(),
    })
}
