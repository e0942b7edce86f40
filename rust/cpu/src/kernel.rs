//! What a compiled step is, and what it is given when it runs.

use std::hash::Hash;
use std::ops::{Add, Range};

use ferrocaffe_engine::ir::{Node, Tensor};
use ferrocaffe_engine::memory::Fingerprint;
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Address, Result};

use crate::epilogue::Epilogue;
use crate::folded::Factored;
use crate::platform;
use crate::simd::{Extension, InstructionSet, Vector};
use crate::threads::{Pool, share};

/// The elements in a cache line.
pub const LINE: usize = 16;

/// The least work, in processor cycles, that is worth handing to another thread.
const TASK_CYCLES: usize = 8_000;

/// With a few tasks for each thread, one that falls behind can be helped.
const TASKS_PER_THREAD: usize = 4;

/// A pointer to f32 elements. Tasks share it, and each writes only elements that are its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ptr(pub *mut f32);

// SAFETY: it is only an address; every access is unsafe.
unsafe impl Send for Ptr {}
// SAFETY: as above.
unsafe impl Sync for Ptr {}

impl Ptr {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn at(address: Address) -> Self {
        Self(address as *mut f32)
    }

    #[inline(always)]
    pub fn add_bytes(self, bytes: usize) -> Self {
        Self(self.0.wrapping_byte_add(bytes))
    }

    /// # Safety
    /// The element must exist.
    #[inline(always)]
    pub unsafe fn read(self) -> f32 {
        // SAFETY: by the caller.
        unsafe { self.0.read() }
    }

    /// # Safety
    /// The element must exist, and be the task's own.
    #[inline(always)]
    pub unsafe fn write(self, value: f32) {
        // SAFETY: by the caller.
        unsafe { self.0.write(value) }
    }

    /// Prefetches the cache line into L2. Any address will do.
    #[inline(always)]
    pub fn prefetch(self) {
        platform::prefetch_l2(self.0);
    }

    /// As [`Ptr::prefetch`], into L1, and so many elements further on.
    #[inline(always)]
    pub fn prefetch_l1<const AHEAD: usize>(self) {
        platform::prefetch_l1::<AHEAD>(self.0);
    }

    /// Also takes the line from any other core that has it, for which a store would have to wait.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn prefetch_for_write(self) {
        platform::prefetch_for_write(self.0);
    }

    /// Prefetches the cache lines of so many elements.
    #[inline(always)]
    pub fn prefetch_run(self, count: usize) {
        (0..count).step_by(LINE).for_each(|at| (self + at).prefetch());
    }
}

impl Add<usize> for Ptr {
    type Output = Self;

    #[inline(always)]
    fn add(self, elements: usize) -> Self {
        Self(self.0.wrapping_add(elements))
    }
}

/// `range` in pieces of `size`, of which the last may be shorter.
#[inline(always)]
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let Range { mut start, end } = range;
    std::iter::from_fn(move || {
        let piece = start..end.min(start + size);
        start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

/// The number of tasks for work of about so many cycles.
pub fn tasks_for(cycles: usize, threads: usize) -> usize {
    match (cycles / TASK_CYCLES).min(threads * TASKS_PER_THREAD) {
        _ if threads == 1 => 1,
        tasks if tasks > threads => tasks / threads * threads,
        tasks => tasks.max(1),
    }
}

/// A step that is being compiled.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub plan: &'a Plan,
    pub node: &'a Node,
    pub threads: usize,
    pub instructions: InstructionSet,
    pub extension: Extension,
}

impl<'a> Site<'a> {
    pub fn input(&self, index: usize) -> &'a Tensor {
        self.plan.tensor(self.node.inputs[index])
    }

    pub fn output(&self, index: usize) -> &'a Tensor {
        self.plan.tensor(self.node.outputs[index])
    }

    /// Whether a convolution's filter is stored, but for per-channel factors that were folded into it.
    pub fn has_stored_filter(&self) -> bool {
        Factored::of(self.plan, self.node).is_some()
    }

    pub fn is_stable(&self, input: usize) -> bool {
        self.plan.values[self.node.inputs[input]].stable
    }
}

