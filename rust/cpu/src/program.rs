//! Compiles a plan to kernels, and runs them in order.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Instant;

use ferrocaffe_engine::ir::{Node, Op};
use ferrocaffe_engine::memory::{HostBuffer, Lineage};
use ferrocaffe_engine::plan::{Location, MAX_CHAIN, Plan, Stage};
use ferrocaffe_engine::{Bindings, BufferHandle, Program, Result, Session, error};
use parking_lot::Mutex;

use crate::depth_first::Chain;
use crate::float_mode::{Denormals, FloatMode};
use crate::kernel::{Kernel, Ptr, Site};
use crate::simd::{self, Extension, InstructionSet, Vector};
use crate::step::{RunContext, Step};
use crate::threads::Pool;
use crate::{conv, copy, formula, gemm, indexing, lrn, mixed, pooling, sampling, softmax};

pub struct CpuSession {
    instructions: InstructionSet,
    extension: Extension,
    pool: Arc<Pool>,
    /// One scratch serves all programs of a net.
    scratch: Arc<Mutex<Option<HostBuffer>>>,
}

impl CpuSession {
    /// The processor must have the instruction set and the extension.
    pub fn new(instructions: InstructionSet, extension: Extension, pool: Arc<Pool>) -> Self {
        Self { instructions, extension, pool, scratch: Arc::default() }
    }
}

// SAFETY: the program holds the plan that it was made from.
unsafe impl Session for CpuSession {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        let compile = match self.instructions {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => compile::<simd::Avx512>,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => compile::<simd::Avx2>,
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => compile::<simd::Neon>,
            _ => compile::<simd::Portable>,
        };
        let (threads, instructions, extension) = (self.pool.threads(), self.instructions, self.extension);
        let step = |planned: &ferrocaffe_engine::plan::Step| {
            let site = Site { plan: &plan, node: &planned.node, threads, instructions, extension };
            Step::new(site, compile(site)?)
        };
        let steps: Vec<Step> = plan.steps.iter().map(step).collect::<Result<_>>()?;
        let chain = |range: &Range<usize>| {
            let scratch =
                steps[range.clone()].iter().try_fold(0, |most, step| Some(step.scratch_in_chain()?.max(most)));
            Chain::new(&plan, range.clone(), scratch?)
        };
        let chains: Vec<Chain> = plan.chains.iter().filter_map(chain).collect();
        let of_steps = steps.iter().map(|step| step.scratch_elements(threads));
        let scratch_elements = of_steps.chain(chains.iter().map(|chain| chain.per_thread * threads)).max().unwrap_or(0);
        let (pool, scratch) = (self.pool.clone(), self.scratch.clone());
        Ok(Box::new(CpuProgram { plan, steps, chains, pool, scratch, scratch_elements }))
    }
}

/// The kernel of a step, or `None` for an operation that is left to the reference loops.
fn compile<V: Vector>(site: Site<'_>) -> Result<Option<Box<dyn Kernel>>> {
    Ok(Some(match &site.node.op {
        Op::Map(formula) if let Some(kernel) = mixed::affine::<V>(site, formula) => kernel,
        Op::Map(formula) => formula::map::<V>(site, formula)?,
        Op::Reduce { reduction, formula, domain } => formula::reduce::<V>(site, *reduction, formula, domain)?,
        _ if site.node.values().any(|value| site.plan.tensor(value).dtype.is_narrow()) => {
            return Ok(mixed::compile::<V>(site));
        }
        Op::Random { stream } => formula::random::<V>(site, *stream),
        Op::CheckIndices(range) => formula::check_indices(site, range),
        Op::MatMul(shape) => gemm::matmul::<V>(*shape, site.threads),
        Op::Convolve(_) | Op::ConvolveInputGradient(_) | Op::ConvolveFilterGradient(_) => {
            return Ok(conv::compile::<V>(site));
        }
        Op::Pool(geometry) => pooling::forward::<V>(site, *geometry),
        Op::PoolGradient(geometry) => pooling::gradient::<V>(site, *geometry)?,
        Op::Lrn(parameters) | Op::LrnGradient(parameters) => lrn::compile::<V>(site, *parameters),
        Op::Softmax { axis } => softmax::compile::<V>(site, *axis),
        Op::Copy { offsets } => copy::window::<V>(site, offsets),
        Op::Concat { axis } => copy::concat::<V>(site, *axis),
        Op::Unfold(geometry) | Op::Fold(geometry) => conv::rearrange::<V>(site, geometry),
        Op::Gather | Op::Scatter => indexing::rows::<V>(site),
        Op::Permute { order } => copy::permute::<V>(site, order),
        Op::Resample(resampling) => sampling::resample::<V>(site, *resampling)?,
        Op::Pick | Op::Place { .. } => sampling::positions::<V>(site),
        Op::PoolRegions(regions) => sampling::pool_regions::<V>(site, *regions),
        Op::TopK { axis } => indexing::top_k::<V>(site, *axis),
        Op::MatchBoxes(_) | Op::MarkGreatest | Op::SuppressBoxes(_) => return Ok(None),
        Op::Reshape
        | Op::Slice { .. }
        | Op::Join
        | Op::Fusion(_)
        | Op::Moments
        | Op::LrnPool(..)
        | Op::LrnPoolGradient(..)
        | Op::ConvolvePlanes(_)
        | Op::Repack(_)
        | Op::RepackGradient(_) => return Ok(None),
    }))
}

