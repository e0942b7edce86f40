//! What is enqueued for one step: a library call, kernels of ours, or the one and then the others.

use std::cell::Cell;

use ferrocaffe_engine::ir::{DType, Epilogue, Node, Op, ValueId};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Address, Result, shape};

use crate::cublas::{Algorithm, Operands, Product};
use crate::cudnn::{ExecutionPlan, Role};
use crate::driver::{Function, Grid};
use crate::gpu::Gpu;
use crate::kernels::{self, BLOCK, Launch, Pointer};
use crate::resources::{Resources, StreamState};

/// A kernel cannot start early beside one that divides cache and shared memory in another way. So all divide them alike
/// that have up to so many blocks for each multiprocessor, and gain more from the start than from the cache.
const SHORT_KERNEL_BLOCKS: usize = 4;

pub(crate) enum Call {
    Convolution {
        engine: ExecutionPlan,
        /// It does the epilogue too, but for the gate.
        fused: bool,
        /// It runs so many times, each for one group of channels.
        runs: usize,
        dtype: DType,
    },
    Product {
        product: Product,
        algorithm: Algorithm,
        /// The node's second input is the left matrix.
        swapped: bool,
    },
}

pub(crate) struct Routine {
    call: Option<Call>,
    kernels: Vec<(Function, Launch)>,
    /// The library may still have to load the call's kernels.
    is_cold: Cell<bool>,
}

/// Where a routine runs, and on what.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub resources: &'a Resources,
    pub stream: usize,
    /// Its index, unless it is only being timed, on operands that may hold anything.
    pub step: Option<usize>,
    pub workspace: Address,
    pub address_of: &'a dyn Fn(ValueId) -> Address,
    /// The work goes into a graph.
    pub is_captured: bool,
}

impl Routine {
    pub fn new(gpu: &Gpu, call: Option<Call>, launches: Vec<Launch>) -> Result<Self> {
        let kernels = launches.into_iter().map(|launch| Ok((gpu.function(&launch)?, launch)));
        Ok(Self { is_cold: call.is_some().into(), call, kernels: kernels.collect::<Result<_>>()? })
    }

    /// A library call that does the first part of a node's epilogue, and kernels for what is left.
    pub fn with_rest_of_epilogue(gpu: &Gpu, plan: &Plan, node: &Node, call: Call, done: Epilogue) -> Result<Self> {
        let rest =
            if done.is_empty() { node.epilogue } else { Epilogue { gate: node.epilogue.gate, ..Epilogue::default() } };
        let launch = (!rest.is_empty()).then(|| kernels::epilogue(plan, &Node { epilogue: rest, ..node.clone() }));
        let launch = launch.or_else(|| kernels::check_range(plan, node));
        Self::new(gpu, Some(call), launch.into_iter().chain(kernels::moments(plan, node, &gpu.card)).collect())
    }

    pub fn workspace_bytes(&self) -> usize {
        let call = match &self.call {
            Some(Call::Convolution { engine, .. }) => engine.workspace_bytes,
            Some(Call::Product { algorithm, .. }) => algorithm.workspace_bytes,
            None => 0,
        };
        self.kernels.iter().map(|(_, launch)| launch.workspace_bytes).fold(call, usize::max)
    }

    /// # Safety
    /// The routine must have been made for this node. Its values and the workspace must be valid at the site's
    /// addresses until the work has finished.
    pub unsafe fn enqueue(&self, node: &Node, site: &Site<'_>) -> Result<()> {
        let Site { resources, workspace, address_of, .. } = *site;
        let StreamState { stream, arrivals, .. } = &resources.streams[site.stream];
        let bias = node.epilogue.bias.map(address_of);
        let addend = node.epilogue.addend.map(address_of);
        let operands = || [node.inputs[0], node.inputs[1], node.outputs[0]].map(address_of);
        if self.is_cold.get() {
            resources.gpu.memory.make_headroom()?;
            self.is_cold.set(false);
        }
        match &self.call {
            Some(Call::Convolution { engine, fused, runs, dtype }) => {
                let roles = [Role::First, Role::Second, Role::Result, Role::Bias, Role::Addend];
                let addresses = operands().map(Some).into_iter().chain([bias, addend].map(|at| at.filter(|_| *fused)));
                let whole = roles.into_iter().zip(addresses).zip(group_spacing(node, *runs));
                for run in 0..*runs {
                    let of_group = |((role, at), spacing): ((Role, Option<Address>), usize)| {
                        Some((role, at? + run * spacing * dtype.bytes()))
                    };
                    let tensors: Vec<_> = whole.clone().filter_map(of_group).collect();
                    // SAFETY: the caller vouches for the memory, within which each group lies.
                    unsafe { engine.execute(resources.cudnn(site.stream)?, &tensors, workspace)? };
                }
            }
            Some(Call::Product { product, algorithm, swapped }) => {
                let [first, second, result] = operands();
                let (left, right) = if *swapped { (second, first) } else { (first, second) };
                let operands = Operands { left, right, bias, addend, result };
                // SAFETY: the caller vouches for the memory.
                unsafe { product.enqueue(resources.cublas()?, algorithm, &operands, workspace, stream)? };
            }
            None => {}
        }
        for (function, launch) in &self.kernels {
            let mut params = launch.params.resolve(|pointer| match pointer {
                Pointer::Value(value) => address_of(value),
                Pointer::Workspace => workspace,
                Pointer::Arrivals => arrivals.address,
                Pointer::Fault => resources.mailbox.fault_address(),
                Pointer::OverflowFault => site.step.map_or(0, |_| resources.mailbox.fault_address()),
                Pointer::OverflowReport => site.step.map_or(0, |step| (step + 1) << 32),
            });
            let (gpu, [x, y]) = (&resources.gpu, launch.grid);
            let grid = Grid {
                blocks: launch.grid,
                cluster: launch.cluster,
                threads: BLOCK as u32,
                shared_bytes: launch.shared_bytes as u32,
                starts_early: site.is_captured && gpu.starts_early,
                gives_up_cache: site.is_captured
                    && gpu.chooses_cache
                    && x as usize * y as usize <= SHORT_KERNEL_BLOCKS * gpu.card.multiprocessors,
            };
            // SAFETY: the launch packed these parameters for this kernel, and the caller vouches for the memory.
            unsafe { stream.launch(*function, grid, &mut params)? };
        }
        Ok(())
    }
}

/// The elements from one part of a channels-last convolution to the next: in both inputs, the result, the bias and the
/// addend.
fn group_spacing(node: &Node, parts: usize) -> [usize; 5] {
    let Some(geometry) = node.op.convolution() else { return [0; 5] };
    let image = geometry.channels;
    let features = geometry.filters;
    let filter = shape::count(&geometry.filter_shape());
    let [first, second, result] = match node.op {
        Op::Convolve(_) => [image, filter, features],
        Op::ConvolveInputGradient(_) => [features, filter, image],
        _ => [image, features, filter],
    };
    [first, second, result, result, result].map(|elements| elements / parts)
}
