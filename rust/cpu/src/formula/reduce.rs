//! Sums and maxima of a formula.
//!
//! Blocks with the same outputs are folded element by element: a few in f32, and those short sums in f64. Only at the
//! end is the block itself folded, along its rows, its columns or both.

use std::marker::PhantomData;
use std::ops::Range;

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::{Formula, Reduction};

use super::arithmetic::{Operation, chain};
use super::blocks::Cursor;
use super::code::{Code, REGISTER};
use super::interpreter::Interpreter;
use crate::epilogue::Epilogue;
use crate::kernel::{Call, Kernel, Ptr, Scratch, Site, pieces, tasks_for};
use crate::simd::{self, Vector};
use crate::threads::share;

/// The blocks that are summed in f32.
const SHORT_SUM: usize = 16;

pub fn reduce<V: Vector>(
    site: Site<'_>,
    reduction: Reduction,
    formula: &Formula,
    domain: &[usize],
) -> Result<Box<dyn Kernel>> {
    let mut code = Code::new::<V>(site, formula, domain)?;
    let folded = code.blocks.group_by_output();
    let groups = code.blocks.count() / folded;
    let tasks = tasks_for(code.blocks.count() * code.block_cycles(), site.threads);
    let (results, outputs) = (formula.results.clone(), site.output(0).count());
    Ok(Box::new(Reduce::<V> {
        code,
        reduction,
        results,
        outputs,
        groups,
        folded,
        splits: tasks.div_ceil(groups).min(folded),
        vector: PhantomData,
    }))
}

struct Reduce<V> {
    code: Code,
    reduction: Reduction,
    results: Vec<usize>,
    /// The elements of each output.
    outputs: usize,
    /// There are `folded` blocks in each group, which have the same outputs.
    groups: usize,
    folded: usize,
    /// How many tasks share a group. Each has its own copy of the outputs in the shared scratch.
    splits: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Reduce<V> {
    /// Folds values into as many totals.
    unsafe fn fold(&self, totals: Ptr, values: Ptr, count: usize) {
        let operation = if self.reduction == Reduction::Sum { Operation::Add } else { Operation::Max };
        // SAFETY: by the caller.
        unsafe { chain::<V>(totals, &[(operation, 0)], &[values], totals, count) };
    }

    #[inline(always)]
    fn start(&self) -> f32 {
        if self.reduction == Reduction::Sum { 0.0 } else { f32::NEG_INFINITY }
    }

    #[inline(always)]
    fn combine(&self, total: f64, value: f64) -> f64 {
        match self.reduction {
            Reduction::Sum => total + value,
            Reduction::Max if value > total => value,
            Reduction::Max => total,
        }
    }

    /// Folds some blocks of one group into a copy of the output.
    #[inline(always)]
    unsafe fn fold_blocks(
        &self,
        interpreter: &mut Interpreter<'_, V>,
        blocks: Range<usize>,
        scratch: Ptr,
        output: Ptr,
    ) {
        let count = self.code.blocks.size[0] * self.code.blocks.size[1];
        let mut cursor = Cursor::new(&self.code.blocks, blocks.start);
        let (output, size) = (output + cursor.output_offset(), cursor.size());
        let (results, short) = (0..self.results.len(), |result: usize| scratch + 3 * result * REGISTER);
        // SAFETY: the caller vouches for the blocks, and for three registers of scratch for each result, aligned to a
        // line. Only one slice of totals lives at a time.
        unsafe {
            let totals = |result| std::slice::from_raw_parts_mut((short(result) + REGISTER).0.cast::<f64>(), count);
            results.clone().for_each(|result| totals(result).fill(self.start().into()));
            for some in pieces(blocks, SHORT_SUM) {
                for result in results.clone() {
                    simd::fill::<V>(short(result), count, self.start());
                }
                for _ in some {
                    let (places, [rows, columns]) = (interpreter.terms(&cursor), cursor.size());
                    for (result, &term) in self.results.iter().enumerate() {
                        self.fold(short(result), places[term], rows * columns);
                    }
                    cursor.advance();
                }
                for result in results.clone() {
                    for (total, &value) in
                        totals(result).iter_mut().zip(std::slice::from_raw_parts(short(result).0, count))
                    {
                        *total = self.combine(*total, value.into());
                    }
                }
            }
            for result in results {
                self.fold_block(totals(result), size, output + result * self.splits * self.outputs);
            }
        }
    }

    /// Folds a block of totals along the axes where the output does not move.
    #[inline(always)]
    unsafe fn fold_block(&self, totals: &mut [f64], size: [usize; 2], output: Ptr) {
        let [mut rows, width] = self.code.blocks.size;
        let [row_stride, column_stride] = self.code.blocks.strides[self.code.blocks.strides.len() - 1];
        if row_stride == 0 {
            self.fold_rows(totals, width);
            rows = 1;
        }
        for (row, totals) in totals.chunks_exact_mut(width).take(rows.min(size[0])).enumerate() {
            if column_stride == 0 {
                self.fold_rows(totals, 1);
            }
            for (column, &total) in totals[..if column_stride == 0 { 1 } else { size[1] }].iter().enumerate() {
                // SAFETY: the caller vouches for the outputs of a block of this size.
                unsafe { (output + row * row_stride + column * column_stride).write(total as f32) };
            }
        }
    }

    /// Folds all rows into the first, by halves.
    #[inline(always)]
    fn fold_rows(&self, totals: &mut [f64], width: usize) {
        let mut rows = totals.len() / width;
        while rows > 1 {
            let (kept, rest) = totals[..rows * width].split_at_mut(rows.div_ceil(2) * width);
            for (total, &mut value) in kept.iter_mut().zip(rest) {
                *total = self.combine(*total, value);
            }
            rows = rows.div_ceil(2);
        }
    }
}

impl<V: Vector> Kernel for Reduce<V> {
    fn scratch(&self) -> Scratch {
        let results = self.results.len();
        Scratch {
            shared: results * self.splits * self.outputs,
            per_thread: self.code.scratch() + 3 * results * REGISTER,
        }
    }

    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()> {
        call.parallel_ranges::<V>(
            self.splits * self.groups,
            self.folded.div_ceil(self.splits) * self.code.block_cycles(),
            #[inline(always)]
            |part, scratch| {
                let mut interpreter = Interpreter::new(&self.code, call, scratch);
                for index in part {
                    let (split, first) = (index / self.groups, index % self.groups * self.folded);
                    let own = share(self.folded, self.splits, split);
                    let blocks = first + own.start..first + own.end;
                    let output = call.shared + split * self.outputs;
                    // SAFETY: by the caller; no other task has this kind and split.
                    unsafe { self.fold_blocks(&mut interpreter, blocks, scratch + self.code.scratch(), output) };
                }
            },
        );

        call.parallel_ranges::<V>(
            self.outputs,
            1 + self.splits / 4,
            #[inline(always)]
            // SAFETY: all copies of the output are complete, and the part is the task's own.
            |part, _| unsafe {
                for (result, &output) in call.outputs.iter().enumerate() {
                    let total = call.shared + result * self.splits * self.outputs + part.start;
                    for values in (1..self.splits).map(|split| total + split * self.outputs) {
                        self.fold(total, values, part.len());
                    }
                    let epilogue = if result == 0 { call.epilogue } else { Epilogue::plain(output) };
                    epilogue.store_run::<V>(part.start, Some(total), part.len());
                }
            },
        );
        Ok(())
    }
}
