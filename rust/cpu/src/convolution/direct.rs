//! Convolution and its input gradient as products whose rows are pixels, read where they lie.

use std::ops::Range;

use ferrocaffe_engine::Result;

use super::Geometry;
use super::filter::Filter;
use super::sweep::{Span, Sweep};
use crate::kernel::{Call, Kernel, Packing, Ptr, Scratch, Site, tasks_for};
use crate::product::{Ahead, CACHED_ELEMENTS, Panels, Product, ROW_GROUP, Region, Row, Run};
use crate::simd::Vector;
use crate::threads::share;

/// With fewer pixels than this in a task, its borders make poor tiles and its filters are hardly reused.
const AMPLE_PIXELS: usize = 384;
const FEW_PIXELS: usize = 256;

pub fn compile<V: Vector>(site: Site<'_>, geometry: Geometry, sweep: Sweep) -> Box<dyn Kernel> {
    let Geometry { batch, groups, .. } = geometry;
    let filter = Filter::<V>::new(geometry, sweep.is_backward);
    let panels = filter.panels;

    let rows = batch * sweep.rows.result_size;
    let tasks = tasks_for(geometry.cycles::<V>(), site.threads).div_ceil(groups);
    let ample_bands = (rows * sweep.columns.result_size / AMPLE_PIXELS).max(1);
    // With few pixels the filters stream through the cache, which must also hold those that are fetched ahead.
    let has_few_pixels = rows * sweep.columns.result_size < FEW_PIXELS;
    let cached = if has_few_pixels { CACHED_ELEMENTS / 2 } else { CACHED_ELEMENTS };
    let blocks = panels.elements().div_ceil(cached).max(tasks.div_ceil(ample_bands)).min(panels.count());
    let wanted = if groups * blocks * ample_bands >= site.threads { ample_bands } else { rows };
    let bands = tasks.div_ceil(blocks).min(wanted).min(rows);

    let fetches = if bands == 1 && blocks > 1 && has_few_pixels {
        Fetches::Filters
    } else if site.input(0).count() + site.output(0).count() > 8 * CACHED_ELEMENTS {
        Fetches::Images
    } else {
        Fetches::Nothing
    };
    Box::new(Direct { filter, sweep, blocks, bands, fetches })
}

/// What is too large to be in the cache, and too seldom reused to wait for.
#[derive(PartialEq)]
enum Fetches {
    Nothing,
    Filters,
    Images,
}

struct Direct<V> {
    filter: Filter<V>,
    sweep: Sweep,
    /// A task is a group, a block of its panels, and a band of the result's rows.
    blocks: usize,
    bands: usize,
    fetches: Fetches,
}

impl<V: Vector> Kernel for Direct<V> {
    fn scratch(&self) -> Scratch {
        let runs = self.filter.geometry.taps() * size_of::<Run>() / size_of::<f32>();
        Scratch { shared: 0, per_thread: runs }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        call.each_task::<V>(
            self.filter.geometry.groups * self.blocks * self.bands,
            #[inline(always)]
            // SAFETY: by the caller; tasks differ in their rows or their channels.
            |task, scratch| unsafe { self.task(call, call.inputs[1], task, scratch) },
        );
        Ok(())
    }

    fn packing(&self) -> Option<Packing> {
        Some(Packing { form: "panels", elements: self.filter.geometry.groups * self.filter.panels.elements() })
    }

    unsafe fn pack(&self, call: &Call<'_>, packed: Ptr) {
        let panels = self.filter.panels;
        call.each_part::<V>(
            self.filter.geometry.groups * panels.count(),
            panels.depth * Panels::<V>::WIDTH,
            |part, _| {
                for (group, index) in part.map(|index| (index / panels.count(), index % panels.count())) {
                    let to = packed + group * panels.elements() + panels.panel(index).1;
                    // SAFETY: by the caller; the panel is the task's own.
                    unsafe {
                        self.filter.pack(call.inputs[1], group, [panels.panel(index).0, 0..self.filter.sources], to)
                    };
                }
            },
        );
    }
}

