//! A 1x1 convolution that skips the zeros which a ReLU has left in its input.
//!
//! A tile is then one pixel high, so each multiply-add loads its own weights, from a block that stays in L1.
//! The terms keep their order, so the sums have the bits of a dense product, to which pixels with few zeros fall back.
//! Beside a weight that is not finite no zero is skipped, since their product is NaN.

use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{Op, Term, Unary, ValueId};
use ferrocaffe_engine::plan::{Plan, Step};

use super::Geometry;
use super::filter::Filter;
use crate::gemm::{Gemm, Panels, Prefetcher, Region, Row, Run};
use crate::kernel::{Call, Kernel, LINE, Packing, Ptr, RowKernel, Scratch, Site, pieces, tasks_for};
use crate::simd::{Vector, load_strip, store_strip};
use crate::threads::share;
use crate::transpose::Matrix;

/// The channels of a block of weights, one for each bit of a mask.
const DEPTH: usize = u64::BITS as usize;

/// Its filters, as vectors.
const VECTORS: usize = 8;

/// The most pixels for one block of weights, and the fewest that repay loading it.
const MAX_PIXELS: usize = 128;
const MIN_PIXELS: usize = 40;

/// Above this percentage of nonzero elements, the dense product is faster.
const MAX_DENSITY: usize = 65;

/// The channels of a panel that are packed at once for a dense product, if no packed filter is kept.
const DENSE_SLICE: usize = 8 * DEPTH;

/// The pixels by which prefetching leads the epilogue, for images of more elements than a cache holds.
const LEAD: usize = 4;
const CACHED_IMAGES: usize = 384 << 10;

/// It has been measured with AVX2 and AVX-512, whose panels are whole cache lines.
pub fn suits<V: Vector>(site: Site<'_>, geometry: Geometry) -> bool {
    let panels = Filter::<V>::new(geometry, false).panels;
    // Uneven blocks are not shared among threads.
    let is_even = panels.columns.is_multiple_of(Sparse::<V>::WIDTH);
    let least_bands = site.threads.div_ceil(if is_even { panels.columns / Sparse::<V>::WIDTH } else { 1 });
    V::LANES >= 8
        && geometry.groups == 1
        && [geometry.rows, geometry.columns].iter().all(|axis| axis.is_pointwise())
        && geometry.channels >= DEPTH
        && Sparse::<V>::whole_blocks(panels) > 0
        && geometry.output_pixels() >= MIN_PIXELS * least_bands
        && is_rectified(site.plan, site.node.inputs[0])
}

/// Whether a ReLU has made a value, or what it is joined from.
fn is_rectified(plan: &Plan, mut value: ValueId) -> bool {
    for Step { node, .. } in plan.steps.iter().rev() {
        match &node.op {
            _ if node.outputs.first() != Some(&value) => {}
            Op::Concat { .. } => value = node.inputs[0],
            Op::Map(formula) => return matches!(formula.terms[formula.results[0]], Term::Unary(Unary::Relu, _)),
            _ => return node.epilogue.relu,
        }
    }
    false
}

/// Unless `is_packed`, the filter is packed piece by piece within the pass.
pub fn compile<V: Vector>(geometry: Geometry, threads: usize, is_packed: bool) -> Box<dyn Kernel> {
    let filter = Filter::<V>::new(geometry, false);
    let (pixels, tasks) = (geometry.output_pixels(), tasks_for(geometry.cycles::<V>(), threads));
    let bands = pixels.div_ceil(MAX_PIXELS).next_multiple_of(threads.min(tasks)).min(pixels / MIN_PIXELS);
    // Each part of the filters finds the zeros again, so it is split finely only for threads that would idle.
    let blocks = filter.panels.count().div_ceil(Sparse::<V>::PANELS);
    let parts = tasks.div_ceil(bands).min((blocks / 4).max(threads.div_ceil(bands))).min(blocks);
    let prefetches = pixels * (geometry.channels + geometry.filters) > CACHED_IMAGES;
    Box::new(Sparse { filter, bands, parts, blocks, is_packed, prefetches })
}

/// A task is a band of the pixels and a part of the filters.
struct Sparse<V> {
    filter: Filter<V>,
    bands: usize,
    parts: usize,
    /// Those after the whole ones are always dense.
    blocks: usize,
    is_packed: bool,
    prefetches: bool,
}