struct CpuProgram {
    plan: Arc<Plan>,
    steps: Vec<Step>,
    chains: Vec<Chain>,
    pool: Arc<Pool>,
    scratch: Arc<Mutex<Option<HostBuffer>>>,
    scratch_elements: usize,
}

// SAFETY: kernels keep within their tensors and check indices, and the pool has finished when a step returns.
unsafe impl Program for CpuProgram {
    fn note_lineages(&mut self, lineages: &[Lineage]) {
        for (step, planned) in self.steps.iter_mut().zip(&self.plan.steps) {
            step.note_lineages(&planned.node, lineages);
        }
    }

    unsafe fn run(&mut self, stage: Stage, bindings: &Bindings) -> Result<f32> {
        let mut scratch = self.scratch.lock();
        scratch.take_if(|buffer| buffer.capacity() < self.scratch_elements);
        let scratch = match &mut *scratch {
            Some(buffer) => Ptr(buffer.as_ptr()),
            none => Ptr(none.insert(HostBuffer::new(self.scratch_elements)?).as_ptr()),
        };
        let mut loss = 0.0_f32;
        let loss_buffer = BufferHandle::from_host(&raw mut loss);
        let address = |value| bindings.locate(&self.plan, value, loss_buffer).address();
        let context = RunContext { plan: &self.plan, address: &address, scratch, pool: &self.pool };
        for index in self.plan.stage(stage) {
            let node = &self.plan.steps[index].node;
            let is_on_demand = |&value: &usize| matches!(self.plan.values[value].location, Location::OnDemand(_));
            if stage == Stage::Setup && node.outputs.iter().any(is_on_demand) {
                continue;
            }
            if let Some(chain) = self.chains.iter().find(|chain| chain.steps.contains(&index)) {
                if index + 1 == chain.steps.end {
                    // SAFETY: as below.
                    guarded(&self.plan, chain.steps.clone(), || unsafe { run_chain(chain, &mut self.steps, context) })?;
                }
                continue;
            }
            let (earlier, rest) = self.steps.split_at_mut(index);
            // SAFETY: the caller vouches for the bindings, and `loss` outlives the loop. The scratch is as large as any
            // step asked for, and locked.
            guarded(&self.plan, index..index + 1, || unsafe { rest[0].run(node, earlier, context) })?;
        }
        Ok(loss)
    }
}

/// # Safety
/// As for [`Step::run`], with scratch for the chain too.
unsafe fn run_chain(chain: &Chain, steps: &mut [Step], context: RunContext<'_>) -> Result<()> {
    let mut prepared: [_; MAX_CHAIN] = Default::default();
    for (prepared, index) in prepared.iter_mut().zip(chain.steps.clone()) {
        let (earlier, rest) = steps.split_at_mut(index);
        // SAFETY: by the caller.
        *prepared = Some(unsafe { rest[0].prepare(&context.plan.steps[index].node, earlier, context)? });
    }
    let member = |at: usize| {
        let member = prepared[at]
            .as_ref()
            .and_then(|(epilogue, packed)| steps[chain.steps.start + at].member(*epilogue, packed.as_deref()));
        member.ok_or_else(|| error!(Internal, "a step of a chain cannot run by rows"))
    };
    let mut members = [member(0)?; MAX_CHAIN];
    (1..chain.steps.len()).try_for_each(|at| member(at).map(|member| members[at] = member))?;
    // SAFETY: by the caller; the packed filters are held until it ends.
    unsafe { chain.run(&members, context.scratch, context.pool) };
    Ok(())
}

/// Runs a step or a chain in its floating-point mode, turns a panic into an error, and logs the time on request.
fn guarded(plan: &Plan, steps: Range<usize>, run: impl FnOnce() -> Result<()>) -> Result<()> {
    let (index, node) = (steps.end - 1, &plan.steps[steps.end - 1].node);
    let is_product = |node: &Node| node.op.convolution().is_some() || matches!(node.op, Op::MatMul(_));
    let has_product = plan.steps[steps].iter().any(|step| is_product(&step.node));
    let start = log::log_enabled!(log::Level::Trace).then(Instant::now);
    let mode = FloatMode::new(if has_product { Denormals::Flush } else { Denormals::Keep });
    let outcome = panic::catch_unwind(AssertUnwindSafe(run));
    drop(mode);
    if let Some(elapsed) = start.map(|start| start.elapsed()) {
        log::trace!("step {index} {} {} {} ns", node.layer, node.summary(), elapsed.as_nanos());
    }
    outcome.unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Err(error!(Internal, "layer '{}': {} failed: {}", node.layer, node.op.name(), text.unwrap_or("a panic")))
    })
}
