//! PBM, PGM, PPM and PAM. OpenCV stretches samples to the file's maximum only if they are text, and at most 255.

use image::ImageDecoder;
use image::codecs::pnm::{PnmDecoder, PnmSubtype, SampleEncoding};

use super::Fault;
use crate::image::convert::opencv_gray;
use crate::image::{ColorMode, Image};

pub fn decode(bytes: &[u8], mode: ColorMode) -> Result<Image, Fault> {
    let decoder = PnmDecoder::new(bytes)?;
    let (channels, (width, height)) = (usize::from(decoder.color_type().channel_count()), decoder.dimensions());
    let mut image = Image::zeros(channels, height as usize, width as usize)?;
    let (maximum, subtype) = (decoder.header().maximal_sample(), decoder.subtype());
    // The library's own samples are stretched, so only its bitmaps serve.
    if matches!(subtype, PnmSubtype::Bitmap(_)) || subtype == PnmSubtype::ArbitraryMap && maximum == 1 {
        decoder.read_image(&mut image.pixels)?;
    } else if subtype.sample_encoding() == SampleEncoding::Binary {
        let size = if maximum > 255 { 2 } else { 1 };
        let samples = decoder.into_inner().0.get(..image.pixels.len() * size).ok_or(Fault::Truncated)?;
        image.pixels.iter_mut().zip(samples.chunks_exact(size)).for_each(|(value, sample)| *value = sample[0]);
    } else {
        let lines = decoder.into_inner().0.split(|byte| b"\r\n".contains(byte));
        let text = lines.filter_map(|line| line.split(|&byte| byte == b'#').next());
        let mut words = text.flat_map(|line| line.split(u8::is_ascii_whitespace)).filter(|word| !word.is_empty());
        for value in &mut image.pixels {
            let number = str::from_utf8(words.next().ok_or(Fault::Truncated)?).ok().and_then(|word| word.parse().ok());
            let sample = maximum.min(number.ok_or("a sample is not a whole number")?);
            *value = if maximum > 255 { sample >> 8 } else { sample * 255 / maximum } as u8;
        }
    }
    Ok(image.converted(mode.channels(if channels == 2 { 4 } else { channels }), opencv_gray)?)
}
