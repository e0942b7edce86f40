//! Convolution with one input and one output channel in each group. Vectors run across the groups.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;

use super::depthwise_bands::Bands;
use super::sweep::{Span, Sweep};
use super::{Geometry, depthwise_3x3, depthwise_tiles};
use crate::epilogue::Epilogue;
use crate::kernel::{Call, Kernel, Packing, Ptr, RowKernel, Scratch, tasks_for};
use crate::simd::{self, Vector, for_each_strip, load_strip};
use crate::threads::share;
use crate::transpose::{Matrix, transpose, transpose_all};

/// Neighbouring rows share their input, so a thread gets several tasks only if each has so many.
const AMPLE_ROWS: usize = 12;

/// The elements of a thread's input and output that its cache can hold.
const CACHED_IMAGES: usize = 256 << 10;

pub fn compile<V: Vector>(geometry: Geometry, sweep: Sweep) -> Box<dyn Kernel> {
    let sides: &[usize] = if depthwise_tiles::suits::<V>() { &depthwise_tiles::SIDES } else { &[depthwise_3x3::SIDE] };
    let bands = Bands::new(&geometry, sweep.is_dgrad, sides);
    Box::new(Depthwise::<V> { geometry, sweep, bands, vector: PhantomData })
}

struct Depthwise<V> {
    geometry: Geometry,
    sweep: Sweep,
    /// If the window has a kernel of its own.
    bands: Option<Bands>,
    vector: PhantomData<V>,
}

/// The pixels of one row and span.
struct Segment {
    source: Ptr,
    filter: Ptr,
    epilogue: Epilogue,
    down: Span,
    across: Span,
}

impl Segment {
    #[inline(always)]
    fn at_channel(&self, channel: usize) -> Self {
        Self {
            source: self.source + channel,
            filter: self.filter + channel,
            epilogue: self.epilogue.at_channel(channel),
            ..*self
        }
    }
}

impl<V: Vector> Kernel for Depthwise<V> {
    fn scratch(&self) -> Scratch {
        let elements = if depthwise_tiles::suits::<V>() { depthwise_tiles::scratch } else { Bands::source_row };
        Scratch { shared: 0, per_thread: self.bands.as_ref().map_or(0, elements) }
    }

    fn by_rows(&self) -> Option<&dyn RowKernel> {
        Some(self)
    }

    fn packing(&self) -> Option<Packing> {
        Some(Packing::new("taps x channels", self.geometry.taps() * self.geometry.groups))
    }

    unsafe fn pack(&self, call: &Call<'_>, to: Ptr) {
        let sizes = [1, self.geometry.groups, self.geometry.taps()];
        // SAFETY: the filter is channels x taps, and so large is the place.
        unsafe { transpose_all::<V>(&Call { epilogue: Epilogue::plain(to), ..*call }, call.inputs[1], sizes) }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let (channels, taps) = (self.geometry.groups, self.geometry.taps());
        let rows = self.geometry.batch * self.sweep.rows.result_size;
        let cycles = (rows * self.sweep.columns.result_size * channels.div_ceil(V::LANES)).saturating_mul(taps + 4);
        let threads = call.pool.threads();
        let Sweep { rows: down, columns: across, .. } = &self.sweep;
        let pixels = down.source_size * across.source_size + down.result_size * across.result_size;
        let prefetches = self.geometry.batch * pixels * channels > threads * CACHED_IMAGES;
        let tasks = tasks_for(cycles, threads).min((rows / AMPLE_ROWS / threads).max(1) * threads).min(rows);
        call.parallel_for::<V>(
            tasks,
            #[inline(always)]
            // SAFETY: by the caller; the rows are the task's own.
            |task, scratch| unsafe { self.compute(call, share(rows, tasks, task), scratch, prefetches) },
        );
        Ok(())
    }
}

impl<V: Vector> RowKernel for Depthwise<V> {
    unsafe fn run_rows(&self, call: &Call<'_>, rows: Range<usize>, scratch: Ptr) {
        // SAFETY: by the caller.
        unsafe { self.compute(call, rows, scratch, false) }
    }
}

