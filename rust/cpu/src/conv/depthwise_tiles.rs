//! Depthwise convolution in tiles of pixels, for many registers of few lanes.
//!
//! A vector that slid along a row would use a quarter of each cache line. So a tile stays where it is, and goes through
//! the channels. It takes its source column by column: a column of the filter or of the result is in registers only
//! while the source's columns meet it, and each element is loaded once.

use std::ops::Range;

use super::depthwise_bands::{Band, Bands, MAX_SOURCE_ROWS, Prefetched};
use crate::epilogue::Epilogue;
use crate::kernel::{LINE, Ptr};
use crate::platform::opaque;
use crate::simd::{self, Vector, unroll, with_constant};

/// The sides of the windows that have tiles.
pub const SIDES: [usize; 2] = [3, 5];

const MAX_ROWS: usize = 4;

/// Whether this vector takes tiles.
pub const fn suits<V: Vector>() -> bool {
    V::REGISTERS == 32 && 4 * V::LANES <= LINE
}

/// The channels that tiles compute: those that fill whole vectors.
pub fn channels<V: Vector>(bands: &Bands) -> usize {
    bands.channels / V::LANES * V::LANES
}

/// Room for a row of zeros, and then for a band.
pub fn scratch(bands: &Bands) -> usize {
    bands.source_row() + MAX_ROWS * bands.result_row()
}

/// Evaluates the body with the constants of a band's tiles. Those of 3x3 are as wide as the last images of most nets;
/// wider ones of 5x5 would need more registers for the filter.
macro_rules! with_tiles {
    ($bands:expr, $band:expr, |$side:ident, $stride:ident, $rows:ident, $width:ident| $body:expr) => {
        with_constant!($side = $bands.rows.kernel, [3] else 5, {
            const $width: usize = if $side == 3 { 7 } else { 2 };
            with_constant!($stride = $bands.rows.stride, [1] else 2, {
                with_constant!($rows = $band.rows, [1, 2, 3] else 4, $body)
            })
        })
    };
}

/// Computes rows of the result, which are counted through the batch. `prefetches` is for images beyond the cache.
///
/// # Safety
/// The filter must be taps x channels, the scratch as large as [`scratch`] says, and the output have the rows.
#[inline(always)]
pub unsafe fn rows<V: Vector>(
    bands: &Bands,
    [source, filter, zeros]: [Ptr; 3],
    rows: Range<usize>,
    epilogue: Epilogue,
    prefetches: bool,
) {
    // Tiles have no registers for an addend or a gate, so those are applied on the way out of the scratch.
    let staging = (epilogue.addend.is_some() || epilogue.gate.is_some()).then(|| zeros + bands.source_row());
    // SAFETY: by the caller.
    unsafe {
        if epilogue.bias.is_none() {
            simd::fill::<V>(zeros, bands.channels, 0.0);
        }
        bands.for_each::<V>([source, zeros], rows, MAX_ROWS, |band| {
            let output = staging.unwrap_or(epilogue.output + band.start);
            let (bias, relu) = (epilogue.bias.unwrap_or(zeros), epilogue.relu && staging.is_none());
            let ahead = &mut prefetches.then(|| bands.after(&band, epilogue.output));
            with_tiles!(bands, band, |SIDE, STRIDE, R, W| {
                Tiles::<SIDE, STRIDE, R, W>::convolve::<V>(bands, &band, [filter, bias, output], relu, ahead)
            });
            if let Some(staging) = staging {
                let rest = Epilogue { bias: None, ..epilogue.at(band.start) };
                for pixel in (0..band.rows * bands.result_row()).step_by(bands.channels) {
                    rest.store_run::<V>(pixel, Some(staging + pixel), channels::<V>(bands));
                }
            }
        });
    }
}

/// Adds the products of rows of the output's gradient, which are counted through the batch, with the input under them.
///
/// # Safety
/// The sums must be taps x channels, and `zeros` have room for a row of the input.
#[inline(always)]
pub unsafe fn add_wgrad<V: Vector>(bands: &Bands, [input, gradient, zeros]: [Ptr; 3], rows: Range<usize>, sums: Ptr) {
    // SAFETY: by the caller.
    unsafe {
        bands.for_each::<V>([input, zeros], rows, MAX_ROWS, |band| {
            let (operands, width) = ([gradient + band.start, sums], bands.columns.output);
            with_tiles!(bands, band, |SIDE, STRIDE, R, W| {
                Tiles::<SIDE, STRIDE, R, W>::add_wgrad::<V>(bands, &band, 0..width / W * W, operands);
                Tiles::<SIDE, STRIDE, R, 1>::add_wgrad::<V>(bands, &band, width / W * W..width, operands)
            });
        });
    }
}

