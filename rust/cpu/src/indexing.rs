//! Looking up rows, its transpose, and ranking.

use std::marker::PhantomData;

use ferrocaffe_engine::ir::Op;
use ferrocaffe_engine::{Result, shape};

use crate::epilogue::Epilogue;
use crate::kernel::{Call, Kernel, Ptr, Scratch, Site};
use crate::simd::{self, Vector};

/// For `Gather` and `Scatter`.
pub fn rows<V: Vector>(site: Site<'_>) -> Box<dyn Kernel> {
    let scatters = site.node.op == Op::Scatter;
    let table = if scatters { site.output(0) } else { site.input(0) };
    let (rows, columns, indices) = (table.shape[0], table.shape[1], site.input(1).count());
    Box::new(Rows::<V> { scatters, rows, columns, indices, vector: PhantomData })
}

struct Rows<V> {
    scatters: bool,
    rows: usize,
    columns: usize,
    indices: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Kernel for Rows<V> {
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let Self { rows, columns, indices, .. } = *self;
        let (input, output) = (call.inputs[0], call.outputs[0]);
        let row_of = |position: usize| {
            // SAFETY: it is called only with positions below `indices`.
            let index = unsafe { (call.inputs[1] + position).read() };
            Some(index as usize).filter(|&row| index > -1.0 && row < rows)
        };
        if self.scatters {
            // Each task looks at all indices, and adds what falls into its own rows, in order.
            call.parallel_ranges::<V>(
                rows,
                columns * indices.div_ceil(rows) / 2,
                #[inline(always)]
                // SAFETY: by the caller; the rows are the task's own.
                |own, _| unsafe {
                    simd::fill::<V>(output + own.start * columns, own.len() * columns, 0.0);
                    let sums = Epilogue::plain(output).for_partial_sum(false, true);
                    for position in 0..indices {
                        if let Some(row) = row_of(position).filter(|row| own.contains(row)) {
                            sums.store_run::<V>(row * columns, Some(input + position * columns), columns);
                        }
                    }
                },
            );
        } else {
            call.parallel_ranges::<V>(
                indices,
                columns,
                #[inline(always)]
                |own, _| {
                    for position in own {
                        let from = row_of(position).map(|row| input + row * columns);
                        // SAFETY: by the caller; the row is checked.
                        unsafe { Epilogue::plain(output).store_run::<V>(position * columns, from, columns) };
                    }
                },
            );
        }
        Ok(())
    }
}

pub fn top_k<V: Vector>(site: Site<'_>, axis: usize) -> Box<dyn Kernel> {
    let (sizes, k) = (shape::around(&site.input(0).shape, axis), site.output(0).shape[axis]);
    Box::new(TopK::<V> { sizes, k, vector: PhantomData })
}

struct TopK<V> {
    sizes: [usize; 3],
    k: usize,
    vector: PhantomData<V>,
}

/// A number that is least for the best element, with its position in the low half.
fn rank_key(value: f32, position: usize) -> u64 {
    let bits = if value.is_nan() { f32::NEG_INFINITY } else { value }.to_bits();
    let magnitude = bits & !(1 << 31);
    let ascending = if bits == magnitude { (1 << 31) + magnitude } else { (1 << 31) - magnitude };
    !(u64::from(ascending) << 32 | position as u64)
}

impl<V: Vector> TopK<V> {
    unsafe fn line(&self, call: &Call<'_>, line: usize, scratch: Ptr) {
        let ([_, size, inner], k) = (self.sizes, self.k);
        let at = |length: usize, position: usize| (line / inner * length + position) * inner + line % inner;
        let first = call.inputs[0] + at(size, 0);
        // SAFETY: the caller vouches for the line and the scratch. Positions come from the keys, not from the input.
        unsafe {
            let keys = std::slice::from_raw_parts_mut(scratch.0.cast::<u64>(), size);
            for (position, key) in keys.iter_mut().enumerate() {
                *key = rank_key((first + position * inner).read(), position);
            }
            keys.select_nth_unstable(k - 1).0.sort_unstable();
            for (rank, &key) in keys[..k].iter().enumerate() {
                let position = !key as u32 as usize;
                (call.outputs[0] + at(k, rank)).write((first + position * inner).read());
                if let Some(&positions) = call.outputs.get(1) {
                    (positions + at(k, rank)).write(position as f32);
                }
            }
        }
    }
}

impl<V: Vector> Kernel for TopK<V> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: 2 * self.sizes[1] }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let [outer, size, inner] = self.sizes;
        call.parallel_ranges::<V>(outer * inner, 30 + 5 * size, |lines, scratch| {
            // SAFETY: by the caller; the lines are the task's own.
            lines.for_each(|line| unsafe { self.line(call, line, scratch) });
        });
        Ok(())
    }
}