/// The weights of a block for up to [`DEPTH`] channels, as panels that are `panel` apart.
#[derive(Clone, Copy)]
struct Weights {
    start: Ptr,
    panel: usize,
    are_finite: bool,
    /// What to prefetch meanwhile: for each panel, a run of [`DEPTH`] elements for each of its columns.
    next: Matrix,
    next_panel: usize,
}

impl<V: Vector> Kernel for Sparse<V> {
    /// Partial sums, then masks, then a piece of the filter.
    fn scratch(&self) -> Scratch {
        let piece = if self.is_packed { 0 } else { DENSE_SLICE * self.filter.panels.widest() };
        Scratch { shared: 0, per_thread: self.piece_start() + piece }
    }

    fn packing(&self) -> Option<Packing> {
        let elements = self.filter.packing().elements + self.blocks;
        self.is_packed.then(|| Packing::new("panels, then a finiteness check for each block", elements))
    }

    fn takes_factors(&self) -> bool {
        !self.is_packed
    }

    fn by_rows(&self) -> Option<&dyn RowKernel> {
        self.is_packed.then_some(self)
    }

    unsafe fn pack(&self, call: &Call<'_>, to: Ptr) {
        // SAFETY: by the caller.
        unsafe { self.filter.pack_all(call, to) };
        let (block_size, checks) = (self.filter.sources * Self::WIDTH, to + self.filter.packing().elements);
        call.parallel_ranges::<V>(Self::whole_blocks(self.filter.panels), block_size / V::LANES, |blocks, _| {
            for block in blocks {
                // SAFETY: the block was just packed, and its check is the task's own.
                unsafe { (checks + block).write(nan_unless_finite::<V>(to + block * block_size, block_size)) };
            }
        });
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        call.parallel_for::<V>(self.bands * self.parts, |task, scratch| {
            let pixels = share(self.filter.geometry.output_pixels(), self.bands, task / self.parts);
            // SAFETY: by the caller; tasks differ in their pixels or their filters.
            unsafe { self.compute(call, pixels, share(self.blocks, self.parts, task % self.parts), scratch) }
        });
        Ok(())
    }
}

impl<V: Vector> RowKernel for Sparse<V> {
    unsafe fn run_rows(&self, call: &Call<'_>, rows: Range<usize>, scratch: Ptr) {
        let width = self.filter.geometry.columns.output;
        // SAFETY: by the caller.
        unsafe { self.compute(call, rows.start * width..rows.end * width, 0..self.blocks, scratch) }
    }
}

impl<V: Vector> Sparse<V> {
    /// The filters of a block, and its panels.
    const WIDTH: usize = VECTORS * V::LANES;
    const PANELS: usize = Self::WIDTH / Panels::<V>::WIDTH;

    /// The last panel may be narrower or wider than the others.
    fn whole_blocks(panels: Panels<V>) -> usize {
        (panels.count() - usize::from(!panels.columns.is_multiple_of(Panels::<V>::WIDTH))) / Self::PANELS
    }

    fn slices(&self) -> usize {
        self.filter.sources.div_ceil(DEPTH)
    }

    fn piece_start(&self) -> usize {
        MAX_PIXELS * (Self::WIDTH + self.slices() * size_of::<u64>() / size_of::<f32>())
    }

    unsafe fn compute(&self, call: &Call<'_>, pixels: Range<usize>, blocks: Range<usize>, scratch: Ptr) {
        let (channels, chunks) = (self.filter.sources, pixels.len().div_ceil(MAX_PIXELS));
        for pixels in pieces(pixels.clone(), pixels.len().div_ceil(chunks.max(1))) {
            // SAFETY: by the caller; the scratch has room for the masks of so many pixels, aligned to a cache line.
            unsafe {
                let place = (scratch + MAX_PIXELS * Self::WIDTH).0.cast::<u64>();
                let masks = std::slice::from_raw_parts_mut(place, pixels.len() * self.slices());
                let present = find_nonzeros::<V>(call.inputs[0] + pixels.start * channels, channels, masks);
                let is_sparse = 100 * present <= MAX_DENSITY * pixels.len() * channels;
                for block in blocks.clone() {
                    match is_sparse && block < Self::whole_blocks(self.filter.panels) {
                        true => self.multiply_sparsely(call, pixels.start, masks, block, scratch),
                        false => self.multiply_densely(call, pixels.clone(), block, scratch + self.piece_start()),
                    }
                }
            }
        }
    }

