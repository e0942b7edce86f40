//! Convolution of so few pixels that the filter is its largest operand.
//!
//! The filter is read once, in place, so no packed copy is made or kept. It is the left operand of a GEMM with
//! the im2col of the input, whose columns are the pixels.

use std::ops::Range;

use ferrocaffe_engine::Result;

use super::Geometry;
use crate::epilogue::Epilogue;
use crate::gemm::{DOTS, Gemm, Panel, Panels, Prefetcher, ROW_GROUP, Region, Row, Run, dots};
use crate::kernel::{Call, Kernel, LINE, Ptr, Scratch, Site, pieces};
use crate::simd::{MAX_LANES, Vector};
use crate::transpose::{Matrix, transpose};

const MAX_PIXELS: usize = 256;
const MIN_FILTER: usize = 32 << 10;

/// The part of the unfolded input that stays in the cache while the rows of the filter pass by.
const CACHED_UNFOLDED: usize = 64 << 10;

/// The filters whose sums are accumulated, and then transposed into pixels, together.
const BLOCK: usize = 8 * ROW_GROUP;

/// The hardware prefetcher follows rows of a page or more, and unlike software prefetch leaves the miss queue free.
const LONG_ROW: usize = 1024;

/// Marks a tap that falls on padding.
const PADDING: usize = usize::MAX;

/// Whether the filter outweighs the input and the output, which are transposed in its stead.
pub fn suits(site: Site<'_>, geometry: Geometry) -> bool {
    let (pixels, depth) = (geometry.output_pixels(), geometry.channels * geometry.taps());
    if pixels > MAX_PIXELS || geometry.channels < LINE || geometry.filters * depth < MIN_FILTER {
        return false;
    }
    // At their size it is about a third slower than with a packed filter. It catches up sooner if there are several
    // taps, since direct convolution then has borders that make poor tiles.
    let margin = if geometry.taps() == 1 { 8 } else { 2 };
    geometry.filters * depth >= margin * pixels * (depth + geometry.filters) && site.has_stored_filter()
}

pub fn compile<V: Vector>(geometry: Geometry) -> Box<dyn Kernel> {
    let Geometry { groups, channels, rows, columns, .. } = geometry;
    let (pixels, depth) = (geometry.output_pixels(), channels * geometry.taps());
    let source = |index: usize| {
        let (tap, pixel) = (index / pixels, index % pixels);
        let (row, column) = (pixel / columns.output, pixel % columns.output);
        let y = rows.source(row % rows.output, tap / columns.kernel)?;
        let x = columns.source(column, tap % columns.kernel)?;
        Some(((row / rows.output * rows.input + y) * columns.input + x) * groups * channels)
    };
    let sources = (0..geometry.taps() * pixels).map(|index| source(index).unwrap_or(PADDING)).collect();
    let remainder = Some(pixels % V::LANES).filter(|&rest| rest <= V::LANES / 2).unwrap_or(0);
    let slice = depth.div_ceil((depth * pixels).div_ceil(CACHED_UNFOLDED)).next_multiple_of(LINE);
    Box::new(FewPixels::<V> { geometry, sources, pixels, slice, panels: Panels::new(depth, pixels - remainder) })
}

struct FewPixels<V> {
    geometry: Geometry,
    /// For each tap and output pixel, where the input's pixel starts.
    sources: Vec<usize>,
    pixels: usize,
    /// The rows of the panels that are multiplied at once.
    slice: usize,
    /// One group's unfolded input, with a row for each channel and tap. Pixels that would leave a vector mostly empty
    /// follow the panels, each as a row for dot products.
    panels: Panels<V>,
}

impl<V: Vector> Kernel for FewPixels<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: self.geometry.groups * self.group_elements(), per_thread: BLOCK * self.sums_row() }
    }

    fn takes_factors(&self) -> bool {
        true
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Geometry { groups, channels, filters, .. } = self.geometry;
        let lines = channels.div_ceil(LINE);
        call.parallel_ranges::<V>(
            groups * lines,
            LINE * self.sources.len(),
            #[inline(always)]
            |part, _| {
                for (group, first) in part.map(|index| (index / lines, index % lines * LINE)) {
                    // SAFETY: by the caller; these channels' rows are the task's own.
                    unsafe { self.im2col(call, group, first..channels.min(first + LINE)) };
                }
            },
        );
        let lines = filters.div_ceil(LINE);
        call.parallel_ranges::<V>(groups * lines, LINE * self.group_elements() / V::LANES, |part, scratch| {
            for group in part.start / lines..part.end.div_ceil(lines) {
                let [start, end] = [part.start, part.end].map(|line| line.saturating_sub(group * lines) * LINE);
                for block in pieces(start..filters.min(end), BLOCK) {
                    // SAFETY: by the caller; these channels of the output are the task's own.
                    unsafe { self.block(call, group, block, scratch) };
                }
            }
        });
        Ok(())
    }
}

impl<V: Vector> FewPixels<V> {
    #[inline(always)]
    fn group_elements(&self) -> usize {
        (self.panels.elements() + (self.pixels - self.panels.columns) * self.panels.depth).next_multiple_of(LINE)
    }

    #[inline(always)]
    fn sums_row(&self) -> usize {
        self.pixels.next_multiple_of(V::LANES)
    }

    /// Where a pixel beyond the panels has its row.
    #[inline(always)]
    fn remainder_row(&self, unfolded: Ptr, pixel: usize) -> Ptr {
        unfolded + self.panels.elements() + (pixel - self.panels.columns) * self.panels.depth
    }

