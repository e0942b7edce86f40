//! Our own kernels: which to launch for a step, and with what. Nothing here needs a GPU.

mod formulas;
mod moments;
mod movement;
mod params;
mod planes;
mod pooling;
mod sampling;
mod tiled;
mod warpgroups;
mod windows;

use ferrocaffe_engine::ir::{DType, Epilogue, Node, Op, ValueId};
use ferrocaffe_engine::plan::{Plan, Stage};
use ferrocaffe_engine::{Result, error, shape};
pub(crate) use formulas::ARRIVAL_COUNTERS;
pub use moments::launches as moments;
pub use params::Params;
pub(crate) use params::Pointer;
pub(crate) use planes::can_convolve_planes;
pub(crate) use pooling::can_join_lrn;
pub use tiled::{TILED_VARIANTS, small_product, tiled};
pub use warpgroups::{FILTER_GRADIENT_VARIANTS, SHIFTED_VARIANTS, filter_gradient, shifted};
pub use windows::{DEPTHWISE_VARIANTS, depthwise};

/// The threads of every block, as in `common.cuh`.
pub(crate) const BLOCK: usize = 256;
const WARP: usize = 32;

/// What one thread moves in one access.
const PACK_BYTES: usize = 16;

/// The names by which `common.cuh` knows the element types of a step's operands.
const OPERAND_TYPES: [&str; 6] = ["First", "Second", "Result", "Bias", "Addend", "Gate"];

/// What launches must know of a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub multiprocessors: usize,
    /// The most shared memory that a block can ask for.
    pub shared_bytes: usize,
    /// Whether it has the warpgroup instructions of compute capability 9.0, which later cards lack, and its clusters.
    pub has_warpgroups: bool,
}

impl Card {
    /// For planning launches without a GPU.
    pub const H100: Self = Self { multiprocessors: 132, shared_bytes: 227 << 10, has_warpgroups: true };
}

/// A file of `kernels/cuda`, with the generated text that goes before it, if any.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    file: File,
    generated: String,
    /// Those of [`OPERAND_TYPES`] that are bf16.
    narrow: [bool; OPERAND_TYPES.len()],
    /// The elements of a pack.
    wide: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum File {
    Copy,
    Depthwise,
    DirectConvolution,
    Epilogue,
    FilterGradient,
    Indices,
    Lines,
    Lrn,
    LrnPool,
    Map,
    Moments,
    Planes,
    Pool,
    PoolPatches,
    Random,
    Reduce,
    Repack,
    Sampling,
    Shifted,
    SmallProduct,
    Tiled,
}

macro_rules! kernel_files {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("../../../../kernels/cuda/", $name))),+)
    };
}

impl Source {
    /// The part that is not in a file.
    pub fn generated(&self) -> &str {
        &self.generated
    }

    /// A whole translation unit.
    pub fn text(&self) -> String {
        let body = match self.file {
            File::Copy => kernel_files!("copy.cu"),
            File::Depthwise => kernel_files!("depthwise.cu"),
            File::DirectConvolution => kernel_files!("direct_convolution.cu"),
            File::Epilogue => kernel_files!("epilogue.cu"),
            File::Indices => kernel_files!("indices.cu"),
            File::Lines => kernel_files!("lines.cu"),
            File::Lrn => kernel_files!("lrn.cu"),
            File::Map => kernel_files!("formula.cuh", "map.cu"),
            File::Moments => kernel_files!("moments.cuh", "moments.cu"),
            File::SmallProduct => kernel_files!("small_product.cu"),
            File::Tiled => kernel_files!("tensor_cores.cuh", "clusters.cuh", "gather.cuh", "moments.cuh", "tiled.cu"),
            File::FilterGradient => {
                kernel_files!("tensor_cores.cuh", "warpgroups.cuh", "gather.cuh", "filter_gradient.cu")
            }
            File::Shifted => kernel_files!("tensor_cores.cuh", "warpgroups.cuh", "gather.cuh", "shifted.cu"),
            File::Planes => kernel_files!("tensor_cores.cuh", "planes.cu"),
            File::Pool => kernel_files!("pool.cuh", "pool.cu"),
            File::PoolPatches => kernel_files!("pool.cuh", "patches.cuh", "pool_patches.cu"),
            File::LrnPool => kernel_files!("pool.cuh", "patches.cuh", "lrn_pool.cu"),
            File::Repack => kernel_files!("repack.cu"),
            File::Sampling => kernel_files!("sampling.cu"),
            File::Random => kernel_files!("random.cu"),
            File::Reduce => kernel_files!("formula.cuh", "reduce.cu"),
        };
        let define = |(name, narrow)| format!("typedef {} {name};\n", if narrow { "struct bf16" } else { "float" });
        let types: String = OPERAND_TYPES.into_iter().zip(self.narrow).map(define).collect();
        let wide = format!("constexpr int WIDE = {};\n", self.wide);
        [&types, &wide, kernel_files!("common.cuh"), &self.generated, body].concat()
    }
}

