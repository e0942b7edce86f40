//! Wgrad as a GEMM whose rows are channels and taps, and whose depth is the pixels.
//!
//! A task goes through its pixels in chunks that fit the cache. It packs the chunk's output gradient into panels, and
//! copies the input under it, with its padding, into a patch.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::Axis;

use super::Geometry;
use super::filter::{PartialSums, padded_stride};
use super::partition::WgradTask;
use crate::epilogue::Epilogue;
use crate::gemm::{Gemm, Panels, Prefetcher, ROW_GROUP, Region, Row, Run};
use crate::kernel::{Call, Kernel, LINE, Ptr, Scratch, tasks_for};
use crate::simd::{self, Vector};
use crate::threads::share;
use crate::transpose::Matrix;

const CHUNK_PIXELS: usize = 128;

/// The rows and columns of a task's sums.
const BLOCK_ROWS: usize = 288;
const BLOCK_COLUMNS: usize = 256;

/// One axis of a patch. Under a window of one tap, the positions that the stride passes over are left out.
#[derive(Clone, Copy)]
struct PatchAxis {
    axis: Axis,
    /// The distance in the input between neighbours in the patch.
    spacing: usize,
    /// The distance in the patch between the windows of neighbouring outputs.
    stride: usize,
}

impl PatchAxis {
    fn new(axis: Axis) -> Self {
        let (spacing, stride) = if axis.kernel == 1 { (axis.stride, 1) } else { (1, axis.stride) };
        Self { axis, spacing, stride }
    }

    #[inline(always)]
    fn size(&self, outputs: usize) -> usize {
        (outputs - 1) * self.stride + (self.axis.kernel - 1) * self.axis.dilation + 1
    }

    /// The positions of a whole patch that are not padding.
    #[inline(always)]
    fn inside(&self) -> Range<usize> {
        let before = |limit: usize| limit.div_ceil(self.spacing).min(self.size(self.axis.output));
        before(self.axis.pad)..before(self.axis.pad + self.axis.input)
    }
}

struct Wgrad<V> {
    geometry: Geometry,
    down: PatchAxis,
    across: PatchAxis,
    /// A chunk is some whole images, or some rows of one.
    chunk_images: usize,
    chunk_rows: usize,
    block_channels: usize,
    /// The distance between the pixels of a patch.
    pixel: usize,
    filter_blocks: usize,
    sums: PartialSums,
    vector: PhantomData<V>,
}

/// `None` if padding or dilation would make a patch far larger than the images.
pub fn compile<V: Vector>(geometry: Geometry, threads: usize) -> Option<Box<dyn Kernel>> {
    let Geometry { batch, groups, channels, filters, rows, columns } = geometry;
    let (down, across) = (PatchAxis::new(rows), PatchAxis::new(columns));
    let images = rows.input * columns.input + rows.output * columns.output;
    if down.size(rows.output).saturating_mul(across.size(columns.output)) > 16 * images + (1 << 16) {
        return None;
    }
    let chunk_rows = rows.output.div_ceil((rows.output * columns.output).div_ceil(CHUNK_PIXELS));
    let chunk_images = (CHUNK_PIXELS / (rows.output * columns.output)).clamp(1, batch);
    let channel_blocks = channels.div_ceil((BLOCK_ROWS / geometry.taps()).max(2 * LINE));
    let block_channels = channels.div_ceil(channel_blocks).next_multiple_of(8).min(channels);
    let pixel = padded_stride(block_channels);
    let filter_blocks = filters.div_ceil(BLOCK_COLUMNS).min(Panels::<V>::new(1, filters).count());
    let mut kernel = Wgrad::<V> {
        geometry,
        down,
        across,
        chunk_images,
        chunk_rows,
        block_channels,
        pixel,
        filter_blocks,
        sums: PartialSums::new::<V>(geometry, 1),
        vector: PhantomData,
    };
    let blocks = groups * channels.div_ceil(block_channels) * filter_blocks;
    kernel.sums.splits = tasks_for(geometry.cycles::<V>(), threads).div_ceil(blocks).min(kernel.chunks());
    Some(Box::new(kernel))
}

impl<V: Vector> Wgrad<V> {
    #[inline(always)]
    fn chunks(&self) -> usize {
        self.geometry.batch.div_ceil(self.chunk_images) * self.geometry.rows.output.div_ceil(self.chunk_rows)
    }

