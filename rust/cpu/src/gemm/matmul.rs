//! Matrix products. The weights of a large layer are read once, in place, so no packed copy is kept.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::MatMul;

use super::{CACHED_ELEMENTS, Gemm, Panels, Prefetcher, ROW_GROUP, Region, Row, Run};
use crate::epilogue::Epilogue;
use crate::kernel::{Call, Kernel, Ptr, Scratch, pieces, tasks_for};
use crate::simd::{self, MAX_LANES, Vector};
use crate::threads::share;
use crate::transpose::{Matrix, transpose_all};

/// Up to so many rows, packing would cost more than multiplying.
const FEW_ROWS: usize = 4;

pub fn matmul<V: Vector>(shape: MatMul, threads: usize) -> Box<dyn Kernel> {
    let MatMul { rows, columns, left_transposed, right_transposed, .. } = shape;
    let along_rows = right_transposed && (!left_transposed || rows == 1);
    if along_rows && rows <= FEW_ROWS {
        Box::new(Dots::<V> { shape, vector: PhantomData })
    } else if along_rows && 4 * rows <= columns {
        Box::new(Swapped(Blocked::<V>::new(MatMul { rows: columns, columns: rows, ..shape }, threads)))
    } else {
        Box::new(Blocked::<V>::new(shape, threads))
    }
}

/// Each task packs blocks of the right operand into its own cache, and streams its rows of the left operand past them.
struct Blocked<V> {
    shape: MatMul,
    panels: Panels<V>,
    block_depth: usize,
    column_blocks: usize,
    row_blocks: usize,
}

impl<V: Vector> Blocked<V> {
    fn new(shape: MatMul, threads: usize) -> Self {
        let MatMul { rows, columns, depth, left_transposed, right_transposed } = shape;
        let panels = Panels::<V>::new(depth, columns);
        // With few rows the time goes into reading the right operand, which is quickest in long pieces of its rows.
        let deepest = match (left_transposed, right_transposed) {
            (_, false) if rows <= 2 * ROW_GROUP => 32,
            (false, _) => (CACHED_ELEMENTS / columns).clamp(384, 3072),
            (true, _) => 256,
        };
        let block_depth = depth.div_ceil(depth.div_ceil(deepest));
        let tasks = tasks_for((rows * columns).saturating_mul(depth + 16) / (2 * V::LANES), threads);
        // Each block of rows packs the right operand again, so it must be worth that.
        let row_blocks =
            |least_rows: usize, column_blocks| tasks.div_ceil(column_blocks).min(rows.div_ceil(least_rows));
        let cached =
            (block_depth * columns).div_ceil(if block_depth <= 64 { CACHED_ELEMENTS / 2 } else { CACHED_ELEMENTS });
        let column_blocks = cached.max(tasks.div_ceil(row_blocks(256, cached))).min(panels.count());
        let least_rows = if column_blocks < threads { ROW_GROUP } else { 256 };
        Self { shape, panels, block_depth, column_blocks, row_blocks: row_blocks(least_rows, column_blocks) }
    }

    fn block_elements(&self) -> usize {
        let widest = self.panels.count().div_ceil(self.column_blocks) * Panels::<V>::WIDTH + V::LANES;
        self.block_depth * widest
    }

    unsafe fn multiply(&self, call: &Call<'_>, left: Ptr, right: Ptr, epilogue: Epilogue) {
        call.parallel_for::<V>(
            self.row_blocks * self.column_blocks,
            #[inline(always)]
            |task, scratch| {
                let groups = share(self.shape.rows.div_ceil(ROW_GROUP), self.row_blocks, task / self.column_blocks);
                let rows = groups.start * ROW_GROUP..self.shape.rows.min(groups.end * ROW_GROUP);
                let panels = share(self.panels.count(), self.column_blocks, task % self.column_blocks);
                // SAFETY: the caller vouches for the operands, and the blocks of the output are apart.
                unsafe { self.block([left, right, scratch], rows, self.panels.columns_of(panels), epilogue) };
            },
        );
    }

    /// The block of the right operand that starts at this depth.
    fn next_block(&self, right: Ptr, start: usize, own: &Range<usize>) -> Prefetcher {
        let MatMul { columns, depth, right_transposed, .. } = self.shape;
        let (mut prefetcher, count) = (Prefetcher::IDLE, self.block_depth.min(depth - start));
        prefetcher.add(match right_transposed {
            true => Region { start: right + own.start * depth + start, rows: own.len(), stride: depth, length: count },
            false => {
                Region { start: right + start * columns + own.start, rows: count, stride: columns, length: own.len() }
            }
        });
        prefetcher
    }