/// One launch of one kernel.
#[derive(Clone, Debug)]
pub struct Launch {
    pub source: Source,
    pub entry: String,
    pub params: Params,
    pub(crate) grid: [u32; 2],
    /// So many neighbouring rows of the grid form a cluster.
    pub(crate) cluster: u32,
    pub(crate) workspace_bytes: usize,
    /// Beyond what the kernel declares.
    pub(crate) shared_bytes: usize,
}

impl Launch {
    fn new(file: File, entry: impl Into<String>, threads: usize, params: Params) -> Self {
        let (source, grid) = (
            Source { file, generated: String::new(), narrow: Default::default(), wide: 1 },
            [threads.div_ceil(BLOCK) as u32, 1],
        );
        Self { source, entry: entry.into(), params, grid, cluster: 1, workspace_bytes: 0, shared_bytes: 0 }
    }

    /// This launch for the element types of a node's operands, with `first` as its first input.
    fn typed(mut self, plan: &Plan, node: &Node, first: Option<ValueId>) -> Self {
        let Epilogue { bias, addend, gate, .. } = node.epilogue;
        let second = node.inputs.get(1).copied().filter(|_| !matches!(node.op, Op::Concat { .. }));
        let operands = [first, second, node.outputs.first().copied(), bias, addend, gate];
        self.source.narrow = operands.map(|operand| operand.is_some_and(|value| is_bf16(plan, value)));
        self.source.wide = widest_pack(plan, node);
        self
    }

    /// The variant of a kernel whose threads take `width` of the elements each.
    fn packed(file: File, name: &str, width: usize, elements: usize, params: Params) -> Self {
        let variant = if width == 1 { "1" } else { "wide" };
        Self::new(file, format!("{name}_{variant}"), elements / width, params)
    }
}

fn is_bf16(plan: &Plan, value: ValueId) -> bool {
    plan.tensor(value).dtype == DType::Bf16
}

/// Whether no kernel that may still be running when this node's starts writes the value.
fn is_settled(plan: &Plan, node: &Node, value: ValueId) -> bool {
    plan.values[value].stable && node.stage != Stage::Setup
}

fn widest_pack(plan: &Plan, node: &Node) -> usize {
    let is_narrow = node.inputs.iter().chain(&node.outputs).any(|&value| is_bf16(plan, value));
    PACK_BYTES / if is_narrow { DType::Bf16 } else { DType::F32 }.bytes()
}

/// `wide` if it divides all these sizes, or else 1.
fn pack_width(wide: usize, sizes: &[usize]) -> usize {
    if sizes.iter().all(|size| size.is_multiple_of(wide)) { wide } else { 1 }
}