impl<V: Vector> Depthwise<V> {
    unsafe fn compute(&self, call: &Call<'_>, rows: Range<usize>, scratch: Ptr, prefetches: bool) {
        V::enter(
            #[inline(always)]
            // SAFETY: by the caller.
            || unsafe {
                let Some(bands) = &self.bands else { return self.rows(call, rows, 0) };
                let operands = [call.inputs[0], call.inputs[1], scratch];
                if const { !depthwise_tiles::suits::<V>() } {
                    depthwise_3x3::rows::<V>(bands, operands, rows, call.epilogue, prefetches);
                } else {
                    depthwise_tiles::rows::<V>(bands, operands, rows.clone(), call.epilogue, prefetches);
                    if depthwise_tiles::channels::<V>(bands) < bands.channels {
                        self.rows(call, rows, depthwise_tiles::channels::<V>(bands));
                    }
                }
            },
        );
    }

    /// For any window.
    #[inline(always)]
    unsafe fn rows(&self, call: &Call<'_>, rows: Range<usize>, first_channel: usize) {
        let (channels, line, filter) = (self.geometry.groups, &self.sweep.columns, call.inputs[1]);
        for &down in &self.sweep.rows.spans {
            for (source_row, result_row) in self.sweep.rows_of(down, rows.clone()) {
                for &across in &line.spans {
                    let source_pixel = source_row.wrapping_mul(line.source_size) + across.source;
                    let source = call.inputs[0] + source_pixel.wrapping_mul(channels);
                    let epilogue = call.epilogue.at((result_row * line.result_size + across.first) * channels);
                    let segment = Segment { source, filter, epilogue, down, across };
                    // SAFETY: spans name only taps within the source.
                    for_each_strip!(V, first_channel..channels, |N, first, last| unsafe {
                        self.strip::<N>(&segment.at_channel(first), last)
                    });
                }
            }
        }
    }

    /// The weights of a tap of a stretch.
    #[inline(always)]
    fn weights(&self, segment: &Segment, y: usize, x: usize) -> Ptr {
        let Sweep { rows, columns, is_dgrad } = &self.sweep;
        let row = segment.down.first_tap + y * rows.tap_step;
        let tap = row * self.geometry.columns.kernel + segment.across.first_tap + x * columns.tap_step;
        let tap = if *is_dgrad { (self.geometry.taps() - 1).wrapping_sub(tap) } else { tap };
        segment.filter + tap.wrapping_mul(self.geometry.groups)
    }