/// Tiles of `R` x `W` pixels of the result, under windows of `SIDE` x `SIDE`.
struct Tiles<const SIDE: usize, const STRIDE: usize, const R: usize, const W: usize>;

/// A tile's rows in the source and in the result, from its first column on.
struct Place<const R: usize> {
    sources: [Ptr; MAX_SOURCE_ROWS],
    /// A bit for each column of the source that is not padding, and then [`RELU`] and [`LAST_COLUMN`]. There are no
    /// registers to spare for more words.
    flags: usize,
    results: [Ptr; R],
}

const RELU: usize = 1 << 16;
/// It is shifted left by the tile's last column within the result.
const LAST_COLUMN: usize = RELU << 1;

/// Evenly spaced offsets from the start of any row. They count bytes, which an address takes without a shift.
#[derive(Clone, Copy)]
struct Offsets {
    next: usize,
    step: usize,
}

impl Offsets {
    /// From counts of elements. The step may have wrapped below zero.
    #[inline(always)]
    fn new(first: usize, step: usize) -> Self {
        Self { next: first * size_of::<f32>(), step: step.wrapping_mul(size_of::<f32>()) }
    }

    #[inline(always)]
    fn take(&mut self) -> usize {
        let offset = opaque(self.next);
        self.next = offset.wrapping_add(self.step);
        offset
    }

    /// The offsets down a column of a filter with this side, if these are the offsets along its first row.
    #[inline(always)]
    fn take_column(&mut self, side: usize) -> Self {
        Self { next: self.take(), step: self.step.wrapping_mul(side) }
    }
}

impl<const SIDE: usize, const STRIDE: usize, const R: usize, const W: usize> Tiles<SIDE, STRIDE, R, W> {
    const SOURCE_ROWS: usize = (R - 1) * STRIDE + SIDE;
    const SOURCE_COLUMNS: usize = (W - 1) * STRIDE + SIDE;

    /// For the tile that starts at this column of a band of the result.
    #[inline(always)]
    fn place(bands: &Bands, band: &Band, result: Ptr, left: usize) -> Place<R> {
        let first = (left * STRIDE).wrapping_sub(bands.columns.pad).wrapping_mul(bands.channels);
        let (mut sources, mut results) = (band.sources, [result; R]);
        for y in 0..Self::SOURCE_ROWS {
            sources[y] = sources[y] + first;
        }
        for row in 0..R {
            results[row] = result + opaque(row * bands.result_row() + left * bands.channels);
        }
        let bit = |column: usize| 1 << column.saturating_sub(left * STRIDE).min(Self::SOURCE_COLUMNS);
        Place { sources, flags: bit(bands.columns.pad + bands.columns.input) - bit(bands.columns.pad), results }
    }

    /// Which of `count` windows has this position of the source under this tap, along either axis.
    #[inline(always)]
    fn window(position: usize, tap: usize, count: usize) -> Option<usize> {
        let start = position.wrapping_sub(tap);
        if start.is_multiple_of(STRIDE) && start / STRIDE < count { Some(start / STRIDE) } else { None }
    }

    /// Loads a column of the source, unless it is padding. `meet` gets each value with the column and row of each tap
    /// and pixel of the result that it belongs to.
    #[inline(always)]
    unsafe fn for_each_product<V: Vector, const X: usize>(
        place: &Place<R>,
        offset: usize,
        mut meet: impl FnMut(V, [usize; 2], [usize; 2]),
    ) {
        if place.flags & (1 << X) == 0 {
            return;
        }
        unroll!(Self::SOURCE_ROWS, |Y| {
            // SAFETY: by the caller.
            let value = unsafe { V::load(place.sources[Y].add_bytes(offset)) };
            for across in 0..SIDE {
                for down in 0..SIDE {
                    if let (Some(column), Some(row)) = (Self::window(X, across, W), Self::window(Y, down, R)) {
                        meet(value, [across, down], [column, row]);
                    }
                }
            }
        });
    }

