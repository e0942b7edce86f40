//! Wgrad. At each point, the transformed input and output gradient are multiplied over the tiles.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;

use super::tiles::{Images, Planes, Source, Tiles};
use super::transforms::{both_axes, output_transform, weigh};
use crate::conv::Geometry;
use crate::conv::filter::{PartialSums, padded_stride};
use crate::conv::partition::WgradTask;
use crate::epilogue::Epilogue;
use crate::gemm::{Gemm, Panel, Panels, Prefetcher, Row, Run};
use crate::kernel::{Call, Kernel, LINE, Ptr, Scratch, tasks_for};
use crate::simd::Vector;
use crate::threads::share;

/// The most tiles and channels that are multiplied at once.
const MAX_CHUNK: usize = 64;
const MAX_CHANNELS: usize = 96;

pub fn compile<V: Vector, const T: usize, const R: usize, const A: usize>(
    geometry: Geometry,
    threads: usize,
) -> Box<dyn Kernel> {
    let Geometry { batch, groups, channels, filters, rows, columns } = geometry;
    let inputs =
        Images { height: rows.input, width: columns.input, pixel: groups * channels, pad: [rows.pad, columns.pad] };
    let outputs = Images { height: rows.output, width: columns.output, pixel: groups * filters, pad: [0; 2] };
    let (tiles, panels) = (Tiles::new(batch, &outputs, T), Panels::<V>::new(0, filters));
    let block_channels = channels.div_ceil(channels.div_ceil(MAX_CHANNELS)).next_multiple_of(LINE).min(channels);
    let blocks = groups * channels.div_ceil(block_channels);
    let tasks = tasks_for(geometry.cycles::<V>() / 4, threads);
    // Each split has sums of its own, and each block of filters transforms the input again.
    let splits = tasks.div_ceil(blocks).min(tiles.count.div_ceil(2 * MAX_CHUNK));
    let filter_blocks = tasks.div_ceil(blocks * splits).min(threads).min(panels.count());
    let chunks = tiles.count.div_ceil(splits * MAX_CHUNK) * splits;
    let sums = PartialSums::new::<V>(geometry, splits);
    Box::new(Wgrad::<V, T, R, A> {
        geometry,
        inputs,
        outputs,
        tiles,
        chunks,
        block_channels,
        filter_blocks,
        sums,
        vector: PhantomData,
    })
}

struct Wgrad<V, const T: usize, const R: usize, const A: usize> {
    geometry: Geometry,
    inputs: Images,
    outputs: Images,
    tiles: Tiles,
    chunks: usize,
    block_channels: usize,
    filter_blocks: usize,
    sums: PartialSums,
    vector: PhantomData<V>,
}

/// The planes follow a row of zeros.
struct TaskScratch {
    inputs: Planes,
    gradients: Planes,
    products: Planes,
    size: usize,
}

impl<V: Vector, const T: usize, const R: usize, const A: usize> Wgrad<V, T, R, A> {
    fn lay_out(&self, scratch: Ptr, width: usize) -> TaskScratch {
        let chunk = self.tiles.count.div_ceil(self.chunks);
        let input_row = padded_stride(self.block_channels.next_multiple_of(V::LANES));
        let mut size = MAX_CHANNELS;
        let [inputs, gradients, products] =
            [(chunk, input_row), (chunk, width), (self.block_channels, width)].map(|(rows, row)| {
                let planes = Planes { start: scratch + size, plane: ((rows * row).div_ceil(LINE) | 1) * LINE, row };
                size += A * A * planes.plane;
                planes
            });
        TaskScratch { inputs, gradients, products, size }
    }

