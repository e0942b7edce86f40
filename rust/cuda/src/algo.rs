//! The families of algorithms for convolutions and matrix products. Nothing here needs a GPU.

use ferrocaffe_engine::Precision;
use ferrocaffe_engine::ir::Parts;
use ferrocaffe_engine::plan::Plan;
use strum::{EnumCount, VariantArray};

use crate::kernels::{self, Card, Launch, pipelined, pointwise_depthwise};

pub(crate) type Algo = ferrocaffe_gpu::autotune::Algo<AlgoFamily>;

/// A library's algorithms of one kind, or the variants of one kernel of ours. Where a library does not do the
/// epilogue, or its gate, a kernel of ours follows. The heuristic tries them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumCount, VariantArray)]
pub enum AlgoFamily {
    /// For one filter for each channel: `depthwise.cu`, and as the last variant `fused_depthwise.cu`.
    Depthwise,
    /// A cuDNN engine for each group in turn: its engines for a few wide groups can be a hundred times slower.
    CudnnPerGroup,
    Cudnn,
    /// As those two, with the epilogue in cuDNN's graph.
    CudnnFusedPerGroup,
    CudnnFused,
    /// For matrix products, and for 1x1 convolutions as GEMMs.
    CublasLt,
    /// `direct_convolution.cu`, for what cuDNN cannot do.
    Direct,
    /// `implicit_gemm.cu`, on tensor cores. Each variant must be compiled, so only autotuning chooses it.
    ImplicitGemm,
    /// `pipelined_conv.cu` and `pipelined_wgrad.cu`, on Hopper's tensor cores, with the formulas beside a convolution.
    Pipelined,
    /// `small_gemm.cu`, for a matrix product of little arithmetic.
    SmallGemm,
    /// `pointwise_depthwise.cu`, which alone can run a step of two convolutions.
    PointwiseDepthwise,
}

impl AlgoFamily {
    pub const ALL: [Self; Self::COUNT] = *Self::VARIANTS.first_chunk().unwrap();

    /// How many variants our own kernel has; 0 for a library's family.
    pub(crate) fn variants(self) -> usize {
        match self {
            Self::Depthwise => kernels::DEPTHWISE_VARIANTS + 1,
            Self::ImplicitGemm => kernels::IMPLICIT_GEMM_VARIANTS,
            Self::Pipelined => pipelined::VARIANTS,
            Self::PointwiseDepthwise => pointwise_depthwise::VARIANTS,
            Self::Direct | Self::SmallGemm => 1,
            _ => 0,
        }
    }

    /// Whether it is a kernel of ours, and not a library's.
    pub fn is_ours(self) -> bool {
        self.variants() > 0
    }

    pub(crate) fn is_fused(self) -> bool {
        matches!(self, Self::CudnnFusedPerGroup | Self::CudnnFused | Self::CublasLt)
    }

    pub(crate) fn separates_groups(self) -> bool {
        matches!(self, Self::CudnnPerGroup | Self::CudnnFusedPerGroup)
    }

    /// The launches of one variant of our own kernel, if it can do the step.
    pub(crate) fn launches(
        self,
        variant: usize,
        plan: &Plan,
        step: usize,
        precision: Precision,
        card: &Card,
    ) -> Option<Vec<Launch>> {
        let node = &plan.steps[step].node;
        let Parts { pointwise, main, .. } = node.parts();
        let with_moments = |launches: Vec<Launch>| [launches, kernels::moments(plan, main, card)].concat();
        let launches = match self {
            Self::PointwiseDepthwise => return Some(vec![pointwise_depthwise::launch(plan, node, variant, card)?]),
            _ if !kernels::is_tunable(node) || pointwise.is_some() => return None,
            Self::ImplicitGemm | Self::Pipelined if precision == Precision::Fp32 => {
                return None;
            }
            Self::Pipelined => return pipelined::launches(plan, node, variant, card),
            Self::ImplicitGemm => kernels::implicit_gemm(plan, main, variant, card)?,
            Self::Depthwise if variant == kernels::DEPTHWISE_VARIANTS => {
                return kernels::fused_depthwise(plan, node, card);
            }
            Self::Depthwise => with_moments(vec![kernels::depthwise(plan, main, variant)?]),
            Self::SmallGemm => vec![kernels::small_gemm(plan, main)?],
            Self::Direct if main.op.convolution().is_some() => with_moments(kernels::direct_convolution(plan, main)),
            _ => return None,
        };
        Some(kernels::with_unfused_parts(plan, node, launches, card))
    }

    /// The variants of our own kernel that are worth timing, if they can do the step.
    pub(crate) fn shortlist(self, plan: &Plan, step: usize, precision: Precision, card: &Card) -> Vec<usize> {
        match self {
            Self::Pipelined => pipelined::shortlist(plan, &plan.steps[step].node, card),
            Self::PointwiseDepthwise => pointwise_depthwise::shortlist(plan, &plan.steps[step].node, card),
            Self::ImplicitGemm if has_favourite(plan, step, precision, card) => Vec::new(),
            _ => (0..self.variants()).collect(),
        }
    }

    /// The launches of those variants.
    pub fn all_launches(self, plan: &Plan, step: usize, precision: Precision, card: &Card) -> Vec<Launch> {
        let of_variant = |variant| self.launches(variant, plan, step, precision, card);
        self.shortlist(plan, step, precision, card).into_iter().filter_map(of_variant).flatten().collect()
    }
}

/// Whether the pipelined kernels are so likely to win a step that few others are worth their time.
pub(crate) fn has_favourite(plan: &Plan, step: usize, precision: Precision, card: &Card) -> bool {
    const LEAST_PRODUCTS: usize = 1 << 29;
    let node = &plan.steps[step].node;
    precision != Precision::Fp32
        && node.op.products() >= LEAST_PRODUCTS
        && !pipelined::shortlist(plan, node, card).is_empty()
}
