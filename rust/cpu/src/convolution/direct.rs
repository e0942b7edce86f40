//! Convolution and its input gradient as products whose rows are pixels, read where they lie.

use std::ops::Range;

use ferrocaffe_engine::Result;

use super::cut::{Cut, FEW_PIXELS};
use super::filter::Filter;
use super::sweep::{Span, Sweep};
use super::{Geometry, sparse};
use crate::kernel::{Call, Kernel, LINE, Packing, Ptr, RowKernel, Scratch, Site, pieces};
use crate::product::{Ahead, CACHED_ELEMENTS, Panels, Product, ROW_GROUP, Region, Row, Run};
use crate::simd::Vector;
use crate::threads::share;

/// From so many elements of weights on, a second copy of them costs a net more than a little time does.
const LARGE_NET: usize = 16 << 20;

/// The elements of a panel that are packed and then multiplied while they are in the cache.
const CACHED_SLICE: usize = 32 << 10;

/// So many last pixels join the group before them, rather than make a poor tile.
const STRAGGLERS: usize = 2;

pub fn compile<V: Vector>(site: Site<'_>, geometry: Geometry, sweep: Sweep) -> Box<dyn Kernel> {
    let filter = Filter::<V>::new(geometry, sweep.is_backward);
    let cut = Cut::new(site, &filter, &sweep);
    let pixels = geometry.batch * sweep.rows.result_size * sweep.columns.result_size;
    let has_few_pixels = pixels < FEW_PIXELS;
    let fetch = if cut.blocks > 1 && (cut.keeps_bands || cut.bands == 1 && has_few_pixels) {
        Fetch::Filter(())
    } else if site.input(0).count() + site.output(0).count() > 8 * CACHED_ELEMENTS {
        Fetch::Images
    } else {
        Fetch::Nothing
    };
    let in_slots: usize = site.plan.slots.iter().map(|used| used.count).sum();
    let saves_memory =
        has_few_pixels && in_slots > LARGE_NET && !sweep.is_backward && site.is_stable(1) && site.has_filter_at_hand();
    if !sweep.is_backward && !saves_memory && sparse::suits::<V>(site, geometry) {
        return sparse::compile(filter, site.threads);
    }
    let slices = (filter.panels.depth * filter.panels.widest()).div_ceil(CACHED_SLICE);
    let slice = saves_memory.then(|| filter.sources.div_ceil(slices).next_multiple_of(LINE).min(filter.sources));
    Box::new(Direct { filter, sweep, cut, fetch, slice })
}

/// What is too large to be in the cache, and too seldom reused to wait for.
#[derive(Clone, Copy)]
enum Fetch<Place = ()> {
    Nothing,
    Filter(Place),
    Images,
}

struct Direct<V> {
    filter: Filter<V>,
    sweep: Sweep,
    cut: Cut,
    fetch: Fetch,
    /// If no packed filter is kept: the source channels of a panel that a task packs at once.
    slice: Option<usize>,
}

impl<V: Vector> Kernel for Direct<V> {
    fn scratch(&self) -> Scratch {
        let runs = self.filter.geometry.taps() * size_of::<Run>() / size_of::<f32>();
        Scratch { shared: 0, per_thread: self.slice_elements() + runs }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        call.each_task::<V>(
            self.filter.geometry.groups * self.cut.blocks * self.cut.bands,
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
            let product = self.product(call, group, 0..self.filter.panels.count());
            // SAFETY: by the caller.
            unsafe { self.multiply(product, rows.clone(), Fetch::Nothing, scratch) };
        }
    }
}

