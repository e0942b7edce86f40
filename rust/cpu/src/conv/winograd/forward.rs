//! The forward pass, and dgrad, which is a forward pass with the filter flipped.
//!
//! Of the transformed filter and the transformed tiles, the smaller is made first and shared. The other is made by the
//! task that uses it, and stays in its cache.

use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::Op;

use super::output::Destination;
use super::tiles::{Images, Planes, Source, Tiles, storage};
use super::transforms::{both_axes, evaluate, weigh};
use crate::conv::Geometry;
use crate::conv::filter::Filter;
use crate::epilogue::Epilogue;
use crate::gemm::{Gemm, Panels, Prefetcher, ROW_GROUP, Region, Row, Run};
use crate::kernel::{Call, Kernel, LINE, Packing, Ptr, Scratch, Site, pieces};
use crate::mixed::Requantizer;
use crate::simd::Vector;
use crate::threads::share;

/// The tiles that are multiplied at once by a large filter, and the most that are, so as to leave no tiny last block.
const LARGE_BLOCK: usize = 2 * ROW_GROUP;
const MAX_BLOCK: usize = LARGE_BLOCK + ROW_GROUP / 2;

/// The part of a panel that is transformed and then multiplied while it is in the cache.
const CACHED_SLICE: usize = 96 << 10;

/// Transformed tiles of more elements outgrow the cache. They are then read once for a band of so many columns.
const CACHED_TILES: usize = 64 << 10;
const BAND_COLUMNS: usize = 64;

/// For tiles of `T` x `T` results, a filter of `R` x `R` taps and `A` x `A` points.
pub fn compile<V: Vector, const T: usize, const R: usize, const A: usize, const IS_BF16: bool>(
    site: Site<'_>,
    geometry: Geometry,
) -> Box<dyn Kernel> {
    let Geometry { batch, groups, rows, columns, .. } = geometry;
    let filter = Filter::<V>::new(geometry, !matches!(site.node.op, Op::Convolve(_)));
    let (inputs, outputs) = ([rows.input, columns.input], [rows.output, columns.output]);
    let (sources, results, pad) = match filter.is_dgrad {
        false => (inputs, outputs, [rows.pad, columns.pad]),
        true => (outputs, inputs, [R - 1 - rows.pad, R - 1 - columns.pad]),
    };
    let images = |[height, width]: [usize; 2], channels, pad| Images { height, width, pixel: groups * channels, pad };
    let sources = images(sources, filter.sources, pad);
    let results = images(results, filter.panels.columns, [0; 2]);
    let tiles = Tiles::new(batch, &results, T);
    // An odd row count avoids cache set conflicts between the points of a channel.
    let panels = Panels::<V>::new(A * A * (filter.sources | 1), filter.panels.columns);
    let too_few_blocks = tiles.count < ROW_GROUP * site.threads && panels.count() > 1;
    let shares_tiles = tiles.count <= panels.columns.min(2 * LARGE_BLOCK) || too_few_blocks;
    let blocks = match shares_tiles {
        true if tiles.count <= MAX_BLOCK => 1,
        true => tiles.count.div_ceil(LARGE_BLOCK),
        false => {
            let largest = if panels.elements() > 1 << 19 { LARGE_BLOCK } else { ROW_GROUP };
            (groups * tiles.count.div_ceil(largest)).next_multiple_of(site.threads) / groups
        }
    };
    let block = tiles.count.div_ceil(blocks).next_multiple_of(2).min(tiles.count);
    let band = if A * A * block * filter.sources > CACHED_TILES && !shares_tiles {
        BAND_COLUMNS / Panels::<V>::WIDTH
    } else {
        1
    };
    // A transformed filter is several times as large. For few tiles, fetching it is slower than transforming it again.
    let has_idle_threads = groups * panels.count() < site.threads;
    let is_better_recomputed = blocks == 1
        && (tiles.count <= ROW_GROUP && panels.elements() > CACHED_TILES || 2 * groups * panels.count() < site.threads)
        && !filter.is_dgrad
        && site.has_stored_filter();
    let is_packed = !shares_tiles || has_idle_threads && blocks > 1 || site.is_stable(1) && !is_better_recomputed;
    let width = (groups * panels.columns / site.threads).max(1).next_multiple_of(V::LANES);
    let narrow = (!is_packed && has_idle_threads && width < Panels::<V>::WIDTH).then_some(width);
    let panel = panels.depth * narrow.unwrap_or(Panels::<V>::WIDTH);
    let slices = if is_packed || blocks > 1 { 1 } else { panel.div_ceil(CACHED_SLICE) };
    let slice = filter.sources.div_ceil(slices).next_multiple_of(8).min(filter.sources);
    // The output transform amplifies a sum's rounding error, which halving the sum reduces.
    let has_halves = T == 4 || R == 5 && filter.sources < 32;
    let chain = filter.sources.div_ceil(if has_halves { 2 } else { 1 });
    Box::new(Forward::<V, T, R, A, IS_BF16> {
        filter,
        sources,
        results,
        tiles,
        panels,
        block,
        band,
        shares_tiles,
        is_packed,
        narrow,
        slice,
        chain,
        requantizer: Requantizer::new(site),
    })
}

