//! Slice: cuts its bottom along an axis, evenly or at given points.

use super::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::{Result, ensure, shape};

struct Slice {
    axis: i32,
    points: Vec<usize>,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..)?;
    let param = setup.definition.slice_param.clone().unwrap_or_default();
    let points: Vec<usize> = param.slice_point.iter().map(|&point| point as usize).collect();
    let (given, tops) = (points.len(), setup.top_count());
    ensure!(given == 0 || given + 1 == tops, Definition, "slice_point is given {given} times for {tops} tops");
    let rising = points.first() != Some(&0) && points.is_sorted_by(|a, b| a < b);
    ensure!(rising, Definition, "the slice points {points:?} must be positive and rising");
    Logic::lowered(Slice { axis: axes::either(param.axis, "slice_dim", param.slice_dim)?, points })
}

impl Slice {
    /// Where each top starts, and then where the last one ends.
    fn bounds(&self, size: usize, tops: usize) -> Result<Vec<usize>> {
        let Some(&last) = self.points.last() else {
            ensure!(size.is_multiple_of(tops), Shape, "{tops} tops do not divide an axis of size {size} evenly");
            return Ok((0..=tops).map(|top| top * (size / tops)).collect());
        };
        ensure!(last <= size, Shape, "slice_point {last} lies beyond an axis of size {size}");
        Ok([&[0], &self.points[..], &[size]].concat())
    }
}

impl Layer for Slice {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let x = io.bottom(0);
        let axis = shape::axis_index(&x.shape(), self.axis)?;
        let bounds = self.bounds(x.shape()[axis], io.top_count())?;
        Ok(bounds.windows(2).map(|bounds| x.slice(axis, bounds[0], bounds[1] - bounds[0])).collect())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let axis = shape::axis_index(&io.bottom(0).shape(), self.axis)?;
        let parts: Vec<_> = (0..io.top_count()).map(|top| io.top_diff(top)).collect();
        io.set_bottom_diff(0, || io.builder().concat(&parts, axis));
        Ok(())
    }
}
