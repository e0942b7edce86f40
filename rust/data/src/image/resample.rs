//! Resizing by any of OpenCV's five methods, in floats, of a window that may reach beyond the image.

use std::f64::consts::PI;
use std::ops::Range;

use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::resize_parameter::InterpMode;

use super::{Image, zeros};
use crate::Result;

/// A rectangle in an image's pixels. Each pair is for the rows and the columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    pub start: [isize; 2],
    pub size: [usize; 2],
}

impl Window {
    /// What it covers along one axis of an image that has this size there.
    pub fn covered(&self, axis: usize, side: usize) -> Range<usize> {
        let clip = |place: isize| place.clamp(0, side as isize) as usize;
        clip(self.start[axis])..clip(self.start[axis] + self.size[axis] as isize)
    }
}

/// For each position of the result, `width` weights for neighbouring positions of the image, and the weight of all that
/// lies outside it.
struct Taps {
    width: usize,
    starts: Vec<usize>,
    weights: Vec<f32>,
    outside: Vec<f32>,
}

/// The first position in the window that a position of the result reads, and the weights from there on.
fn kernel(method: InterpMode, shrinks: bool, scale: f64, target: usize) -> (isize, Vec<f64>) {
    let (start, centre) = (target as f64 * scale, (target as f64 + 0.5) * scale - 0.5);
    let around = |reach: isize, weight: fn(f64) -> f64| {
        let first = centre.floor() as isize + 1 - reach;
        (first, (first..first + 2 * reach).map(|at| weight((at as f64 - centre).abs())).collect())
    };
    match method {
        InterpMode::Nearest => (start as isize, vec![1.0]),
        InterpMode::Linear => around(1, |x| 1.0 - x),
        InterpMode::Cubic => around(2, |x| {
            if x <= 1.0 { (1.25 * x - 2.25) * x * x + 1.0 } else { -0.75 * (((x - 5.0) * x + 8.0) * x - 4.0) }
        }),
        InterpMode::Lanczos4 => {
            around(4, |x| if x < 1e-7 { 1.0 } else { 4.0 * (PI * x).sin() * (PI * x / 4.0).sin() / (PI * x).powi(2) })
        }
        InterpMode::Area if shrinks => {
            let share = |at: isize| (at as f64 + 1.0).min(start + scale) - (at as f64).max(start);
            (start as isize, (start as isize..(start + scale).ceil() as isize).map(share).collect())
        }
        InterpMode::Area => {
            let beyond = (target as f64 + 1.0 - (start.floor() + 1.0) / scale).max(0.0).fract();
            (start as isize, vec![1.0 - beyond, beyond])
        }
    }
}

impl Taps {
    fn new(method: InterpMode, window: Window, axis: usize, side: usize, size: [usize; 2]) -> Result<Self> {
        let shrinks = (0..2).all(|axis| window.size[axis] >= size[axis]);
        let (length, count) = (window.size[axis], size[axis]);
        let scale = 1.0 / (count as f64 / length as f64);
        let width = match method {
            InterpMode::Nearest => 1,
            InterpMode::Area if shrinks => scale.ceil() as usize + 1,
            InterpMode::Linear | InterpMode::Area => 2,
            InterpMode::Cubic => 4,
            InterpMode::Lanczos4 => 8,
        };
        let width = width.min(side);
        let _room = headroom::claim(2 * scale as usize * size_of::<f64>(), 1)?;
        let mut taps = Self { width, starts: zeros(count)?, weights: zeros(count * width)?, outside: zeros(count)? };
        for target in 0..count {
            let (first, weights) = kernel(method, shrinks, scale, target);
            // The window's edge repeats.
            let place = |at: isize| window.start[axis] + at.clamp(0, length as isize - 1);
            let (start, total) = (place(first).clamp(0, (side - width) as isize), weights.iter().sum::<f64>());
            taps.starts[target] = start as usize;
            for (at, weight) in (first..).zip(weights) {
                let tap = usize::try_from(place(at) - start).ok().filter(|&tap| tap < width);
                *tap.map_or(&mut taps.outside[target], |tap| &mut taps.weights[target * width + tap]) +=
                    (weight / total) as f32;
            }
        }
        Ok(taps)
    }

    fn iter(&self) -> impl Iterator<Item = ((&usize, &[f32]), &f32)> {
        self.starts.iter().zip(self.weights.chunks_exact(self.width)).zip(&self.outside)
    }
}

impl Image {
    /// The window, resized to this height and width. What lies outside the image has the colour `fill`.
    pub(crate) fn resample(
        &self,
        window: Window,
        size: [usize; 2],
        method: InterpMode,
        fill: [u8; 4],
    ) -> Result<Image> {
        if window == (Window { start: [0; 2], size: [self.height, self.width] }) && method == InterpMode::Linear {
            return self.resize(size[0], size[1]);
        }
        let channels = self.view().map(|_| self.channels)?;
        let mut result = Image::zeros(channels, size[0], size[1])?;
        let (rows, columns) =
            (Taps::new(method, window, 0, self.height, size)?, Taps::new(method, window, 1, self.width, size)?);
        // Each pixel is read as four values, which the compiler makes one vector.
        let (mut line, fill): (Vec<f32>, _) = (zeros(self.width * channels + 4)?, fill.map(f32::from));
        for (row, ((&start, weights), &above_or_below)) in rows.iter().enumerate() {
            line.fill(0.0);
            for (source, &weight) in (start..).zip(weights).filter(|(_, weight)| **weight != 0.0) {
                line.iter_mut().zip(self.row(source)).for_each(|(sum, &value)| *sum += weight * f32::from(value));
            }
            for (pixel, ((&start, weights), &beside)) in
                result.row_mut(row).chunks_exact_mut(channels).zip(columns.iter())
            {
                let mut sums = fill.map(|value| value * (beside + (1.0 - beside) * above_or_below) + 0.5);
                for (tap, weight) in weights.iter().enumerate() {
                    let values = &line[(start + tap) * channels..][..4];
                    sums = std::array::from_fn(|channel| sums[channel] + weight * values[channel]);
                }
                pixel.iter_mut().zip(sums).for_each(|(value, sum)| *value = sum as u8);
            }
        }
        Ok(result)
    }

    /// An image of this height and width. `source` gives the row or the column of this one that each of its own shows.
    pub(crate) fn remap(
        &self,
        size: [usize; 2],
        fill: [u8; 4],
        source: impl Fn(usize, usize) -> Option<usize>,
    ) -> Result<Image> {
        let channels = self.view().map(|_| self.channels)?;
        let mut result = Image::zeros(channels, size[0], size[1])?;
        for row in 0..size[0] {
            for (column, pixel) in result.row_mut(row).chunks_exact_mut(channels).enumerate() {
                let own =
                    source(0, row).zip(source(1, column)).map(|(row, column)| &self.row(row)[column * channels..]);
                pixel.copy_from_slice(&own.unwrap_or(&fill)[..channels]);
            }
        }
        Ok(result)
    }

    pub(crate) fn pixels_mut(&mut self) -> &mut [u8] {
        &mut self.pixels
    }
}
