//! Convolution with one input and one output channel in each group. Vectors run across the groups.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;

use super::Geometry;
use super::sliding::Sliding;
use super::sweep::{Span, Sweep};
use crate::kernel::{Call, Kernel, Packing, Ptr, RowKernel, Scratch, tasks_for};
use crate::simd::{self, Vector, for_each_strip, load_strip};
use crate::sink::Sink;
use crate::threads::share;
use crate::transpose::{Matrix, transpose, transpose_all};

/// Neighbouring rows share their input, so a thread gets several tasks only if each has so many.
const AMPLE_ROWS: usize = 12;

/// The elements of a thread's input and output that its cache can hold.
const CACHED_IMAGES: usize = 256 << 10;

pub fn compile<V: Vector>(geometry: Geometry, sweep: Sweep) -> Box<dyn Kernel> {
    let sliding = Sliding::new(&geometry, sweep.is_backward);
    Box::new(Depthwise::<V> { geometry, sweep, sliding, vector: PhantomData })
}

struct Depthwise<V> {
    geometry: Geometry,
    sweep: Sweep,
    sliding: Option<Sliding>,
    vector: PhantomData<V>,
}

/// The pixels of one row and span.
struct Stretch {
    source: Ptr,
    filter: Ptr,
    sink: Sink,
    down: Span,
    across: Span,
}

impl Stretch {
    #[inline(always)]
    fn at_channel(&self, channel: usize) -> Self {
        Self {
            source: self.source + channel,
            filter: self.filter + channel,
            sink: self.sink.at_channel(channel),
            ..*self
        }
    }
}

