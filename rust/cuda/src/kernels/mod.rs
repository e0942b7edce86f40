//! Our own kernels: which to launch for a step, and with what. Nothing here needs a GPU.

mod channel_formula;
mod detection;
mod first_layer_conv;
mod formulas;
mod fused_depthwise;
mod images;
mod implicit_gemm;
mod moments;
mod movement;
mod params;
pub(crate) mod pipelined;
pub(crate) mod pointwise_depthwise;
mod pooling;
mod sampling;
mod softmax_topk;
mod windows;

use ferrocaffe_engine::ir::{DType, Epilogue, Node, Op, Parts, ValueId};
use ferrocaffe_engine::plan::{Plan, Stage};
use ferrocaffe_engine::{Result, error};
use ferrocaffe_gpu::packs::{PACK_BYTES, float_dtype, pack_width, widest_pack};
pub(crate) use first_layer_conv::can_convolve_planes;
pub(crate) use formulas::ARRIVAL_COUNTERS;
pub(crate) use fused_depthwise::{can_fuse_depthwise, fused_depthwise};
pub use images::{ImageOperands, write_images};
pub(crate) use implicit_gemm::{IMPLICIT_GEMM_VARIANTS, implicit_gemm, likely_implicit_gemm, small_gemm};
pub(crate) use moments::launches as moments;
pub use params::Params;
pub(crate) use params::{Pointer, TensorMap};
pub(crate) use pipelined::can_pipeline;
pub(crate) use pooling::{can_fuse_pooling, can_join_lrn};
pub(crate) use windows::DEPTHWISE_VARIANTS;
pub use windows::depthwise;

/// The threads of most blocks, as in `common.cuh`.
pub(crate) const BLOCK: usize = 256;
const WARP: usize = 32;

/// What launches must know of a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub multiprocessors: usize,
    /// The most shared memory that a block can ask for.
    pub shared_bytes: usize,
    /// Whether it has the tensor cores and the asynchronous copies of compute capability 8.0.
    pub has_tf32: bool,
    /// Whether it has the `wgmma` instructions of compute capability 9.0, which later cards lack, and its clusters.
    pub has_wgmma: bool,
    /// If so, persistent blocks are few enough to take several tiles of a small image.
    pub is_under_test: bool,
}

impl Card {
    /// For planning launches without a GPU.
    pub const H100: Self =
        Self { multiprocessors: 132, shared_bytes: 227 << 10, has_tf32: true, has_wgmma: true, is_under_test: false };
}

/// A file of `kernels/cuda`, with the generated text that goes before it, if any.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    file: File,
    generated: String,
    dtypes: OperandDTypes,
    /// The elements of a pack.
    wide: usize,
}

/// The element types of a step's operands, which `common.cuh` knows by these names. Absent ones are f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct OperandDTypes {
    first: DType,
    second: DType,
    result: DType,
    bias: DType,
    addend: DType,
    gate: DType,
    /// Of any operand, also of a formula's later ones.
    is_fp16: bool,
}

impl OperandDTypes {
    fn all(dtype: DType) -> Self {
        let is_fp16 = dtype == DType::F16;
        Self { first: dtype, second: dtype, result: dtype, bias: dtype, addend: dtype, gate: dtype, is_fp16 }
    }

    /// A product's operands have one dtype, but for a bias in f32. Naming it for absent ones too spares compilations.
    fn of_product(plan: &Plan, node: &Node) -> Self {
        let dtype = plan.tensor(node.outputs[0]).dtype;
        Self { bias: node.epilogue.bias.map_or(dtype, |bias| plan.tensor(bias).dtype), ..Self::all(dtype) }
    }

    fn typedefs(&self) -> String {
        let Self { first, second, result, bias, addend, gate, is_fp16 } = *self;
        let typedef = |(name, dtype)| match dtype {
            DType::Bf16 | DType::F16 => format!("typedef struct half {name};\n"),
            DType::F32 | DType::U8 | DType::Quantized(_) => format!("typedef float {name};\n"),
        };
        [("First", first), ("Second", second), ("Result", result), ("Bias", bias), ("Addend", addend), ("Gate", gate)]
            .map(typedef)
            .concat()
            + &format!("constexpr bool IS_FP16 = {is_fp16};\n")
    }
}

