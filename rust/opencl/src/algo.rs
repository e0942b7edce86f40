//! The algorithms that compete for convolutions and matrix products.

use ferrocaffe_engine::ir::{Node, Op};
use ferrocaffe_engine::plan::Plan;

use crate::kernels::{self, Hardware, Launch};

pub(crate) type Algo = ferrocaffe_gpu::autotune::Algo<AlgoFamily>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AlgoFamily {
    /// `depthwise.cl`, for one filter for each channel.
    Depthwise,
    /// A matrix product as a reduction, for few rows or little work.
    Dot,
    /// `implicit_gemm.cl`. Its variants are its tiles.
    ImplicitGemm,
    /// `direct_convolution.cl`, for any convolution.
    Direct,
}

impl AlgoFamily {
    pub const ALL: [Self; 4] = [Self::Depthwise, Self::Dot, Self::ImplicitGemm, Self::Direct];

    /// The variants that can run a step.
    fn variants(self, node: &Node, hardware: &Hardware) -> Vec<usize> {
        match self {
            Self::Depthwise => kernels::depthwise_variants(node, hardware),
            Self::Dot => Vec::from_iter(matches!(node.op, Op::MatMul(_)).then_some(0)),
            Self::ImplicitGemm => kernels::tiles(node, hardware),
            Self::Direct => Vec::from_iter(node.op.convolution().map(|_| 0)),
        }
    }
}

/// The variants of [`AlgoFamily::ImplicitGemm`].
pub const TILE_COUNT: usize = kernels::TILES.len();

/// A family that runs every step that it can, however slowly.
#[derive(Clone, Copy, Debug)]
pub struct Preference {
    pub family: AlgoFamily,
    /// The only variant to take. Otherwise steps take each in turn.
    pub variant: Option<usize>,
}

impl Preference {
    /// The variant whose turn it is, if any can run the step. `turn` is called only then.
    pub(crate) fn algo(self, node: &Node, hardware: &Hardware, turn: impl FnOnce() -> usize) -> Option<Algo> {
        let mut variants = self.family.variants(node, hardware);
        variants.retain(|&variant| self.variant.is_none_or(|only| only == variant));
        (!variants.is_empty()).then(|| Algo { family: self.family, index: variants[turn() % variants.len()] })
    }
}

/// The launches of an algorithm, apart from those for moments; `None` if it cannot run the step.
pub(crate) fn launches(algo: Algo, plan: &Plan, node: &Node, hardware: &Hardware) -> Option<Vec<Launch>> {
    let launches = match algo.family {
        AlgoFamily::Depthwise => kernels::depthwise(plan, node, hardware, algo.index),
        AlgoFamily::Dot => kernels::dot(plan, node, hardware),
        AlgoFamily::ImplicitGemm => kernels::implicit_gemm(plan, node, hardware, algo.index),
        AlgoFamily::Direct => Some(vec![kernels::direct_convolution(plan, node, hardware, node.op.convolution()?)]),
    };
    Some(kernels::typed(plan, launches?))
}

/// The algorithms that are worth timing, the most promising first. They are of one family, and sum in one order.
pub(crate) fn candidates(node: &Node, hardware: &Hardware) -> Vec<Algo> {
    let (family, indices) = match kernels::depthwise_variants(node, hardware)[..] {
        [] if kernels::suits_dot(node) => (AlgoFamily::Dot, vec![0]),
        [] => (AlgoFamily::ImplicitGemm, kernels::tile_candidates(node, hardware)),
        // The last, which takes any window, sums in another order.
        [ref unrolled @ .., _] if !unrolled.is_empty() => (AlgoFamily::Depthwise, unrolled.to_vec()),
        _ => (AlgoFamily::Depthwise, vec![0]),
    };
    indices.into_iter().map(|index| Algo { family, index }).collect()
}

/// An algorithm that needs nothing of the device.
pub(crate) fn last_resort(node: &Node) -> Algo {
    Algo { family: if node.op.convolution().is_some() { AlgoFamily::Direct } else { AlgoFamily::Dot }, index: 0 }
}
