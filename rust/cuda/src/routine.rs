//! What is enqueued for one step: a library call, kernels of ours, or the one and then the others.

use std::cell::Cell;

use ferrocaffe_engine::ir::{DType, Epilogue, Node, Op, Parts, ValueId};
use ferrocaffe_engine::plan::{ALIGNMENT, Plan};
use ferrocaffe_engine::{Address, Result, shape};

use crate::cublas::{Algorithm, Operands, Product};
use crate::cudnn::{ExecutionPlan, Role};
use crate::driver::{self, Function, Grid};
use crate::gpu::Gpu;
use crate::kernels::{self, Launch, Pointer, TensorMap};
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

/// A routine before its kernels are loaded, so that those of many can compile side by side.
pub(crate) struct Unloaded {
    pub launches: Vec<Launch>,
    /// With the number of kernels that go before it.
    call: Option<(Call, usize)>,
    /// A fusion's hidden value, if this routine has it in memory (none has two), and its share at the start of the workspace.
    hidden: Option<ValueId>,
    hidden_bytes: usize,
}

pub(crate) struct Routine {
    work: Unloaded,
    /// One for each launch.
    functions: Vec<Function>,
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
    /// A kernel that can should begin at the end of its images, which the step before has left in the cache.
    pub is_reversed: bool,
}

impl Unloaded {
    pub fn new(plan: &Plan, node: &Node, launches: Vec<Launch>) -> Self {
        let hidden = node.hidden().find(|&value| launches.iter().any(|launch| launch.params.mentions(value)));
        let hidden_bytes = hidden.map_or(0, |value| plan.tensor(value).bytes().next_multiple_of(ALIGNMENT));
        Self { launches, call: None, hidden, hidden_bytes }
    }

    /// A library call that does a step's main part and the first of its epilogue, and kernels for what is left.
    pub fn around_call(gpu: &Gpu, plan: &Plan, node: &Node, call: Call, done: Epilogue) -> Self {
        let Parts { prologue, main, .. } = node.parts();
        let rest =
            if done.is_empty() { main.epilogue } else { Epilogue { gate: main.epilogue.gate, ..Epilogue::default() } };
        let launch = (!rest.is_empty()).then(|| kernels::epilogue(plan, &Node { epilogue: rest, ..main.clone() }));
        let launch = launch.or_else(|| kernels::check_range(plan, main));
        let after = launch.into_iter().chain(kernels::moments(plan, main, &gpu.card)).collect();
        let kernels = Self::new(plan, node, kernels::with_unfused_parts(plan, node, after, &gpu.card));
        Self { call: Some((call, prologue.iter().count())), ..kernels }
    }

    pub fn load(self, gpu: &Gpu) -> Result<Routine> {
        let functions = self.launches.iter().map(|launch| gpu.function(launch)).collect::<Result<_>>()?;
        Ok(Routine { is_cold: self.call.is_some().into(), work: self, functions })
    }
}

impl Routine {
    pub fn calls_cudnn(&self) -> bool {
        matches!(self.work.call, Some((Call::Convolution { .. }, _)))
    }

    pub fn workspace_bytes(&self) -> usize {
        let call = match &self.work.call {
            Some((Call::Convolution { engine, .. }, _)) => engine.workspace_bytes,
            Some((Call::Product { algorithm, .. }, _)) => algorithm.workspace_bytes,
            None => 0,
        };
        self.work.hidden_bytes + self.work.launches.iter().map(|launch| launch.workspace_bytes).fold(call, usize::max)
    }

    /// # Safety
    /// The routine must have been made for this node. Its values and the workspace must be valid at the site's
    /// addresses until the work has finished.
    pub unsafe fn enqueue(&self, node: &Node, site: &Site<'_>) -> Result<()> {
        let Unloaded { launches, call, hidden, hidden_bytes } = &self.work;
        let address_of = |value| if Some(value) == *hidden { site.workspace } else { (site.address_of)(value) };
        let site = &Site { workspace: site.workspace + hidden_bytes, address_of: &address_of, ..*site };
        let mut kernels = self.functions.iter().zip(launches);
        let before = call.as_ref().map_or(0, |&(_, before)| before);
        // SAFETY: the caller vouches for the memory, and the workspace has room for the hidden value.
        unsafe {
            kernels.by_ref().take(before).try_for_each(|(function, launch)| enqueue_kernel(*function, launch, site))?;
            self.call_library(node.parts().main, site)?;
            kernels.try_for_each(|(function, launch)| enqueue_kernel(*function, launch, site))
        }
    }

    /// # Safety
    /// As for [`Routine::enqueue`].
    unsafe fn call_library(&self, node: &Node, site: &Site<'_>) -> Result<()> {
        let Site { resources, workspace, address_of, .. } = *site;
        let stream = &resources.streams[site.stream].stream;
        let bias = node.epilogue.bias.map(address_of);
        let addend = node.epilogue.addend.map(address_of);
        let operands = || [node.inputs[0], node.inputs[1], node.outputs[0]].map(address_of);
        if self.is_cold.get() {
            resources.gpu.memory.make_headroom()?;
            self.is_cold.set(false);
        }
        match self.work.call.as_ref().map(|(call, _)| call) {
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
        Ok(())
    }
}

/// # Safety
/// The function must be the launch's. The memory that it names must be valid at the site until the kernel has finished.
unsafe fn enqueue_kernel(function: Function, launch: &Launch, site: &Site<'_>) -> Result<()> {
    let Site { resources, workspace, address_of, .. } = *site;
    let StreamState { stream, arrivals, .. } = &resources.streams[site.stream];
    let resolve = |pointer| match pointer {
        Pointer::Value(value) => address_of(value),
        Pointer::Workspace => workspace,
        Pointer::WorkspaceAt(offset) => workspace + offset,
        Pointer::Arrivals => arrivals.address,
        Pointer::Fault => resources.mailbox.fault_address(),
        Pointer::OverflowFault => site.step.map_or(0, |_| resources.mailbox.fault_address()),
        Pointer::OverflowReport => site.step.map_or(0, |step| (step + 1) << 32),
        Pointer::IsReversed => site.is_reversed.into(),
    };
    let mut params = launch.params.resolve(resolve);
    for (map, encoding) in launch.params.tensor_maps.iter().zip(params.chunks_mut(TensorMap::BYTES)) {
        encoding.copy_from_slice(&driver::encode_tensor_map(resolve(map.start), map)?);
    }
    let (gpu, [x, y]) = (&resources.gpu, launch.grid);
    let grid = Grid {
        blocks: launch.grid,
        cluster: launch.cluster,
        threads: launch.threads as u32,
        shared_bytes: launch.shared_bytes as u32,
        starts_early: site.is_captured && gpu.starts_early,
        gives_up_cache: site.is_captured
            && gpu.chooses_cache
            && x as usize * y as usize <= SHORT_KERNEL_BLOCKS * gpu.card.multiprocessors,
    };
    // SAFETY: the launch packed these parameters for this kernel, and the caller vouches for the memory.
    unsafe { stream.launch(function, grid, &mut params) }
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
