//! Launches that slide a window: pooling, LRN, and convolution without a library.

use ferrocaffe_engine::ir::{Axis, Convolution, Element, Lrn, Node, Op, PoolMethod, Pooling};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape::{self, MAX_AXES};

use super::{File, Launch, Params, WARP, pack_width};

/// The widest LRN window that the packed kernels hold in registers.
const PACKED_LRN_SIZE: usize = 5;

fn entry_name(node: &Node) -> String {
    node.op.name().replace('-', "_")
}

pub(super) fn pool(plan: &Plan, node: &Node, pooling: &Pooling) -> Launch {
    let (count, width) = (plan.tensor(node.outputs[0]).count(), pack_width(&[pooling.channels]));
    let (fractions, winners) = match node.op {
        Op::Pool(_) => (node.inputs.get(1).copied(), node.outputs.get(1).copied()),
        _ => (None, node.inputs.get(1).copied()),
    };
    let are_bytes = winners.is_some_and(|winners| plan.tensor(winners).element == Element::U8);
    let method = match pooling.method {
        PoolMethod::Max => 0,
        PoolMethod::Average => 1,
        PoolMethod::Stochastic => 2,
    };
    let params = Params::default().output(plan, node).value(node.inputs[0]).optional(fractions).optional(winners);
    let params = params.words([count / width]).divisor(pooling.channels).axis(&pooling.rows).axis(&pooling.columns);
    Launch::packed(File::Pool, &entry_name(node), width, count, params.words([method, are_bytes.into()]))
}

pub(super) fn lrn(plan: &Plan, node: &Node, lrn: &Lrn) -> Launch {
    let output = plan.tensor(node.outputs[0]);
    let (count, channels) = (output.count(), output.shape[1]);
    let width = if lrn.size <= PACKED_LRN_SIZE { pack_width(&[channels]) } else { 1 };
    let params = Params::default().output(plan, node).value(node.inputs[0]).optional(node.inputs.get(1).copied());
    let params = params.words([count / width]).divisor(channels).words([(lrn.size / 2).min(channels)]);
    Launch::packed(
        File::Lrn,
        &entry_name(node),
        width,
        count,
        params.floats([lrn.alpha / lrn.size as f32, lrn.beta, lrn.k]),
    )
}

pub(super) fn repack(plan: &Plan, node: &Node, geometry: &Convolution) -> Launch {
    let count = plan.tensor(node.outputs[0]).count();
    let width = if let Op::Repack(_) = node.op { pack_width(&[geometry.filters]) } else { 1 };
    let params = Params::default().output(plan, node).value(node.inputs[0]).words([count / width]);
    let params = geometry.axes.iter().fold(params.divisor(geometry.channels).divisor(geometry.filters), Params::axis);
    Launch::packed(File::Repack, &entry_name(node), width, count, params)
}

pub(super) fn direct_convolution(plan: &Plan, node: &Node, geometry: &Convolution) -> Launch {
    let count = plan.tensor(node.outputs[0]).count();
    let channels_last = geometry.axes.len() == 2 && node.op.convolution().is_some();
    let mut params = Params::default().output(plan, node).value(node.inputs[0]).optional(node.inputs.get(1).copied());
    params = params.words([count, geometry.batch, geometry.filters / geometry.groups, geometry.axes.len()]);
    for shape in [geometry.input_shape(), geometry.filter_shape(), geometry.output_shape()] {
        params = params.divisor(shape[1].max(1)).divisor(shape::count(&shape[2..])).words([channels_last.into()]);
    }
    let axes = geometry.axes.iter().rev().chain(std::iter::repeat(&Axis::UNIT)).take(MAX_AXES);
    let team = if matches!(node.op, Op::ConvolveFilterGradient(_)) { WARP } else { 1 };
    Launch::new(File::DirectConvolution, entry_name(node), count * team, axes.fold(params, Params::axis))
}
