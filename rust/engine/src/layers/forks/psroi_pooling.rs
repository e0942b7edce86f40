//! PSROIPooling, from R-FCN: average pooling of regions, in which each bin has channels of its own.
//!
//! A bin is some rows and some columns. So a row of bins is a matrix product with a mask of rows, and then a sum
//! under masks of columns.

use super::roi_pooling::{as_regions, check_images};
use crate::ir::Var;
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::{Result, ensure, shape};

/// Each row of bins adds to the plan.
const MAX_BINS: usize = 64;

#[derive(Clone, Copy)]
struct PsroiPooling {
    outputs: usize,
    /// Along either side.
    bins: usize,
    scale: f32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 1..=1)?;
    setup.set_forced_backward(1, false);
    let param = setup.definition.psroi_pooling_param.unwrap_or_default();
    let (outputs, bins, scale) = (param.output_dim(), param.group_size(), param.spatial_scale());
    ensure!(outputs > 0, Definition, "output_dim is {outputs}, but must be at least 1");
    ensure!((1..=MAX_BINS as i32).contains(&bins), Definition, "group_size is {bins}, but must be 1 to {MAX_BINS}");
    ensure!(scale > 0.0 && scale.is_finite(), Definition, "spatial_scale is {scale}, but must be positive");
    Logic::lowered(PsroiPooling { outputs: outputs as usize, bins: bins as usize, scale })
}

/// Each pixel's share in the mean of each bin.
struct Masks<'g> {
    /// For each row of bins, regions x (images and their rows).
    rows: Vec<Var<'g>>,
    /// Regions x 1 x bins x columns.
    columns: Var<'g>,
}

impl PsroiPooling {
    /// Regions x bins x pixels, along the axis whose first coordinate is in this column of the regions.
    fn shares<'g>(&self, regions: Var<'g>, column: usize, pixels: usize) -> Var<'g> {
        let grid = [regions.shape()[0], self.bins, pixels];
        let rounded = |column| {
            let coordinate = regions.slice(1, column, 1).reshape(&[grid[0], 1, 1]);
            (coordinate + coordinate.sign() * 0.5).trunc()
        };
        let (start, end) = (rounded(column) * self.scale, (rounded(column + 2) + 1.0) * self.scale);
        let size = (end - start).max(0.1) / self.bins as f32;
        let [bin, pixel] = [1, 2].map(|axis| regions.builder().coordinate(&grid, axis));
        let is_inside = (pixel + 1.0).greater(bin * size + start) * ((bin + 1.0) * size + start).greater(pixel);
        is_inside / is_inside.sum_along(&[2]).max(1.0)
    }

    fn masks<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<Masks<'g>> {
        let (Self { outputs, bins, .. }, x) = (*self, io.bottom(0));
        let ([images, channels, height, width], regions) = (axes::as_images(&x.shape())?, as_regions(io.bottom(1))?);
        let (count, needed) = (regions.shape()[0], outputs * bins * bins);
        ensure!(channels == needed, Shape, "shape {x} does not have output_dim x group_size² = {needed} channels");
        shape::check(&[count, outputs, bins, width])?;
        shape::check(&[count, images, bins, height])?;
        let image = regions.slice(1, 0, 1).reshape(&[count, 1, 1]).trunc();
        let is_own = image.equal(io.builder().coordinate(&[count, images, 1], 1));
        let rows = self.shares(regions, 2, height);
        Ok(Masks {
            rows: (0..bins).map(|bin| (is_own * rows.slice(1, bin, 1)).reshape(&[count, images * height])).collect(),
            columns: self.shares(regions, 1, width).reshape(&[count, 1, bins, width]),
        })
    }
}

impl Layer for PsroiPooling {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (Self { outputs, bins, .. }, Masks { rows, columns }) = (*self, self.masks(io)?);
        let ([images, _, height, width], count) = (axes::as_images(&io.bottom(0).shape())?, columns.shape()[0]);
        check_images(as_regions(io.bottom(1))?, images);
        // By row of bins, image and row of pixels.
        let x = io.bottom(0).reshape(&[images, outputs, bins, bins, height, width]).permute(&[2, 0, 4, 1, 3, 5]);
        let x = x.reshape(&[bins * images * height, outputs * bins * width]);
        let pooled = |(bin, mask): (usize, Var<'g>)| {
            let strips = mask.matmul(false, x.slice(0, bin * images * height, images * height), false, None);
            (strips.reshape(&[count, outputs, bins, width]) * columns)
                .sum_along(&[3])
                .reshape(&[count, outputs, 1, bins])
        };
        Ok(vec![io.builder().concat(&rows.into_iter().enumerate().map(pooled).collect::<Vec<_>>(), 2)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (Self { outputs, bins, .. }, Masks { rows, columns }) = (*self, self.masks(io)?);
        let ([images, _, height, width], count) = (axes::as_images(&io.bottom(0).shape())?, columns.shape()[0]);
        io.set_bottom_diff(0, || {
            let parts: Vec<_> = (rows.iter().enumerate())
                .map(|(bin, mask)| {
                    let strips = io.top_diff(0).slice(2, bin, 1).reshape(&[count, outputs, bins, 1]) * columns;
                    mask.matmul(true, strips.reshape(&[count, outputs * bins * width]), false, None)
                })
                .collect();
            let x = io.builder().concat(&parts, 0).reshape(&[bins, images, height, outputs, bins, width]);
            x.permute(&[1, 3, 0, 4, 2, 5])
        });
        io.set_bottom_diff(1, || io.bottom(1).zeros_like());
        Ok(())
    }
}