/// Declares each `File` with the headers that go before it.
macro_rules! files {
    ($($file:ident: $($name:literal),+;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        enum File {
            $($file),+
        }

        impl File {
            fn text(self) -> &'static str {
                match self {
                    $(Self::$file => concat!($(include_str!(concat!("../../../../kernels/cuda/", $name))),+)),+
                }
            }
        }
    };
}

files! {
    Copy: "copy.cu";
    Depthwise: "depthwise.cu";
    Detection: "detection.cu";
    DirectConvolution: "direct_convolution.cu";
    Epilogue: "epilogue.cu";
    FirstLayerConv: "tensor_cores.cuh", "first_layer_conv.cu";
    FusedDepthwise: "channel_formula.cuh", "moments.cuh", "fused_depthwise.cu";
    Images: "images.cu";
    ImplicitGemm: "tensor_cores.cuh", "clusters.cuh", "gather.cuh", "moments.cuh", "implicit_gemm.cu";
    Indices: "indices.cu";
    Lrn: "lrn.cu";
    LrnPool: "pool.cuh", "patches.cuh", "lrn_pool.cu";
    Map: "formula.cuh", "map.cu";
    Moments: "moments.cuh", "moments.cu";
    PackFilter: "pack_filter.cu";
    PipelinedConv: "tensor_cores.cuh", "pipeline.cuh", "channel_formula.cuh", "tiling.cuh", "moments.cuh", "tile_epilogue.cuh", "mma.cuh", "pipelined_conv.cu";
    PipelinedWgrad: "tensor_cores.cuh", "pipeline.cuh", "channel_formula.cuh", "mma.cuh", "pipelined_wgrad.cu";
    PointwiseDepthwise: "tensor_cores.cuh", "channel_formula.cuh", "pointwise_depthwise.cu";
    Pool: "pool.cuh", "pool.cu";
    PoolFormulas: "pool.cuh", "patches.cuh", "channel_formula.cuh", "pool_formulas.cu";
    PoolPatches: "pool.cuh", "patches.cuh", "pool_patches.cu";
    Random: "random.cu";
    Reduce: "formula.cuh", "reduce.cu";
    Repack: "repack.cu";
    Sampling: "sampling.cu";
    SmallGemm: "small_gemm.cu";
    SoftmaxTopK: "softmax_topk.cu";
}

const COMMON_HEADER: &str = include_str!("../../../../kernels/cuda/common.cuh");

impl Source {
    /// The part that is not in a file.
    pub fn generated(&self) -> &str {
        &self.generated
    }

    /// A whole translation unit.
    pub fn text(&self) -> String {
        let wide = format!("constexpr int WIDE = {};\n", self.wide);
        [&self.dtypes.typedefs(), &wide, COMMON_HEADER, &self.generated, self.file.text()].concat()
    }
}

/// One launch of one kernel.
#[derive(Clone, Debug)]
pub struct Launch {
    pub source: Source,
    pub entry: String,
    pub params: Params,
    pub(crate) grid: [u32; 2],
    pub(crate) threads: usize,
    /// So many neighbouring rows of the grid form a cluster.
    pub(crate) cluster: u32,
    pub(crate) workspace_bytes: usize,
    /// Beyond what the kernel declares.
    pub(crate) shared_bytes: usize,
}

impl Launch {
    fn new(file: File, entry: impl Into<String>, threads: usize, params: Params) -> Self {
        let source = Source { file, generated: String::new(), dtypes: OperandDTypes::all(DType::F32), wide: 1 };
        let grid = [threads.div_ceil(BLOCK) as u32, 1];
        Self {
            source,
            entry: entry.into(),
            params,
            grid,
            threads: BLOCK,
            cluster: 1,
            workspace_bytes: 0,
            shared_bytes: 0,
        }
    }

