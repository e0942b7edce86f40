//! Bilinear sampling of images at computed places, for optical flow. A place is two channels, x and y.
//!
//! LiteFlowNet's Warp takes the places, which Grid helps to make, and sees zeros around the image. FlowNet's FlowWarp
//! takes each pixel's displacement, repeats the last row and column, and fills what is sampled outside.

use ferrocaffe_proto::schema::flow_warp_parameter::FillParameter;

use crate::ir::{CHANNELS_FIRST, CHANNELS_LAST, MAX_POSITIONS, Var};
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::{Result, ensure};

struct Grid;

struct Warp {
    /// FlowWarp's.
    fill: Option<f32>,
}

pub(super) fn create_grid(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    Logic::lowered(Grid)
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 1..=1)?;
    Logic::lowered(Warp { fill: None })
}

pub(super) fn create_flow_warp(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 1..=1)?;
    let is_zero = setup.definition.flow_warp_param.unwrap_or_default().fill_value() == FillParameter::Zero;
    Logic::lowered(Warp { fill: Some(if is_zero { 0.0 } else { f32::NAN }) })
}

impl Layer for Grid {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let [items, _, height, width] = axes::as_images(&io.bottom(0).shape())?;
        let top = [items, 2, height, width];
        let [is_y, y, x] = [1, 2, 3].map(|axis| io.builder().coordinate(&top, axis));
        Ok(vec![is_y.select(y, x).broadcast(&top)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_bottom_diff(0, || io.bottom(0).zeros_like());
        Ok(())
    }
}

/// The pixels before and after each place, along one axis.
struct Neighbours<'g> {
    pixels: [Var<'g>; 2],
    weights: [Var<'g>; 2],
    /// Whether each counts.
    exist: [Var<'g>; 2],
}

/// One of the four pixels around each place. All are columns, with a row for each place.
struct Tap<'g> {
    /// Among the pixels of all images, or -1.
    index: Var<'g>,
    weight: Var<'g>,
    /// The weight's derivatives by x and y.
    slopes: [Var<'g>; 2],
}

impl Warp {
    fn neighbours<'g>(&self, place: Var<'g>, size: usize) -> Neighbours<'g> {
        let last = size as f32 - 1.0;
        let before = place.trunc() - place.trunc().greater(place);
        let exists = |pixel: Var<'g>| pixel.greater_or_equal(0.0) - pixel.greater(last);
        let (pixels, exist) = match self.fill {
            None => ([before, before + 1.0], [exists(before), exists(before + 1.0)]),
            Some(_) => ([before, (before + 1.0).min(last)], [exists(before); 2]),
        };
        Neighbours { pixels, weights: [1.0 - (place - before), place - before], exist }
    }

    /// The image as a row for each pixel, and the taps.
    fn operands<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<(Var<'g>, [Tap<'g>; 4])> {
        let (image, places) = (io.bottom(0), io.bottom(1));
        let [items, channels, height, width] = axes::as_images(&image.shape())?;
        let fits = places.shape() == [items, 2, height, width];
        ensure!(fits, Shape, "shape {places} is not an x and a y for each pixel of {image}");
        let (grid, pixels) = ([items, 1, height, width], items * height * width);
        ensure!(pixels <= MAX_POSITIONS, Shape, "its images have {pixels} pixels; the limit is {MAX_POSITIONS}");
        let [across, down] = [(0, 3), (1, 2)].map(|(channel, axis)| {
            let given = places.slice(1, channel, 1);
            self.neighbours(
                if self.fill.is_some() { given + io.builder().coordinate(&grid, axis) } else { given },
                grid[axis],
            )
        });
        let first_row = io.builder().coordinate(&grid, 0) * height as f32;
        let taps = [(0, 0), (1, 0), (0, 1), (1, 1)].map(|(x, y)| {
            let (exists, signs) = (across.exist[x] * down.exist[y], [-1.0, 1.0]);
            let or_else = |value: Var<'g>, otherwise: f32| exists.select(value, otherwise).reshape(&[pixels, 1]);
            Tap {
                index: or_else((first_row + down.pixels[y]) * width as f32 + across.pixels[x], -1.0),
                weight: or_else(across.weights[x] * down.weights[y], 0.0),
                slopes: [down.weights[y] * signs[x], across.weights[x] * signs[y]].map(|slope| or_else(slope, 0.0)),
            }
        });
        Ok((image.permute(&CHANNELS_LAST).reshape(&[pixels, channels]), taps))
    }
}

/// Rows for pixels, as images like this one.
fn as_images<'g>(rows: Var<'g>, like: Var<'g>) -> Var<'g> {
    rows.reshape(&CHANNELS_LAST.map(|axis| like.shape()[axis])).permute(&CHANNELS_FIRST)
}

impl Layer for Warp {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (rows, taps) = self.operands(io)?;
        let sum = taps.iter().fold(rows.zeros_like(), |sum, tap| sum + rows.gather(tap.index) * tap.weight);
        let filled = self.fill.filter(|fill| fill.is_nan()).map(|fill| taps[0].index.equal(-1.0).select(fill, sum));
        Ok(vec![as_images(filled.unwrap_or(sum), io.bottom(0))])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (rows, taps) = self.operands(io)?;
        let (dy, pixels) = (io.top_diff(0).permute(&CHANNELS_LAST).reshape(&rows.shape()), rows.shape()[0]);
        io.set_bottom_diff(0, || {
            let sum =
                taps.iter().fold(rows.zeros_like(), |sum, tap| sum + (dy * tap.weight).scatter(tap.index, pixels));
            as_images(sum, io.bottom(0))
        });
        io.set_bottom_diff(1, || {
            let pulls = taps.each_ref().map(|tap| (dy * rows.gather(tap.index)).sum_along(&[1]));
            let along = [0, 1].map(|axis| {
                taps.iter().zip(pulls).fold(pulls[0].zeros_like(), |sum, (tap, pull)| sum + pull * tap.slopes[axis])
            });
            as_images(io.builder().concat(&along, 1), io.bottom(1))
        });
        Ok(())
    }
}
