//! Depthwise convolution with a 3x3 window. The weights stay in registers while the window slides along a few rows, so
//! an element of the source is loaded about once.

use std::ops::Range;

use ferrocaffe_engine::ir::Axis;

use super::Geometry;
use crate::kernel::{Ptr, pieces};
use crate::simd::{self, Vector, with_constant};
use crate::sink::Sink;

const SIDE: usize = 3;

/// The most rows of the source under the rows that are computed together.
const MAX_SOURCE_ROWS: usize = 7;

/// How far the next rows of the source and of the result have been fetched, if they are. The processor does not foresee
/// a walk that takes one vector from each pixel.
type Ahead = Option<[Ptr; 2]>;

#[derive(Clone, Copy)]
pub struct Sliding {
    channels: usize,
    rows: Axis,
    columns: Axis,
    /// An input's gradient is a forward pass with the filter turned round.
    is_turned: bool,
}

impl Sliding {
    /// `None` for any other window.
    pub fn new(geometry: &Geometry, is_backward: bool) -> Option<Self> {
        let (channels, stride) = (geometry.groups, geometry.rows.stride);
        let seen_forward = |axis: Axis| match is_backward {
            _ if (axis.kernel, axis.dilation, axis.stride) != (SIDE, 1, stride) || axis.pad >= SIDE => None,
            false => (stride <= 2).then_some(axis),
            true => (stride == 1).then_some(Axis {
                input: axis.output,
                output: axis.input,
                pad: SIDE - 1 - axis.pad,
                ..axis
            }),
        };
        Some(Self {
            channels,
            rows: seen_forward(geometry.rows)?,
            columns: seen_forward(geometry.columns)?,
            is_turned: is_backward,
        })
    }

    /// The elements in a row of the source.
    pub fn source_row(&self) -> usize {
        self.columns.input * self.channels
    }

    /// Computes rows of the result, which are counted through the batch. `fetches` is for images beyond the cache.
    ///
    /// # Safety
    /// The filter must be taps x channels, the scratch have room for a row of the source, and the sink have the rows.
    #[inline(always)]
    pub unsafe fn rows<V: Vector>(
        &self,
        [source, filter, zeros]: [Ptr; 3],
        rows: Range<usize>,
        sink: Sink,
        fetches: bool,
    ) {
        let Axis { input: height, output, stride, pad, .. } = self.rows;
        let (most, mut has_zeros, mut row) = (if V::REGISTERS < 32 { 2 } else { 5 - stride }, false, rows.start);
        while row < rows.end {
            let (image, top) = (row / output, row % output);
            let left = (rows.end - row).min(output - top);
            let count = left.div_ceil(left.div_ceil(most));
            let mut sources = [zeros; MAX_SOURCE_ROWS];
            for down in 0..(count - 1) * stride + SIDE {
                let y = (top * stride + down).wrapping_sub(pad);
                if y < height {
                    sources[down] = source + (image * height + y) * self.source_row();
                } else if !std::mem::replace(&mut has_zeros, true) {
                    // SAFETY: by the caller.
                    unsafe { simd::fill::<V>(zeros, self.source_row(), 0.0) };
                }
            }
            let sink = sink.at(row * self.columns.output * self.channels);
            let next_source = source
                + (image * height + (top + count) * stride + SIDE - stride)
                    .wrapping_sub(pad)
                    .wrapping_mul(self.source_row());
            let ahead = fetches.then(|| [next_source, sink.output + count * self.columns.output * self.channels]);
            // SAFETY: by the caller; each of the sources is a row of the source or the zeros.
            unsafe {
                match stride {
                    1 => {
                        with_constant!(R = count, [1, 2, 3] else 4, self.band::<V, R, 1>(sources, filter, sink, ahead))
                    }
                    _ => with_constant!(R = count, [1, 2] else 3, self.band::<V, R, 2>(sources, filter, sink, ahead)),
                }
            }
            row += count;
        }
    }