    unsafe fn multiply_densely(&self, call: &Call<'_>, pixels: Range<usize>, block: usize, piece: Ptr) {
        let (Geometry { channels, filters, .. }, panels) = (self.filter.geometry, self.filter.panels);
        let (filter, spacing) = (call.inputs[1], Row { left: channels, output: filters });
        let chosen = block * Self::PANELS..panels.count().min((block + 1) * Self::PANELS);
        let runs = &[Run { left: 0, right: 0, length: channels }];
        let whole =
            Gemm::<V> { left: call.inputs[0], step: 1, runs, right: filter, panels, chosen, epilogue: call.epilogue };
        if self.is_packed {
            let (columns, mut prefetcher) = (panels.columns_of(whole.chosen.clone()), Prefetcher::IDLE);
            if self.prefetches {
                let epilogue = call.epilogue.at(pixels.start * filters + columns.start);
                prefetcher.add_epilogue(&epilogue, pixels.len(), filters, columns.len());
                prefetcher.pace_over::<V>(pixels.len() * columns.len() * channels / 2);
            }
            // SAFETY: by the caller.
            return unsafe { whole.multiply_spaced(pixels, spacing, &mut prefetcher) };
        }
        for columns in whole.chosen.clone().map(|index| panels.panel(index).columns) {
            for some in pieces(0..channels, DENSE_SLICE) {
                let epilogue = call.epilogue.at_channel(columns.start);
                let part = Gemm {
                    runs: &[Run { left: some.start, right: 0, length: some.len() }],
                    right: piece,
                    panels: Panels::new(some.len(), columns.len()),
                    chosen: 0..1,
                    epilogue: epilogue.for_partial_sum(some.start == 0, some.end == channels),
                    ..whole
                };
                let mut prefetcher = Prefetcher::IDLE;
                prefetcher.add(self.weights_after(filter, [columns.clone(), some.clone()], DENSE_SLICE));
                prefetcher.pace_over::<V>(pixels.len() * columns.len() * some.len() * 3 / 4);
                // SAFETY: by the caller; there is room for the piece, and a factor for each filter.
                unsafe {
                    self.filter.pack(filter, call.factors, 0, [columns.clone(), some], piece);
                    part.multiply_spaced(pixels.clone(), spacing, &mut prefetcher);
                }
            }
        }
    }

    /// The next slice of some filters that are not packed, or the first of the next.
    fn weights_after(&self, filter: Ptr, [columns, some]: [Range<usize>; 2], slice: usize) -> Region {
        let channels = self.filter.sources;
        let (column, first) = if some.end < channels { (columns.start, some.end) } else { (columns.end, 0) };
        self.filter.region(filter, 0, [column..column + columns.len(), first..channels.min(first + slice)])
    }

    /// Finds them in the packed filter, or packs them at `piece`.
    unsafe fn weights(&self, call: &Call<'_>, block: usize, some: Range<usize>, piece: Ptr) -> Weights {
        let (filter, width, first) = (call.inputs[1], Panels::<V>::WIDTH, block * Self::WIDTH);
        // SAFETY: by the caller.
        unsafe {
            if self.is_packed {
                let panel = self.filter.sources * width;
                let start = filter + block * Self::PANELS * panel;
                let next = start + if some.end < self.filter.sources { some.end * width } else { Self::PANELS * panel };
                return Weights {
                    start: start + some.start * width,
                    panel,
                    are_finite: (filter + self.filter.packing().elements + block).read() == 0.0,
                    next: Matrix { start: next, stride: DEPTH },
                    next_panel: panel,
                };
            }
            let panel = some.len() * width;
            for (index, columns) in pieces(first..first + Self::WIDTH, width).enumerate() {
                self.filter.pack(filter, call.factors, 0, [columns, some.clone()], piece + index * panel);
            }
            let are_finite = nan_unless_finite::<V>(piece, Self::PANELS * panel) == 0.0;
            let Region { start, stride, .. } = self.weights_after(filter, [first..first + Self::WIDTH, some], DEPTH);
            Weights { start: piece, panel, are_finite, next: Matrix { start, stride }, next_panel: width * stride }
        }
    }

