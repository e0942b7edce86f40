//! Launches that slide a window: LRN, and convolution without a library.

use ferrocaffe_engine::ir::{Axis, Convolution, Lrn, Node, Op};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape::{self, MAX_AXES};

use super::{BLOCK, File, Launch, Params, WARP, is_readable_early, pack_width, widest_pack};

/// The widest LRN window that the packed kernels hold in registers.
pub(super) const PACKED_LRN_SIZE: usize = 5;

/// The pack of kernels that hold several in registers, whatever the element type.
pub(super) const REGISTER_PACK: usize = 4;

/// The most positions for which a depthwise kernel is unrolled.
const UNROLLED_TAPS: usize = 25;

/// The pixels of a thread, and the most packs of channels of a block, in `depthwise.cu`.
const DEPTHWISE_RUNS: [usize; 3] = [1, 4, 7];
const DEPTHWISE_BREADTH: usize = 8;

/// The pixels of a thread in `repack.cu`.
const REPACK_RUN: usize = 4;

/// How many variants [`depthwise`] has.
pub const DEPTHWISE_VARIANTS: usize = DEPTHWISE_RUNS.len();

pub(super) fn entry_name(node: &Node) -> String {
    node.op.name().replace('-', "_")
}

/// The launch of one variant of a convolution with one filter for each channel, or of its input gradient, if the node
/// is one.
pub fn depthwise(plan: &Plan, node: &Node, variant: usize) -> Option<Launch> {
    let (Op::Convolve(geometry) | Op::ConvolveInputGradient(geometry)) = &node.op else { return None };
    let (&Convolution { batch, channels, filters, groups, .. }, [rows, columns]) = (geometry, &geometry.axes[..])
    else {
        return None;
    };
    let run = *DEPTHWISE_RUNS.get(variant)?;
    let shares_rows = matches!(node.op, Op::Convolve(_)) && rows.dilation == 1 && rows.stride < rows.kernel;
    if channels != groups || filters != groups || geometry.taps() > UNROLLED_TAPS || (run > 1 && !shares_rows) {
        return None;
    }
    let output = &plan.tensor(node.outputs[0]).shape;
    let width = pack_width(REGISTER_PACK, &[channels]);
    let breadth = (channels / width).next_power_of_two().min(DEPTHWISE_BREADTH);
    let blocks_per_pixel = (channels / width).div_ceil(breadth);
    let runs_per_column = output[2].div_ceil(run);
    let is_stable = is_readable_early(plan, node, node.inputs[1]);
    let runs = batch * runs_per_column * output[3];
    let params = Params::default().output(plan, node).value(node.inputs[0]).value(node.inputs[1]);
    let params =
        params.words([is_stable.into(), channels, runs, breadth]).divisor(blocks_per_pixel).divisor(runs_per_column);
    let mut launch = Launch::packed(File::Depthwise, &entry_name(node), width, 0, params.axis(rows).axis(columns));
    launch.grid[0] = (runs.div_ceil(BLOCK / breadth) * blocks_per_pixel) as u32;
    let (height, breadth) = (rows.kernel, columns.kernel);
    let stride = if run > 1 { rows.stride } else { 1 };
    launch.source.generated =
        format!("constexpr u32 HEIGHT = {height}, WIDTH = {breadth}, RUN = {run}, ROW_STRIDE = {stride};\n");
    Some(launch.typed(plan, node, Some(node.inputs[0])))
}

pub(super) fn lrn(plan: &Plan, node: &Node, lrn: &Lrn) -> Launch {
    let output = plan.tensor(node.outputs[0]);
    let (count, channels) = (output.count(), output.shape[1]);
    let width = if lrn.size <= PACKED_LRN_SIZE { pack_width(REGISTER_PACK, &[channels]) } else { 1 };
    let params = Params::default().output(plan, node).value(node.inputs[0]).optional(node.inputs.get(1).copied());
    let params = params.words([count / width]).divisor(channels).words([(lrn.size / 2).min(channels)]);
    Launch::packed(File::Lrn, &entry_name(node), width, count, params.lrn(lrn))
}

pub(super) fn repack(plan: &Plan, node: &Node, geometry: &Convolution) -> Launch {
    let count = plan.tensor(node.outputs[0]).count();
    let rows = geometry.axes[0].output;
    let runs = rows.div_ceil(REPACK_RUN);
    let (count, width) = match node.op {
        Op::Repack(_) => (count / rows * runs, pack_width(widest_pack(plan, node), &[geometry.filters])),
        _ => (count, 1),
    };
    let params = Params::default().output(plan, node).value(node.inputs[0]).words([count / width]);
    let params = geometry.axes.iter().fold(params.divisor(geometry.channels).divisor(geometry.filters), Params::axis);
    Launch::packed(File::Repack, &entry_name(node), width, count, params.divisor(runs))
}

pub(super) fn direct_convolution(plan: &Plan, node: &Node, geometry: &Convolution) -> Launch {
    let count = plan.tensor(node.outputs[0]).count();
    let channels_last = geometry.axes.len() == 2 && node.op.convolution().is_some();
    let mut params = Params::default().output(plan, node).value(node.inputs[0]).optional(node.inputs.get(1).copied());
    params = params.words([count, geometry.batch, geometry.filters / geometry.groups, geometry.axes.len()]);
    let gap = |value| plan.tensor(value).gap;
    let gaps = match node.op {
        Op::Convolve(_) => [gap(node.inputs[0]), 0, 0],
        Op::ConvolveInputGradient(_) => [0, 0, gap(node.inputs[0])],
        Op::ConvolveFilterGradient(_) => [gap(node.inputs[0]), 0, gap(node.inputs[1])],
        _ => [0; 3],
    };
    for (shape, gap) in [geometry.input_shape(), geometry.filter_shape(), geometry.output_shape()].iter().zip(gaps) {
        let pitch = if channels_last { shape[1] + gap } else { 0 };
        params = params.divisor(shape[1].max(1)).divisor(shape::count(&shape[2..])).words([pitch]);
    }
    let axes = geometry.axes.iter().rev().chain(std::iter::repeat(&Axis::UNIT)).take(MAX_AXES);
    let lanes = if matches!(node.op, Op::ConvolveFilterGradient(_)) { WARP } else { 1 };
    Launch::new(File::DirectConvolution, entry_name(node), count * lanes, axes.fold(params, Params::axis))
}