    unsafe fn band<V: Vector, const R: usize, const STRIDE: usize>(
        &self,
        sources: [Ptr; MAX_SOURCE_ROWS],
        filter: Ptr,
        sink: Sink,
        mut ahead: Ahead,
    ) {
        let this = *self;
        V::enter(
            #[inline(always)]
            move || {
                for some in pieces(0..this.channels, V::LANES) {
                    // SAFETY: by the caller.
                    unsafe {
                        match some.len() == V::LANES {
                            true => {
                                this.slide::<V, R, STRIDE>(&sources, filter, &sink, some.start, V::LANES, &mut ahead)
                            }
                            false => {
                                this.slide::<V, R, STRIDE>(&sources, filter, &sink, some.start, some.len(), &mut ahead)
                            }
                        }
                    }
                }
            },
        );
    }

    /// One vector of channels of `R` rows. Each column of the source is added to all the windows that cover it.
    #[inline(always)]
    unsafe fn slide<V: Vector, const R: usize, const STRIDE: usize>(
        &self,
        sources: &[Ptr; MAX_SOURCE_ROWS],
        filter: Ptr,
        sink: &Sink,
        channel: usize,
        count: usize,
        ahead: &mut Ahead,
    ) {
        let (sink, zeros) = (sink.at_channel(channel), [[V::zero()]; R]);
        let (mut weights, mut offsets) = ([[V::zero(); SIDE]; SIDE], [0; R]);
        for row in 0..R {
            offsets[row] = row * self.columns.output * self.channels;
        }
        // SAFETY: by the caller.
        unsafe {
            for tap in 0..SIDE * SIDE {
                let stored = if self.is_turned { SIDE * SIDE - 1 - tap } else { tap };
                weights[tap % SIDE][tap / SIDE] = V::load_up_to(filter + stored * self.channels + channel, count);
            }
            // The sums of the windows that have had one of their columns, and two.
            let mut one =
                add::<V, R, STRIDE>(zeros, &self.column::<V, R, STRIDE>(sources, 0, channel, count), &weights[0]);
            let mut two = zeros;
            if STRIDE == 1 {
                let values = self.column::<V, R, STRIDE>(sources, 1, channel, count);
                two = add::<V, R, STRIDE>(one, &values, &weights[1]);
                one = add::<V, R, STRIDE>(zeros, &values, &weights[0]);
            }
            for x in 0..self.columns.output {
                if let Some([source, output]) = ahead {
                    source.prefetch_run(R * STRIDE * STRIDE * V::LANES);
                    output.prefetch_run(R * V::LANES);
                    (*source, *output) = (*source + R * STRIDE * STRIDE * V::LANES, *output + R * V::LANES);
                }
                if STRIDE == 2 {
                    two = add::<V, R, STRIDE>(
                        one,
                        &self.column::<V, R, STRIDE>(sources, 2 * x + 1, channel, count),
                        &weights[1],
                    );
                }
                let values = self.column::<V, R, STRIDE>(sources, STRIDE * x + 2, channel, count);
                let whole = add::<V, R, STRIDE>(two, &values, &weights[2]);
                if STRIDE == 1 {
                    two = add::<V, R, STRIDE>(one, &values, &weights[1]);
                }
                one = add::<V, R, STRIDE>(zeros, &values, &weights[0]);
                sink.at(x * self.channels).store_rows(offsets, whole, count);
            }
        }
    }

    /// The values under `R` rows of the result in a column, which counts the padding.
    #[inline(always)]
    unsafe fn column<V: Vector, const R: usize, const STRIDE: usize>(
        &self,
        sources: &[Ptr; MAX_SOURCE_ROWS],
        padded: usize,
        channel: usize,
        count: usize,
    ) -> [V; MAX_SOURCE_ROWS] {
        let (mut values, x) = ([V::zero(); MAX_SOURCE_ROWS], padded.wrapping_sub(self.columns.pad));
        if x < self.columns.input {
            for row in 0..(R - 1) * STRIDE + SIDE {
                // SAFETY: by the caller.
                values[row] = unsafe { V::load_up_to(sources[row] + (x * self.channels + channel), count) };
            }
        }
        values
    }
}

/// Adds a column of the source, times a column of the filter, to the sums of each row.
#[inline(always)]
fn add<V: Vector, const R: usize, const STRIDE: usize>(
    mut sums: [[V; 1]; R],
    values: &[V; MAX_SOURCE_ROWS],
    weights: &[V; SIDE],
) -> [[V; 1]; R] {
    for y in 0..SIDE {
        for row in 0..R {
            sums[row][0] = values[row * STRIDE + y].mul_add(weights[y], sums[row][0]);
        }
    }
    sums
}
