//! Depthwise convolution with a 3x3 window. It slides along a few rows, so a source element is loaded about once.

use std::ops::Range;

use ferrocaffe_engine::ir::Axis;

use super::Geometry;
use crate::epilogue::Epilogue;
use crate::kernel::{LINE, Ptr, pieces};
use crate::simd::{self, Vector, load_strip, with_constant};

const SIDE: usize = 3;

/// The most rows of the source under the rows that are computed together.
const MAX_SOURCE_ROWS: usize = 7;

/// How far the next rows of the source and of the result have been prefetched, if they are. The hardware prefetcher
/// misses a walk that takes one vector from each pixel.
type Prefetched = Option<[Ptr; 2]>;

#[derive(Clone, Copy)]
pub struct Depthwise3x3 {
    channels: usize,
    rows: Axis,
    columns: Axis,
    /// Dgrad is a forward pass with the filter flipped.
    is_flipped: bool,
}

impl Depthwise3x3 {
    /// `None` for any other window.
    pub fn new(geometry: &Geometry, is_dgrad: bool) -> Option<Self> {
        let (channels, stride) = (geometry.groups, geometry.rows.stride);
        let seen_forward = |axis: Axis| match is_dgrad {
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
            is_flipped: is_dgrad,
        })
    }

    /// The elements in a row of the source.
    pub fn source_row(&self) -> usize {
        self.columns.input * self.channels
    }

    /// Computes rows of the result, which are counted through the batch. `prefetches` is for images beyond the cache.
    ///
    /// # Safety
    /// The filter must be taps x channels, the scratch have room for a row of the source, and the output have the rows.
    #[inline(always)]
    pub unsafe fn rows<V: Vector>(
        &self,
        [source, filter, zeros]: [Ptr; 3],
        rows: Range<usize>,
        epilogue: Epilogue,
        prefetches: bool,
    ) {
        let Axis { input: height, output, stride, pad, .. } = self.rows;
        let most = if V::REGISTERS < 32 { 2 } else { 5 - stride };
        let mut has_zeros = false;
        let mut row = rows.start;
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
            let epilogue = epilogue.at(row * self.columns.output * self.channels);
            let next_source = source
                + (image * height + (top + count) * stride + SIDE - stride)
                    .wrapping_sub(pad)
                    .wrapping_mul(self.source_row());
            let ahead =
                prefetches.then(|| [next_source, epilogue.output + count * self.columns.output * self.channels]);
            // SAFETY: by the caller; each of the sources is a row of the source or the zeros.
            unsafe {
                match stride {
                    1 => {
                        with_constant!(R = count, [1, 2, 3] else 4, {
                            self.band::<V, R, 1>(sources, filter, epilogue, ahead)
                        })
                    }
                    _ => {
                        with_constant!(R = count, [1, 2] else 3, self.band::<V, R, 2>(sources, filter, epilogue, ahead))
                    }
                }
            }
            row += count;
        }
    }

    unsafe fn band<V: Vector, const R: usize, const STRIDE: usize>(
        &self,
        sources: [Ptr; MAX_SOURCE_ROWS],
        filter: Ptr,
        epilogue: Epilogue,
        mut ahead: Prefetched,
    ) {
        let this = *self;
        V::enter(
            #[inline(always)]
            move || {
                let band = Band::<R, STRIDE> { sliding: this, sources, filter };
                let mut channel = 0;
                // SAFETY: by the caller.
                unsafe {
                    // Half a cache line would be gone again before the next strip came for the rest.
                    while channel + LINE <= this.channels {
                        if V::LANES == LINE {
                            band.slide::<V, 1>(epilogue, channel, V::LANES, &mut ahead);
                            channel += V::LANES;
                        } else {
                            band.slide::<V, 2>(epilogue, channel, V::LANES, &mut ahead);
                            channel += 2 * V::LANES;
                        }
                    }
                    for some in pieces(channel..this.channels, V::LANES) {
                        band.slide::<V, 1>(epilogue, some.start, some.len(), &mut ahead);
                    }
                }
            },
        );
    }
}

