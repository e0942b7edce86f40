//! Bilinear resizing in fixed point, equal to OpenCV's `INTER_LINEAR` on 8-bit images.

use std::ops::Range;

use ferrocaffe_proto::headroom::try_with_capacity;

use super::{Image, allocate, zeros};
use crate::{Error, Result};

/// The longest side to resize to. It bounds the tables, which take more room than the pixels.
const MAX_SIDE: usize = 1 << 20;

/// The two source positions that one target position mixes, with weights that add up to 2048.
struct Taps {
    positions: [usize; 2],
    weights: [i32; 2],
}

/// How an image is brought to another size. Each pair is for the rows and the columns.
#[derive(Clone, Copy)]
pub(crate) struct Scaling {
    pub factors: [f64; 2],
    /// Where the result begins in the scaled image.
    pub start: [usize; 2],
}

impl Scaling {
    pub fn stretch(from: [usize; 2], to: [usize; 2]) -> Scaling {
        Scaling { factors: [0, 1].map(|axis| to[axis] as f64 / from[axis] as f64), start: [0; 2] }
    }

    /// Scales both sides by one factor until they cover the size, and crops the centre, as `blobFromImage` can.
    pub fn cover(from: [usize; 2], to: [usize; 2]) -> Scaling {
        let factor = f64::from((to[0] as f32 / from[0] as f32).max(to[1] as f32 / from[1] as f32));
        let whole = from.map(|side| (side as f64 * factor).round_ties_even() as usize);
        let factor = if whole == from { 1.0 } else { factor };
        Scaling { factors: [factor; 2], start: [0, 1].map(|axis| whole[axis].saturating_sub(to[axis]) / 2) }
    }
}

impl Image {
    /// Resizes with half-pixel centres and no antialiasing.
    pub fn resize(&self, height: usize, width: usize) -> Result<Image> {
        self.scaled_part(Scaling::stretch([self.height, self.width], [height, width]), [height, width])
    }

    /// The part of the scaled image that has this size.
    pub(crate) fn scaled_part(
        &self,
        Scaling { factors, start }: Scaling,
        [height, width]: [usize; 2],
    ) -> Result<Image> {
        if factors == [1.0; 2] {
            return self.crop(start[0]..start[0] + height, start[1]..start[1] + width);
        }
        if height.max(width) > MAX_SIDE {
            return Err(Error::Format(format!("{height} x {width} is beyond the limit of {MAX_SIDE} pixels a side")));
        }
        let channels = self.channels;
        let mut pixels = allocate(channels, height, width)?;
        let columns = taps(self.width, factors[1], start[1]..start[1] + width, true)?;
        let rows = taps(self.height, factors[0], start[0]..start[0] + height, false)?;
        let mut mixed = [(usize::MAX, zeros(width * channels)?), (usize::MAX, zeros(width * channels)?)];
        for (target, Taps { positions, weights }) in pixels.chunks_exact_mut(width * channels).zip(rows) {
            if mixed[1].0 == positions[0] {
                mixed.swap(0, 1);
            }
            for ((held, sums), position) in mixed.iter_mut().zip(positions) {
                if std::mem::replace(held, position) != position {
                    mix_columns(self.row(position), &columns, channels, sums);
                }
            }
            for ((value, upper), lower) in target.iter_mut().zip(&mixed[0].1).zip(&mixed[1].1) {
                *value = ((((weights[0] * upper) >> 16) + ((weights[1] * lower) >> 16) + 2) >> 2) as u8;
            }
        }
        Ok(Image { channels, height, width, pixels })
    }
}

fn mix_columns(row: &[u8], columns: &[Taps], channels: usize, sums: &mut [i32]) {
    for (pixel, Taps { positions, weights }) in sums.chunks_exact_mut(channels).zip(columns) {
        let [left, right] = positions.map(|position| &row[position * channels..][..channels]);
        for ((sum, &left), &right) in pixel.iter_mut().zip(left).zip(right) {
            *sum = (i32::from(left) * weights[0] + i32::from(right) * weights[1]) >> 4;
        }
    }
}

/// Beyond the border OpenCV gives one column the whole weight, but mixes a row with itself, which rounds differently.
fn taps(from: usize, factor: f64, targets: Range<usize>, whole_weight_at_border: bool) -> Result<Vec<Taps>> {
    let (step, last) = (1.0 / factor, from as i64 - 1);
    let tap = |target: usize| {
        let centre = ((target as f64 + 0.5) * step - 0.5) as f32;
        let first = centre.floor() as i64;
        let fraction = if whole_weight_at_border && !(0..last).contains(&first) { 0.0 } else { centre - first as f32 };
        Taps {
            positions: [first, first + 1].map(|position| position.clamp(0, last) as usize),
            weights: [1.0 - fraction, fraction].map(|weight| (weight * 2048.0).round_ties_even() as i32),
        }
    };
    let mut taps = try_with_capacity(targets.len())?;
    taps.extend(targets.map(tap));
    Ok(taps)
}