    /// The images and the output rows of a chunk.
    #[inline(always)]
    fn chunk(&self, index: usize) -> (Range<usize>, Range<usize>) {
        let Geometry { batch, rows, .. } = self.geometry;
        let bands = rows.output.div_ceil(self.chunk_rows);
        let (image, row) = (index / bands * self.chunk_images, index % bands * self.chunk_rows);
        (image..batch.min(image + self.chunk_images), row..rows.output.min(row + self.chunk_rows))
    }

    /// The distance between the rows of a patch.
    #[inline(always)]
    fn patch_row(&self) -> usize {
        self.across.size(self.geometry.columns.output) * self.pixel
    }

    /// The parts of a task's scratch: panels, patch and runs.
    #[inline(always)]
    fn parts(&self) -> [usize; 3] {
        let rows = self.chunk_images * self.chunk_rows;
        let panels = Panels::<V>::new(1, self.geometry.filters).count().div_ceil(self.filter_blocks);
        let sizes = [
            rows * self.geometry.columns.output * (panels * Panels::<V>::WIDTH + V::LANES),
            self.chunk_images * self.down.size(self.chunk_rows) * self.patch_row(),
            rows * size_of::<Run>() / size_of::<f32>(),
        ];
        sizes.map(|size| size.next_multiple_of(LINE))
    }

    #[inline(always)]
    unsafe fn task(&self, call: &Call<'_>, task: usize, scratch: Ptr) {
        let Geometry { groups, channels, filters, rows, columns, .. } = self.geometry;
        let WgradTask { split, group, own_channels, own_panels } =
            WgradTask::locate::<V>(task, &self.geometry, self.block_channels, self.filter_blocks);
        let own_filters = Panels::<V>::new(1, filters).columns_of(own_panels);
        let sums = call.shared + self.sums.offset(split, group);
        let epilogue =
            Epilogue::plain(sums + own_channels.start * self.geometry.taps() * self.sums.row + own_filters.start);
        let [panel_elements, patch_elements, _] = self.parts();
        let (patch, runs) = (scratch + panel_elements, scratch + panel_elements + patch_elements);

        let chunks = share(self.chunks(), self.sums.splits, split);
        for chunk in chunks.clone() {
            let (images, band) = self.chunk(chunk);
            let first_pixel = (images.start * rows.output + band.start) * columns.output;
            let panels = Panels::<V>::new(images.len() * band.len() * columns.output, own_filters.len());
            let start = call.inputs[1] + (first_pixel * groups + group) * filters + own_filters.start;
            // SAFETY: the chunk lies within the images, and `parts` has room for the largest.
            unsafe {
                panels.pack_rows(
                    Matrix { start, stride: groups * filters },
                    0..panels.depth,
                    0..panels.count(),
                    scratch,
                );
                let input = call.inputs[0] + group * channels + own_channels.start;
                self.copy_patch(input, own_channels.len(), images.clone(), band.clone(), patch);
                let gemm = Gemm {
                    left: patch,
                    step: self.across.stride * self.pixel,
                    runs: self.runs(images.len(), band.len(), runs),
                    right: scratch,
                    panels,
                    chosen: 0..panels.count(),
                    epilogue: epilogue.for_partial_sum(chunk == chunks.start, true),
                };
                let mut prefetcher = Prefetcher::IDLE;
                if chunk + 1 < chunks.end {
                    self.fetch_chunk(
                        &mut prefetcher,
                        chunk + 1,
                        [input, start + panels.depth * groups * filters],
                        [own_channels.len(), own_filters.len()],
                    );
                    prefetcher.pace_over::<V>(panels.elements() * own_channels.len() * self.geometry.taps());
                }
                self.multiply_taps(&gemm, own_channels.len(), &mut prefetcher);
            }
        }
        // SAFETY: the block is the task's own.
        unsafe { self.sums.block_done::<V>(call, group, own_channels, own_filters) };
    }

    /// `input` is the task's first channel in the first image, and `gradient` its first filter in this chunk.
    fn fetch_chunk(
        &self,
        prefetcher: &mut Prefetcher,
        chunk: usize,
        [input, gradient]: [Ptr; 2],
        [own_channels, own_filters]: [usize; 2],
    ) {
        let Geometry { groups, channels, filters, rows, columns, .. } = self.geometry;
        let (images, band) = self.chunk(chunk);
        let pixels = images.len() * band.len() * columns.output;
        prefetcher.add(Region { start: gradient, rows: pixels, stride: groups * filters, length: own_filters });
        if self.down.spacing == 1 {
            let first = images.start * rows.input + (band.start * rows.stride).saturating_sub(rows.pad);
            let stride = groups * channels;
            let pixels = images.len() * self.down.size(band.len()).min(rows.input) * columns.input;
            prefetcher.add(Region {
                start: input + first * columns.input * stride,
                rows: pixels,
                stride,
                length: own_channels,
            });
        }
    }

