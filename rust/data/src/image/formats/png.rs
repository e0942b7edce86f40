//! PNG, as libpng converts it. Of an animation it is the first frame.

use std::io::Cursor;

use png::{BitDepth, ColorType, Decoder, DecodingError, FrameControl, Info, Transformations};

use super::Fault;
use crate::image::convert::cvt_color_gray;
use crate::image::{ColorMode, Image, claim, value_count, zeros};

/// Gammas are in libpng's fixed point.
const GAMMA_ONE: u32 = 100_000;
const GAMMA_OF_SRGB: u32 = 45_455;
/// Bytes for each column: the decoder holds some rows of up to 8 bytes a pixel.
const WORKING_BYTES: usize = 128;

impl From<DecodingError> for Fault {
    fn from(cause: DecodingError) -> Fault {
        match cause {
            DecodingError::IoError(cause) => cause.into(),
            other => other.to_string().into(),
        }
    }
}

pub fn decode(bytes: &[u8], mode: ColorMode) -> Result<Image, Fault> {
    let mut decoder = Decoder::new(Cursor::new(bytes));
    decoder.set_transformations(Transformations::EXPAND);
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let (width, height) = decoder.read_header_info()?.size();
    let (height, width) = (height as usize, width as usize);
    value_count(1, height, width)?;
    let _claim = claim(WORKING_BYTES, 1, width)?;
    let mut reader = decoder.read_info()?;
    let (color, depth) = reader.output_color_type();
    let (channels, is_deep) = (color.samples(), depth == BitDepth::Sixteen);
    let mut samples = zeros(value_count(channels, height, width)? << u8::from(is_deep))?;
    reader.next_frame(&mut samples)?;
    let is_animated = reader.info().animation_control.is_some_and(|animation| animation.num_frames > 1);
    if is_animated && reader.info().frame_control.is_none() {
        reader.next_frame(&mut samples)?;
    }
    // EXIF data may follow the pixels, which are all there whether or not the rest can be read.
    if !is_animated {
        let _ = reader.finish();
    }

    let info = reader.info();
    let wanted = mode.channels(if info.color_type == ColorType::Grayscale {
        1
    } else if channels == 3 {
        3
    } else {
        4
    });
    let image = if wanted == 1 && channels >= 3 && !is_animated {
        let (mut image, gray) = (Image::zeros(1, height, width)?, Gray::new(info, is_deep));
        for (target, pixel) in image.pixels.iter_mut().zip(samples.chunks_exact(channels << u8::from(is_deep))) {
            let deep = |index: usize| u16::from_be_bytes([pixel[2 * index], pixel[2 * index + 1]]);
            *target = gray.of([0, 1, 2].map(|index| if is_deep { deep(index).into() } else { pixel[index].into() }));
        }
        image
    } else {
        if is_deep {
            (0..samples.len() / 2).for_each(|index| samples[index] = samples[2 * index]);
            samples.truncate(samples.len() / 2);
        }
        let mut image = Image::new(channels, height, width, samples)?;
        if let Some(frame) = info.frame_control.filter(|_| is_animated) {
            image = on_empty_canvas(&image, frame)?;
        }
        image.converted(wanted, cvt_color_gray)?
    };
    Ok(image.upright_by_exif(info.exif_metadata.as_deref().filter(|_| !is_animated), mode)?)
}

/// The rows of `frame` lie at the start of `decoded`.
fn on_empty_canvas(decoded: &Image, frame: FrameControl) -> crate::Result<Image> {
    let Image { channels, height, width, .. } = *decoded;
    let mut canvas = Image::zeros(channels, height, width)?;
    let rows = decoded.pixels.chunks_exact(frame.width as usize * channels).take(frame.height as usize);
    for (row, source) in (frame.y_offset as usize..).zip(rows) {
        canvas.row_mut(row)[frame.x_offset as usize * channels..][..source.len()].copy_from_slice(source);
    }
    Ok(canvas)
}

/// libpng's gray. Where the file gives a gamma, it mixes the colours in linear light, through coarse tables.
struct Gray {
    is_deep: bool,
    gamma: Option<GammaTables>,
}

struct GammaTables {
    /// The low bits of a sample that the tables ignore.
    shift: u32,
    to_linear: Vec<u32>,
    from_linear: Vec<u32>,
}

impl Gray {
    fn new(info: &Info, is_deep: bool) -> Gray {
        let given = info.srgb.map(|_| GAMMA_OF_SRGB).or(info.gama_chunk.map(|gamma| gamma.into_scaled()));
        let inverse = |gamma: u32| (1e10 / f64::from(gamma)).round() as u32;
        let matters = |gamma: u32| gamma.abs_diff(GAMMA_ONE) > GAMMA_ONE / 20;
        let gamma = given.filter(|&gamma| gamma > 0 && (matters(gamma) || matters(inverse(gamma)))).map(|gamma| {
            let significant_bits = info.sbit.as_ref().and_then(|bits| bits.iter().take(3).max().copied());
            let (bits, top) = if is_deep { (significant_bits.unwrap_or(16).clamp(8, 11), 65535.0) } else { (8, 255.0) };
            let table = |gamma: u32| {
                let (last, power) = ((1 << bits) - 1, if matters(gamma) { f64::from(gamma) * 1e-5 } else { 1.0 });
                (0..=last)
                    .map(|index| (top * (f64::from(index) / f64::from(last)).powf(power)).round() as u32)
                    .collect()
            };
            GammaTables {
                shift: if is_deep { 16 - u32::from(bits) } else { 0 },
                to_linear: table(inverse(gamma)),
                from_linear: table(inverse(inverse(gamma))),
            }
        });
        Gray { is_deep, gamma }
    }

    fn of(&self, color: [u32; 3]) -> u8 {
        let mix = |[red, green, blue]: [u32; 3], rounds: bool| {
            (9797 * red + 19234 * green + 3737 * blue + (u32::from(rounds) << 14)) >> 15
        };
        let gray = match &self.gamma {
            None => mix(color, self.is_deep),
            Some(GammaTables { shift, .. }) if color == [color[0]; 3] && self.is_deep => {
                return neutral_gray(color[0] >> shift, u32::from(u16::MAX) >> shift);
            }
            Some(_) if color == [color[0]; 3] => color[0],
            Some(GammaTables { shift, to_linear, from_linear }) => {
                from_linear[(mix(color.map(|value| to_linear[(value >> shift) as usize]), true) >> shift) as usize]
            }
        };
        (if self.is_deep { gray >> 8 } else { gray }) as u8
    }
}

/// The first 8-bit level whose upper edge, on a scale up to `last`, is not below `value`.
fn neutral_gray(value: u32, last: u32) -> u8 {
    let edge = |level: u32| ((level * 257 + 128) * last + 32768) / 65535;
    ((value * 255 / last).saturating_sub(1)..255).find(|&level| edge(level) >= value).unwrap_or(255) as u8
}
