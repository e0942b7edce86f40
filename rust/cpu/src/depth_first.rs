//! Depth-first execution: runs a chain of steps a strip of rows at a time. The images between them are never
//! materialised: each thread has a few rows of each in its scratch, which stays in its cache.

use std::ops::Range;

use ferrocaffe_engine::ir::{Axis, Node, Op};
use ferrocaffe_engine::plan::{DepthFirst, MAX_CHAIN, Plan, PlanData};

use crate::conv;
use crate::epilogue::Epilogue;
use crate::kernel::{Call, LINE, Ptr, RowKernel, pieces};
use crate::threads::{Pool, share};

/// A thread's share of an image, up to which the next step still finds it in the cache.
const CACHED_BYTES: usize = 512 << 10;

/// The elements in all of a thread's strips: the target, and the limit beyond which a chain gains nothing.
const STRIPS: usize = 96 << 10;
const MAX_STRIPS: usize = 2 * STRIPS;

/// A filter must stay in the cache beside them.
const MAX_FILTER: usize = 32 << 10;

/// A thread gets several tasks only if each has so many rows, since rows between tasks are computed twice.
const AMPLE_ROWS: usize = 64;
const MAX_TASKS_PER_THREAD: usize = 4;

pub fn depth_first(threads: usize) -> DepthFirst {
    let admits = |plan: &PlanData, node: &Node| match &node.op {
        _ if node.values().any(|value| plan.tensor(value).dtype.is_narrow()) => false,
        Op::Convolve(geometry) => {
            let filter = &plan.values[node.inputs[1]];
            filter.stable && filter.tensor.count() <= MAX_FILTER && conv::goes_by_rows(geometry)
        }
        Op::Pool(_) => node.inputs.len() == 1,
        _ => false,
    };
    DepthFirst { least_bytes: threads * CACHED_BYTES, admits }
}

/// A step, with the addresses of one run.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub kernel: &'a dyn RowKernel,
    pub inputs: [Ptr; 2],
    pub epilogue: Epilogue,
}

struct StepShape {
    rows: Axis,
    /// The elements in a row of its output.
    row: usize,
    /// Where its strip is in a thread's scratch.
    start: usize,
}

impl StepShape {
    fn reach(&self) -> usize {
        (self.rows.kernel - 1) * self.rows.dilation + 1
    }

    /// The rows of the input under some rows of the output.
    fn source(&self, rows: &Range<usize>) -> Range<usize> {
        let clip = |padded: usize| padded.saturating_sub(self.rows.pad).min(self.rows.input);
        clip(rows.start * self.rows.stride)..clip((rows.end - 1) * self.rows.stride + self.reach())
    }
}

pub struct Chain {
    pub steps: Range<usize>,
    shapes: Vec<StepShape>,
    batch: usize,
    /// The rows of the last output that are made at once.
    strip: usize,
    /// A thread's scratch has the strips, and from here on what the kernels ask for.
    strips: usize,
    pub per_thread: usize,
}

impl Chain {
    /// `None` if even the thinnest strips would outgrow the cache.
    pub fn new(plan: &Plan, steps: Range<usize>, kernel_scratch: usize) -> Option<Self> {
        let shape_of = |index: usize| {
            let node = &plan.steps[index].node;
            let rows = if let Op::Pool(pooling) = node.op { pooling.rows } else { node.op.convolution()?.axes[0] };
            let shape = &plan.tensor(node.outputs[0]).shape;
            Some(StepShape { rows, row: shape[1] * shape[3], start: 0 })
        };
        let mut shapes: Vec<StepShape> = steps.clone().map(shape_of).collect::<Option<_>>()?;
        let height = shapes.last()?.rows.output;
        let mut lay_out = |strip: usize| {
            let (mut rows, mut end) = (strip, 0_usize);
            for at in (1..shapes.len()).rev() {
                rows = ((rows - 1) * shapes[at].rows.stride + shapes[at].reach()).min(shapes[at].rows.input);
                shapes[at - 1].start = end;
                end += (rows * shapes[at - 1].row).next_multiple_of(LINE);
            }
            end
        };
        let strip = (2..=height).take_while(|&strip| lay_out(strip) <= STRIPS).last().unwrap_or(1);
        let strips = lay_out(strip);
        let batch = plan.tensor(plan.steps[steps.start].node.outputs[0]).shape[0];
        (strips <= MAX_STRIPS).then_some(Self {
            steps,
            shapes,
            batch,
            strip,
            strips,
            per_thread: strips + kernel_scratch,
        })
    }

