//! Compiles a plan to kernels, and runs them in order.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Instant;

use ferrocaffe_engine::ir::{Node, Op};
use ferrocaffe_engine::memory::HostBuffer;
use ferrocaffe_engine::plan::{Plan, Stage};
use ferrocaffe_engine::{Address, Bindings, Program, Result, Session, error, reference};
use parking_lot::Mutex;

use crate::float_mode::FlushDenormals;
use crate::kernel::{Call, Kernel, LINE, Ptr, Site};
use crate::simd::{self, InstructionSet, Vector};
use crate::sink::Sink;
use crate::threads::Pool;
use crate::{convolution, copy, formula, indexing, lrn, pooling, product, softmax};

pub struct CpuSession {
    instructions: InstructionSet,
    pool: Arc<Pool>,
    /// One scratch serves all programs of a net.
    scratch: Arc<Mutex<Option<HostBuffer>>>,
}

impl CpuSession {
    /// The processor must have the instruction set.
    pub fn new(instructions: InstructionSet, pool: Arc<Pool>) -> Self {
        Self { instructions, pool, scratch: Arc::default() }
    }
}

impl Session for CpuSession {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        let compile = match self.instructions {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => compile::<simd::Avx512>,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => compile::<simd::Avx2>,
            _ => compile::<simd::Portable>,
        };
        let threads = self.pool.threads();
        let mut steps = Vec::with_capacity(plan.steps.len());
        let mut scratch_elements = 0;
        for node in plan.steps.iter().map(|step| &step.node) {
            let kernel = compile(Site { plan: &plan, node, threads })?;
            let scratch = kernel.as_ref().map(|kernel| kernel.scratch()).unwrap_or_default();
            let [shared, per_thread] = [scratch.shared, scratch.per_thread].map(|size| size.next_multiple_of(LINE));
            scratch_elements = scratch_elements.max(per_thread.saturating_mul(threads).saturating_add(shared));
            let operands = vec![Ptr::NULL; node.inputs.len() + node.outputs.len()];
            steps.push(Step { kernel, operands, shared, per_thread });
        }
        let (pool, scratch) = (self.pool.clone(), self.scratch.clone());
        Ok(Box::new(CpuProgram { plan, steps, pool, scratch, scratch_elements, generation: 0 }))
    }
}

/// The kernel of a step, or `None` for an operation that is left to the reference loops.
fn compile<V: Vector>(site: Site<'_>) -> Result<Option<Box<dyn Kernel>>> {
    Ok(Some(match &site.node.op {
        Op::Map(formula) => formula::map::<V>(site, formula)?,
        Op::Reduce { reduction, formula, domain } => formula::reduce::<V>(site, *reduction, formula, domain)?,
        Op::Random { stream } => formula::random::<V>(site, *stream),
        Op::CheckIndices(range) => formula::check_indices(site, range),
        Op::MatMul(shape) => product::matmul::<V>(*shape, site.threads),
        Op::Convolve(_) | Op::ConvolveInputGradient(_) | Op::ConvolveFilterGradient(_) => {
            return Ok(convolution::compile::<V>(site));
        }
        Op::Pool(geometry) => pooling::forward::<V>(site, *geometry),
        Op::PoolGradient(geometry) => pooling::gradient::<V>(site, *geometry)?,
        Op::Lrn(parameters) | Op::LrnGradient(parameters) => lrn::compile::<V>(site, *parameters),
        Op::Softmax { axis } => softmax::compile::<V>(site, *axis),
        Op::Copy { offsets } => copy::window::<V>(site, offsets),
        Op::Concat { axis } => copy::concat::<V>(site, *axis),
        Op::Unfold(geometry) | Op::Fold(geometry) => convolution::rearrange::<V>(site, geometry),
        Op::Gather | Op::Scatter => indexing::rows::<V>(site),
        Op::TopK { axis } => indexing::top_k::<V>(site, *axis),
        Op::Reshape | Op::Repack(_) | Op::RepackGradient(_) => return Ok(None),
    }))
}

struct Step {
    kernel: Option<Box<dyn Kernel>>,
    /// Room for the addresses of the inputs and the outputs.
    operands: Vec<Ptr>,
    shared: usize,
    per_thread: usize,
}

struct CpuProgram {
    plan: Arc<Plan>,
    steps: Vec<Step>,
    pool: Arc<Pool>,
    scratch: Arc<Mutex<Option<HostBuffer>>>,
    scratch_elements: usize,
    generation: u64,
}

impl Program for CpuProgram {
    unsafe fn run(&mut self, stage: Stage, bindings: &Bindings) -> Result<f32> {
        self.generation += u64::from(stage == Stage::Setup);
        let mut scratch = self.scratch.lock();
        scratch.take_if(|buffer| buffer.capacity() < self.scratch_elements);
        let scratch = match &mut *scratch {
            Some(buffer) => Ptr(buffer.as_ptr()),
            none => Ptr(none.insert(HostBuffer::new(self.scratch_elements)?).as_ptr()),
        };
        let mut loss = 0.0_f32;
        let loss_address = &raw mut loss as Address;
        let address = |value| self.plan.address(value, bindings, loss_address);
        for index in self.plan.stage(stage) {
            let (node, step) = (&self.plan.steps[index].node, &mut self.steps[index]);
            let Some(kernel) = &mut step.kernel else {
                // SAFETY: the caller vouches for the bindings, and `loss` outlives the loop.
                guarded(index, node, || unsafe { reference::run_node(&self.plan, node, &address) })?;
                continue;
            };
            let place = |value| Ptr::at(address(value));
            for (operand, &value) in step.operands.iter_mut().zip(node.inputs.iter().chain(&node.outputs)) {
                *operand = place(value);
            }
            let (inputs, outputs) = step.operands.split_at(node.inputs.len());
            let sink = Sink {
                output: outputs.first().copied().unwrap_or(Ptr::NULL),
                bias: node.epilogue.bias.map(place),
                addend: node.epilogue.addend.map(place),
                relu: node.epilogue.relu,
                gate: node.epilogue.gate.map(place),
            };
            let (per_thread, generation) = ((scratch + step.shared, step.per_thread), self.generation);
            let call = Call { inputs, outputs, sink, shared: scratch, per_thread, pool: &self.pool, generation };
            // SAFETY: as above; the scratch is as large as any step asked for, and locked.
            guarded(index, node, || unsafe { kernel.run(&call) })?;
        }
        Ok(loss)
    }
}

/// Runs a step in the kernels' floating-point mode, turns a panic into an error, and logs the time if that is asked for.
fn guarded(index: usize, node: &Node, step: impl FnOnce() -> Result<()>) -> Result<()> {
    let start = log::log_enabled!(log::Level::Trace).then(Instant::now);
    let mode = FlushDenormals::new();
    let outcome = panic::catch_unwind(AssertUnwindSafe(step));
    drop(mode);
    if let Some(elapsed) = start.map(|start| start.elapsed()) {
        log::trace!("step {index} {} {} {} ns", node.layer, node.summary(), elapsed.as_nanos());
    }
    outcome.unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Err(error!(Internal, "layer '{}': {} failed: {}", node.layer, node.op.name(), text.unwrap_or("a panic")))
    })
}