    /// `masks` are those of the pixels from `first` on.
    unsafe fn multiply_sparsely(&self, call: &Call<'_>, first: usize, masks: &[u64], block: usize, partial: Ptr) {
        let (Geometry { channels, filters, .. }, slices) = (self.filter.geometry, self.slices());
        let (pixels, input) = (masks.len() / slices, call.inputs[0] + first * channels);
        let epilogue = call.epilogue.at(first * filters).at_channel(block * Self::WIDTH);
        for (slice, some) in pieces(0..channels, DEPTH).enumerate() {
            // SAFETY: by the caller.
            let weights = unsafe { self.weights(call, block, some.clone(), partial + self.piece_start()) };
            let (Weights { start, panel, next, next_panel, .. }, is_last) = (weights, slice + 1 == slices);
            let (zeros_too, prefetches) =
                (if weights.are_finite { 0 } else { u64::MAX >> (DEPTH - some.len()) }, is_last && self.prefetches);
            V::enter(
                #[inline(always)]
                // SAFETY: by the caller; a mask names only channels of its own slice and pixel.
                move || unsafe {
                    let (width, mut unfetched) =
                        (Panels::<V>::WIDTH, pieces(0..Self::WIDTH, Self::WIDTH.div_ceil(pixels)));
                    for pixel in 0..pixels {
                        for run in unfetched.next().unwrap_or_default() {
                            (next.start + run / width * next_panel + run % width * next.stride).prefetch_run(DEPTH);
                        }
                        let values = input + pixel * channels + some.start;
                        let kept = partial + pixel * Self::WIDTH;
                        for line in 0..DEPTH / LINE {
                            (values + channels + line * LINE).prefetch_l1::<0>();
                        }
                        if prefetches {
                            let ahead = epilogue.at((pixel + LEAD) * filters);
                            ahead.output.prefetch_run(Self::WIDTH);
                            ahead.addend.inspect(|addend| addend.prefetch_run(Self::WIDTH));
                        }
                        let sums = if slice == 0 { [V::zero(); VECTORS] } else { load_strip(kept, V::LANES) };
                        let sums = add_nonzeros(sums, masks[pixel * slices + slice] | zeros_too, values, start, panel);
                        match is_last {
                            true => epilogue.store_strip(pixel * filters, sums, V::LANES),
                            false => store_strip(sums, kept, V::LANES),
                        }
                    }
                },
            );
        }
    }
}

/// Zero if so many elements, in whole rows of a block, are all finite.
unsafe fn nan_unless_finite<V: Vector>(values: Ptr, count: usize) -> f32 {
    V::enter(
        #[inline(always)]
        move || {
            let mut checks = [V::zero(); VECTORS];
            for start in (0..count).step_by(VECTORS * V::LANES) {
                for j in 0..VECTORS {
                    // SAFETY: the caller vouches for the elements.
                    checks[j] = unsafe { V::load(values + start + j * V::LANES) }.mul_add(V::zero(), checks[j]);
                }
            }
            for j in 1..VECTORS {
                checks[0] = checks[0] + checks[j];
            }
            checks[0].sum()
        },
    )
}

/// Sets a bit for each element that is not zero, and counts them.
unsafe fn find_nonzeros<V: Vector>(input: Ptr, channels: usize, masks: &mut [u64]) -> usize {
    V::enter(
        #[inline(always)]
        move || {
            let mut count = 0;
            for (pixel, masks) in masks.chunks_exact_mut(channels.div_ceil(DEPTH)).enumerate() {
                for (mask, some) in masks.iter_mut().zip(pieces(0..channels, DEPTH)) {
                    let (from, mut bits) = (input + pixel * channels + some.start, 0);
                    for vector in 0..DEPTH / V::LANES {
                        let lane = vector * V::LANES;
                        // SAFETY: the caller vouches for the pixels of every mask.
                        let values = unsafe {
                            match some.len() {
                                DEPTH => V::load(from + lane),
                                count => V::load_up_to(from + lane, count.saturating_sub(lane)),
                            }
                        };
                        bits |= u64::from(values.nonzero_lanes()) << lane;
                    }
                    (*mask, count) = (bits, count + bits.count_ones() as usize);
                }
            }
            count
        },
    )
}

#[inline(always)]
unsafe fn add_nonzeros<V: Vector>(
    mut sums: [V; VECTORS],
    mut mask: u64,
    values: Ptr,
    weights: Ptr,
    panel: usize,
) -> [V; VECTORS] {
    let width = Panels::<V>::WIDTH;
    while mask != 0 {
        let channel = mask.trailing_zeros() as usize;
        mask &= mask - 1;
        // SAFETY: the caller vouches for the channels of the mask.
        unsafe {
            let (factor, row) = (V::splat((values + channel).read()), weights + channel * width);
            for j in 0..VECTORS {
                sums[j] = factor.mul_add(V::load(row + (j * V::LANES / width * panel + j * V::LANES % width)), sums[j]);
            }
        }
    }
    sums
}