struct Forward<V, const T: usize, const R: usize, const A: usize, const IS_BF16: bool> {
    filter: Filter<V>,
    sources: Images,
    results: Images,
    tiles: Tiles,
    /// One group's transformed filter, with a row for each point and source channel.
    panels: Panels<V>,
    /// The tiles that are multiplied at once.
    block: usize,
    /// The panels that are multiplied at once.
    band: usize,
    shares_tiles: bool,
    /// Whether the whole filter is transformed first. Otherwise each task makes its own panel.
    is_packed: bool,
    /// The width of the panels that tasks make, if those of the usual width would leave threads idle.
    narrow: Option<usize>,
    /// The source channels of its panel that a task makes at once.
    slice: usize,
    /// The most source channels that are summed in one accumulator.
    chain: usize,
    requantizer: Requantizer,
}

impl<V: Vector, const T: usize, const R: usize, const A: usize, const IS_BF16: bool> Kernel
    for Forward<V, T, R, A, IS_BF16>
{
    fn scratch(&self) -> Scratch {
        let all_tiles = self.filter.geometry.groups * self.blocks() * self.block_elements();
        let own_panel = if self.is_packed { 0 } else { self.slice_elements() + self.taps_elements() };
        let (shared, own_tiles) = if self.shares_tiles { (all_tiles, 0) } else { (0, self.block_elements()) };
        Scratch { shared, per_thread: self.temporary() + own_panel + own_tiles }
    }

    fn packing(&self) -> Option<Packing> {
        let elements = self.filter.geometry.groups * self.panels.elements();
        self.is_packed.then(|| Packing::new("Winograd's points", elements))
    }

    fn takes_factors(&self) -> bool {
        !self.is_packed && !self.filter.is_dgrad
    }

    unsafe fn pack(&self, call: &Call<'_>, packed: Ptr) {
        let count = self.panels.count();
        call.parallel_ranges::<V>(self.filter.geometry.groups * count, self.panels.depth * 8, |part, scratch| {
            for (group, index) in part.map(|index| (index / count, index % count)) {
                // SAFETY: by the caller; the panel is the task's own.
                unsafe {
                    let to = self.panel_in(packed, group, index);
                    self.transform_filter(
                        call,
                        group,
                        [self.panels.panel(index).columns, 0..self.filter.sources],
                        scratch,
                        to,
                    );
                }
            }
        });
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        // SAFETY: by the caller; the scratch is laid out as `scratch` says.
        unsafe {
            match self.shares_tiles {
                true => self.by_panels(call, self.is_packed.then(|| call.inputs[1])),
                false => self.by_tiles(call, call.inputs[1]),
            }
        }
        Ok(())
    }
}

impl<V: Vector, const T: usize, const R: usize, const A: usize, const IS_BF16: bool> Forward<V, T, R, A, IS_BF16> {
    fn blocks(&self) -> usize {
        self.tiles.count.div_ceil(self.block)
    }

    fn block_tiles(&self, block: usize) -> Range<usize> {
        block * self.block..self.tiles.count.min((block + 1) * self.block)
    }

    fn planes(&self, start: Ptr, channels: usize) -> Planes {
        let row = channels.next_multiple_of(V::LANES);
        Planes { start, plane: ((self.block * row).div_ceil(LINE) | 1) * LINE, row }
    }

    fn block_elements(&self) -> usize {
        A * A * self.planes(Ptr::NULL, self.filter.sources).plane
    }

