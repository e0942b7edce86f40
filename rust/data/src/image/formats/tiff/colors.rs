//! From a TIFF's samples to gray, RGB or RGBA, with libtiff's arithmetic.

use tiff::tags::{ExtraSamples, PhotometricInterpretation as Photometric, Tag};

use super::blocks::Blocks;
use super::{Directory, Fault};
use crate::image::ColorMode;

const WHITE_POINT: Tag = Tag::Unknown(318);
const INK_SET: Tag = Tag::Unknown(332);
const LUMA_WEIGHTS: Tag = Tag::Unknown(529);
const REFERENCE_BLACK_WHITE: Tag = Tag::Unknown(532);

pub struct Colors {
    space: Space,
    /// In a pixel.
    samples: usize,
    /// The 8-bit level of each value of a sample.
    levels: Vec<u8>,
    /// Whether the colours are to be multiplied by the sample after them.
    multiplies_alpha: bool,
}

enum Space {
    Gray,
    Palette(Vec<[u8; 3]>),
    Rgb,
    Cmyk,
    YCbCr(Box<YCbCr>),
    Lab(Lab),
}

impl Colors {
    pub fn new(directory: &mut Directory, blocks: &Blocks, mode: ColorMode) -> Result<Colors, Fault> {
        let Blocks { samples, bits, planes, photometric, .. } = *blocks;
        let space = match (photometric, samples, bits) {
            (Photometric::BlackIsZero | Photometric::WhiteIsZero, 1..=4, _) => Space::Gray,
            (Photometric::RGBPalette, _, ..=8) => Space::Palette(palette(directory, 1 << bits)?),
            (Photometric::RGB, 3.., _) => Space::Rgb,
            (Photometric::CMYK, 4.., _) if directory.number(INK_SET, 1)? == 1 => Space::Cmyk,
            (Photometric::YCbCr, 3, 8) => Space::YCbCr(Box::new(YCbCr::new(directory)?)),
            (Photometric::CIELab, 3, 8 | 16) => Space::Lab(Lab::new(directory, bits)?),
            _ => return Err(format!("{photometric:?} with {samples} samples of {bits} bits is not supported").into()),
        };
        // OpenCV takes deep samples as they are, unless it is asked for colour or gray.
        let is_raw = mode == ColorMode::Native && bits > 8 && samples != 2;
        // libtiff treats gray with further planes as RGB.
        let is_like_rgb = !is_raw && (planes > 1 || !matches!(space, Space::Gray));
        let (top, is_inverted) = ((1u32 << bits) - 1, photometric == Photometric::WhiteIsZero && !is_raw);
        let level = |value: u32| match bits {
            ..=8 => value * 255 / top,
            16 if is_like_rgb => (value + 128) / 257,
            _ => value >> (bits - 8),
        } as u8;
        let levels = (0..=top).map(|value| if is_inverted { !level(value) } else { level(value) }).collect();
        let is_unassociated =
            directory.number(Tag::ExtraSamples, 0)? == ExtraSamples::UnassociatedAlpha.to_u16().into();
        Ok(Colors { space, samples, levels, multiplies_alpha: is_like_rgb && is_unassociated })
    }

    /// Of the result.
    pub fn channels(&self) -> usize {
        match self.space {
            Space::Gray => 1,
            Space::Rgb | Space::Cmyk => self.samples.min(4),
            Space::Palette(_) | Space::YCbCr(_) | Space::Lab(_) => 3,
        }
    }

    /// Converts as many pixels as both rows have.
    pub fn convert(&self, samples: &[u16], out: &mut [u8]) {
        fn fill<const N: usize>(out: &mut [u8], pixels: std::slice::ChunksExact<u16>, of: impl Fn(&[u16]) -> [u8; N]) {
            out.as_chunks_mut().0.iter_mut().zip(pixels).for_each(|(target, pixel)| *target = of(pixel));
        }
        let (pixels, level) = (samples.chunks_exact(self.samples), |value: u16| self.levels[usize::from(value)]);
        let with_alpha = |value: u16, alpha: u16| match self.multiplies_alpha {
            true => ((u16::from(level(value)) * u16::from(level(alpha)) + 127) / 255) as u8,
            false => level(value),
        };
        match &self.space {
            Space::Gray if self.samples == 1 => fill(out, pixels, |pixel| [level(pixel[0])]),
            Space::Gray => fill(out, pixels, |pixel| [with_alpha(pixel[0], pixel[1])]),
            Space::Palette(colors) => fill(out, pixels, |pixel| colors[usize::from(pixel[0])]),
            Space::Rgb if self.samples == 3 => {
                fill(out, pixels, |pixel| [level(pixel[0]), level(pixel[1]), level(pixel[2])]);
            }
            Space::Rgb => fill(out, pixels, |pixel| {
                let [red, green, blue] = [0, 1, 2].map(|index| with_alpha(pixel[index], pixel[3]));
                [red, green, blue, level(pixel[3])]
            }),
            Space::Cmyk => fill(out, pixels, |pixel| {
                let [cyan, magenta, yellow, black] = [0, 1, 2, 3].map(|index| u16::from(!level(pixel[index])));
                [cyan * black / 255, magenta * black / 255, yellow * black / 255, 255].map(|value| value as u8)
            }),
            Space::YCbCr(space) => fill(out, pixels, |pixel| space.rgb(pixel)),
            Space::Lab(space) => fill(out, pixels, |pixel| space.rgb(pixel)),
        }
    }
}

