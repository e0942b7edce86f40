//! The forward pass, and the input's gradient, which is a forward pass with the filter turned round.
//!
//! Of the transformed filter and the transformed tiles, the smaller is made first and shared. The other is made by the
//! task that uses it, and stays in its cache.

use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::Op;

use super::TILE;
use super::tiles::{Images, Planes, Source, Tiles};
use super::transforms::{both_axes, collect, evaluate, weigh};
use crate::convolution::Geometry;
use crate::convolution::filter::Filter;
use crate::kernel::{Call, Kernel, LINE, Packing, Ptr, Scratch, Site, pieces};
use crate::product::{Ahead, Panels, Product, ROW_GROUP, Region, Row, Run};
use crate::simd::Vector;
use crate::sink::Sink;

/// The most tiles that are multiplied at once.
const MAX_BLOCK: usize = 2 * ROW_GROUP;

/// Transformed tiles of more elements outgrow the cache. They are then read once for a band of so many columns.
const CACHED_TILES: usize = 64 << 10;
const BAND_COLUMNS: usize = 64;

/// For a filter of `R` x `R` taps and `A` x `A` points.
pub fn compile<V: Vector, const R: usize, const A: usize>(site: Site<'_>, geometry: Geometry) -> Box<dyn Kernel> {
    let Geometry { batch, groups, rows, columns, .. } = geometry;
    let filter = Filter::<V>::new(geometry, !matches!(site.node.op, Op::Convolve(_)));
    let (inputs, outputs) = ([rows.input, columns.input], [rows.output, columns.output]);
    let (sources, results, pad) = match filter.is_backward {
        false => (inputs, outputs, [rows.pad, columns.pad]),
        true => (outputs, inputs, [R - 1 - rows.pad, R - 1 - columns.pad]),
    };
    let images = |[height, width]: [usize; 2], channels, pad| Images { height, width, pixel: groups * channels, pad };
    let (sources, results) = (images(sources, filter.sources, pad), images(results, filter.panels.columns, [0; 2]));
    let tiles = Tiles::new(batch, &results);
    // The odd row keeps the points of a channel out of each other's way in the cache.
    let panels = Panels::<V>::new(A * A * (filter.sources | 1), filter.panels.columns);
    let too_few_blocks = tiles.count < ROW_GROUP * site.threads && panels.count() > tiles.count / ROW_GROUP;
    let shares_tiles = tiles.count <= panels.columns.min(2 * MAX_BLOCK) || too_few_blocks;
    let block = if shares_tiles || panels.elements() > 1 << 19 { MAX_BLOCK } else { ROW_GROUP }.min(tiles.count);

    let band = if A * A * block * filter.sources > CACHED_TILES && !shares_tiles {
        BAND_COLUMNS / Panels::<V>::WIDTH
    } else {
        1
    };
    let is_packed = site.is_stable(1) || !shares_tiles;
    Box::new(Forward::<V, R, A> { filter, sources, results, tiles, panels, block, band, shares_tiles, is_packed })
}

struct Forward<V, const R: usize, const A: usize> {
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
}

impl<V: Vector, const R: usize, const A: usize> Kernel for Forward<V, R, A> {
    fn scratch(&self) -> Scratch {
        let all_tiles = self.filter.geometry.groups * self.blocks() * self.block_elements();
        let own_panel = if self.is_packed { 0 } else { self.panels.depth * self.panels.widest() };
        let (shared, own_tiles) = if self.shares_tiles { (all_tiles, 0) } else { (0, self.block_elements()) };
        Scratch { shared, per_thread: self.temporary() + own_panel + own_tiles }
    }

    fn packing(&self) -> Option<Packing> {
        let elements = self.filter.geometry.groups * self.panels.elements();
        self.is_packed.then_some(Packing { form: "Winograd's points", elements })
    }