/// `R` rows of the result.
struct Band<const R: usize, const STRIDE: usize> {
    sliding: Depthwise3x3,
    sources: [Ptr; MAX_SOURCE_ROWS],
    filter: Ptr,
}

/// `N` vectors of channels that slide along a band.
struct Strip<V, const R: usize, const N: usize> {
    channel: usize,
    /// The channels in the last vector.
    last: usize,
    /// By the filter's column, and then its row.
    weights: [[[V; N]; SIDE]; SIDE],
    bias: [V; N],
    /// The sums of the windows in which the latest column of the source was the first, the second and the third.
    sums: [[[V; N]; R]; SIDE],
}

impl<const R: usize, const STRIDE: usize> Band<R, STRIDE> {
    #[inline(always)]
    unsafe fn slide<V: Vector, const N: usize>(
        &self,
        epilogue: Epilogue,
        channel: usize,
        last: usize,
        ahead: &mut Prefetched,
    ) {
        let (Depthwise3x3 { channels, columns, is_flipped, .. }, zeros) = (self.sliding, [V::zero(); N]);
        let mut strip = Strip { channel, last, weights: [[zeros; SIDE]; SIDE], bias: zeros, sums: [[zeros; R]; SIDE] };
        let mut offsets = [0; R];
        for row in 0..R {
            offsets[row] = row * columns.output * channels + channel;
        }
        // SAFETY: by the caller.
        unsafe {
            for tap in 0..SIDE * SIDE {
                let stored = if is_flipped { SIDE * SIDE - 1 - tap } else { tap };
                strip.weights[tap % SIDE][tap / SIDE] = load_strip(self.filter + stored * channels + channel, last);
            }
            if let Some(bias) = epilogue.bias {
                strip.bias = load_strip(bias + channel, last);
            }
            let epilogue = Epilogue { bias: None, ..epilogue };
            self.add_column(&mut strip, 0, [true, false, false]);
            if STRIDE == 1 {
                self.add_column(&mut strip, 1, [true, true, false]);
            }
            for x in 0..columns.output {
                if let Some([source, output]) = ahead {
                    let elements = R * N * V::LANES;
                    source.prefetch_run(STRIDE * STRIDE * elements);
                    output.prefetch_run(elements);
                    (*source, *output) = (*source + STRIDE * STRIDE * elements, *output + elements);
                }
                if STRIDE == 2 {
                    self.add_column(&mut strip, 2 * x + 1, [false, true, false]);
                }
                self.add_column(&mut strip, STRIDE * x + 2, [true, STRIDE == 1, true]);
                epilogue.at(x * channels).store_rows(offsets, strip.sums[2], last);
            }
        }
    }

    /// Moves on to a column of the source, which counts the padding, and adds it under some columns of the filter.
    #[inline(always)]
    unsafe fn add_column<V: Vector, const N: usize>(
        &self,
        strip: &mut Strip<V, R, N>,
        padded: usize,
        taps: [bool; SIDE],
    ) {
        strip.sums = [[strip.bias; R], strip.sums[0], strip.sums[1]];
        let x = padded.wrapping_sub(self.sliding.columns.pad);
        if x >= self.sliding.columns.input {
            return;
        }
        for j in 0..N {
            let at = x * self.sliding.channels + strip.channel + j * V::LANES;
            for y in 0..(R - 1) * STRIDE + SIDE {
                // SAFETY: by the caller.
                let value =
                    unsafe { V::load_up_to(self.sources[y] + at, if j + 1 < N { V::LANES } else { strip.last }) };
                for row in 0..R {
                    let down = y.wrapping_sub(row * STRIDE);
                    for tap in 0..SIDE {
                        if taps[tap] && down < SIDE {
                            let sum = &mut strip.sums[tap][row][j];
                            *sum = value.mul_add(strip.weights[tap][down][j], *sum);
                        }
                    }
                }
            }
        }
    }
}