    #[inline(always)]
    unsafe fn im2col(&self, call: &Call<'_>, group: usize, channels: Range<usize>) {
        let (taps, input) = (self.geometry.taps(), call.inputs[0] + group * self.geometry.channels);
        let unfolded = call.shared + group * self.group_elements();
        for (tap, sources) in self.sources.chunks_exact(self.pixels).enumerate() {
            // SAFETY: the caller vouches for the channels, and a source is a pixel of the input unless it is padding.
            unsafe {
                for index in 0..self.panels.count() {
                    let Panel { columns: pixels, start, width } = self.panels.panel(index);
                    for across in (0..width).step_by(V::LANES) {
                        let sources = &sources[pixels.end.min(pixels.start + across)..pixels.end];
                        for some in pieces(channels.clone(), V::LANES) {
                            let to = unfolded + start + (some.start * taps + tap) * width + across;
                            let to = Matrix { start: to, stride: taps * width };
                            transpose_pixels::<V>(input + some.start, sources, some.len(), to);
                        }
                    }
                }
                for pixel in self.panels.columns..self.pixels {
                    let (source, to) = (sources[pixel], self.remainder_row(unfolded, pixel) + tap);
                    for channel in channels.clone() {
                        let value = if source == PADDING { 0.0 } else { (input + source + channel).read() };
                        (to + channel * taps).write(value);
                    }
                }
            }
        }
    }

    /// Computes some filters of a group, by way of a row of sums for each.
    unsafe fn block(&self, call: &Call<'_>, group: usize, filters: Range<usize>, sums: Ptr) {
        let (depth, first) = (self.panels.depth, group * self.geometry.filters + filters.start);
        let unfolded = call.shared + group * self.group_elements();
        let sums = Matrix { start: sums, stride: self.sums_row() };
        let epilogue = call.epilogue.at_channel(first);
        let pixel = self.geometry.groups * self.geometry.filters;
        let filter = call.inputs[1] + first * depth;
        for slice in pieces(0..depth, self.slice) {
            let gemm = Gemm {
                left: filter,
                step: 1,
                runs: &[Run { left: slice.start, right: slice.start, length: slice.len() }],
                right: unfolded,
                panels: self.panels,
                chosen: 0..if self.panels.columns == 0 { 0 } else { self.panels.count() },
                epilogue: Epilogue::plain(sums.start).for_partial_sum(slice.start == 0, true),
            };
            for rows in pieces(0..filters.len(), ROW_GROUP) {
                let mut prefetcher = Prefetcher::IDLE;
                if slice.end == depth {
                    prefetcher.add_epilogue(&epilogue.at(rows.start), self.pixels, pixel, rows.len());
                }
                // Next come further rows, or the next slice, or the first rows of the next block.
                let next = match (rows.end < filters.len(), slice.end < depth) {
                    (true, _) => rows.end * depth + slice.start,
                    (false, true) => slice.end,
                    (false, false) => rows.end * depth,
                };
                let length = Some(self.slice.min(depth)).filter(|&length| length < LONG_ROW).unwrap_or(0);
                prefetcher.add(Region { start: filter + next, rows: ROW_GROUP, stride: depth, length });
                prefetcher.pace_over::<V>(rows.len() * slice.len() * self.panels.columns);
                // SAFETY: the caller vouches for the filters, and the scratch has a row for each.
                unsafe {
                    gemm.multiply_spaced(rows.clone(), Row { left: depth, output: sums.stride }, &mut prefetcher);
                    self.multiply_remainder([filter, unfolded], rows, slice.clone(), sums);
                }
            }
        }
        V::enter(
            #[inline(always)]
            // SAFETY: as above; the factors, if there are any, are one for each filter.
            || unsafe {
                for row in 0..if call.factors.is_some() { filters.len() } else { 0 } {
                    let factor = V::splat(call.factors.map_or(1.0, |factors| (factors + first + row).read()));
                    for at in (0..sums.stride).step_by(V::LANES) {
                        let place = sums.start + row * sums.stride + at;
                        (V::load(place) * factor).store(place);
                    }
                }
                transpose::<V>(sums, 0..filters.len(), 0..self.pixels, &epilogue, pixel);
            },
        );
    }

    unsafe fn multiply_remainder(
        &self,
        [filter, unfolded]: [Ptr; 2],
        rows: Range<usize>,
        slice: Range<usize>,
        sums: Matrix,
    ) {
        let depth = self.panels.depth;
        V::enter(
            #[inline(always)]
            || {
                for some in pieces(rows, DOTS) {
                    for pixel in self.panels.columns..self.pixels {
                        // SAFETY: by the caller.
                        unsafe {
                            let filters = Matrix { start: filter + some.start * depth + slice.start, stride: depth };
                            let totals = dots::<V>(
                                self.remainder_row(unfolded, pixel) + slice.start,
                                filters,
                                some.len(),
                                slice.len(),
                            );
                            for (row, total) in some.clone().zip(totals) {
                                let sum = sums.start + row * sums.stride + pixel;
                                sum.write(if slice.start == 0 { total } else { sum.read() + total });
                            }
                        }
                    }
                }
            },
        );
    }
}

/// Stores so many channels of a square's worth of pixels, each channel as a row. Missing pixels are zeros.
#[inline(always)]
unsafe fn transpose_pixels<S: Vector>(input: Ptr, sources: &[usize], channels: usize, to: Matrix) {
    let mut square = [S::zero(); MAX_LANES];
    // SAFETY: by the caller.
    unsafe {
        for pixel in 0..S::LANES {
            if let Some(&source) = sources.get(pixel).filter(|&&source| source != PADDING) {
                square[pixel] = S::load_up_to(input + source, channels);
            }
        }
        let square = S::transpose(square);
        for channel in 0..S::LANES {
            if channel < channels {
                square[channel].store(to.start + channel * to.stride);
            }
        }
    }
}