    /// The start of a thread's scratch holds zeros, a panel before its transform or products, one after the other.
    fn temporary(&self) -> usize {
        let products = A * A * self.planes(Ptr::NULL, self.band * Panels::<V>::WIDTH + V::LANES).plane;
        self.taps_elements().max(products).max(self.filter.sources).next_multiple_of(LINE)
    }

    /// The size of a slice of a panel before its transform, and after it.
    fn taps_elements(&self) -> usize {
        (R * R * self.slice * self.panels.widest()).next_multiple_of(LINE)
    }

    fn slice_elements(&self) -> usize {
        (A * A * (self.slice | 1) * self.panels.widest()).next_multiple_of(LINE)
    }

    fn panel_in(&self, packed: Ptr, group: usize, index: usize) -> Ptr {
        packed + group * self.panels.elements() + self.panels.panel(index).start
    }

    unsafe fn by_tiles(&self, call: &Call<'_>, packed: Ptr) {
        call.parallel_ranges::<V>(
            self.filter.geometry.groups * self.blocks(),
            self.block * self.panels.elements() / 8,
            |part, scratch| {
                let planes = self.planes(scratch + self.temporary(), self.filter.sources);
                for (group, block) in part.map(|index| (index / self.blocks(), index % self.blocks())) {
                    // SAFETY: by the caller; the tiles are the task's own.
                    unsafe {
                        self.transform_tiles(call, group, self.block_tiles(block), scratch, planes);
                        for band in pieces(0..self.panels.count(), self.band) {
                            let filter = self.panel_in(packed, group, band.start);
                            let (all, places) = (0..self.filter.sources, [planes.start, filter, scratch]);
                            self.multiply(call, [group, block], [self.panels.columns_of(band), all], places, None);
                        }
                    }
                }
            },
        );
    }

    unsafe fn by_panels(&self, call: &Call<'_>, packed: Option<Ptr>) {
        let (groups, sources) = (self.filter.geometry.groups, self.filter.sources);
        let count = self.narrow.map_or(self.panels.count(), |width| self.panels.columns.div_ceil(width));
        let columns = |index: usize| match self.narrow {
            Some(width) => index * width..self.panels.columns.min((index + 1) * width),
            None => self.panels.panel(index).columns,
        };
        let planes = |group: usize, block: usize| {
            self.planes(call.shared + (group * self.blocks() + block) * self.block_elements(), sources)
        };
        call.parallel_ranges::<V>(self.tiles.count, groups * A * A * sources / 2, |part, scratch| {
            for block in part.start / self.block..part.end.div_ceil(self.block) {
                let all = self.block_tiles(block);
                let own = all.start.max(part.start)..all.end.min(part.end);
                for (group, planes) in (0..groups).map(|group| (group, planes(group, block))) {
                    let planes = Planes { start: planes.start + (own.start - all.start) * planes.row, ..planes };
                    // SAFETY: by the caller; these rows of the planes are the task's own.
                    unsafe { self.transform_tiles(call, group, own.clone(), scratch, planes) };
                }
            }
        });
        // A task that makes its panel uses it for all blocks.
        let splits = if packed.is_some() { self.blocks() } else { 1 };
        call.parallel_ranges::<V>(
            groups * count * splits,
            self.tiles.count * self.panels.depth / splits,
            |part, scratch| {
                for task in part {
                    let group = task / splits / count;
                    let index = task / splits % count;
                    let split = task % splits;
                    let own = scratch + self.temporary();
                    let panel = packed.map_or(own, |packed| self.panel_in(packed, group, index));
                    // There are several slices only if there is one block.
                    for slice in pieces(0..sources, self.slice) {
                        // SAFETY: by the caller; the panel's channels of these blocks are the task's own.
                        unsafe {
                            if packed.is_none() {
                                self.transform_filter(
                                    call,
                                    group,
                                    [columns(index), slice.clone()],
                                    own + self.slice_elements(),
                                    own,
                                );
                            }
                            let (next, rest) = if slice.end < sources { (index, slice.end) } else { (index + 1, 0) };
                            let next = (packed.is_none() && next < count).then(|| {
                                self.filter.region(
                                    call.inputs[1],
                                    group,
                                    [columns(next), rest..sources.min(rest + self.slice)],
                                )
                            });
                            for block in share(self.blocks(), splits, split) {
                                let places = [planes(group, block).start, panel, scratch];
                                let next = next.filter(|_| block + 1 == self.blocks());
                                self.multiply(call, [group, block], [columns(index), slice.clone()], places, next);
                            }
                        }
                    }
                }
            },
        );
    }