    #[inline(always)]
    unsafe fn copy_patch(&self, input: Ptr, channels: usize, images: Range<usize>, band: Range<usize>, mut to: Ptr) {
        let Geometry { rows, columns, .. } = self.geometry;
        let input_pixel = self.geometry.groups * self.geometry.channels;
        let (inside_rows, inside) = (self.down.inside(), self.across.inside());
        let top = band.start * self.down.stride;
        for image in images {
            for y in top..top + self.down.size(band.len()) {
                // SAFETY: the caller vouches for the patch, and only positions inside the input are read.
                unsafe {
                    if !inside_rows.contains(&y) || inside.is_empty() {
                        simd::fill::<V>(to, self.patch_row(), 0.0);
                    } else {
                        let row = image * rows.input + y * self.down.spacing - rows.pad;
                        let column = inside.start * self.across.spacing - columns.pad;
                        let from = input + (row * columns.input + column) * input_pixel;
                        let (start, end) = (inside.start * self.pixel, inside.end * self.pixel);
                        simd::fill::<V>(to, start, 0.0);
                        simd::fill::<V>(to + end, self.patch_row() - end, 0.0);
                        let distance = self.across.spacing * input_pixel;
                        if distance == channels && self.pixel == channels {
                            simd::copy::<V>(from, to + start, end - start);
                        } else {
                            for x in 0..inside.len() {
                                simd::copy::<V>(from + x * distance, to + start + x * self.pixel, channels);
                            }
                        }
                    }
                }
                to = to + self.patch_row();
            }
        }
    }

    /// A run for each output row of a chunk, or one for all if they follow each other in the patch.
    #[inline(always)]
    unsafe fn runs<'a>(&self, images: usize, rows: usize, place: Ptr) -> &'a [Run] {
        let (runs, length) = (place.0.cast::<Run>(), self.geometry.columns.output);
        // SAFETY: the caller vouches for the room.
        unsafe {
            if self.geometry.taps() == 1 {
                runs.write(Run { left: 0, right: 0, length: images * rows * length });
                return std::slice::from_raw_parts(runs, 1);
            }
            for index in 0..images * rows {
                let row = index / rows * self.down.size(rows) + index % rows * self.down.stride;
                runs.add(index).write(Run { left: row * self.patch_row(), right: index * length, length });
            }
            std::slice::from_raw_parts(runs, images * rows)
        }
    }

    /// The rows go by tap and then by channel, so that those of a tile share cache lines.
    #[inline(always)]
    unsafe fn multiply_taps(&self, gemm: &Gemm<'_, V>, channels: usize, prefetcher: &mut Prefetcher) {
        let Geometry { rows, columns, .. } = self.geometry;
        let (mut group, mut count) = ([Row::default(); ROW_GROUP], 0);
        let (taps, sums_row) = (self.geometry.taps(), self.sums.row);
        for tap in 0..taps {
            let (y, x) = (tap / columns.kernel * rows.dilation, tap % columns.kernel * columns.dilation);
            let left = y * self.patch_row() + x * self.pixel;
            for channel in 0..channels {
                group[count] = Row { left: left + channel, output: (channel * taps + tap) * sums_row };
                count += 1;
                if count == ROW_GROUP {
                    // SAFETY: by the caller.
                    unsafe { gemm.multiply(&group, prefetcher) };
                    count = 0;
                }
            }
        }
        // SAFETY: by the caller.
        unsafe { gemm.multiply(&group[..count], prefetcher) };
    }
}

impl<V: Vector> Kernel for Wgrad<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: self.sums.elements(), per_thread: self.parts().iter().sum() }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Geometry { groups, channels, .. } = self.geometry;
        call.parallel_for::<V>(
            self.sums.splits * groups * channels.div_ceil(self.block_channels) * self.filter_blocks,
            #[inline(always)]
            // SAFETY: by the caller; each task has its own block of the sums.
            |task, scratch| unsafe { self.task(call, task, scratch) },
        );
        // SAFETY: all tasks have ended.
        unsafe { self.sums.all_done::<V>(call) };
        Ok(())
    }
}
