//! ROIPooling, from Fast R-CNN: max pooling of regions of images, each to a grid of one size.

use crate::ir::{CHANNELS_FIRST, CHANNELS_LAST, IndexRange, MAX_POSITIONS, Regions, Var};
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::{Result, ensure, shape};

struct RoiPooling(Regions);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 1..=1)?;
    setup.set_forced_backward(1, false);
    let param = setup.definition.roi_pooling_param.unwrap_or_default();
    let (rows, columns, scale) = (param.pooled_h() as usize, param.pooled_w() as usize, param.spatial_scale());
    ensure!(
        rows > 0 && columns > 0,
        Definition,
        "pooled_h is {rows} and pooled_w {columns}, but both must be at least 1"
    );
    ensure!(scale > 0.0 && scale.is_finite(), Definition, "spatial_scale is {scale}, but must be positive");
    Logic::lowered(RoiPooling(Regions { rows, columns, scale }))
}

/// A bottom as rows of (image, left, top, right, bottom).
pub(super) fn as_regions(regions: Var<'_>) -> Result<Var<'_>> {
    let shape = regions.shape();
    let has_rows_of_five = shape.last() == Some(&5) || shape.get(1..).is_some_and(|row| shape::count(row) == 5);
    ensure!(has_rows_of_five, Shape, "shape {regions} is not rows of (image, left, top, right, bottom)");
    Ok(regions.reshape(&[regions.count() / 5, 5]))
}

/// Makes the pass fail on a region that is in none of so many images.
pub(super) fn check_images(regions: Var<'_>, images: usize) {
    regions.slice(1, 0, 1).check_indices(IndexRange { noun: "a region's image", limit: images, ignored: None });
}

impl Layer for RoiPooling {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (x, regions) = (io.bottom(0), io.bottom(1));
        let [images, _, height, width] = axes::as_images(&x.shape())?;
        let pixels = images * height * width;
        ensure!(pixels <= MAX_POSITIONS, Shape, "its images have {pixels} pixels; the limit is {MAX_POSITIONS}");
        let regions = as_regions(regions)?;
        check_images(regions, images);
        let (pooled, argmax) = x.permute(&CHANNELS_LAST).pool_regions(regions, self.0);
        io.save("argmax", argmax);
        Ok(vec![pooled.permute(&CHANNELS_FIRST)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let [images, channels, height, width] = axes::as_images(&io.bottom(0).shape())?;
        io.set_bottom_diff(0, || {
            let (dy, argmax) = (io.top_diff(0).permute(&CHANNELS_LAST), io.saved("argmax"));
            let rows = [channels, shape::count(&dy.shape()[..3])];
            let [dy, argmax] = [dy, argmax].map(|bins| bins.permute(&[3, 0, 1, 2]).reshape(&rows));
            let sums = dy.place(argmax, images * height * width, true);
            sums.reshape(&[channels, images, height, width]).permute(&[1, 0, 2, 3])
        });
        io.set_bottom_diff(1, || io.bottom(1).zeros_like());
        Ok(())
    }
}
