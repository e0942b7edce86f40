//! Operations that reorder, resize and sample images: their geometry, and their notation.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use super::{Epilogue, Op, Var};
use crate::shape::{self, Shape, describe};

/// The order of axes that makes NHWC of NCHW. It costs nothing where a backend keeps images that way.
pub const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];
/// The inverse of [`CHANNELS_LAST`].
pub const CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];

/// How many positions an f32 can tell apart.
pub const MAX_POSITIONS: usize = 1 << 24;

/// Linear interpolation along an axis, or its transpose.
///
/// Inputs and outputs lie on one line, each at its index times its step. An output is the sum of the inputs that are
/// nearer than `reach`, each weighted by `1 - distance / reach`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Resampling {
    pub axis: usize,
    pub input_step: usize,
    pub output_step: usize,
    pub reach: usize,
}

impl Resampling {
    /// Interpolation between two sizes of at least 1, with the first and the last positions aligned.
    pub fn aligned(axis: usize, input: usize, output: usize) -> Self {
        let input_step = output.max(2) - 1;
        Self { axis, input_step, output_step: input - 1, reach: input_step }
    }

    pub fn transposed(self) -> Self {
        Self { input_step: self.output_step, output_step: self.input_step, ..self }
    }

    /// Those of so many inputs that count for an output, with their weights.
    #[inline]
    pub fn taps(self, output: usize, inputs: usize) -> impl Iterator<Item = (usize, f32)> + Clone {
        let (centre, step) = (output * self.output_step, self.input_step);
        let near = match step {
            0 => 0..inputs,
            _ => {
                (centre + 1).saturating_sub(self.reach).div_ceil(step)..inputs.min((centre + self.reach).div_ceil(step))
            }
        };
        let nearness = move |input: usize| self.reach.saturating_sub(centre.abs_diff(input * step));
        near.map(move |input| (input, nearness(input) as f32 / self.reach as f32))
    }
}

/// Regions of images, each cut into a grid of bins. A region is a row of (image, left, top, right, bottom).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Regions {
    pub rows: usize,
    pub columns: usize,
    /// From a region's coordinates to pixels.
    pub scale: f32,
}

impl Hash for Regions {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Self { rows, columns, scale } = *self;
        (rows, columns, scale.to_bits()).hash(state);
    }
}

impl Regions {
    /// The image, the rows and the columns that one bin of a region covers, among images of this (count, height, width).
    pub fn bin(&self, region: [f32; 5], row: usize, column: usize, images: [usize; 3]) -> (usize, [Range<usize>; 2]) {
        let ([image, left, top, right, bottom], [count, height, width]) = (region, images);
        if image > -1.0 && (image as usize) < count {
            let rows = self.span([top, bottom], row, self.rows, height);
            (image as usize, [rows, self.span([left, right], column, self.columns, width)])
        } else {
            (0, [0..0, 0..0])
        }
    }

    /// It rounds in f32, as Fast R-CNN does: the trained models have seen those very bins.
    fn span(&self, ends: [f32; 2], bin: usize, bins: usize, limit: usize) -> Range<usize> {
        let far = MAX_POSITIONS as f32;
        let [first, last] = ends.map(|end| (end * self.scale).round().max(-far).min(far));
        let size = (last - first + 1.0).max(1.0) / bins as f32;
        let clip = |offset: f32| ((first + offset) as usize).min(limit);
        clip((bin as f32 * size).floor())..clip(((bin + 1) as f32 * size).ceil())
    }
}

impl Var<'_> {
    /// The same elements, with this value's axis `order[i]` as axis `i`.
    pub fn permute(self, order: &[usize]) -> Self {
        let old = self.shape();
        let fits = order.len() == old.len() && (0..old.len()).all(|axis| order.contains(&axis));
        if !self.builder().require(fits, || format!("{order:?} is no order for the axes of {}", describe(&old))) {
            return self;
        }
        let new: Shape = order.iter().map(|&axis| old[axis]).collect();
        if order.iter().filter(|&&axis| old[axis] > 1).is_sorted() || self.builder().is_zero(self.id()) {
            return self.reshape(&new);
        }
        self.builder().node(Op::Permute { order: order.to_vec() }, &[self], new)
    }

    /// This value with another size along the axis of the resampling.
    pub fn resample(self, resampling: Resampling, size: usize) -> Self {
        if self.size(resampling.axis).is_none_or(|old| old == size) {
            return self;
        }
        let mut shape = self.shape();
        shape[resampling.axis] = size;
        self.builder().node(Op::Resample(resampling), &[self], shape)
    }

    /// For each row of this matrix, the elements that the same row of `positions` names.
    pub fn pick(self, positions: Self) -> Self {
        let shape = [self.matrix_shape()[0], positions.matrix_shape()[1]];
        positions.require_shape(&shape);
        self.builder().node(Op::Pick, &[self, positions], shape.to_vec())
    }

    /// Rows of `length` zeros, with each element of this matrix at its position. If `sums`, it is the transpose of
    /// [`Var::pick`]; otherwise the last of the elements that meet stays.
    pub fn place(self, positions: Self, length: usize, sums: bool) -> Self {
        positions.require_shape(&self.shape());
        self.builder().node(Op::Place { sums }, &[self, positions], vec![self.matrix_shape()[0], length])
    }

    /// The maxima in the bins of regions of these NHWC images, and their pixels.
    pub fn pool_regions(self, regions: Self, geometry: Regions) -> (Self, Self) {
        self.require_four_axes();
        let (count, channels) = (regions.matrix_shape()[0], self.size(3).unwrap_or(0));
        regions.require_shape(&[count, 5]);
        let shape = vec![count, geometry.rows, geometry.columns, channels];
        self.builder().require(self.count() > 0 || shape::count(&shape) == 0, || "cannot pool an empty image".into());
        let shapes = [shape.clone(), shape];
        self.builder().push(Op::PoolRegions(geometry), &[self, regions], Epilogue::default(), shapes).into()
    }
}
