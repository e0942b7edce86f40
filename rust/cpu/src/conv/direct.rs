//! Direct convolution, forward and dgrad: an implicit GEMM whose rows are pixels, read in place.

use std::ops::Range;

use ferrocaffe_engine::Result;

use super::filter::Filter;
use super::partition::{FEW_PIXELS, Partition, Task};
use super::sweep::{Span, Sweep};
use super::{Geometry, sparse};
use crate::gemm::{CACHED_ELEMENTS, Gemm, Panels, Prefetcher, ROW_GROUP, Region, Row, Run};
use crate::kernel::{Call, Kernel, LINE, Packing, Ptr, RowKernel, Scratch, Site, pieces};
use crate::simd::Vector;
use crate::threads::share;

/// A net with more weights than this repacks some filters in every pass, to save the memory of a packed copy.
const LARGE_NET: usize = 16 << 20;

/// The elements of a panel that are packed and then multiplied while they are in the cache.
const CACHED_SLICE: usize = 32 << 10;

/// Up to so many leftover pixels join the group before them, rather than make an underfilled tile.
const MAX_REMAINDER: usize = 2;

pub fn compile<V: Vector>(site: Site<'_>, geometry: Geometry, sweep: Sweep) -> Box<dyn Kernel> {
    let filter = Filter::<V>::new(geometry, sweep.is_dgrad);
    let partition = Partition::new(site, &filter, &sweep);
    let pixels = geometry.batch * sweep.rows.result_size * sweep.columns.result_size;
    let has_few_pixels = pixels < FEW_PIXELS;
    let fetch = if partition.blocks > 1 && (partition.keeps_bands || partition.bands == 1 && has_few_pixels) {
        Prefetch::Filter(())
    } else if site.input(0).count() + site.output(0).count() > 8 * CACHED_ELEMENTS {
        Prefetch::Images
    } else {
        Prefetch::Nothing
    };
    let in_slots: usize = site.plan.slots.iter().map(|used| used.count).sum();
    let saves_memory =
        has_few_pixels && in_slots > LARGE_NET && !sweep.is_dgrad && site.is_stable(1) && site.has_stored_filter();
    if !sweep.is_dgrad && sparse::suits::<V>(site, geometry) {
        return sparse::compile::<V>(geometry, site.threads, !saves_memory);
    }
    let slices = (filter.panels.depth * filter.panels.widest()).div_ceil(CACHED_SLICE);
    let slice = saves_memory.then(|| filter.sources.div_ceil(slices).next_multiple_of(LINE).min(filter.sources));
    Box::new(Direct { filter, sweep, partition, fetch, slice })
}

/// The operand to prefetch: one that outgrows the cache and is seldom reused.
#[derive(Clone, Copy)]
enum Prefetch<Place = ()> {
    Nothing,
    Filter(Place),
    Images,
}

struct Direct<V> {
    filter: Filter<V>,
    sweep: Sweep,
    partition: Partition,
    fetch: Prefetch,
    /// If no packed filter is kept: the source channels of a panel that a task packs at once.
    slice: Option<usize>,
}

impl<V: Vector> Kernel for Direct<V> {
    fn scratch(&self) -> Scratch {
        let runs = self.filter.geometry.taps() * size_of::<Run>() / size_of::<f32>();
        Scratch { shared: 0, per_thread: self.slice_elements() + runs }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        call.parallel_for::<V>(
            self.filter.geometry.groups * self.partition.blocks * self.partition.bands,
            #[inline(always)]
            // SAFETY: by the caller; tasks differ in their rows or their channels.
            |task, scratch| unsafe { self.task(call, task, scratch) },
        );
        Ok(())
    }

    fn packing(&self) -> Option<Packing> {
        self.slice.is_none().then(|| self.filter.packing())
    }

    fn by_rows(&self) -> Option<&dyn RowKernel> {
        self.slice.is_none().then_some(self)
    }

    fn takes_factors(&self) -> bool {
        self.slice.is_some()
    }

    unsafe fn pack(&self, call: &Call<'_>, packed: Ptr) {
        // SAFETY: by the caller.
        unsafe { self.filter.pack_all(call, packed) }
    }
}