/// The working memory of a kernel, in elements. It holds anything when the kernel starts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scratch {
    pub shared: usize,
    pub per_thread: usize,
}

/// The form in which a kernel reads its filter.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Packing {
    /// With the operation, its groups, the filter's shape and the instruction set, it must determine every element.
    form: Fingerprint,
    pub elements: usize,
}

impl Packing {
    pub fn new(form: impl Hash, elements: usize) -> Self {
        Self { form: Fingerprint::of(form), elements }
    }
}

/// A step, ready to run.
pub trait Kernel: Send {
    fn scratch(&self) -> Scratch {
        Scratch::default()
    }

    /// If there is one, [`Kernel::run`] gets what [`Kernel::pack`] has made in place of its second input.
    fn packing(&self) -> Option<Packing> {
        None
    }

    /// Whether it applies [`Call::factors`], and so needs no folded filter. The site must have a stored filter.
    fn takes_factors(&self) -> bool {
        false
    }

    /// The same kernel as a step of a chain, if it can be one.
    fn by_rows(&self) -> Option<&dyn RowKernel> {
        None
    }

    /// # Safety
    /// As for [`Kernel::run`], with the filter itself as the second input, and room for the packing at `to`.
    unsafe fn pack(&self, _call: &Call<'_>, _to: Ptr) {}

    /// # Safety
    /// The call must hold the tensors of the site that the kernel was made for, and the scratch that it asked for.
    unsafe fn run(&mut self, call: &Call<'_>) -> Result<()>;
}

/// A kernel that can run depth-first: an output row, counted across the batch, needs only the rows in its window.
pub trait RowKernel: Sync {
    /// Computes some rows on the calling thread.
    ///
    /// # Safety
    /// As for [`Kernel::run`], but of the first input and of the output only those rows need exist. The scratch is one
    /// thread's.
    unsafe fn run_rows(&self, call: &Call<'_>, rows: Range<usize>, scratch: Ptr);
}

/// The memory and the threads of one run of a kernel.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub inputs: &'a [Ptr],
    pub outputs: &'a [Ptr],
    /// The first output, with the epilogue.
    pub epilogue: Epilogue,
    /// For a kernel that takes them: a number for each output channel, by which its filter is to be multiplied.
    pub factors: Option<Ptr>,
    pub shared: Ptr,
    /// The first thread's scratch.
    pub per_thread: Ptr,
    pub per_thread_stride: usize,
    pub pool: &'a Pool,
}

impl Call<'_> {
    /// Calls `work` with the index of each task, and scratch that is its own while it runs.
    /// `work` must be `#[inline(always)]`, so that it is compiled for the instruction set.
    #[inline(always)]
    pub fn parallel_for<V: Vector>(&self, tasks: usize, work: impl Fn(usize, Ptr) + Sync) {
        let Self { per_thread, per_thread_stride, .. } = *self;
        self.pool.run(tasks, &|task, worker| {
            V::enter(
                #[inline(always)]
                || work(task, per_thread + worker * per_thread_stride),
            )
        });
    }

    /// As [`Call::parallel_for`], for parts of `0..count`. For work whose result does not depend on how it is cut.
    #[inline(always)]
    pub fn parallel_ranges<V: Vector>(
        &self,
        count: usize,
        cycles_each: usize,
        work: impl Fn(Range<usize>, Ptr) + Sync,
    ) {
        let tasks = tasks_for(count.saturating_mul(cycles_each), self.pool.threads()).min(count);
        self.parallel_for::<V>(
            tasks,
            #[inline(always)]
            |task, scratch| work(share(count, tasks, task), scratch),
        );
    }
}
