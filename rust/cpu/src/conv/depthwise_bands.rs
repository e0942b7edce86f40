//! Depthwise convolution with a small square window, cut into bands of rows that share their source.

use std::ops::Range;

use ferrocaffe_engine::ir::Axis;

use super::Geometry;
use crate::kernel::Ptr;
use crate::simd::{self, Vector};

/// The most rows of the source under a band.
pub const MAX_SOURCE_ROWS: usize = 11;

/// How far the next rows of the source and of the result have been prefetched, if they are. The hardware prefetcher
/// misses a walk that takes one vector from each pixel.
pub type Prefetched = Option<[Ptr; 2]>;

#[derive(Clone, Copy)]
pub struct Bands {
    pub channels: usize,
    pub rows: Axis,
    pub columns: Axis,
    /// Dgrad is a forward pass with the filter flipped.
    pub is_flipped: bool,
}

/// Some rows of one image of the result.
#[derive(Clone, Copy)]
pub struct Band {
    /// The offset of the first in the result.
    pub start: usize,
    pub rows: usize,
    /// The rows of the source under them. Padding is a row of zeros.
    pub sources: [Ptr; MAX_SOURCE_ROWS],
    /// The first row of the source that only the next band needs.
    next_source: Ptr,
}

impl Bands {
    /// `None` unless the window is dense and has one of these sides, and the stride is 1 or, going forward, 2.
    pub fn new(geometry: &Geometry, is_dgrad: bool, sides: &[usize]) -> Option<Self> {
        let Axis { kernel: side, stride, .. } = geometry.rows;
        let seen_forward = |axis: Axis| match is_dgrad {
            _ if (axis.kernel, axis.dilation, axis.stride) != (side, 1, stride) || axis.pad >= side => None,
            false => (stride <= 2).then_some(axis),
            true => (stride == 1).then_some(Axis {
                input: axis.output,
                output: axis.input,
                pad: side - 1 - axis.pad,
                ..axis
            }),
        };
        sides.contains(&side).then_some(Self {
            channels: geometry.groups,
            rows: seen_forward(geometry.rows)?,
            columns: seen_forward(geometry.columns)?,
            is_flipped: is_dgrad,
        })
    }

    /// The elements in a row of the source.
    pub fn source_row(&self) -> usize {
        self.columns.input * self.channels
    }

    /// The elements in a row of the result.
    pub fn result_row(&self) -> usize {
        self.columns.output * self.channels
    }

    /// Where prefetching starts while a band is computed.
    #[inline(always)]
    pub fn after(&self, band: &Band, result: Ptr) -> [Ptr; 2] {
        [band.next_source, result + band.start + band.rows * self.result_row()]
    }

    /// Cuts rows of the result, which are counted through the batch, into even bands of at most so many.
    ///
    /// # Safety
    /// `zeros` must have room for a row of the source.
    #[inline(always)]
    pub unsafe fn for_each<V: Vector>(
        &self,
        [source, zeros]: [Ptr; 2],
        rows: Range<usize>,
        most: usize,
        mut work: impl FnMut(Band),
    ) {
        let Axis { input: height, output, kernel: side, stride, pad, .. } = self.rows;
        let mut has_zeros = false;
        let mut row = rows.start;
        while row < rows.end {
            let (image, top) = (row / output, row % output);
            let left = (rows.end - row).min(output - top);
            let count = left.div_ceil(left.div_ceil(most));
            let mut sources = [zeros; MAX_SOURCE_ROWS];
            for down in 0..(count - 1) * stride + side {
                let y = (top * stride + down).wrapping_sub(pad);
                if y < height {
                    sources[down] = source + (image * height + y) * self.source_row();
                } else if !std::mem::replace(&mut has_zeros, true) {
                    // SAFETY: by the caller.
                    unsafe { simd::fill::<V>(zeros, self.source_row(), 0.0) };
                }
            }
            let next = (image * height + (top + count) * stride + side - stride).wrapping_sub(pad);
            let next_source = source + next.wrapping_mul(self.source_row());
            work(Band { start: row * self.result_row(), rows: count, sources, next_source });
            row += count;
        }
    }
}
