//! A 1x1 convolution that skips the zeros which a ReLU has left in its input.
//!
//! A tile is then one pixel high, so each multiply-add loads its own weights, from a block that stays in L1.
//! The terms keep their order, so the sums have the bits of a dense product, to which pixels with few zeros fall back.
//! So do blocks with a weight that is not finite, since its product with zero is NaN.

use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::plan::Step;

use super::Geometry;
use super::filter::Filter;
use crate::gemm::{Gemm, Panels, Prefetcher, Row, Run};
use crate::kernel::{Call, Kernel, LINE, Packing, Ptr, RowKernel, Scratch, Site, pieces, tasks_for};
use crate::simd::{Vector, load_strip, store_strip};
use crate::threads::share;

/// The channels of a block of weights, one for each bit of a mask.
const DEPTH: usize = u64::BITS as usize;

/// Its filters, as vectors.
const VECTORS: usize = 8;

/// The most pixels for one block of weights, and the fewest that repay loading it.
const MAX_PIXELS: usize = 128;
const MIN_PIXELS: usize = 40;

/// Above this percentage of nonzero elements, the dense product is faster.
const MAX_DENSITY: usize = 65;

/// It has been measured with AVX2 and AVX-512, whose panels are whole cache lines.
pub fn suits<V: Vector>(site: Site<'_>, geometry: Geometry) -> bool {
    let follows_relu = |step: &Step| step.node.epilogue.relu && step.node.outputs.first() == site.node.inputs.first();
    V::LANES >= 8
        && geometry.groups == 1
        && [geometry.rows, geometry.columns].iter().all(|axis| axis.is_pointwise())
        && geometry.channels.is_multiple_of(DEPTH)
        && geometry.filters.is_multiple_of(Sparse::<V>::WIDTH)
        && geometry.output_pixels() >= MIN_PIXELS
        && site.plan.steps.iter().any(follows_relu)
}

pub fn compile<V: Vector>(filter: Filter<V>, threads: usize) -> Box<dyn Kernel> {
    let geometry = filter.geometry;
    let (pixels, tasks) = (geometry.output_pixels(), tasks_for(geometry.cycles::<V>(), threads));
    let bands = pixels.div_ceil(MAX_PIXELS).next_multiple_of(threads.min(tasks)).min(pixels / MIN_PIXELS);
    // Each part of the filters finds the zeros again, so it is split finely only for threads that would idle.
    let blocks = geometry.filters / Sparse::<V>::WIDTH;
    let parts = tasks.div_ceil(bands).min((blocks / 4).max(threads.div_ceil(bands))).min(blocks);
    Box::new(Sparse { filter, bands, parts })
}

/// A task is a band of the pixels and a part of the filters.
struct Sparse<V> {
    filter: Filter<V>,
    bands: usize,
    parts: usize,
}

impl<V: Vector> Kernel for Sparse<V> {
    /// Partial sums, and then masks.
    fn scratch(&self) -> Scratch {
        let masks = self.filter.geometry.channels / DEPTH * size_of::<u64>() / size_of::<f32>();
        Scratch { shared: 0, per_thread: MAX_PIXELS * (Self::WIDTH + masks) }
    }

    fn packing(&self) -> Option<Packing> {
        let elements = self.filter.packing().elements + self.filter.geometry.filters / Self::WIDTH;
        Some(Packing::new("panels, then a finiteness check for each block", elements))
    }

    fn by_rows(&self) -> Option<&dyn RowKernel> {
        Some(self)
    }

    unsafe fn pack(&self, call: &Call<'_>, to: Ptr) {
        // SAFETY: by the caller.
        unsafe { self.filter.pack_all(call, to) };
        let Geometry { channels, filters, .. } = self.filter.geometry;
        let (block_size, checks) = (channels * Self::WIDTH, to + self.filter.packing().elements);
        call.parallel_ranges::<V>(filters / Self::WIDTH, block_size / V::LANES, |blocks, _| {
            for block in blocks {
                // SAFETY: the block was just packed, and its check is the task's own.
                unsafe { (checks + block).write(nan_unless_finite::<V>(to + block * block_size, block_size)) };
            }
        });
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        call.parallel_for::<V>(self.bands * self.parts, |task, scratch| {
            let pixels = share(self.filter.geometry.output_pixels(), self.bands, task / self.parts);
            let blocks = share(self.filter.geometry.filters / Self::WIDTH, self.parts, task % self.parts);
            // SAFETY: by the caller; tasks differ in their pixels or their filters.
            unsafe { self.compute(call, pixels, blocks, scratch) }
        });
        Ok(())
    }
}

impl<V: Vector> RowKernel for Sparse<V> {
    unsafe fn run_rows(&self, call: &Call<'_>, rows: Range<usize>, scratch: Ptr) {
        let Geometry { columns, filters, .. } = self.filter.geometry;
        // SAFETY: by the caller.
        unsafe {
            self.compute(
                call,
                rows.start * columns.output..rows.end * columns.output,
                0..filters / Self::WIDTH,
                scratch,
            )
        }
    }
}

impl<V: Vector> Sparse<V> {
    /// The filters of a block, and its panels.
    const WIDTH: usize = VECTORS * V::LANES;
    const PANELS: usize = Self::WIDTH / Panels::<V>::WIDTH;

