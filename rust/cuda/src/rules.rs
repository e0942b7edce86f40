//! Which steps take views and fused formulas. The kernels must keep what these promise the planner.

use ferrocaffe_engine::ir::{Node, Op, PoolMethod, Tensor, ValueId};
use ferrocaffe_engine::plan::{Fuses, Fusions};

use crate::kernels::{can_fuse_depthwise, can_fuse_pooling, can_pipeline};

pub(crate) const FUSIONS: Fusions = Fusions { least_count: 1 << 19, anywhere, on_tensor_cores };

/// With up to so many filters, a 1x1 convolution waits for memory more than for arithmetic.
const MEMORY_BOUND_FILTERS: usize = 512;

pub(crate) fn takes_view(node: &Node, value: ValueId) -> bool {
    let is_input = |position: usize| node.inputs.get(position) == Some(&value);
    let is_in_epilogue = !node.inputs.contains(&value) && node.outputs.iter().skip(1).all(|&other| other != value);
    match &node.op {
        Op::Map(_) => node.inputs.contains(&value) || node.outputs.len() == 1,
        Op::Reduce { .. } => node.values().skip(node.inputs.len()).all(|other| other != value),
        Op::Moments | Op::Copy { .. } => true,
        Op::Pool(pooling) => pooling.method != PoolMethod::Stochastic && (is_input(0) || is_in_epilogue),
        Op::PoolGradient(_) | Op::ConvolvePlanes(_) => is_in_epilogue,
        op => op.convolution().is_some_and(|geometry| {
            let is_filter = match op {
                Op::ConvolveFilterGradient(_) => !node.inputs.contains(&value),
                _ => is_input(1),
            };
            geometry.axes.len() == 2 && geometry.groups == 1 && !is_filter
        }),
    }
}

fn anywhere(main: &Node, values: &[Tensor]) -> Fuses {
    match main.op {
        Op::Pool(_) => Fuses { hidden_prologue: can_fuse_pooling(main, values), ..Fuses::NOTHING },
        Op::PoolGradient(_) => Fuses { post_op: can_fuse_pooling(main, values), ..Fuses::NOTHING },
        Op::Convolve(_) | Op::ConvolveInputGradient(_) if can_fuse_depthwise(&main.op) => Fuses::ALL,
        _ => Fuses::NOTHING,
    }
}

fn on_tensor_cores(main: &Node, values: &[Tensor]) -> Fuses {
    match &main.op {
        op if op.convolution().is_none() || !can_pipeline(op, values[main.inputs[0]].dtype) => Fuses::NOTHING,
        Op::ConvolveFilterGradient(geometry) => {
            Fuses { hidden_prologue: geometry.filters / geometry.groups <= MEMORY_BOUND_FILTERS, ..Fuses::NOTHING }
        }
        _ => Fuses { filter_gradient: false, ..Fuses::ALL },
    }
}
