//! The algorithms that compete for convolutions and matrix products.

use ferrocaffe_engine::ir::Node;
use ferrocaffe_engine::plan::Plan;

use crate::kernels::{self, Hardware, Launch};

pub(crate) type Algo = ferrocaffe_gpu::autotune::Algo<AlgoFamily>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AlgoFamily {
    /// `depthwise.cl`, for one filter for each channel.
    Depthwise,
    /// A matrix product as a reduction, for few rows or little work.
    Dot,
    /// `implicit_gemm.cl`. A variant is a tile and a way to split the depth.
    ImplicitGemm,
    /// `direct_convolution.cl`, for any convolution.
    Direct,
}

/// A family that runs every step that it can, however slowly, with each of its variants in turn.
#[derive(Clone, Copy, Debug)]
pub struct Preference {
    pub family: AlgoFamily,
    /// Of the implicit GEMM, the only one of the [`TILE_COUNT`] tiles to take.
    pub tile: Option<usize>,
}

pub const TILE_COUNT: usize = kernels::TILES.len();

impl Preference {
    /// The variant whose turn it is, if any can run the step. `turn` is called only then.
    pub(crate) fn algo(self, plan: &Plan, node: &Node, hardware: &Hardware, turn: impl FnOnce() -> usize) -> Option<Algo> {
        let mut variants = self.family.variants(plan, node, hardware);
        variants.retain(|algo| self.tile.is_none_or(|tile| tile == kernels::tile_of(algo.index)));
        variants.sort_by_key(|algo| algo.index);
        (!variants.is_empty()).then(|| variants[turn() % variants.len()])
    }
}

impl AlgoFamily {
    /// In the order of preference, where nothing has been timed.
    pub const ALL: [Self; 4] = [Self::Depthwise, Self::Dot, Self::ImplicitGemm, Self::Direct];

    /// The variants that may suit a step, the most promising first.
    pub(crate) fn variants(self, plan: &Plan, node: &Node, hardware: &Hardware) -> Vec<Algo> {
        let indices = match self {
            Self::Depthwise => kernels::depthwise_variants(node, hardware),
            Self::Dot => Vec::from_iter(matches!(node.op, ferrocaffe_engine::ir::Op::MatMul(_)).then_some(0)),
            Self::ImplicitGemm => kernels::implicit_gemm_variants(plan, node, hardware),
            Self::Direct => Vec::from_iter(node.op.convolution().map(|_| 0)),
        };
        indices.into_iter().map(|index| Algo { family: self, index }).collect()
    }
}

/// The launches of an algorithm, apart from those for moments; `None` if it cannot run the step.
pub(crate) fn launches(algo: Algo, plan: &Plan, node: &Node, hardware: &Hardware) -> Option<Vec<Launch>> {
    match algo.family {
        AlgoFamily::Depthwise => kernels::depthwise(plan, node, hardware, algo.index),
        AlgoFamily::Dot => kernels::dot(plan, node, hardware),
        AlgoFamily::ImplicitGemm => kernels::implicit_gemm(plan, node, hardware, algo.index),
        AlgoFamily::Direct => Some(vec![kernels::direct_convolution(plan, node, hardware, node.op.convolution()?)]),
    }
}

/// The algorithms that are worth timing, the most promising first. There is at least one.
pub(crate) fn candidates(plan: &Plan, node: &Node, hardware: &Hardware) -> Vec<Algo> {
    let [depthwise, dot, tiled, direct] = AlgoFamily::ALL.map(|family| family.variants(plan, node, hardware));
    match () {
        () if !depthwise.is_empty() => depthwise,
        () if tiled.is_empty() => [dot, direct].concat(),
        () if kernels::suits_dot(node) => [dot, tiled].concat(),
        () => tiled,
    }
}

/// An algorithm that needs nothing of the device.
pub(crate) fn last_resort(node: &Node) -> Algo {
    Algo { family: if node.op.convolution().is_some() { AlgoFamily::Direct } else { AlgoFamily::Dot }, index: 0 }
}