    /// # Safety
    /// The members must be those of its steps, and the scratch have `per_thread` elements for each thread.
    pub unsafe fn run(&self, members: &[Member<'_>], scratch: Ptr, pool: &Pool) {
        let height = self.shapes[self.shapes.len() - 1].rows.output;
        let (rows, threads) = (self.batch * height, pool.threads());
        let tasks = ((rows / AMPLE_ROWS / threads).clamp(1, MAX_TASKS_PER_THREAD) * threads).min(rows);
        pool.run(tasks, &|task, worker| {
            let own = share(rows, tasks, task);
            for image in own.start / height..own.end.div_ceil(height) {
                let within = own.start.saturating_sub(image * height)..height.min(own.end - image * height);
                let mut walk = Walk {
                    chain: self,
                    members,
                    pool,
                    image,
                    scratch: scratch + worker * self.per_thread,
                    held: Default::default(),
                };
                let strip = within.len().div_ceil(within.len().div_ceil(self.strip));
                for rows in pieces(within, strip) {
                    // SAFETY: by the caller; these rows of the last output are the task's own.
                    unsafe { walk.compute(self.shapes.len() - 1, rows) };
                }
            }
        });
    }
}

/// One thread's progress down one image.
struct Walk<'a> {
    chain: &'a Chain,
    members: &'a [Member<'a>],
    pool: &'a Pool,
    image: usize,
    scratch: Ptr,
    /// The rows that each step's strip has.
    held: [Range<usize>; MAX_CHAIN],
}

impl Walk<'_> {
    /// Where a step's output would start, if its strip were a part of it.
    fn origin(&self, at: usize) -> Ptr {
        let StepShape { rows, row, start } = self.chain.shapes[at];
        self.scratch + start.wrapping_sub((self.image * rows.output + self.held[at].start) * row)
    }

    /// Moves a step's strip down to these rows. Those that it has already are kept.
    unsafe fn advance(&mut self, at: usize, rows: Range<usize>) {
        let (StepShape { row, start, .. }, held) = (&self.chain.shapes[at], &self.held[at]);
        let (strip, kept) = (self.scratch + *start, rows.start..held.end.max(rows.start));
        if !kept.is_empty() {
            // SAFETY: strips only move down, so the kept rows lie within this one.
            unsafe { strip.0.copy_from((strip + (kept.start - held.start) * row).0, kept.len() * row) };
        }
        self.held[at] = rows.clone();
        if kept.end < rows.end {
            // SAFETY: by the caller; the strip has room for the rows under a strip of the last output.
            unsafe { self.compute(at, kept.end..rows.end) };
        }
    }

    unsafe fn compute(&mut self, at: usize, rows: Range<usize>) {
        let (chain, Member { kernel, mut inputs, mut epilogue }) = (self.chain, self.members[at]);
        if at > 0 {
            // SAFETY: by the caller.
            unsafe { self.advance(at - 1, chain.shapes[at].source(&rows)) };
            inputs[0] = self.origin(at - 1);
        }
        if at + 1 < chain.shapes.len() {
            epilogue.output = self.origin(at);
        }
        let top = self.image * chain.shapes[at].rows.output;
        let call = Call {
            inputs: &inputs,
            outputs: &[epilogue.output],
            epilogue,
            factors: None,
            shared: Ptr::NULL,
            per_thread: Ptr::NULL,
            per_thread_stride: 0,
            pool: self.pool,
        };
        // SAFETY: by the caller; the strips have the rows that are read and written.
        unsafe { kernel.run_rows(&call, top + rows.start..top + rows.end, self.scratch + chain.strips) };
    }
}