    unsafe fn strip<const N: usize>(&self, segment: &Segment, last: usize) {
        let count = segment.across.count;
        V::enter(
            #[inline(always)]
            // SAFETY: by the caller.
            move || unsafe {
                for pair in 0..count / 2 {
                    self.pixels::<2, N>(segment, 2 * pair, last);
                }
                if count % 2 == 1 {
                    self.pixels::<1, N>(segment, count - 1, last);
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn pixels<const M: usize, const N: usize>(&self, segment: &Segment, first: usize, last: usize) {
        let Segment { down, across, .. } = *segment;
        let Sweep { rows, columns, .. } = &self.sweep;
        let channels = self.geometry.groups;
        let source_step = columns.source_step * channels;
        let mut sums = [[V::zero(); N]; M];
        // SAFETY: by the caller.
        unsafe {
            for y in 0..down.taps {
                let row =
                    segment.source + first * source_step + y * rows.source_tap_step * columns.source_size * channels;
                for x in 0..across.taps {
                    let weights = load_strip::<V, N>(self.weights(segment, y, x), last);
                    for i in 0..M {
                        let values =
                            load_strip::<V, N>(row + x * columns.source_tap_step * channels + i * source_step, last);
                        for j in 0..N {
                            sums[i][j] = values[j].mul_add(weights[j], sums[i][j]);
                        }
                    }
                }
            }
            let mut offsets = [0; M];
            for i in 0..M {
                offsets[i] = (first + i) * columns.result_step * channels;
            }
            segment.epilogue.store_rows(offsets, sums, last);
        }
    }
}

pub fn wgrad<V: Vector>(geometry: Geometry, threads: usize) -> Box<dyn Kernel> {
    let cycles = (geometry.output_pixels() * geometry.groups.div_ceil(V::LANES)).saturating_mul(geometry.taps());
    let splits = tasks_for(cycles, threads).min(geometry.batch * geometry.rows.output);
    let bands = Bands::new(&geometry, false, &depthwise_tiles::SIDES).filter(|_| depthwise_tiles::suits::<V>());
    Box::new(Wgrad::<V> { geometry, splits, bands, vector: PhantomData })
}

/// Each split of the output's rows has its own sums, as taps x channels.
struct Wgrad<V> {
    geometry: Geometry,
    splits: usize,
    /// If there are tiles for the window.
    bands: Option<Bands>,
    vector: PhantomData<V>,
}

impl<V: Vector> Wgrad<V> {
    /// Adds the products of one output row, counted through the batch.
    #[inline(always)]
    unsafe fn add_row(&self, call: &Call<'_>, row: usize, first_channel: usize, sums: &Epilogue) {
        let Geometry { groups: channels, rows, columns, .. } = self.geometry;
        for y in 0..rows.kernel {
            let Some(source_row) = rows.source(row % rows.output, y) else { continue };
            let source_row = row / rows.output * rows.input + source_row;
            for x in 0..columns.kernel {
                let reach = x * columns.dilation;
                let before = |limit: usize| limit.saturating_sub(reach).div_ceil(columns.stride).min(columns.output);
                let inside = before(columns.pad)..before(columns.pad + columns.input);
                for_each_strip!(V, first_channel..channels, |N, first, last| {
                    let mut sum = [V::zero(); N];
                    // SAFETY: the caller vouches for the row, and only positions inside the input are read.
                    unsafe {
                        for column in inside.clone() {
                            let source = source_row * columns.input + column * columns.stride + reach - columns.pad;
                            let output = row * columns.output + column;
                            let values = load_strip::<V, N>(call.inputs[0] + source * channels + first, last);
                            let gradients = load_strip::<V, N>(call.inputs[1] + output * channels + first, last);
                            for j in 0..N {
                                sum[j] = values[j].mul_add(gradients[j], sum[j]);
                            }
                        }
                        sums.store_strip((y * columns.kernel + x) * channels + first, sum, last)
                    }
                });
            }
        }
    }
}

impl<V: Vector> Kernel for Wgrad<V> {
    fn scratch(&self) -> Scratch {
        let per_thread = self.bands.as_ref().map_or(0, Bands::source_row);
        Scratch { shared: self.splits * self.geometry.taps() * self.geometry.groups, per_thread }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let (channels, taps) = (self.geometry.groups, self.geometry.taps());
        let sums = |split: usize| Epilogue::plain(call.shared + split * taps * channels).for_partial_sum(false, true);
        call.parallel_for::<V>(
            self.splits,
            #[inline(always)]
            // SAFETY: by the caller; the sums are the task's own.
            |split, scratch| unsafe {
                simd::fill::<V>(sums(split).output, taps * channels, 0.0);
                let (rows, mut done) = (share(self.geometry.batch * self.geometry.rows.output, self.splits, split), 0);
                if const { depthwise_tiles::suits::<V>() }
                    && let Some(bands) = &self.bands
                {
                    let operands = [call.inputs[0], call.inputs[1], scratch];
                    depthwise_tiles::add_wgrad::<V>(bands, operands, rows.clone(), sums(split).output);
                    done = depthwise_tiles::channels::<V>(bands);
                }
                if done < channels {
                    for row in rows {
                        self.add_row(call, row, done, &sums(split));
                    }
                }
            },
        );
        V::enter(
            #[inline(always)]
            // SAFETY: the sums are complete, and the output is channels x taps.
            || unsafe {
                for split in 1..self.splits {
                    sums(0).store_run::<V>(0, Some(sums(split).output), taps * channels);
                }
                transpose::<V>(
                    Matrix { start: call.shared, stride: channels },
                    0..taps,
                    0..channels,
                    &call.epilogue,
                    taps,
                );
            },
        );
        Ok(())
    }
}