    unsafe fn pack(&self, call: &Call<'_>, packed: Ptr) {
        let count = self.panels.count();
        call.each_part::<V>(self.filter.geometry.groups * count, self.panels.depth * 8, |part, scratch| {
            for (group, index) in part.map(|index| (index / count, index % count)) {
                // SAFETY: by the caller; the panel is the task's own.
                unsafe { self.transform_filter(call, group, index, scratch, self.panel_in(packed, group, index)) };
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

impl<V: Vector, const R: usize, const A: usize> Forward<V, R, A> {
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

    /// The start of a thread's scratch holds zeros, a packed panel or products, one after the other.
    fn temporary(&self) -> usize {
        let widest = self.panels.widest();
        (self.filter.panels.depth * widest)
            .max(A * A * self.planes(Ptr::NULL, self.band * Panels::<V>::WIDTH + V::LANES).plane)
            .next_multiple_of(LINE)
    }

    fn panel_in(&self, packed: Ptr, group: usize, index: usize) -> Ptr {
        packed + group * self.panels.elements() + self.panels.panel(index).1
    }

    unsafe fn by_tiles(&self, call: &Call<'_>, packed: Ptr) {
        call.each_part::<V>(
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
                            self.multiply(call, [group, block], band, [planes.start, filter, scratch]);
                        }
                    }
                }
            },
        );
    }

    unsafe fn by_panels(&self, call: &Call<'_>, packed: Option<Ptr>) {
        let (groups, count, sources) = (self.filter.geometry.groups, self.panels.count(), self.filter.sources);
        let planes = |group: usize, block: usize| {
            self.planes(call.shared + (group * self.blocks() + block) * self.block_elements(), sources)
        };
        call.each_part::<V>(self.tiles.count, groups * A * A * sources / 2, |part, scratch| {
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
        call.each_part::<V>(groups * count, self.tiles.count * self.panels.depth, |part, scratch| {
            for (group, index) in part.map(|index| (index / count, index % count)) {
                let panel = packed.map_or(scratch + self.temporary(), |packed| self.panel_in(packed, group, index));
                // SAFETY: by the caller; the panel's channels of the result are the task's own.
                unsafe {
                    if packed.is_none() {
                        self.transform_filter(call, group, index, scratch, panel);
                    }
                    for block in 0..self.blocks() {
                        self.multiply(
                            call,
                            [group, block],
                            index..index + 1,
                            [planes(group, block).start, panel, scratch],
                        );
                    }
                }
            }
        });
    }

    unsafe fn transform_tiles(&self, call: &Call<'_>, group: usize, range: Range<usize>, zeros: Ptr, to: Planes) {
        let channels = self.filter.sources;
        let source = Source { start: call.inputs[0] + group * channels, channels, zeros, tiles: self.tiles, range };
        // SAFETY: by the caller.
        unsafe {
            zeros.0.write_bytes(0, channels);
            self.sources.spread::<V, A>(&source, to);
        }
    }

    unsafe fn transform_filter(&self, call: &Call<'_>, group: usize, index: usize, taps: Ptr, to: Ptr) {
        let (sources, width) = (self.filter.sources, self.panels.panel(index).2);
        V::enter(
            #[inline(always)]
            // SAFETY: the caller vouches for room for the panel, before and after its transform.
            move || unsafe {
                self.filter.pack(call.inputs[1], group, index, taps);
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

    /// Computes some panels' channels of a block of tiles.
    unsafe fn multiply(
        &self,
        call: &Call<'_>,
        [group, block]: [usize; 2],
        band: Range<usize>,
        [tiles, filter, scratch]: [Ptr; 3],
    ) {
        let (range, columns, sources) = (self.block_tiles(block), self.panels.columns_of(band), self.filter.sources);
        let (tiles, products) = (self.planes(tiles, sources), self.planes(scratch, columns.len()));
        let panels = Panels::<V>::new(self.panels.depth, products.row);
        let rows: [Row; MAX_BLOCK] =
            std::array::from_fn(|tile| Row { left: tile * tiles.row, output: tile * products.row });
        for point in 0..A * A {
            let product = Product {
                left: tiles.start + point * tiles.plane,
                step: 1,
                runs: &[Run { left: 0, right: point * (sources | 1), length: sources }],
                right: filter,
                panels,
                chosen: 0..panels.count(),
                sink: Sink::plain(products.start + point * products.plane),
            };
            let mut ahead = Ahead::NOTHING;
            if A * A * tiles.plane > CACHED_TILES {
                let width = panels.panel(0).2;
                let start = filter + (point + 1) * (sources | 1) * width;
                ahead.add(Region {
                    start,
                    rows: panels.count(),
                    stride: panels.depth * width,
                    length: sources * width,
                });
                ahead.add(Region {
                    start: product.left + tiles.plane,
                    rows: range.len(),
                    stride: tiles.row,
                    length: sources,
                });
                ahead.during::<V>(range.len() * sources * products.row);
            }
            // SAFETY: the planes have a row for each tile of a block.
            unsafe { product.multiply(&rows[..range.len()], &mut ahead) };
        }
        let sink = call.sink.at_channel(group * self.panels.columns + columns.start);
        // SAFETY: by the caller.
        unsafe { self.store(products, range, columns.len(), sink) };
    }

    unsafe fn store(&self, products: Planes, range: Range<usize>, channels: usize, sink: Sink) {
        let results = self.results;
        V::enter(
            #[inline(always)]
            move || {
                for (index, tile) in self.tiles.iter(range).enumerate() {
                    let (height, width) = (results.height - tile.top, results.width - tile.left);
                    for channels in pieces(0..channels, V::LANES) {
                        let first = products.start + index * products.row + channels.start;
                        let sink = sink.at_channel(channels.start);
                        // SAFETY: the caller vouches for the products, and only pixels inside the image are stored.
                        unsafe {
                            both_axes!(
                                A => TILE,
                                |y, x| V::load(first + (y * A + x) * products.plane),
                                |line| collect(line),
                                |y, row| if y < height {
                                    let start = results.offset(tile.image, tile.top + y, tile.left);
                                    store_row(&sink, start, results.pixel, row, width, channels.len());
                                }
                            );
                        }
                    }
                }
            },
        );
    }
}

/// Stores the first `width` pixels of a row. Those beyond become repeats of the last, which a sink allows.
#[inline(always)]
unsafe fn store_row<V: Vector>(sink: &Sink, start: usize, pixel: usize, row: [V; TILE], width: usize, count: usize) {
    let (mut offsets, mut strips) = ([start; TILE], [[row[0]]; TILE]);
    for x in 1..TILE {
        (offsets[x], strips[x]) =
            if x < width { (start + x * pixel, [row[x]]) } else { (offsets[x - 1], strips[x - 1]) };
    }
    // SAFETY: by the caller.
    unsafe { sink.store_rows(offsets, strips, count) };
}
