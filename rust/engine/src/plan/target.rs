//! What a backend wants of its plans.

use super::PlanData;
use crate::Precision;
use crate::ir::{Convolution, DType, Layout, Lrn, Node, Op, Pooling, Tensor, ValueId};

/// A backend's capabilities and limits, which the verifier holds plans to, and what makes plans fast on it.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    // Capabilities: the operations that not every backend has.
    /// Whether [`Op::Moments`] is a step, or a part of a convolution's, instead of sums.
    pub takes_moments: bool,
    /// Whether reductions over the same values may be one step with several outputs.
    pub takes_joint_reductions: bool,
    /// Whether a convolution over very few channels may be [`Op::ConvolvePlanes`], in TF32.
    pub takes_convolve_planes: fn(&Convolution) -> bool,
    /// Whether LRN and the pooling after it may be [`Op::LrnPool`], and their gradients [`Op::LrnPoolGradient`].
    pub takes_lrn_pool: fn(&Lrn, &Pooling) -> bool,
    /// Whether a 1x1 convolution and the depthwise one after it, on images of this dtype, may be one [`Op::Fusion`].
    /// In fp32 they never are.
    pub takes_pointwise_depthwise: fn(&Convolution, &Convolution, DType) -> bool,
    /// Whether it has [`Op::MatchBoxes`] and [`Op::MarkGreatest`]. If not, a layer that needs them runs on the CPU.
    pub takes_box_matching: bool,
    /// Whether it has [`Op::SuppressBoxes`]. If not, DetectionOutput does all its work on the host.
    pub takes_box_suppression: bool,
    /// Whether an operation takes any epilogue. The bias of a convolution or matrix product is there regardless.
    pub takes_epilogue: fn(&Op) -> bool,
    /// Whether a node may have this operand or result as a view: a range of a larger value's channels.
    pub takes_view: Option<fn(&Node, ValueId) -> bool>,
    pub fusions: Option<Fusions>,
    /// How many steps may run side by side.
    pub streams: usize,
    pub limits: Limits,

    // Formats: how its kernels expect their operands.
    /// The layout of the images of two-dimensional convolution, pooling and LRN.
    pub image_layout: Layout,
    /// The layout of the filters of two-dimensional convolution.
    pub filter_layout: Layout,
    /// The dtype that two-dimensional convolutions work on. Formulas, copies, pooling and LRN meet it or f32 in any
    /// operand; all other operations see only f32.
    pub image_dtype: DType,
    /// The dtype of the argmax of small pooling windows: f32 or u8.
    pub argmax_dtype: DType,
    /// The channels of ungrouped two-dimensional convolutions are padded with zeros to a multiple of this.
    pub channel_multiple: usize,
    /// Whether two-dimensional convolutions keep stable filters in a form of their own; see
    /// [`Location::OnDemand`](super::Location::OnDemand).
    pub packs_filters: bool,
    /// If its kernels mix dtypes, the precision of its products, which [`Target::at`] sets. `image_dtype` stays f32.
    pub mixed_precision: Option<Precision>,

    pub rewrites: Rewrites,

    // Cost models: when a rewrite that depends on the size of a cache pays, if ever.
    pub microbatch: Option<Microbatch>,
    pub depth_first: Option<DepthFirst>,
    /// From what size on a map's result may be computed twice, to lower the pass's peak of memory.
    pub recompute_bytes: Option<usize>,
}

/// The formulas that a convolution or pooling may take into an [`Op::Fusion`].
#[derive(Clone, Copy, Debug)]
pub struct Fusions {
    /// A smaller image stays in the cache anyway.
    pub least_count: usize,
    /// What a node takes, given the graph's values: in any precision, and besides that on tensor cores.
    pub anywhere: fn(&Node, &[Tensor]) -> Fuses,
    pub on_tensor_cores: fn(&Node, &[Tensor]) -> Fuses,
}

/// The other [parts](crate::ir::Parts) that a main part takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fuses {
    /// One whose result it also stores.
    pub stored_prologue: bool,
    /// One whose result is stored nowhere, and so is made again by each reader.
    pub hidden_prologue: bool,
    pub post_op: bool,
    /// The filter's gradient beside the input's, with a hidden prologue of its own.
    pub filter_gradient: bool,
}

impl Fuses {
    pub const NOTHING: Self =
        Self { stored_prologue: false, hidden_prologue: false, post_op: false, filter_gradient: false };
    pub const ALL: Self = Self { stored_prologue: true, hidden_prologue: true, post_op: true, filter_gradient: true };
}

impl Fusions {
    /// What one formula may read from memory, and give.
    pub const MAX_IMAGES: usize = 2;
    pub const MAX_CHANNEL_INPUTS: usize = 12;
    pub const MAX_CONSTANTS: usize = 8;
    pub const MAX_SUMS: usize = 4;

    pub fn without_tensor_cores(self) -> Self {
        Self { on_tensor_cores: |_, _| Fuses::NOTHING, ..self }
    }