impl<V: Vector> Direct<V> {
    /// A group's product with some of its packed panels. It has no runs yet.
    #[inline(always)]
    fn product(&self, call: &Call<'_>, group: usize, chosen: Range<usize>) -> Product<'static, V> {
        let Filter { panels, sources, .. } = self.filter;
        let (left, right) = (call.inputs[0] + group * sources, call.inputs[1] + group * panels.elements());
        Product { left, step: 1, runs: &[], right, panels, chosen, sink: call.sink.at_channel(group * panels.columns) }
    }

    /// A thread's scratch starts with them.
    fn slice_elements(&self) -> usize {
        (self.slice.unwrap_or(0) * self.filter.geometry.taps() * self.filter.panels.widest()).next_multiple_of(LINE)
    }

    #[inline(always)]
    unsafe fn task(&self, call: &Call<'_>, task: usize, scratch: Ptr) {
        let ([group, block, band], Filter { panels, sources, geometry, .. }) = (self.cut.locate(task), self.filter);
        let rows = share(geometry.batch * self.sweep.rows.result_size, self.cut.bands, band);
        let chosen = share(panels.count(), self.cut.blocks, block);
        let (filter, runs) = (call.inputs[1], scratch + self.slice_elements());
        let whole = self.product(call, group, chosen.clone());
        let Some(slice) = self.slice else {
            let (columns, depth) = (panels.columns_of(chosen), panels.depth);
            let start = whole.right + columns.end % panels.columns * depth;
            let next = Region { start, rows: 1, stride: 0, length: columns.len() * depth };
            let fetch = match self.fetch {
                Fetch::Nothing => Fetch::Nothing,
                Fetch::Filter(()) => Fetch::Filter(next),
                Fetch::Images => Fetch::Images,
            };
            // SAFETY: by the caller.
            return unsafe { self.multiply(whole, rows, fetch, runs) };
        };
        for index in chosen {
            let columns = panels.panel(index).0;
            for some in pieces(0..sources, slice) {
                let (next, first) =
                    if some.end < sources { (index, some.end) } else { ((index + 1) % panels.count(), 0) };
                let next = self.filter.region(filter, group, [panels.panel(next).0, first..sources.min(first + slice)]);
                let part = Product {
                    left: whole.left + some.start,
                    right: scratch,
                    panels: Panels::new(geometry.taps() * some.len(), columns.len()),
                    chosen: 0..1,
                    sink: whole.sink.at_channel(columns.start).for_part(some.start == 0, some.end == sources),
                    ..whole
                };
                // SAFETY: by the caller; the scratch has room for a slice, and there is a factor for each filter.
                unsafe {
                    self.filter.pack(filter, call.factors, group, [columns.clone(), some], scratch);
                    self.multiply(part, rows.clone(), Fetch::Filter(next), runs);
                }
            }
        }
    }

    /// Computes some rows of the result for a product that has no runs yet, and fetches what is needed next.
    #[inline(always)]
    unsafe fn multiply(&self, product: Product<'_, V>, rows: Range<usize>, fetch: Fetch<Region>, scratch: Ptr) {
        let (mut ahead, depth) = (Ahead::NOTHING, product.panels.depth);
        if let Fetch::Filter(next) = fetch {
            ahead.add(next);
            let columns = product.panels.columns_of(product.chosen.clone()).len();
            ahead.during::<V>(rows.len() * self.sweep.columns.result_size * columns * depth * 3 / 4);
        }
        for &down in &self.sweep.rows.spans {
            for &across in &self.sweep.columns.spans {
                // SAFETY: the scratch has room for a run for each tap. Spans name only taps within the source.
                unsafe {
                    let runs = self.runs([down, across], depth / self.filter.geometry.taps(), scratch);
                    let (product, fetches_images) =
                        (Product { runs, ..product.clone() }, matches!(fetch, Fetch::Images));
                    self.multiply_pixels(&product, [down, across], rows.clone(), &mut ahead, fetches_images);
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
                    let (left, right) = (pixel * self.filter.geometry.groups * self.filter.sources, tap * sources);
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
        product: &Product<'_, V>,
        [down, across]: [Span; 2],
        rows: Range<usize>,
        ahead: &mut Ahead,
        fetches_images: bool,
    ) {
        let line = &self.sweep.columns;
        let [source_pixel, result_pixel] =
            [self.filter.sources, self.filter.panels.columns].map(|size| size * self.filter.geometry.groups);
        let (mut group, mut count) = ([Row::default(); ROW_GROUP + STRAGGLERS], 0);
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
                if count == ROW_GROUP && remaining > STRAGGLERS {
                    if fetches_images {
                        *ahead = self.group_at(product, Row { left, output }, across);
                    }
                    // SAFETY: by the caller.
                    unsafe { product.multiply(&group[..ROW_GROUP], ahead) };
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
