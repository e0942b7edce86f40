//! A 3x3 convolution whose groups have 4, 8 or 16 channels and as many filters, as in ResNeXt and RegNet.
//!
//! As GEMMs they would leave lanes idle, and load an operand for each multiply-add. Here a vector spans the filters of
//! neighbouring groups, each lane gets its own group's channel, and that serves a row's three taps.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;

use super::Geometry;
use crate::kernel::{Call, Kernel, LINE, Packing, Ptr, RowKernel, Scratch, tasks_for};
use crate::simd::{self, Vector, unroll};
use crate::threads::share;

const SIDE: usize = 3;

/// The pixels of a tile.
const TILE: usize = 7;

/// The most rows of a task. Its input then stays in the cache from one line of channels to the next.
const BAND: usize = 14;

pub fn suits(Geometry { groups, channels, filters, rows, columns, .. }: Geometry) -> bool {
    matches!(channels, 4 | 8 | 16)
        && filters == channels
        && groups > 1
        && (groups * channels).is_multiple_of(LINE)
        && [rows, columns]
            .iter()
            .all(|axis| axis.kernel == SIDE && axis.dilation == 1 && axis.stride <= 2 && axis.pad < SIDE)
}

pub fn compile<V: Vector>(geometry: Geometry, threads: usize) -> Box<dyn Kernel> {
    let (rows, lines) = (geometry.batch * geometry.rows.output, geometry.groups * geometry.channels / LINE);
    let wanted = tasks_for(geometry.output_pixels() * lines * geometry.channels * 9, threads).min(threads);
    let parts = if rows >= 3 * wanted { wanted } else { 1 };
    let bands = (rows.div_ceil(BAND * parts) * parts).min(rows);
    Box::new(SmallGroups::<V> { geometry, bands, blocks: wanted.div_ceil(bands).min(lines), vector: PhantomData })
}

/// Its packed filter has, for each line of filters, each row, each channel and each tap of the row, a line of weights.
struct SmallGroups<V> {
    geometry: Geometry,
    bands: usize,
    blocks: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Kernel for SmallGroups<V> {
    /// A ring of three padded rows of one line of channels.
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: SIDE * self.ring_row() }
    }

    fn packing(&self) -> Option<Packing> {
        Some(Packing::new("lines of filters", self.pixel() * self.geometry.channels * SIDE * SIDE))
    }

    fn by_rows(&self) -> Option<&dyn RowKernel> {
        Some(self)
    }

    unsafe fn pack(&self, call: &Call<'_>, to: Ptr) {
        let (channels, size) = (self.geometry.channels, self.geometry.channels * SIDE * SIDE);
        call.parallel_ranges::<V>(self.pixel() / LINE, 2 * size * LINE, |lines, _| {
            for filter in lines.start * LINE..lines.end * LINE {
                for index in 0..size {
                    let (channel, row, tap) = (index / (SIDE * SIDE), index / SIDE % SIDE, index % SIDE);
                    let place = filter / LINE * size + (row * channels + channel) * SIDE + tap;
                    // SAFETY: by the caller; the line is the task's own.
                    unsafe {
                        (to + place * LINE + filter % LINE).write((call.inputs[1] + filter * size + index).read())
                    };
                }
            }
        });
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        call.parallel_for::<V>(self.bands * self.blocks, |task, scratch| {
            let rows = share(self.geometry.batch * self.geometry.rows.output, self.bands, task / self.blocks);
            // SAFETY: by the caller; tasks differ in their rows or their channels.
            unsafe { self.compute(call, rows, share(self.pixel() / LINE, self.blocks, task % self.blocks), scratch) }
        });
        Ok(())
    }
}

impl<V: Vector> RowKernel for SmallGroups<V> {
    unsafe fn run_rows(&self, call: &Call<'_>, rows: Range<usize>, scratch: Ptr) {
        // SAFETY: by the caller.
        unsafe { self.compute(call, rows, 0..self.pixel() / LINE, scratch) }
    }
}

impl<V: Vector> SmallGroups<V> {
    fn pixel(&self) -> usize {
        self.geometry.groups * self.geometry.channels
    }

    /// With the padding, and what the last tile reads beyond it.
    fn ring_row(&self) -> usize {
        ((self.geometry.columns.output + TILE) * self.geometry.columns.stride + 2 * SIDE) * LINE
    }