impl<V: Vector> Kernel for Depthwise<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.sliding.map_or(0, |sliding| sliding.source_row()) }
    }

    fn by_rows(&self) -> Option<&dyn RowKernel> {
        Some(self)
    }

    fn packing(&self) -> Option<Packing> {
        Some(Packing { form: "taps x channels", elements: self.geometry.taps() * self.geometry.groups })
    }

    unsafe fn pack(&self, call: &Call<'_>, to: Ptr) {
        let sizes = [1, self.geometry.groups, self.geometry.taps()];
        // SAFETY: the filter is channels x taps, and so large is the place.
        unsafe { transpose_all::<V>(&Call { sink: Sink::plain(to), ..*call }, call.inputs[1], sizes) }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let (channels, taps) = (self.geometry.groups, self.geometry.taps());
        let rows = self.geometry.batch * self.sweep.rows.result_size;
        let cycles = (rows * self.sweep.columns.result_size * channels.div_ceil(V::LANES)).saturating_mul(taps + 4);
        let threads = call.pool.threads();
        let Sweep { rows: down, columns: across, .. } = &self.sweep;
        let pixels = down.source_size * across.source_size + down.result_size * across.result_size;
        let fetches = self.geometry.batch * pixels * channels > threads * CACHED_IMAGES;
        let tasks = tasks_for(cycles, threads).min((rows / AMPLE_ROWS / threads).max(1) * threads).min(rows);
        call.each_task::<V>(
            tasks,
            #[inline(always)]
            // SAFETY: by the caller; the rows are the task's own.
            |task, scratch| unsafe { self.compute(call, share(rows, tasks, task), scratch, fetches) },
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
    unsafe fn compute(&self, call: &Call<'_>, rows: Range<usize>, scratch: Ptr, fetches: bool) {
        V::enter(
            #[inline(always)]
            // SAFETY: by the caller.
            || unsafe {
                match self.sliding {
                    Some(sliding) => {
                        sliding.rows::<V>([call.inputs[0], call.inputs[1], scratch], rows, call.sink, fetches)
                    }
                    None => self.rows(call, call.inputs[1], rows),
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn rows(&self, call: &Call<'_>, filter: Ptr, rows: Range<usize>) {
        let (channels, line) = (self.geometry.groups, &self.sweep.columns);
        for &down in &self.sweep.rows.spans {
            for (source_row, result_row) in self.sweep.rows_of(down, rows.clone()) {
                for &across in &line.spans {
                    let source_pixel = source_row.wrapping_mul(line.source_size) + across.source;
                    let source = call.inputs[0] + source_pixel.wrapping_mul(channels);
                    let sink = call.sink.at((result_row * line.result_size + across.first) * channels);
                    let stretch = Stretch { source, filter, sink, down, across };
                    // SAFETY: spans name only taps within the source.
                    for_each_strip!(V, 0..channels, |N, first, last| unsafe {
                        self.strip::<N>(&stretch.at_channel(first), last)
                    });
                }
            }
        }
    }

    /// The weights of a tap of a stretch.
    #[inline(always)]
    fn weights(&self, stretch: &Stretch, y: usize, x: usize) -> Ptr {
        let Sweep { rows, columns, is_backward } = &self.sweep;
        let row = stretch.down.first_tap + y * rows.tap_step;
        let tap = row * self.geometry.columns.kernel + stretch.across.first_tap + x * columns.tap_step;
        let tap = if *is_backward { (self.geometry.taps() - 1).wrapping_sub(tap) } else { tap };
        stretch.filter + tap.wrapping_mul(self.geometry.groups)
    }

    unsafe fn strip<const N: usize>(&self, stretch: &Stretch, last: usize) {
        let count = stretch.across.count;
        V::enter(
            #[inline(always)]
            // SAFETY: by the caller.
            move || unsafe {
                for pair in 0..count / 2 {
                    self.pixels::<2, N>(stretch, 2 * pair, last);
                }
                if count % 2 == 1 {
                    self.pixels::<1, N>(stretch, count - 1, last);
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn pixels<const M: usize, const N: usize>(&self, stretch: &Stretch, first: usize, last: usize) {
        let Stretch { down, across, .. } = *stretch;
        let Sweep { rows, columns, .. } = &self.sweep;
        let channels = self.geometry.groups;
        let source_step = columns.source_step * channels;
        let mut sums = [[V::zero(); N]; M];
        // SAFETY: by the caller.
        unsafe {
            for y in 0..down.taps {
                let row =
                    stretch.source + first * source_step + y * rows.source_tap_step * columns.source_size * channels;
                for x in 0..across.taps {
                    let weights = load_strip::<V, N>(self.weights(stretch, y, x), last);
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
            stretch.sink.store_rows(offsets, sums, last);
        }
    }
}

pub fn filter_gradient<V: Vector>(geometry: Geometry, threads: usize) -> Box<dyn Kernel> {
    let cycles = (geometry.output_pixels() * geometry.groups.div_ceil(V::LANES)).saturating_mul(geometry.taps());
    let splits = tasks_for(cycles, threads).min(geometry.batch * geometry.rows.output);
    Box::new(FilterGradient::<V> { geometry, splits, vector: PhantomData })
}

/// Each split of the output's rows has its own sums, as taps x channels.
struct FilterGradient<V> {
    geometry: Geometry,
    splits: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> FilterGradient<V> {
    /// Adds the products of one output row, counted through the batch.
    #[inline(always)]
    unsafe fn add_row(&self, call: &Call<'_>, row: usize, sums: &Sink) {
        let Geometry { groups: channels, rows, columns, .. } = self.geometry;
        for y in 0..rows.kernel {
            let Some(source_row) = rows.source(row % rows.output, y) else { continue };
            let source_row = row / rows.output * rows.input + source_row;
            for x in 0..columns.kernel {
                let reach = x * columns.dilation;
                let before = |limit: usize| limit.saturating_sub(reach).div_ceil(columns.stride).min(columns.output);
                let inside = before(columns.pad)..before(columns.pad + columns.input);
                for_each_strip!(V, 0..channels, |N, first, last| {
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

impl<V: Vector> Kernel for FilterGradient<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: self.splits * self.geometry.taps() * self.geometry.groups, per_thread: 0 }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let (channels, taps) = (self.geometry.groups, self.geometry.taps());
        let sums = |split: usize| Sink::plain(call.shared + split * taps * channels).for_part(false, true);
        call.each_task::<V>(
            self.splits,
            #[inline(always)]
            // SAFETY: by the caller; the sums are the task's own.
            |split, _| unsafe {
                simd::fill::<V>(sums(split).output, taps * channels, 0.0);
                for row in share(self.geometry.batch * self.geometry.rows.output, self.splits, split) {
                    self.add_row(call, row, &sums(split));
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
                transpose::<V>(Matrix { start: call.shared, stride: channels }, 0..taps, 0..channels, &call.sink, taps);
            },
        );
        Ok(())
    }
}
