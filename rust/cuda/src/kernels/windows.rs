//! Launches that slide a window: pooling, LRN, and convolution without a library.

use ferrocaffe_engine::ir::{Axis, Convolution, Element, Lrn, Node, Op, PoolMethod, Pooling};
use ferrocaffe_engine::plan::{Plan, Stage};
use ferrocaffe_engine::shape::{self, MAX_AXES};

use super::{BLOCK, File, Launch, Params, WARP, pack_width, widest_pack};

/// The widest LRN window that the packed kernels hold in registers.
const PACKED_LRN_SIZE: usize = 5;

/// The pack of kernels that hold several in registers, whatever the element type.
const REGISTER_PACK: usize = 4;

/// The most positions for which a kernel is unrolled, in pooling and in depthwise convolution.
const UNROLLED_POOLING: usize = 9;
const UNROLLED_TAPS: usize = 25;

/// The pixels of a thread, and the most packs of channels of a block, in `depthwise.cu`.
const DEPTHWISE_RUNS: [usize; 3] = [1, 4, 7];
const DEPTHWISE_BREADTH: usize = 8;

/// How many variants [`depthwise`] has.
pub const DEPTHWISE_VARIANTS: usize = DEPTHWISE_RUNS.len();

fn entry_name(node: &Node) -> String {
    node.op.name().replace('-', "_")
}

pub(super) fn pool(plan: &Plan, node: &Node, pooling: &Pooling) -> Launch {
    let (count, width) =
        (plan.tensor(node.outputs[0]).count(), pack_width(widest_pack(plan, node), &[pooling.channels]));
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
    let most = |axis: Axis| if let Op::Pool(_) = node.op { axis.kernel } else { axis.kernel.div_ceil(axis.stride) };
    // A global window changes with the shape, which must not compile a kernel.
    let is_global = pooling.rows.output == 1 && pooling.rows.kernel == pooling.rows.input && pooling.rows.stride == 1;
    let bounds = [pooling.rows, pooling.columns].map(most);
    let [height, breadth] = if shape::count(&bounds) <= UNROLLED_POOLING && !is_global { bounds } else { [0; 2] };
    let mut launch = Launch::packed(File::Pool, &entry_name(node), width, count, params);
    launch.source.generated = format!(
        "constexpr u32 METHOD = {method}, HEIGHT = {height}, WIDTH = {breadth};\n\
         constexpr bool WINNERS_ARE_BYTES = {are_bytes};\n"
    );
    launch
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
    let (output, width) = (&plan.tensor(node.outputs[0]).shape, pack_width(REGISTER_PACK, &[channels]));
    let breadth = (channels / width).next_power_of_two().min(DEPTHWISE_BREADTH);
    let (blocks_per_pixel, runs_per_column) = ((channels / width).div_ceil(breadth), output[2].div_ceil(run));
    let is_stable = plan.values[node.inputs[1]].stable && node.stage != Stage::Setup;
    let runs = batch * runs_per_column * output[3];
    let params = Params::default().output(plan, node).value(node.inputs[0]).value(node.inputs[1]);
    let params =
        params.words([is_stable.into(), channels, runs, breadth]).divisor(blocks_per_pixel).divisor(runs_per_column);
    let mut launch = Launch::packed(File::Depthwise, &entry_name(node), width, 0, params.axis(rows).axis(columns));
    launch.grid[0] = (runs.div_ceil(BLOCK / breadth) * blocks_per_pixel) as u32;
    let (height, breadth, stride) = (rows.kernel, columns.kernel, if run > 1 { rows.stride } else { 1 });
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
    let width = if let Op::Repack(_) = node.op { pack_width(widest_pack(plan, node), &[geometry.filters]) } else { 1 };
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