    unsafe fn task(&self, call: &Call<'_>, task: usize, zeros: Ptr) {
        let Geometry { channels, filters, .. } = self.geometry;
        let WgradTask { split, group, own_channels, own_panels } =
            WgradTask::locate::<V>(task, &self.geometry, self.block_channels, self.filter_blocks);
        let panels = Panels::<V>::new(0, filters);
        let sums =
            Epilogue::plain(call.shared + self.sums.offset(split, group) + own_channels.start * R * R * self.sums.row);
        let chunks = share(self.chunks, self.sums.splits, split);
        // SAFETY: by the caller; the scratch has room for the planes of the widest panel.
        unsafe {
            zeros.0.write_bytes(0, MAX_CHANNELS);
            for chunk in chunks.clone() {
                let range = share(self.tiles.count, self.chunks, chunk);
                let source = |input: usize, offset: usize, own: &Range<usize>| {
                    let start = call.inputs[input] + offset + own.start;
                    Source { start, channels: own.len(), zeros, tiles: self.tiles, range: range.clone() }
                };
                self.inputs.transform_input::<V, A, false>(
                    &source(0, group * channels, &own_channels),
                    self.lay_out(zeros, 0).inputs,
                );
                for Panel { columns, width, .. } in own_panels.clone().map(|index| panels.panel(index)) {
                    let TaskScratch { inputs, gradients, products, .. } = self.lay_out(zeros, width);
                    self.outputs.transform_gradient::<V, T, A>(&source(1, group * filters, &columns), gradients);
                    Self::multiply([inputs, gradients, products], range.len(), own_channels.len());
                    let epilogue = sums.at(columns.start).for_partial_sum(chunk == chunks.start, true);
                    self.add_to_sums(products, own_channels.len(), epilogue);
                    if chunk + 1 == chunks.end {
                        self.sums.block_done::<V>(call, group, own_channels.clone(), columns);
                    }
                }
            }
        }
    }

    unsafe fn multiply([inputs, gradients, products]: [Planes; 3], tiles: usize, channels: usize) {
        let rows: [Row; MAX_CHANNELS] =
            std::array::from_fn(|channel| Row { left: channel, output: channel * products.row });
        for point in 0..A * A {
            let gemm = Gemm {
                left: inputs.start + point * inputs.plane,
                step: inputs.row,
                runs: &[Run { left: 0, right: 0, length: tiles }],
                right: gradients.start + point * gradients.plane,
                panels: Panels::<V>::new(tiles, gradients.row),
                chosen: 0..1,
                epilogue: Epilogue::plain(products.start + point * products.plane),
            };
            // SAFETY: the caller vouches for the planes.
            unsafe { gemm.multiply(&rows[..channels], &mut { Prefetcher::IDLE }) };
        }
    }

    /// The rows of the sums are padded to whole vectors, as the products are.
    unsafe fn add_to_sums(&self, products: Planes, channels: usize, epilogue: Epilogue) {
        let sums_row = self.sums.row;
        V::enter(
            #[inline(always)]
            move || {
                for channel in 0..channels {
                    for column in (0..products.row).step_by(V::LANES) {
                        let first = products.start + channel * products.row + column;
                        // SAFETY: by the caller.
                        unsafe {
                            both_axes!(
                                A => R,
                                |y, x| V::load(first + (y * A + x) * products.plane),
                                |line| output_transform(weigh(line)),
                                |y, row| {
                                    let (mut offsets, mut strips) = ([0; R], [[V::zero()]; R]);
                                    for x in 0..R {
                                        offsets[x] = ((channel * R + y) * R + x) * sums_row + column;
                                        strips[x] = [row[x]];
                                    }
                                    epilogue.store_rows(offsets, strips, V::LANES);
                                }
                            );
                        }
                    }
                }
            },
        );
    }
}

impl<V: Vector, const T: usize, const R: usize, const A: usize> Kernel for Wgrad<V, T, R, A> {
    fn scratch(&self) -> Scratch {
        let widest = Panels::<V>::new(0, self.geometry.filters).widest();
        Scratch { shared: self.sums.elements(), per_thread: self.lay_out(Ptr::NULL, widest).size }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let blocks = self.geometry.groups * self.geometry.channels.div_ceil(self.block_channels) * self.filter_blocks;
        // SAFETY: by the caller; each task has its own block of the sums.
        unsafe {
            call.parallel_for::<V>(self.sums.splits * blocks, |task, scratch| self.task(call, task, scratch));
            self.sums.all_done::<V>(call);
        }
        Ok(())
    }
}