    unsafe fn compute(&self, call: &Call<'_>, pixels: Range<usize>, blocks: Range<usize>, scratch: Ptr) {
        let (channels, chunks) = (self.filter.geometry.channels, pixels.len().div_ceil(MAX_PIXELS));
        for pixels in pieces(pixels.clone(), pixels.len().div_ceil(chunks.max(1))) {
            // SAFETY: by the caller; the scratch has room for the masks of so many pixels, aligned to a cache line.
            unsafe {
                let place = (scratch + MAX_PIXELS * Self::WIDTH).0.cast::<u64>();
                let masks = std::slice::from_raw_parts_mut(place, pixels.len() * channels / DEPTH);
                let present = find_nonzeros::<V>(call.inputs[0] + pixels.start * channels, masks);
                for block in blocks.clone() {
                    let is_finite = (call.inputs[1] + self.filter.packing().elements + block).read() == 0.0;
                    match is_finite && 100 * present <= MAX_DENSITY * pixels.len() * channels {
                        true => self.multiply_sparsely(call, pixels.start, masks, block, scratch),
                        false => self.multiply_densely(call, pixels.clone(), block),
                    }
                }
            }
        }
    }

    unsafe fn multiply_densely(&self, call: &Call<'_>, pixels: Range<usize>, block: usize) {
        let Geometry { channels, filters, .. } = self.filter.geometry;
        let gemm = Gemm::<V> {
            left: call.inputs[0],
            step: 1,
            runs: &[Run { left: 0, right: 0, length: channels }],
            right: call.inputs[1],
            panels: self.filter.panels,
            chosen: block * Self::PANELS..(block + 1) * Self::PANELS,
            epilogue: call.epilogue,
        };
        let mut prefetcher = Prefetcher::IDLE;
        // SAFETY: by the caller.
        unsafe { gemm.multiply_spaced(pixels, Row { left: channels, output: filters }, &mut prefetcher) }
    }

    /// `masks` are those of the pixels from `first` on.
    unsafe fn multiply_sparsely(&self, call: &Call<'_>, first: usize, masks: &[u64], block: usize, partial: Ptr) {
        let Geometry { channels, filters, .. } = self.filter.geometry;
        let (panel, slices) = (channels * Panels::<V>::WIDTH, channels / DEPTH);
        let (pixels, filter) = (masks.len() / slices, call.inputs[1] + block * Self::PANELS * panel);
        let input = call.inputs[0] + first * channels;
        let epilogue = call.epilogue.at(first * filters).at_channel(block * Self::WIDTH);
        V::enter(
            #[inline(always)]
            // SAFETY: by the caller; a mask names only channels of its own slice and pixel.
            move || unsafe {
                for slice in 0..slices {
                    let (weights, is_last) = (filter + slice * DEPTH * Panels::<V>::WIDTH, slice + 1 == slices);
                    let next =
                        if is_last { filter + Self::PANELS * panel } else { weights + DEPTH * Panels::<V>::WIDTH };
                    let mut unfetched = pieces(0..DEPTH, DEPTH.div_ceil(pixels));
                    for pixel in 0..pixels {
                        for channel in unfetched.next().unwrap_or_default() {
                            for index in 0..Self::PANELS {
                                (next + index * panel + channel * Panels::<V>::WIDTH).prefetch_run(Panels::<V>::WIDTH);
                            }
                        }
                        let values = input + pixel * channels + slice * DEPTH;
                        let kept = partial + pixel * Self::WIDTH;
                        for line in 0..DEPTH / LINE {
                            (values + channels + line * LINE).prefetch_l1::<0>();
                        }
                        let sums = if slice == 0 { [V::zero(); VECTORS] } else { load_strip(kept, V::LANES) };
                        let sums = add_nonzeros(sums, masks[pixel * slices + slice], values, weights, panel);
                        match is_last {
                            true => epilogue.store_strip(pixel * filters, sums, V::LANES),
                            false => store_strip(sums, kept, V::LANES),
                        }
                    }
                }
            },
        );
    }
}

/// Zero if all of so many whole vectors' elements are finite.
unsafe fn nan_unless_finite<V: Vector>(values: Ptr, count: usize) -> f32 {
    V::enter(
        #[inline(always)]
        move || {
            let mut check = V::zero();
            for start in (0..count).step_by(V::LANES) {
                // SAFETY: the caller vouches for the elements.
                check = check | (unsafe { V::load(values + start) } * V::zero());
            }
            check.sum()
        },
    )
}

/// Sets a bit for each element that is not zero, and counts them.
unsafe fn find_nonzeros<V: Vector>(input: Ptr, masks: &mut [u64]) -> usize {
    V::enter(
        #[inline(always)]
        move || {
            let mut count = 0;
            for (index, mask) in masks.iter_mut().enumerate() {
                let mut bits = 0;
                for vector in 0..DEPTH / V::LANES {
                    // SAFETY: the caller vouches for the elements of every mask.
                    let values = unsafe { V::load(input + index * DEPTH + vector * V::LANES) };
                    bits |= u64::from(values.nonzero_lanes()) << (vector * V::LANES);
                }
                (*mask, count) = (bits, count + bits.count_ones() as usize);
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