fn palette(directory: &mut Directory, count: usize) -> Result<Vec<[u8; 3]>, Fault> {
    let map: Vec<u16> = directory.numbers(Tag::ColorMap)?;
    if map.len() != 3 * count {
        return Err(format!("its palette has {} values for {count} colours", map.len()).into());
    }
    // Old writers stored 8 bits in place of 16.
    let shift = if map.iter().all(|&value| value < 256) { 0 } else { 8 };
    Ok((0..count).map(|index| [0, 1, 2].map(|channel| (map[channel * count + index] >> shift) as u8)).collect())
}

struct YCbCr {
    /// For each of the three samples, its value on the full scale.
    values: [[i32; 256]; 3],
    /// The weights of Cr in red, Cr and Cb in green, and Cb in blue, in 16 bits.
    weights: [i32; 4],
}

impl YCbCr {
    fn new(directory: &mut Directory) -> Result<YCbCr, Fault> {
        let [red, green, blue] = directory.fractions(LUMA_WEIGHTS, [0.299, 0.587, 0.114])?;
        let ranges = directory.fractions(REFERENCE_BLACK_WHITE, [0.0, 255.0, 128.0, 255.0, 128.0, 255.0])?;
        let values = std::array::from_fn(|sample| {
            let (centre, scale) = if sample == 0 { (0.0, 255.0) } else { (128.0, 127.0) };
            let (black, white) = (ranges[2 * sample] - centre, ranges[2 * sample + 1] - centre);
            let range = if white == black { 1.0 } else { white - black };
            std::array::from_fn(|code| {
                ((code as f32 - centre - black.trunc()) * scale / range).clamp(-4096.0, 4096.0) as i32
            })
        });
        let [of_red, of_blue] = [red, blue].map(|weight| 2.0 - 2.0 * weight);
        let weights = [of_red, red * of_red / green, blue * of_blue / green, of_blue];
        Ok(YCbCr { values, weights: weights.map(|weight| (weight.clamp(0.0, 2.0) * 65536.0).round() as i32) })
    }

    fn rgb(&self, pixel: &[u16]) -> [u8; 3] {
        let [luma, cb, cr] = [0, 1, 2].map(|sample| self.values[sample][usize::from(pixel[sample])]);
        let [red, green_by_cr, green_by_cb, blue] = self.weights;
        [red * cr, -green_by_cr * cr - green_by_cb * cb, blue * cb]
            .map(|offset| (luma + ((offset + (1 << 15)) >> 16)).clamp(0, 255) as u8)
    }
}

/// CIE L*a*b*, shown on libtiff's idea of an sRGB screen.
struct Lab {
    is_deep: bool,
    white: [f32; 3],
    /// The level for each step of luminance from 1 to 100.
    levels: Vec<u8>,
}

impl Lab {
    const STEPS: u16 = 1500;
    const FROM_XYZ: [[f32; 3]; 3] = [[3.241, -1.5374, -0.4986], [-0.9692, 1.876, 0.0416], [0.0556, -0.204, 1.057]];
    const D50: [f32; 3] = [96.425, 100.0, 82.468];

    fn new(directory: &mut Directory, bits: usize) -> Result<Lab, Fault> {
        let [x, y] =
            directory.fractions(WHITE_POINT, [0, 1].map(|at| Self::D50[at] / Self::D50.iter().sum::<f32>()))?;
        let level = |step| 255.0 * (f64::from(step) / f64::from(Self::STEPS)).powf(1.0 / f64::from(2.4f32)) as f32;
        Ok(Lab {
            is_deep: bits == 16,
            white: [x / y * 100.0, 100.0, (1.0 - x - y) / y * 100.0],
            levels: (0..=Self::STEPS).map(|step| level(step).round() as u8).collect(),
        })
    }

    fn rgb(&self, pixel: &[u16]) -> [u8; 3] {
        let lightness = f32::from(if self.is_deep { pixel[0] } else { pixel[0] * 257 }) * 100.0 / 65535.0;
        let [a, b] = [1, 2].map(|at| f32::from((pixel[at] << if self.is_deep { 0 } else { 8 }).cast_signed()) / 256.0);
        let [white_x, white_y, white_z] = self.white;
        let (y, root) = if lightness < 8.856 {
            let y = lightness * white_y / 903.292;
            (y, 7.787 * (y / white_y) + 16.0 / 116.0)
        } else {
            let root = (lightness + 16.0) / 116.0;
            (white_y * root * root * root, root)
        };
        let cube = |white: f32, root: f32| match root < 0.2069 {
            true => white * (root - 0.13793) / 7.787,
            false => white * root * root * root,
        };
        let (x, z) = (cube(white_x, a / 500.0 + root), cube(white_z, root - b / 200.0));
        Self::FROM_XYZ.map(|[of_x, of_y, of_z]| {
            let step = ((of_x * x + of_y * y + of_z * z).clamp(1.0, 100.0) - 1.0) / (99.0 / f32::from(Self::STEPS));
            self.levels[(step as usize).min(Self::STEPS.into())]
        })
    }
}
