//! SSD's random changes of brightness, contrast, saturation, hue and the order of the channels.

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Result, ensure};
use ferrocaffe_proto::schema::DistortionParameter;

use super::between;
use crate::image::Image;

pub fn check(param: &DistortionParameter) -> Result<()> {
    for (name, chance, lower, upper) in [
        ("brightness_delta", param.brightness_prob(), 0.0, param.brightness_delta()),
        ("hue_delta", param.hue_prob(), 0.0, param.hue_delta()),
        ("contrast_lower", param.contrast_prob(), param.contrast_lower(), param.contrast_upper()),
        ("saturation_lower", param.saturation_prob(), param.saturation_lower(), param.saturation_upper()),
    ] {
        let is_valid = chance <= 0.0 || (0.0 <= lower && lower <= upper && upper.is_finite());
        ensure!(is_valid, Definition, "in distort_param, {name} gives the range {lower} to {upper}");
    }
    Ok(())
}

pub fn distort(image: &mut Image, param: &DistortionParameter, rng: &mut Rng) {
    let mut draw = |chance: f32, lower: f32, upper: f32| (rng.uniform() < chance).then(|| between(rng, lower, upper));
    let brightness = draw(param.brightness_prob(), -param.brightness_delta(), param.brightness_delta());
    let contrast = draw(param.contrast_prob(), param.contrast_lower(), param.contrast_upper());
    let saturation = draw(param.saturation_prob(), param.saturation_lower(), param.saturation_upper());
    let hue = draw(param.hue_prob(), -param.hue_delta(), param.hue_delta());
    let (early, late) = if rng.below(2) == 0 { (contrast, None) } else { (None, contrast) };
    let channels = image.shape()[0];

    adjust_levels(image.pixels_mut(), brightness, early);
    if channels >= 3 && (saturation.is_some() || hue.is_some()) {
        adjust_colors(image.pixels_mut(), channels, saturation.unwrap_or(1.0), hue.unwrap_or(0.0));
    }
    adjust_levels(image.pixels_mut(), None, late);
    if channels >= 3 && rng.uniform() < param.random_order_prob() {
        let mut order = [0, 1, 2];
        crate::shuffle(&mut order, rng);
        for pixel in image.pixels_mut().chunks_exact_mut(channels) {
            let reordered = order.map(|channel| pixel[channel]);
            pixel[..3].copy_from_slice(&reordered);
        }
    }
}

fn adjust_levels(values: &mut [u8], shift: Option<f32>, factor: Option<f32>) {
    if shift.is_some() || factor.is_some() {
        let rounded = |value: f32| value.round_ties_even() as u8;
        let table: [u8; 256] = std::array::from_fn(|level| {
            rounded(f32::from(rounded(level as f32 + shift.unwrap_or(0.0))) * factor.unwrap_or(1.0))
        });
        values.iter_mut().for_each(|value| *value = table[usize::from(*value)]);
    }
}

/// `turn` is in OpenCV's units of two degrees. As in the fork, the hue stops at 0 on its way down.
fn adjust_colors(pixels: &mut [u8], channels: usize, saturation: f32, turn: f32) {
    const RUN: usize = 64;
    // A run of pixels at a time, in planes and without branches, so that it is done in vectors.
    for run in pixels.chunks_mut(RUN * channels) {
        let mut planes = [[0.0_f32; RUN]; 3];
        for (at, pixel) in run.chunks_exact(channels).enumerate() {
            (0..3).for_each(|channel| planes[channel][at] = pixel[channel].into());
        }
        let [blues, greens, reds] = &mut planes;
        for ((blue, green), red) in blues.iter_mut().zip(greens).zip(reds) {
            [*blue, *green, *red] = adjusted([*blue, *green, *red], saturation, turn / 30.0);
        }
        for (at, pixel) in run.chunks_exact_mut(channels).enumerate() {
            (0..3).for_each(|channel| pixel[channel] = (planes[channel][at] + 0.5) as u8);
        }
    }
}

/// The hue runs from 0 to 6 here.
#[inline]
fn adjusted([blue, green, red]: [f32; 3], saturation: f32, turn: f32) -> [f32; 3] {
    let either = |condition: bool, yes: f32, no: f32| if condition { yes } else { no };
    let (most, least) = (|a: f32, b: f32| either(a > b, a, b), |a: f32, b: f32| either(a < b, a, b));
    let value = most(most(blue, green), red);
    let chroma = value - least(least(blue, green), red);
    let (is_red, is_green) = (value == red, value == green);
    let lead = either(is_red, green - blue, either(is_green, blue - red, red - green));
    // A red that OpenCV rounds to the hue 0 is not at the end of the circle.
    let hue =
        either(is_red, either(60.0 * lead < -chroma, 6.0, 0.0), either(is_green, 2.0, 4.0)) + lead / most(chroma, 1.0);
    let (hue, chroma) = (least(most(hue + turn, 0.0), 8.5), least(chroma * saturation, value));
    let channel = |phase: f32| {
        let place = hue + phase;
        let place = place - either(place >= 12.0, 12.0, either(place >= 6.0, 6.0, 0.0));
        value - chroma * most(least(least(place, 4.0 - place), 1.0), 0.0)
    };
    [channel(1.0), channel(3.0), channel(5.0)]
}