impl<V: Vector> Direct<V> {
    #[inline(always)]
    unsafe fn task(&self, call: &Call<'_>, filter: Ptr, task: usize, scratch: Ptr) {
        let (band, block, group) =
            (task % self.bands, task / self.bands % self.blocks, task / self.bands / self.blocks);
        let rows = share(self.filter.geometry.batch * self.sweep.rows.result_size, self.bands, band);
        let chosen = share(self.filter.panels.count(), self.blocks, block);
        let filter = filter + group * self.filter.panels.elements();
        let mut next_filters = Ahead::NOTHING;
        if self.fetches == Fetches::Filters {
            let (columns, depth) = (self.filter.panels.columns_of(chosen.clone()), self.filter.panels.depth);
            next_filters.add(Region {
                start: filter + columns.end * depth,
                rows: 1,
                stride: 0,
                length: columns.len() * depth,
            });
            next_filters.during::<V>(rows.len() * self.sweep.columns.result_size * columns.len() * depth * 3 / 4);
        }
        for &down in &self.sweep.rows.spans {
            for &across in &self.sweep.columns.spans {
                // SAFETY: the scratch has room for a run for each tap. Spans name only taps within the source.
                unsafe {
                    let product = Product {
                        left: call.inputs[0] + group * self.filter.sources,
                        step: 1,
                        runs: self.runs(down, across, scratch),
                        right: filter,
                        panels: self.filter.panels,
                        chosen: chosen.clone(),
                        sink: call.sink.at_channel(group * self.filter.panels.columns),
                    };
                    self.multiply_pixels(&product, down, across, rows.clone(), &mut next_filters);
                }
            }
        }
    }

    /// The taps of two spans, written to the scratch. Neighbours in both source and filter make one run.
    #[inline(always)]
    unsafe fn runs<'a>(&self, down: Span, across: Span, scratch: Ptr) -> &'a [Run] {
        let Sweep { rows, columns, .. } = &self.sweep;
        let (runs, mut count) = (scratch.0.cast::<Run>(), 0_usize);
        // SAFETY: the caller vouches for the room; a run is read only after it was written.
        unsafe {
            for y in 0..down.taps {
                for x in 0..across.taps {
                    let pixel = y * rows.source_tap_step * columns.source_size + x * columns.source_tap_step;
                    let tap_row = down.first_tap + y * rows.tap_step;
                    let tap = tap_row * self.filter.geometry.columns.kernel + across.first_tap + x * columns.tap_step;
                    let (left, right) =
                        (pixel * self.filter.geometry.groups * self.filter.sources, tap * self.filter.sources);
                    match count.checked_sub(1).map(|last| &mut *runs.add(last)) {
                        Some(run) if (run.left + run.length, run.right + run.length) == (left, right) => {
                            run.length += self.filter.sources;
                        }
                        _ => {
                            runs.add(count).write(Run { left, right, length: self.filter.sources });
                            count += 1;
                        }
                    }
                }
            }
            std::slice::from_raw_parts(runs, count)
        }
    }

    #[inline(always)]
    unsafe fn multiply_pixels(
        &self,
        product: &Product<'_, V>,
        down: Span,
        across: Span,
        rows: Range<usize>,
        ahead: &mut Ahead,
    ) {
        let line = &self.sweep.columns;
        let [source_pixel, result_pixel] =
            [self.filter.sources, self.filter.panels.columns].map(|size| size * self.filter.geometry.groups);
        let (mut group, mut count) = ([Row::default(); ROW_GROUP], 0);
        for (source_row, result_row) in self.sweep.rows_of(down, rows) {
            // Without taps the source position means nothing, and nothing is read.
            let mut left = (source_row.wrapping_mul(line.source_size) + across.source).wrapping_mul(source_pixel);
            let mut output = (result_row * line.result_size + across.first) * result_pixel;
            for _ in 0..across.count {
                group[count] = Row { left, output };
                left = left.wrapping_add(line.source_step * source_pixel);
                output += line.result_step * result_pixel;
                count += 1;
                if count == ROW_GROUP {
                    if self.fetches == Fetches::Images {
                        *ahead = self.group_at(product, Row { left, output }, across);
                    }
                    // SAFETY: by the caller.
                    unsafe { product.multiply(&group, ahead) };
                    count = 0;
                }
            }
        }
        // SAFETY: by the caller.
        unsafe { product.multiply(&group[..count], ahead) };
    }

    /// What the next group of pixels will touch, if they follow each other from `first` on.
    #[inline(always)]
    fn group_at(&self, product: &Product<'_, V>, first: Row, across: Span) -> Ahead {
        let (line, groups, mut ahead) = (&self.sweep.columns, self.filter.geometry.groups, Ahead::NOTHING);
        let Some(run) = product.runs.last().filter(|_| 2 * across.count * line.result_step > line.result_size) else {
            return ahead;
        };
        let (sources, columns) = (self.filter.sources, product.panels.columns_of(product.chosen.clone()));
        let sink = product.sink.at(first.output + columns.start);
        ahead.add_sink(&sink, ROW_GROUP, line.result_step * groups * product.panels.columns, columns.len());
        let start = product.left + first.left + run.left;
        ahead.add(Region { start, rows: ROW_GROUP, stride: line.source_step * groups * sources, length: run.length });
        ahead.during::<V>(ROW_GROUP * product.runs.len() * run.length * columns.len());
        ahead
    }
}