/// The launches of the step with this index that need no library. For a product they are a last resort, if any.
pub fn launches(plan: &Plan, index: usize, card: &Card) -> Result<Vec<Launch>> {
    let (node, multiprocessors) = (&plan.steps[index].node, card.multiprocessors);
    let launch = match &node.op {
        Op::MatMul(_) => return Ok(Vec::new()),
        Op::Moments => return Ok(moments(plan, node, card)),
        Op::Concat { axis } => return Ok(movement::concat(plan, node, *axis)),
        Op::Map(formula) => formulas::map(plan, node, formula),
        Op::Reduce { reduction, formula, domain } => {
            formulas::reduce(plan, node, *reduction, formula, domain, multiprocessors)
        }
        Op::Copy { offsets } => movement::copy(plan, node, offsets),
        Op::Gather | Op::Scatter => movement::table(plan, node, multiprocessors),
        Op::Permute { order } => movement::permute(plan, node, order),
        Op::Resample(resampling) => sampling::resample(plan, node, resampling),
        Op::Pick | Op::Place { .. } => sampling::positions(plan, node),
        Op::PoolRegions(regions) => sampling::pool_regions(plan, node, regions),
        Op::CheckIndices(range) => movement::check_indices(plan, node, range, index),
        Op::Convolve(geometry)
        | Op::ConvolveInputGradient(geometry)
        | Op::ConvolveFilterGradient(geometry)
        | Op::Unfold(geometry)
        | Op::Fold(geometry) => windows::direct_convolution(plan, node, geometry),
        Op::ConvolvePlanes(geometry) => planes::convolve(plan, node, geometry, multiprocessors),
        Op::Repack(geometry) | Op::RepackGradient(geometry) => windows::repack(plan, node, geometry),
        Op::Pool(pooling) | Op::PoolGradient(pooling) => pooling::pool(plan, node, pooling),
        Op::Lrn(lrn) | Op::LrnGradient(lrn) => windows::lrn(plan, node, lrn),
        Op::LrnPool(lrn, pooling) | Op::LrnPoolGradient(lrn, pooling) => pooling::with_lrn(plan, node, lrn, pooling),
        Op::Softmax { axis } | Op::TopK { axis } => lines(plan, node, *axis),
        Op::Random { stream } => {
            let count = plan.tensor(node.outputs[0]).count();
            let params =
                Params::default().value(node.outputs[0]).value(node.inputs[0]).words([count, *stream as usize]);
            Launch::new(File::Random, "uniform", count, params)
        }
        Op::Reshape => return Err(error!(Internal, "a reshape was planned as a step")),
    };
    Ok(vec![launch.typed(plan, node, node.inputs.first().copied())])
}

/// Applies a node's epilogue to its output, in place.
pub fn epilogue(plan: &Plan, node: &Node) -> Launch {
    let output = plan.tensor(node.outputs[0]);
    let width = match node.epilogue.bias {
        Some(_) if output.strides()[1] != 1 => 1,
        Some(_) => pack_width(widest_pack(plan, node), &[output.shape[1]]),
        None => pack_width(widest_pack(plan, node), &[output.count()]),
    };
    let params = Params::default().output(plan, node).words([output.count() / width]);
    Launch::packed(File::Epilogue, "epilogue", width, output.count(), params).typed(plan, node, None)
}

fn lines(plan: &Plan, node: &Node, axis: usize) -> Launch {
    let [outer, length, inner] = shape::around(&plan.tensor(node.inputs[0]).shape, axis);
    let (lines, k) = (outer * inner, plan.tensor(node.outputs[0]).shape[axis]);
    // Neighbouring threads must read neighbouring elements.
    let (entry, team) = match node.op {
        Op::TopK { .. } => ("top_k", WARP),
        _ if inner == 1 && length > BLOCK => ("softmax_by_block", BLOCK),
        _ if inner < WARP / 2 => ("softmax_by_warp", WARP),
        _ => ("softmax_by_thread", 1),
    };
    let params = Params::default().value(node.outputs[0]).optional(node.outputs.get(1).copied()).value(node.inputs[0]);
    Launch::new(File::Lines, entry, lines * team, params.words([lines, length, k]).divisor(inner))
}