impl<V: Vector> RowKernel for Direct<V> {
    unsafe fn run_rows(&self, call: &Call<'_>, rows: Range<usize>, scratch: Ptr) {
        for group in 0..self.filter.geometry.groups {
            let gemm = self.gemm(call, group, 0..self.filter.panels.count());
            // SAFETY: by the caller.
            unsafe { self.multiply(gemm, rows.clone(), Prefetch::Nothing, scratch) };
        }
    }
}

impl<V: Vector> Direct<V> {
    /// A group's GEMM with some of its packed panels. It has no runs yet.
    #[inline(always)]
    fn gemm(&self, call: &Call<'_>, group: usize, chosen: Range<usize>) -> Gemm<'static, V> {
        let Filter { panels, sources, .. } = self.filter;
        let (left, right) = (call.inputs[0] + group * sources, call.inputs[1] + group * panels.elements());
        Gemm {
            left,
            step: 1,
            runs: &[],
            right,
            panels,
            chosen,
            epilogue: call.epilogue.at_channel(group * panels.columns),
        }
    }

    /// A thread's scratch starts with them.
    fn slice_elements(&self) -> usize {
        (self.slice.unwrap_or(0) * self.filter.geometry.taps() * self.filter.panels.widest()).next_multiple_of(LINE)
    }

    #[inline(always)]
    unsafe fn task(&self, call: &Call<'_>, task: usize, scratch: Ptr) {
        let Task { group, block, band } = self.partition.locate(task);
        let Filter { panels, sources, geometry, .. } = self.filter;
        let rows = share(geometry.batch * self.sweep.rows.result_size, self.partition.bands, band);
        let chosen = share(panels.count(), self.partition.blocks, block);
        let (filter, runs) = (call.inputs[1], scratch + self.slice_elements());
        let whole = self.gemm(call, group, chosen.clone());
        let Some(slice) = self.slice else {
            let (columns, depth) = (panels.columns_of(chosen), panels.depth);
            let start = whole.right + columns.end % panels.columns * depth;
            let next = Region { start, rows: 1, stride: 0, length: columns.len() * depth };
            let fetch = match self.fetch {
                Prefetch::Nothing => Prefetch::Nothing,
                Prefetch::Filter(()) => Prefetch::Filter(next),
                Prefetch::Images => Prefetch::Images,
            };
            // SAFETY: by the caller.
            return unsafe { self.multiply(whole, rows, fetch, runs) };
        };
        for index in chosen {
            let columns = panels.panel(index).columns;
            for some in pieces(0..sources, slice) {
                let (next, first) =
                    if some.end < sources { (index, some.end) } else { ((index + 1) % panels.count(), 0) };
                let next =
                    self.filter.region(filter, group, [panels.panel(next).columns, first..sources.min(first + slice)]);
                let part = Gemm {
                    left: whole.left + some.start,
                    right: scratch,
                    panels: Panels::new(geometry.taps() * some.len(), columns.len()),
                    chosen: 0..1,
                    epilogue: whole
                        .epilogue
                        .at_channel(columns.start)
                        .for_partial_sum(some.start == 0, some.end == sources),
                    ..whole
                };
                // SAFETY: by the caller; the scratch has room for a slice, and there is a factor for each filter.
                unsafe {
                    self.filter.pack(filter, call.factors, group, [columns.clone(), some], scratch);
                    self.multiply(part, rows.clone(), Prefetch::Filter(next), runs);
                }
            }
        }
    }

    /// Computes some rows of the result for a GEMM that has no runs yet, and fetches what is needed next.
    #[inline(always)]
    unsafe fn multiply(&self, gemm: Gemm<'_, V>, rows: Range<usize>, fetch: Prefetch<Region>, scratch: Ptr) {
        let (mut prefetcher, depth) = (Prefetcher::IDLE, gemm.panels.depth);
        if let Prefetch::Filter(next) = fetch {
            prefetcher.add(next);
            let columns = gemm.panels.columns_of(gemm.chosen.clone()).len();
            prefetcher.pace_over::<V>(rows.len() * self.sweep.columns.result_size * columns * depth * 3 / 4);
        }
        for &down in &self.sweep.rows.spans {
            for &across in &self.sweep.columns.spans {
                // SAFETY: the scratch has room for a run for each tap. Spans name only taps within the source.
                unsafe {
                    let runs = self.runs([down, across], depth / self.filter.geometry.taps(), scratch);
                    let gemm = Gemm { runs, ..gemm.clone() };
                    let prefetches_images = matches!(fetch, Prefetch::Images);
                    self.multiply_pixels(&gemm, [down, across], rows.clone(), &mut prefetcher, prefetches_images);
                }
            }
        }
    }

    /// The taps of two spans with so many source channels each, written to the scratch. Neighbours in both source and
    /// filter make one run.
    #[inline(always)]
    unsafe fn runs<'a>(&self, [down, across]: [Span; 2], sources: usize, scratch: Ptr) -> &'a [Run] {
        let Sweep { rows, columns, .. } = &self.sweep;
        let (runs, mut count) = (scratch.0.cast::<Run>(), 0_usize);
        // SAFETY: the caller vouches for the room; a run is read only after it was written.
        unsafe {
            for y in 0..down.taps {
                for x in 0..across.taps {
                    let pixel = y * rows.source_tap_step * columns.source_size + x * columns.source_tap_step;
                    let tap_row = down.first_tap + y * rows.tap_step;
                    let tap = tap_row * self.filter.geometry.columns.kernel + across.first_tap + x * columns.tap_step;
                    let left = pixel * self.filter.geometry.groups * self.filter.sources;
                    let right = tap * sources;
                    match count.checked_sub(1).map(|last| &mut *runs.add(last)) {
                        Some(run) if (run.left + run.length, run.right + run.length) == (left, right) => {
                            run.length += sources;
                        }
                        _ => {
                            runs.add(count).write(Run { left, right, length: sources });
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
        gemm: &Gemm<'_, V>,
        [down, across]: [Span; 2],
        rows: Range<usize>,
        prefetcher: &mut Prefetcher,
        prefetches_images: bool,
    ) {
        let line = &self.sweep.columns;
        let [source_pixel, result_pixel] =
            [self.filter.sources, self.filter.panels.columns].map(|size| size * self.filter.geometry.groups);
        let (mut group, mut count) = ([Row::default(); ROW_GROUP + MAX_REMAINDER], 0);
        let mut remaining = self.sweep.rows_of(down, rows.clone()).count() * across.count;
        for (source_row, result_row) in self.sweep.rows_of(down, rows) {
            // Without taps the source position means nothing, and nothing is read.
            let mut left = (source_row.wrapping_mul(line.source_size) + across.source).wrapping_mul(source_pixel);
            let mut output = (result_row * line.result_size + across.first) * result_pixel;
            for _ in 0..across.count {
                group[count] = Row { left, output };
                left = left.wrapping_add(line.source_step * source_pixel);
                output += line.result_step * result_pixel;
                (count, remaining) = (count + 1, remaining - 1);
                if count == ROW_GROUP && remaining > MAX_REMAINDER {
                    if prefetches_images {
                        *prefetcher = self.group_at(gemm, Row { left, output }, across);
                    }
                    // SAFETY: by the caller.
                    unsafe { gemm.multiply(&group[..ROW_GROUP], prefetcher) };
                    count = 0;
                }
            }
        }
        // SAFETY: by the caller.
        unsafe { gemm.multiply(&group[..count], prefetcher) };
    }

    /// What the next group of pixels will touch, if they follow each other from `first` on.
    #[inline(always)]
    fn group_at(&self, gemm: &Gemm<'_, V>, first: Row, across: Span) -> Prefetcher {
        let line = &self.sweep.columns;
        let groups = self.filter.geometry.groups;
        let mut prefetcher = Prefetcher::IDLE;
        let Some(run) = gemm.runs.last().filter(|_| 2 * across.count * line.result_step > line.result_size) else {
            return prefetcher;
        };
        let (sources, columns) = (self.filter.sources, gemm.panels.columns_of(gemm.chosen.clone()));
        let epilogue = gemm.epilogue.at(first.output + columns.start);
        prefetcher.add_epilogue(&epilogue, ROW_GROUP, line.result_step * groups * gemm.panels.columns, columns.len());
        let start = gemm.left + first.left + run.left;
        prefetcher.add(Region {
            start,
            rows: ROW_GROUP,
            stride: line.source_step * groups * sources,
            length: run.length,
        });
        prefetcher.pace_over::<V>(ROW_GROUP * gemm.runs.len() * run.length * columns.len());
        prefetcher
    }
}