    #[inline(always)]
    unsafe fn block(
        &self,
        [left, right, packed]: [Ptr; 3],
        rows: Range<usize>,
        columns: Range<usize>,
        epilogue: Epilogue,
    ) {
        let shape = self.shape;
        for depth in pieces(0..shape.depth, self.block_depth) {
            let panels = Panels::<V>::new(depth.len(), columns.len());
            let gemm = Gemm {
                left: left + depth.start,
                step: 1,
                runs: &[Run { left: 0, right: 0, length: depth.len() }],
                right: packed,
                panels,
                chosen: 0..panels.count(),
                epilogue: epilogue
                    .at_channel(columns.start)
                    .for_partial_sum(depth.start == 0, depth.end == shape.depth),
            };
            // SAFETY: the ranges lie within the shape, and the scratch has room for a block and a group of rows.
            unsafe {
                if shape.right_transposed {
                    let from = Matrix { start: right + columns.start * shape.depth + depth.start, stride: shape.depth };
                    for index in 0..panels.count() {
                        panels.pack_columns(from, None, depth.len(), 0.., index, packed);
                    }
                } else {
                    let start = right + depth.start * shape.columns + columns.start;
                    panels.pack_rows(
                        Matrix { start, stride: shape.columns },
                        0..depth.len(),
                        0..panels.count(),
                        packed,
                    );
                }
                if !shape.left_transposed {
                    let mut prefetcher = self.next_block(right, depth.end, &columns);
                    prefetcher.pace_over::<V>(rows.len() * panels.elements());
                    gemm.multiply_spaced(
                        rows.clone(),
                        Row { left: shape.depth, output: shape.columns },
                        &mut prefetcher,
                    );
                    continue;
                }
                // Read in place, the elements of a row would all compete for a few sets of the cache.
                let gathered = packed + self.block_elements();
                for group in pieces(rows.clone(), ROW_GROUP) {
                    for (to, from) in depth.clone().enumerate() {
                        simd::copy::<V>(left + from * shape.rows + group.start, gathered + to * ROW_GROUP, group.len());
                    }
                    let epilogue = gemm.epilogue.at(group.start * shape.columns);
                    let mut prefetcher = Prefetcher::IDLE;
                    prefetcher.add_epilogue(
                        &epilogue.at(ROW_GROUP * shape.columns),
                        ROW_GROUP,
                        shape.columns,
                        columns.len(),
                    );
                    prefetcher.pace_over::<V>(ROW_GROUP * panels.elements());
                    let gemm = Gemm { left: gathered, step: ROW_GROUP, epilogue, ..gemm.clone() };
                    // A shallow product is bound by its output, which is written fastest along a few rows.
                    for rows in pieces(0..group.len(), if depth.len() <= 32 { 6 } else { ROW_GROUP }) {
                        gemm.multiply_spaced(rows, Row { left: 1, output: shape.columns }, &mut prefetcher);
                    }
                }
            }
        }
    }
}

impl<V: Vector> Kernel for Blocked<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.block_elements() + self.block_depth * ROW_GROUP }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        // SAFETY: by the caller.
        unsafe { self.multiply(call, call.inputs[0], call.inputs[1], call.epilogue) };
        Ok(())
    }
}

/// The transposed product, so that the smaller operand is the one that is packed.
struct Swapped<V>(Blocked<V>);

impl<V: Vector> Kernel for Swapped<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: self.0.shape.rows * self.0.shape.columns, ..self.0.scratch() }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        // SAFETY: by the caller; the shared scratch holds the transposed product.
        unsafe {
            self.0.multiply(call, call.inputs[1], call.inputs[0], Epilogue::plain(call.shared));
            transpose_all::<V>(call, call.shared, [1, self.0.shape.rows, self.0.shape.columns]);
        }
        Ok(())
    }
}

/// Dot products of a few rows of the left operand with all rows of the stored right one.
struct Dots<V> {
    shape: MatMul,
    vector: PhantomData<V>,
}

/// The rows that [`dots`] takes at once.
pub const DOTS: usize = 4;

/// The products of one row with up to [`DOTS`] others. Further elements mean nothing.
#[inline(always)]
pub unsafe fn dots<V: Vector>(one: Ptr, others: Matrix, count: usize, depth: usize) -> [f32; MAX_LANES] {
    let (mut rows, mut sums, mut totals) = ([Ptr::NULL; DOTS], [[V::zero(); 2]; DOTS], [0.0; MAX_LANES]);
    for i in 0..DOTS {
        rows[i] = others.start + i.min(count - 1) * others.stride;
    }
    let whole = depth - depth % (2 * V::LANES);
    // SAFETY: the caller vouches for the rows.
    unsafe {
        for at in (0..whole).step_by(2 * V::LANES) {
            for j in 0..2 {
                let factor = V::load(one + at + j * V::LANES);
                for i in 0..DOTS {
                    sums[i][j] = V::load(rows[i] + at + j * V::LANES).mul_add(factor, sums[i][j]);
                }
            }
        }
        for piece in pieces(whole..depth, V::LANES) {
            let factor = V::load_up_to(one + piece.start, piece.len());
            for i in 0..DOTS {
                sums[i][0] = V::load_up_to(rows[i] + piece.start, piece.len()).mul_add(factor, sums[i][0]);
            }
        }
    }
    for i in 0..DOTS {
        totals[i] = (sums[i][0] + sums[i][1]).sum();
    }
    totals
}

impl<V: Vector> Kernel for Dots<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let MatMul { rows, columns, depth, .. } = self.shape;
        call.parallel_ranges::<V>(
            columns.div_ceil(DOTS),
            rows * depth,
            #[inline(always)]
            |part, _| {
                for some in pieces(part.start * DOTS..columns.min(part.end * DOTS), DOTS) {
                    for row in 0..rows {
                        let left = call.inputs[0] + row * depth;
                        let right = call.inputs[1] + some.start * depth;
                        // SAFETY: the rows and columns lie within the shape, and the columns are the task's own.
                        unsafe {
                            let dots = V::from_array(dots::<V>(
                                left,
                                Matrix { start: right, stride: depth },
                                some.len(),
                                depth,
                            ));
                            call.epilogue.at_channel(some.start).store(row * columns, dots, some.len());
                        }
                    }
                }
            },
        );
        Ok(())
    }
}