    unsafe fn transform_tiles(&self, call: &Call<'_>, group: usize, range: Range<usize>, zeros: Ptr, to: Planes) {
        let channels = self.filter.sources;
        let source = Source {
            start: call.inputs[0].add_bytes(group * channels * storage(IS_BF16).bytes()),
            channels,
            zeros,
            tiles: self.tiles,
            range,
        };
        // SAFETY: by the caller.
        unsafe {
            zeros.0.write_bytes(0, channels);
            self.sources.transform_input::<V, A, IS_BF16>(&source, to);
        }
    }

    /// Makes a panel for some result and source channels, by way of `taps`.
    unsafe fn transform_filter(&self, call: &Call<'_>, group: usize, part: [Range<usize>; 2], taps: Ptr, to: Ptr) {
        let [results, sources] = &part;
        let (sources, width) = (sources.len(), results.len().next_multiple_of(V::LANES));
        V::enter(
            #[inline(always)]
            // SAFETY: the caller vouches for room for the slice, before and after its transform.
            move || unsafe {
                self.filter.pack(call.inputs[1], None, group, part, taps);
                for at in (0..sources * width).step_by(V::LANES) {
                    both_axes!(
                        R => A,
                        |y, x| V::load(taps + (y * R + x) * sources * width + at),
                        |line| weigh(evaluate(line)),
                        |y, row| for x in 0..A {
                            row[x].store(to + (y * A + x) * (sources | 1) * width + at);
                        }
                    );
                }
            },
        );
    }

    /// Adds a slice's part of some panels' channels of a block of tiles, and stores them after the last slice.
    /// `next` is the part of the filter that will be transformed next.
    unsafe fn multiply(
        &self,
        call: &Call<'_>,
        [group, block]: [usize; 2],
        [columns, slice]: [Range<usize>; 2],
        [tiles, filter, scratch]: [Ptr; 3],
        next: Option<Region>,
    ) {
        let (range, sources) = (self.block_tiles(block), slice.len());
        let tiles = self.planes(tiles, self.filter.sources);
        let products = self.planes(scratch, columns.len());
        let panels = Panels::<V>::new(A * A * (sources | 1), products.row);
        let rows: [Row; MAX_BLOCK] =
            std::array::from_fn(|tile| Row { left: tile * tiles.row, output: tile * products.row });
        let (mut prefetcher, multiply_adds) = (Prefetcher::IDLE, range.len() * sources * products.row);
        next.into_iter().for_each(|region| prefetcher.add(region));
        prefetcher.pace_over::<V>(A * A * multiply_adds);
        for point in 0..A * A {
            let left = tiles.start + point * tiles.plane + slice.start;
            if sources == self.filter.sources && A * A * tiles.plane > CACHED_TILES {
                let width = panels.panel(0).width;
                let start = filter + (point + 1) * (sources | 1) * width;
                prefetcher = Prefetcher::IDLE;
                prefetcher.add(Region {
                    start,
                    rows: panels.count(),
                    stride: panels.depth * width,
                    length: sources * width,
                });
                prefetcher.add(Region {
                    start: left + tiles.plane,
                    rows: range.len(),
                    stride: tiles.row,
                    length: sources,
                });
                prefetcher.pace_over::<V>(multiply_adds);
            }
            for part in pieces(0..sources, self.chain) {
                let gemm = Gemm {
                    left,
                    step: 1,
                    runs: &[Run { left: part.start, right: point * (sources | 1) + part.start, length: part.len() }],
                    right: filter,
                    panels,
                    chosen: 0..panels.count(),
                    epilogue: Epilogue::plain(products.start + point * products.plane)
                        .for_partial_sum(slice.start + part.start == 0, true),
                };
                // SAFETY: the planes have a row for each tile of a block.
                unsafe { gemm.multiply(&rows[..range.len()], &mut prefetcher) };
            }
        }
        if slice.end == self.filter.sources {
            let first = group * self.panels.columns + columns.start;
            let destination = Destination {
                images: self.results,
                tiles: self.tiles,
                writer: self.requantizer.writer(&call.epilogue),
            };
            // SAFETY: by the caller.
            unsafe { destination.store::<V, T, A, IS_BF16>(call, products, range, first..first + columns.len()) };
        }
    }
}
