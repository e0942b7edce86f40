//! GIF: the first frame, on the background colour.

use std::io::Read;

use gif::{Decoder, DecodingError};

use super::Fault;
use crate::image::convert::cvt_color_gray;
use crate::image::{ColorMode, Image, allocate};

impl From<DecodingError> for Fault {
    fn from(cause: DecodingError) -> Fault {
        match cause {
            DecodingError::UnexpectedEof => Fault::Truncated,
            DecodingError::Io(cause) => cause.into(),
            other => other.to_string().into(),
        }
    }
}

pub fn decode(bytes: &[u8], mode: ColorMode) -> Result<Image, Fault> {
    let mut decoder = Decoder::new(bytes)?;
    let mut image = Image::zeros(4, decoder.height().into(), decoder.width().into())?;
    let frame = decoder.next_frame_info()?.ok_or("it has no frame")?.clone();
    let mut indices = allocate(1, frame.height.into(), frame.width.into())?;
    decoder.read_into_buffer(&mut indices)?;

    let [local, global] =
        [frame.palette.as_deref(), decoder.global_palette()].map(|palette| palette.unwrap_or(&[]).as_chunks().0);
    if let Some(&[red, green, blue]) = decoder.bg_color().and_then(|index| global.get(index)) {
        image.pixels.as_chunks_mut().0.fill([red, green, blue, 0]);
    }
    for (row, indices) in (usize::from(frame.top)..image.height).zip(indices.chunks_exact(frame.width.into())) {
        let pixels = image.row_mut(row).as_chunks_mut().0.iter_mut().skip(frame.left.into());
        for (pixel, &index) in pixels.zip(indices).filter(|(_, index)| frame.transparent != Some(**index)) {
            let color = local.get(usize::from(index)).or(global.get(usize::from(index)));
            let &[red, green, blue] = color.ok_or("a pixel's colour is not in the palette")?;
            *pixel = [red, green, blue, u8::MAX];
        }
    }
    let has_alpha = mode == ColorMode::Native && ends_transparent(decoder, frame.transparent.is_some());
    Ok(image.converted(mode.channels(if has_alpha { 4 } else { 3 }), cvt_color_gray)?)
}

/// OpenCV asks the last frame whether there is an alpha channel.
fn ends_transparent(mut decoder: Decoder<impl Read>, mut is_transparent: bool) -> bool {
    while let Ok(Some(frame)) = decoder.next_frame_info() {
        is_transparent = frame.transparent.is_some();
    }
    is_transparent
}
