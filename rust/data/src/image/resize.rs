//! Bilinear resizing in fixed point, equal to OpenCV's `INTER_LINEAR` on 8-bit images.

use std::ops::Range;

use ferrocaffe_engine::images::Taps;
use ferrocaffe_proto::headroom::try_with_capacity;

use super::convert::opencv_gray;
use super::{ChannelOrder, Image, Pixels, allocate, zeros};
use crate::{Error, Result};

/// The longest side to resize to. It bounds the tables, which take more room than the pixels.
const MAX_SIDE: usize = 1 << 20;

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

    /// Fails if a side of the result is too long for the tables.
    fn check(self, height: usize, width: usize) -> Result<()> {
        if self.factors != [1.0; 2] && height.max(width) > MAX_SIDE {
            return Err(Error::Format(format!("{height} x {width} is beyond the limit of {MAX_SIDE} pixels a side")));
        }
        Ok(())
    }

    /// For the rows and the columns of a result of the size `to`.
    pub(super) fn taps(self, from: [usize; 2], to: [usize; 2]) -> Result<[Vec<Taps>; 2]> {
        self.check(to[0], to[1])?;
        let along = |axis: usize| {
            taps(from[axis], self.factors[axis], self.start[axis]..self.start[axis] + to[axis], axis == 1)
        };
        Ok([along(0)?, along(1)?])
    }

    /// For a result that begins so many rows and columns further on.
    pub fn shifted(self, rows: usize, columns: usize) -> Scaling {
        Scaling { start: [self.start[0] + rows, self.start[1] + columns], ..self }
    }
}

impl Image {
    /// Resizes with half-pixel centres and no antialiasing.
    pub fn resize(&self, height: usize, width: usize) -> Result<Image> {
        let (view, channels) = (self.view()?, self.channels);
        let scaling = Scaling::stretch(view.size(), [height, width]);
        scaling.check(height, width)?;
        let mut image = Image::zeros(channels, height, width)?;
        view.scaled_rows(four_bytes, scaling, [height, width], |row, pixels| match channels {
            1 => first_bytes::<1>(pixels, image.row_mut(row)),
            3 => first_bytes::<3>(pixels, image.row_mut(row)),
            _ => first_bytes::<4>(pixels, image.row_mut(row)),
        })?;
        Ok(image)
    }
}

impl Pixels<'_> {
    /// The part of the scaled image that has this shape, in planes: gray, or blue, green, red and any alpha.
    pub(crate) fn scaled_planes(&self, scaling: Scaling, [channels, height, width]: [usize; 3]) -> Result<Vec<u8>> {
        scaling.check(height, width)?;
        let (mut planes, offsets) = (allocate(channels, height, width)?, self.layout.order.offsets());
        let copy_gray = |row: usize, pixels: &[[u8; 1]]| {
            planes[row * width..][..width].copy_from_slice(pixels.as_flattened());
        };
        match (channels, self.layout.order) {
            (1, ChannelOrder::Gray) => self.scaled_rows(|row, at| [row[at]], scaling, [height, width], copy_gray),
            (1, _) => {
                let gray = |row: &[u8], at: usize| {
                    let channel = |channel: usize| u32::from(row[at + offsets[channel]]);
                    [opencv_gray([channel(2), channel(1), channel(0)]) as u8]
                };
                self.scaled_rows(gray, scaling, [height, width], copy_gray)
            }
            _ => self.scaled_rows(four_bytes, scaling, [height, width], |row, pixels| {
                for (plane, offset) in planes.chunks_exact_mut(height * width).zip(offsets) {
                    for (value, &pixel) in plane[row * width..].iter_mut().zip(pixels) {
                        *value = (u32::from_le_bytes(pixel) >> (8 * offset)) as u8;
                    }
                }
            }),
        }?;
        Ok(planes)
    }

    /// Gives `take` the rows of the scaled image's part of this size. `read` gives the pixel at a byte of a row.
    fn scaled_rows<const N: usize>(
        &self,
        read: impl Fn(&[u8], usize) -> [u8; N],
        scaling @ Scaling { factors, start }: Scaling,
        [height, width]: [usize; 2],
        mut take: impl FnMut(usize, &[[u8; N]]),
    ) -> Result<()> {
        let (layout, step) = (self.layout, self.layout.order.bytes());
        let source = |row: usize| &self.bytes[row * layout.stride..];
        if factors == [1.0; 2] && start[0] + height <= layout.height && start[1] + width <= layout.width {
            let mut pixels = blank_row(width)?;
            for row in 0..height {
                let source = &source(start[0] + row)[start[1] * step..];
                pixels.iter_mut().enumerate().for_each(|(column, pixel)| *pixel = read(source, column * step));
                take(row, &pixels);
            }
            return Ok(());
        }
        let [rows, columns] = scaling.taps(self.size(), [height, width])?;
        let mut columns = Columns::new(columns, step)?;
        let mut mixed = [(usize::MAX, zeros(width * N)?), (usize::MAX, zeros(width * N)?)];
        let mut pixels = blank_row(width)?;
        for (row, Taps { positions, weights }) in rows.into_iter().enumerate() {
            let positions = positions.map(|position| position as usize);
            if mixed[1].0 == positions[0] {
                mixed.swap(0, 1);
            }
            for ((held, sums), position) in mixed.iter_mut().zip(positions) {
                if std::mem::replace(held, position) != position {
                    columns.mix(source(position), &read, sums);
                }
            }
            let share = |weight: u16, sum: u16| ((u32::from(weight) * u32::from(sum)) >> 16) as u16;
            for ((value, &upper), &lower) in pixels.as_flattened_mut().iter_mut().zip(&mixed[0].1).zip(&mixed[1].1) {
                *value = ((share(weights[0], upper) + share(weights[1], lower) + 2) >> 2) as u8;
            }
            take(row, &pixels);
        }
        Ok(())
    }
}