    unsafe fn compute(&self, call: &Call<'_>, band: Range<usize>, lines: Range<usize>, ring: Ptr) {
        // SAFETY: by the caller.
        unsafe {
            ring.0.write_bytes(0, SIDE * self.ring_row());
            match (self.geometry.columns.stride, self.geometry.channels < V::LANES) {
                (1, true) => self.lines::<1, true>(call, band, lines, ring),
                (1, false) => self.lines::<1, false>(call, band, lines, ring),
                (_, true) => self.lines::<2, true>(call, band, lines, ring),
                (_, false) => self.lines::<2, false>(call, band, lines, ring),
            }
        }
    }

    unsafe fn lines<const STRIDE: usize, const SPANS_GROUPS: bool>(
        &self,
        call: &Call<'_>,
        band: Range<usize>,
        lines: Range<usize>,
        ring: Ptr,
    ) {
        let (Geometry { channels, rows, columns, .. }, pixel, ring_row) =
            (self.geometry, self.pixel(), self.ring_row());
        V::enter(
            #[inline(always)]
            // SAFETY: the caller vouches for the rows and the lines. Only rows under their windows are read.
            move || unsafe {
                for line in lines {
                    // The rows before this one, counted through the batch, are in the ring or are no longer needed.
                    let mut next = 0;
                    for row in band.clone() {
                        let (top, y) = (row / rows.output * rows.input, row % rows.output);
                        let under = top + rows.covered(y).start..top + rows.covered(y).end;
                        for source in next.max(under.start)..under.end {
                            let (from, to) = (
                                call.inputs[0] + source * columns.input * pixel + line * LINE,
                                ring + source % SIDE * ring_row,
                            );
                            for x in 0..columns.input {
                                (from + x * pixel + LINE).prefetch();
                                simd::copy::<V>(from + x * pixel, to + (columns.pad + x) * LINE, LINE);
                            }
                        }
                        next = under.end;
                        let filter = call.inputs[1]
                            + (line * SIDE + rows.pad.saturating_sub(y * rows.stride)) * channels * SIDE * LINE;
                        for first in (0..columns.output).step_by(TILE) {
                            for lane in (0..LINE).step_by(V::LANES) {
                                let mut sums = [V::zero(); TILE];
                                let mut weights = filter + lane;
                                for source in under.clone() {
                                    let pixels = ring
                                        + source % SIDE * ring_row
                                        + first * STRIDE * LINE
                                        + (lane & !(channels - 1));
                                    for channel in 0..channels {
                                        add_row::<V, STRIDE, SPANS_GROUPS>(
                                            &mut sums, pixels, channels, channel, weights,
                                        );
                                        weights = weights + SIDE * LINE;
                                    }
                                }
                                let epilogue = call
                                    .epilogue
                                    .at((row * columns.output + first) * pixel)
                                    .at_channel(line * LINE + lane);
                                for i in 0..TILE {
                                    if first + i < columns.output {
                                        epilogue.store(i * pixel, sums[i], V::LANES);
                                    }
                                }
                            }
                        }
                    }
                }
            },
        );
    }
}

/// Adds one channel of each group, under one row of the window.
#[inline(always)]
unsafe fn add_row<V: Vector, const STRIDE: usize, const SPANS_GROUPS: bool>(
    sums: &mut [V; TILE],
    pixels: Ptr,
    group: usize,
    channel: usize,
    weights: Ptr,
) {
    // SAFETY: by the caller.
    unsafe {
        let weights = [V::load(weights), V::load(weights + LINE), V::load(weights + 2 * LINE)];
        unroll!((TILE - 1) * STRIDE + SIDE, |X| {
            let pixel = pixels + X * LINE;
            let values = if SPANS_GROUPS {
                V::load(pixel).splat_in_groups(group, channel)
            } else {
                V::splat((pixel + channel).read())
            };
            for tap in 0..SIDE {
                if let Some(start) = X.checked_sub(tap).filter(|start| start % STRIDE == 0 && start / STRIDE < TILE) {
                    sums[start / STRIDE] = values.mul_add(weights[tap], sums[start / STRIDE]);
                }
            }
        });
    }
}