    /// This launch for the element types of a node's operands, with `first` as its first input.
    fn typed(mut self, plan: &Plan, node: &Node, first: Option<ValueId>) -> Self {
        let Epilogue { bias, addend, gate, .. } = node.epilogue;
        let second = node.inputs.get(1).copied().filter(|_| !matches!(node.op, Op::Concat { .. }));
        let of = |operand: Option<ValueId>| operand.map_or(DType::F32, |value| float_dtype(plan.tensor(value).dtype));
        self.source.dtypes = OperandDTypes {
            first: of(first),
            second: of(second),
            result: of(node.outputs.first().copied()),
            bias: of(bias),
            addend: of(addend),
            gate: of(gate),
            is_fp16: node.operands().chain(node.outputs.iter().copied()).any(|value| of(Some(value)) == DType::F16),
        };
        self.source.wide = widest_pack(plan, node);
        self
    }

    /// This launch with its scratch memory after another's.
    fn with_workspace_at(mut self, offset: usize) -> Self {
        self.params.shift_workspace(offset);
        self.workspace_bytes += offset;
        self
    }

    /// The variant of a kernel whose threads take `width` of the elements each.
    fn packed(file: File, name: &str, width: usize, elements: usize, params: Params) -> Self {
        let variant = if width == 1 { "1" } else { "wide" };
        Self::new(file, format!("{name}_{variant}"), elements / width, params)
    }
}

/// Whether a kernel may read the value before it awaits its predecessors: none of them writes it.
fn is_readable_early(plan: &Plan, node: &Node, value: ValueId) -> bool {
    plan.values[value].stable && node.stage != Stage::Setup
}

/// The launches of the step with this index that need no library. For a convolution they are the last resort, and
/// a matrix product has none.
pub fn launches(plan: &Plan, index: usize, card: &Card) -> Result<Vec<Launch>> {
    let (node, multiprocessors) = (&plan.steps[index].node, card.multiprocessors);
    let launch = match &node.op {
        Op::MatMul(_) => return Ok(Vec::new()),
        Op::Map(_) | Op::Reduce { .. } | Op::Moments => return Ok(formula_launches(plan, Some(node), card)),
        Op::Fusion(_) => {
            let Parts { pointwise, main, .. } = node.parts();
            return Ok(match &main.op {
                _ if pointwise.is_some() => Vec::from_iter(pointwise_depthwise::launch(plan, node, 0, card)),
                Op::Pool(pooling) | Op::PoolGradient(pooling) => pooling::with_formula(plan, node, pooling, card),
                _ => fused_depthwise(plan, node, card)
                    .unwrap_or_else(|| with_unfused_parts(plan, node, direct_convolution(plan, main), card)),
            });
        }
        Op::Concat { axis } => return Ok(movement::concat(plan, node, *axis)),
        Op::Copy { offsets } => movement::copy(plan, node, offsets),
        Op::Gather | Op::Scatter => movement::table(plan, node, multiprocessors),
        Op::Permute { order } => movement::permute(plan, node, order),
        Op::Resample(resampling) => sampling::resample(plan, node, resampling),
        Op::Pick => sampling::pick(plan, node),
        Op::Place { sums: true } => sampling::place_sums(plan, node),
        Op::Place { sums: false } => return Ok(sampling::place_last(plan, node)),
        Op::PoolRegions(regions) => sampling::pool_regions(plan, node, regions),
        Op::MatchBoxes(matching) => detection::match_boxes(plan, node, matching),
        Op::MarkGreatest => detection::mark_greatest(plan, node),
        Op::SuppressBoxes(selection) => return Ok(detection::suppress_boxes(plan, node, selection)),
        Op::CheckIndices(range) => movement::check_indices(plan, node, range, index),
        Op::Convolve(geometry)
        | Op::ConvolveInputGradient(geometry)
        | Op::ConvolveFilterGradient(geometry)
        | Op::Unfold(geometry)
        | Op::Fold(geometry) => windows::direct_convolution(plan, node, geometry),
        Op::ConvolvePlanes(geometry) => first_layer_conv::convolve(plan, node, geometry, multiprocessors),
        Op::Repack(geometry) | Op::RepackGradient(geometry) => windows::repack(plan, node, geometry),
        Op::Pool(pooling) | Op::PoolGradient(pooling) => pooling::pool(plan, node, pooling),
        Op::Lrn(lrn) | Op::LrnGradient(lrn) => windows::lrn(plan, node, lrn),
        Op::LrnPool(lrn, pooling) | Op::LrnPoolGradient(lrn, pooling) => pooling::with_lrn(plan, node, lrn, pooling),
        Op::Softmax { axis } | Op::TopK { axis } => softmax_topk::launch(plan, node, *axis),
        Op::Random { stream } => {
            let count = plan.tensor(node.outputs[0]).count();
            let params =
                Params::default().value(node.outputs[0]).value(node.inputs[0]).words([count, *stream as usize]);
            Launch::new(File::Random, "uniform", count, params)
        }
        Op::Reshape | Op::Slice { .. } | Op::Join => {
            return Err(error!(Internal, "{} was planned as a step", node.op.name()));
        }
    };
    Ok(vec![launch.typed(plan, node, node.inputs.first().copied())])
}

