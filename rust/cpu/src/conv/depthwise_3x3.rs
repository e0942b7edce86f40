//! Depthwise convolution with a 3x3 window. It slides along a few rows, so a source element is loaded about once.

use std::ops::Range;

use super::depthwise_bands::{Bands, MAX_SOURCE_ROWS, Prefetched};
use crate::epilogue::Epilogue;
use crate::kernel::{LINE, Ptr, pieces};
use crate::simd::{Vector, load_strip, with_constant};

pub const SIDE: usize = 3;

/// Computes rows of the result, which are counted through the batch. `prefetches` is for images beyond the cache.
///
/// # Safety
/// The filter must be taps x channels, `zeros` have room for a row of the source, and the output have the rows.
#[inline(always)]
pub unsafe fn rows<V: Vector>(
    bands: &Bands,
    [source, filter, zeros]: [Ptr; 3],
    rows: Range<usize>,
    epilogue: Epilogue,
    prefetches: bool,
) {
    let most = if V::REGISTERS < 32 { 2 } else { 5 - bands.rows.stride };
    // SAFETY: by the caller; each of the sources is a row of the source or the zeros.
    unsafe {
        bands.for_each::<V>([source, zeros], rows, most, |band| {
            let ahead = prefetches.then(|| bands.after(&band, epilogue.output));
            let (sources, epilogue) = (band.sources, epilogue.at(band.start));
            match bands.rows.stride {
                1 => with_constant!(R = band.rows, [1, 2, 3] else 4, {
                    slide_along::<V, R, 1>(*bands, sources, filter, epilogue, ahead)
                }),
                _ => with_constant!(R = band.rows, [1, 2] else 3, {
                    slide_along::<V, R, 2>(*bands, sources, filter, epilogue, ahead)
                }),
            }
        });
    }
}

unsafe fn slide_along<V: Vector, const R: usize, const STRIDE: usize>(
    bands: Bands,
    sources: [Ptr; MAX_SOURCE_ROWS],
    filter: Ptr,
    epilogue: Epilogue,
    mut ahead: Prefetched,
) {
    V::enter(
        #[inline(always)]
        move || {
            let band = Rows::<R, STRIDE> { bands, sources, filter };
            let mut channel = 0;
            // SAFETY: by the caller.
            unsafe {
                // Half a cache line would be gone again before the next strip came for the rest.
                while channel + LINE <= bands.channels {
                    if V::LANES == LINE {
                        band.slide::<V, 1>(epilogue, channel, V::LANES, &mut ahead);
                        channel += V::LANES;
                    } else {
                        band.slide::<V, 2>(epilogue, channel, V::LANES, &mut ahead);
                        channel += 2 * V::LANES;
                    }
                }
                for some in pieces(channel..bands.channels, V::LANES) {
                    band.slide::<V, 1>(epilogue, some.start, some.len(), &mut ahead);
                }
            }
        },
    );
}

/// `R` rows of the result.
struct Rows<const R: usize, const STRIDE: usize> {
    bands: Bands,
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

impl<const R: usize, const STRIDE: usize> Rows<R, STRIDE> {
    #[inline(always)]
    unsafe fn slide<V: Vector, const N: usize>(
        &self,
        epilogue: Epilogue,
        channel: usize,
        last: usize,
        ahead: &mut Prefetched,
    ) {
        let (Bands { channels, columns, is_flipped, .. }, zeros) = (self.bands, [V::zero(); N]);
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
        let x = padded.wrapping_sub(self.bands.columns.pad);
        if x >= self.bands.columns.input {
            return;
        }
        for j in 0..N {
            let at = x * self.bands.channels + strip.channel + j * V::LANES;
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