/// The horizontal step. It gathers whole pixels first, so that the arithmetic runs over plain arrays, in vectors.
struct Columns<const N: usize> {
    /// In bytes, of the left and the right pixel.
    positions: Vec<[u32; 2]>,
    /// Left and right, for each byte.
    weights: [Vec<u16>; 2],
    gathered: [Vec<[u8; N]>; 2],
}

impl<const N: usize> Columns<N> {
    fn new(taps: Vec<Taps>, step: usize) -> Result<Self> {
        let mut positions = try_with_capacity(taps.len())?;
        positions.extend(taps.iter().map(|tap| tap.positions.map(|position| position * step as u32)));
        let weights = |side: usize| -> Result<_> {
            let mut weights = try_with_capacity(taps.len() * N)?;
            weights.extend(taps.iter().flat_map(|tap| [tap.weights[side]; N]));
            Ok(weights)
        };
        let gathered = [blank_row(taps.len())?, blank_row(taps.len())?];
        Ok(Self { positions, weights: [weights(0)?, weights(1)?], gathered })
    }

    fn mix(&mut self, row: &[u8], read: impl Fn(&[u8], usize) -> [u8; N], sums: &mut [u16]) {
        let [lefts, rights] = &mut self.gathered;
        for ((left, right), &[left_at, right_at]) in lefts.iter_mut().zip(rights.iter_mut()).zip(&self.positions) {
            (*left, *right) = (read(row, left_at as usize), read(row, right_at as usize));
        }
        let lefts = lefts.as_flattened().iter().zip(&self.weights[0]);
        let rights = rights.as_flattened().iter().zip(&self.weights[1]);
        for ((sum, (&left, &left_weight)), (&right, &right_weight)) in sums.iter_mut().zip(lefts).zip(rights) {
            // A sixteenth of the weighted sum, in two parts that each fit 16 bits.
            let (left, right) = (u16::from(left), u16::from(right));
            let low = left * (left_weight & 15) + right * (right_weight & 15);
            *sum = left * (left_weight >> 4) + right * (right_weight >> 4) + (low >> 4);
        }
    }
}

/// One load, which may reach into the next pixel.
fn four_bytes(row: &[u8], at: usize) -> [u8; 4] {
    #[cold]
    fn padded(row: &[u8], at: usize) -> [u8; 4] {
        std::array::from_fn(|index| row.get(at + index).copied().unwrap_or(0))
    }
    match row.get(at..at + 4).and_then(<[u8]>::first_chunk) {
        Some(&pixel) => pixel,
        None => padded(row, at),
    }
}

fn first_bytes<const N: usize>(pixels: &[[u8; 4]], row: &mut [u8]) {
    row.as_chunks_mut::<N>().0.iter_mut().zip(pixels).for_each(|(target, pixel)| target.copy_from_slice(&pixel[..N]));
}

fn blank_row<const N: usize>(width: usize) -> Result<Vec<[u8; N]>> {
    let mut pixels = try_with_capacity(width)?;
    pixels.resize(width, [0; N]);
    Ok(pixels)
}

/// Beyond the border OpenCV gives one column the whole weight, but mixes a row with itself, which rounds differently.
fn taps(from: usize, factor: f64, targets: Range<usize>, whole_weight_at_border: bool) -> Result<Vec<Taps>> {
    let (step, last) = (1.0 / factor, from as i64 - 1);
    let tap = |target: usize| {
        let centre = ((target as f64 + 0.5) * step - 0.5) as f32;
        let first = centre.floor() as i64;
        let fraction = if whole_weight_at_border && !(0..last).contains(&first) { 0.0 } else { centre - first as f32 };
        Taps {
            positions: [first, first + 1].map(|position| position.clamp(0, last) as u32),
            weights: [1.0 - fraction, fraction].map(|weight| (weight * 2048.0).round_ties_even() as u16),
        }
    };
    let mut taps = try_with_capacity(targets.len())?;
    taps.extend(targets.map(tap));
    Ok(taps)
}