    pub(crate) fn of(&self, main: &Node, values: &[Tensor]) -> Fuses {
        let anywhere = (self.anywhere)(main, values);
        if anywhere == Fuses::NOTHING { (self.on_tensor_cores)(main, values) } else { anywhere }
    }
}

/// What a device cannot exceed.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Formulas are merged only while they have no more inputs than this. One of a layer has up to three.
    pub formula_inputs: usize,
    /// The same for outputs. A result that goes to several slots then gets a further output for each.
    pub formula_outputs: usize,
    /// The largest single buffer. A plan with a larger slot, arena or set of constants is refused.
    pub allocation_bytes: usize,
}

impl Limits {
    /// These keep kernels within their registers and planning linear.
    pub const DEFAULT: Self = Self { formula_inputs: 16, formula_outputs: 5, allocation_bytes: usize::MAX };
}

/// The rewrites that pay on a backend, by the names of their passes.
#[derive(Clone, Copy, Debug)]
pub struct Rewrites {
    /// Merges elementwise nodes.
    pub fuse_elementwise: bool,
    /// With that, lets each reader of a short formula evaluate it again: for where memory bandwidth is the limit.
    pub rematerialize: bool,
    /// Folds fixed factors and offsets into convolutions.
    pub fold_batch_norm: bool,
    /// Sums and gates gradients on the small side of pooling.
    pub pool_gradients: bool,
    /// Splits a strided convolution with a 1x1 window into pooling and a convolution without a stride.
    pub split_strided_1x1: bool,
    /// Leaves out the pixels that only strided 1x1 convolutions would read, and skip.
    pub propagate_strides: bool,
    /// Takes the gradients of the 1x1 convolutions of one image together.
    pub merge_1x1_gradients: bool,
    /// Rewrites a convolution over very few channels with [`Op::Repack`], which the backend must then have.
    pub space_to_depth: bool,
}

impl Rewrites {
    pub const NONE: Self = Self::every(false);
    pub const ALL: Self = Self::every(true);

    const fn every(on: bool) -> Self {
        Self {
            fuse_elementwise: on,
            rematerialize: on,
            fold_batch_norm: on,
            pool_gradients: on,
            split_strided_1x1: on,
            propagate_strides: on,
            merge_1x1_gradients: on,
            space_to_depth: on,
        }
    }
}

/// When a batch is cut into micro-batches.
#[derive(Clone, Copy, Debug)]
pub struct Microbatch {
    /// What a micro-batch's images should hold at one time.
    pub cached_bytes: usize,
    /// The images must be so many times as large as the weights, which every micro-batch goes through, and as what is
    /// joined again afterwards.
    pub least_gain: usize,
}

/// Which steps may run depth-first, as [`PlanData::chains`].
#[derive(Clone, Copy, Debug)]
pub struct DepthFirst {
    /// A smaller image stays in the cache anyway.
    pub least_bytes: usize,
    /// Whether a step can make some rows of its one output from some rows of its first input.
    pub admits: fn(&PlanData, &Node) -> bool,
}

impl Target {
    /// Leaves the graph as the layers wrote it.
    pub const UNFUSED: Self = Self {
        takes_moments: false,
        takes_joint_reductions: false,
        takes_convolve_planes: |_| false,
        takes_lrn_pool: |_, _| false,
        takes_pointwise_depthwise: |_, _, _| false,
        takes_box_matching: false,
        takes_box_suppression: false,
        takes_epilogue: |_| false,
        takes_view: None,
        fusions: None,
        streams: 1,
        limits: Limits::DEFAULT,
        image_layout: Layout::RowMajor,
        filter_layout: Layout::RowMajor,
        image_dtype: DType::F32,
        argmax_dtype: DType::F32,
        channel_multiple: 1,
        packs_filters: false,
        mixed_precision: None,
        rewrites: Rewrites::NONE,
        microbatch: None,
        depth_first: None,
        recompute_bytes: None,
    };

    pub(crate) fn narrows_products(&self) -> bool {
        matches!(self.mixed_precision, Some(Precision::Bf16 | Precision::Int8))
    }

    /// This target for a precision that its backend has granted.
    pub fn at(mut self, precision: Precision) -> Self {
        if self.mixed_precision.is_some() {
            return Self { mixed_precision: Some(precision), ..self };
        }
        if precision == Precision::Fp32 {
            self.fusions = self.fusions.map(Fusions::without_tensor_cores);
            self.takes_pointwise_depthwise = |_, _, _| false;
        }
        if precision != Precision::Tf32 {
            self.takes_convolve_planes = |_| false;
        }
        if matches!(precision, Precision::Bf16 | Precision::Fp16) {
            self.image_dtype = if precision == Precision::Bf16 { DType::Bf16 } else { DType::F16 };
            // Alignment is in bytes, and the elements are half as large.
            self.channel_multiple *= 2;
        }
        self
    }
}