    #[inline(never)]
    unsafe fn convolve<V: Vector>(
        bands: &Bands,
        band: &Band,
        [filter, bias, output]: [Ptr; 3],
        relu: bool,
        ahead: &mut Prefetched,
    ) {
        let pixel = bands.channels;
        let (filter, tap_step) =
            if bands.is_flipped { (filter + (SIDE * SIDE - 1) * pixel, pixel.wrapping_neg()) } else { (filter, pixel) };
        for left in (0..bands.columns.output).step_by(W) {
            let mut place = Self::place(bands, band, output, left);
            let last = W.min(bands.columns.output - left) - 1;
            place.flags = opaque(place.flags | if relu { RELU } else { 0 } | (LAST_COLUMN << last));
            for channel in (0..channels::<V>(bands)).step_by(V::LANES) {
                // Larger windows have no registers for it, and more arithmetic to hide a miss.
                if SIDE == 3
                    && let Some([source, output]) = ahead
                {
                    let elements = R * W * V::LANES;
                    source.prefetch_run(STRIDE * STRIDE * elements);
                    output.prefetch_run(elements);
                    (*source, *output) = (*source + STRIDE * STRIDE * elements, *output + elements);
                }
                let (mut weights, mut sums) = ([[V::zero(); SIDE]; SIDE], [[V::zero(); R]; W]);
                let (mut from, mut to) = (Offsets::new(channel, pixel), Offsets::new(channel, pixel));
                let mut taps = Offsets::new(channel, tap_step);
                // SAFETY: by the caller; only columns inside the source are read, and inside the result written.
                unsafe {
                    unroll!(Self::SOURCE_COLUMNS, |X| {
                        if X < SIDE {
                            weights[X] = load_column(filter, &mut taps);
                        }
                        if let Some(column) = Self::window(X, 0, W) {
                            for row in 0..R {
                                // A load for each sum, since a copy would take a turn of the multiply-add pipes.
                                sums[column][row] = V::load(bias + channel).settled();
                            }
                        }
                        Self::for_each_product::<V, X>(
                            &place,
                            from.take(),
                            #[inline(always)]
                            |value, [x, y], [column, row]| {
                                sums[column][row] = value.mul_add(weights[x][y], sums[column][row]);
                            },
                        );
                        if let Some(column) = Self::window(X, SIDE - 1, W) {
                            if place.flags & RELU != 0 {
                                for row in 0..R {
                                    sums[column][row] = sums[column][row].relu().settled();
                                }
                            }
                            let offset = to.take();
                            for row in 0..R {
                                sums[column][row].store(place.results[row].add_bytes(offset));
                            }
                            if column + 1 < W && place.flags & (LAST_COLUMN << column) != 0 {
                                continue;
                            }
                        }
                    });
                }
            }
        }
    }

    /// The columns must make whole tiles.
    #[inline(never)]
    unsafe fn add_wgrad<V: Vector>(bands: &Bands, band: &Band, columns: Range<usize>, [gradient, filter]: [Ptr; 2]) {
        for left in columns.step_by(W) {
            let place = Self::place(bands, band, gradient, left);
            for channel in (0..channels::<V>(bands)).step_by(V::LANES) {
                let (mut sums, mut gradients) = ([[V::zero(); SIDE]; SIDE], [[V::zero(); R]; W]);
                let [mut inputs, mut outputs, mut loaded, mut stored] = [Offsets::new(channel, bands.channels); 4];
                // SAFETY: by the caller; only columns inside the input are read.
                unsafe {
                    unroll!(Self::SOURCE_COLUMNS, |X| {
                        if X < SIDE {
                            sums[X] = load_column(filter, &mut loaded);
                        }
                        if let Some(column) = Self::window(X, 0, W) {
                            let offset = outputs.take();
                            for row in 0..R {
                                gradients[column][row] = V::load(place.results[row].add_bytes(offset));
                            }
                        }
                        Self::for_each_product::<V, X>(
                            &place,
                            inputs.take(),
                            #[inline(always)]
                            |value, [x, y], [column, row]| {
                                sums[x][y] = value.mul_add(gradients[column][row], sums[x][y]);
                            },
                        );
                        if let Some(x) = X.checked_sub((W - 1) * STRIDE) {
                            let mut down = stored.take_column(SIDE);
                            for y in 0..SIDE {
                                sums[x][y].store(filter.add_bytes(down.take()));
                            }
                        }
                    });
                }
            }
        }
    }
}

/// The next column of a filter.
#[inline(always)]
unsafe fn load_column<V: Vector, const SIDE: usize>(filter: Ptr, across: &mut Offsets) -> [V; SIDE] {
    let (mut down, mut column) = (across.take_column(SIDE), [V::zero(); SIDE]);
    for y in 0..SIDE {
        // SAFETY: by the caller.
        column[y] = unsafe { V::load(filter.add_bytes(down.take())) };
    }
    column
}