/// Whether a step has a choice of algorithms.
pub fn is_tunable(node: &Node) -> bool {
    let Parts { pointwise, main, .. } = node.parts();
    let has_one_kernel = matches!(node.op, Op::Fusion(_)) && pointwise.is_none() && can_fuse_depthwise(&main.op);
    ferrocaffe_gpu::autotune::is_tunable(node) && !has_one_kernel
}

/// The launches of a map, a reduction or moments by itself; none for any other node.
pub(crate) fn formula_launches(plan: &Plan, node: Option<&Node>, card: &Card) -> Vec<Launch> {
    let Some(node) = node else { return Vec::new() };
    let launch = match &node.op {
        Op::Map(formula) => formulas::map(plan, node, formula),
        Op::Reduce { reduction, formula, domain } => {
            formulas::reduce(plan, node, *reduction, formula, domain, card.multiprocessors)
        }
        _ => return moments(plan, node, card),
    };
    vec![launch.typed(plan, node, node.inputs.first().copied())]
}

/// The launches of a step's main part, between those of its prologue and its post-op.
pub(crate) fn with_unfused_parts(plan: &Plan, node: &Node, main: Vec<Launch>, card: &Card) -> Vec<Launch> {
    let Parts { prologue, post_op, .. } = node.parts();
    [formula_launches(plan, prologue, card), main, formula_launches(plan, post_op, card)].concat()
}

/// The last resort for a convolution, without its moments.
pub(crate) fn direct_convolution(plan: &Plan, node: &Node) -> Vec<Launch> {
    let launch = |geometry| windows::direct_convolution(plan, node, geometry).typed(plan, node, Some(node.inputs[0]));
    node.op.convolution().map(launch).into_iter().collect()
}

/// Applies a node's epilogue to its output, in place.
pub fn epilogue(plan: &Plan, node: &Node) -> Launch {
    over_output(plan, node, "epilogue")
}

/// Reports an overflow in a node's output, which only fp16 needs.
pub fn check_range(plan: &Plan, node: &Node) -> Option<Launch> {
    (plan.tensor(node.outputs[0]).dtype == DType::F16).then(|| over_output(plan, node, "check_range"))
}

fn over_output(plan: &Plan, node: &Node, entry: &str) -> Launch {
    let output = plan.tensor(node.outputs[0]);
    let width = match node.epilogue.bias {
        Some(_) if output.strides()[1] != 1 => 1,
        Some(_) => pack_width(widest_pack(plan, node), &[output.shape[1]]),
        None => pack_width(widest_pack(plan, node), &[output.count()]),
    };
    let params = Params::default().output(plan, node).words([output.count() / width]);
    Launch::packed(File::Epilogue, entry, width, output.count(), params).typed(plan, node, None)
}
