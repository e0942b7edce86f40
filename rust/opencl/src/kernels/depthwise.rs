//! Launches of convolutions with one filter for each channel, and of their gradients.

use ferrocaffe_engine::ir::{Axis, Convolution, Node, Op, Reduction};
use ferrocaffe_engine::plan::Plan;

use super::formulas::fold_parts;
use super::{Arguments, Hardware, Launch, Operand, file_named, width_for};

/// The pixels of a work-item and the size of its work-group, for each variant after the first. That takes any window.
const RUNS: [[usize; 2]; 3] = [[4, 128], [7, 64], [1, 64]];

/// The most positions for which a kernel is unrolled.
const UNROLLED_TAPS: usize = 25;

/// The most packs of channels that lie side by side in a work-group.
const BREADTH: usize = 8;

const WGRAD_ITEMS_PER_COMPUTE_UNIT: usize = 2048;

fn geometry(node: &Node) -> Option<&Convolution> {
    let is_depthwise = |geometry: &&Convolution| {
        geometry.axes.len() == 2 && geometry.channels == geometry.groups && geometry.filters == geometry.groups
    };
    node.op.convolution().filter(is_depthwise)
}

/// The axes along which the step is a plain convolution with a small window, if it is one.
fn as_small_convolution(node: &Node) -> Option<[Axis; 2]> {
    let geometry = geometry(node).filter(|geometry| geometry.taps() <= UNROLLED_TAPS)?;
    let turned = |axis: Axis| {
        let pad = ((axis.kernel - 1) * axis.dilation).wrapping_sub(axis.pad);
        (axis.stride == 1).then_some(Axis { input: axis.output, output: axis.input, pad, ..axis })
    };
    match node.op {
        Op::Convolve(_) => Some([geometry.axes[0], geometry.axes[1]]),
        Op::ConvolveInputGradient(_) => Some([turned(geometry.axes[0])?, turned(geometry.axes[1])?]),
        _ => None,
    }
}

/// The variants that can run a step, the most promising first.
pub(crate) fn variants(node: &Node, hardware: &Hardware) -> Vec<usize> {
    let rows = as_small_convolution(node).map(|[rows, _]| rows);
    let suits = |&variant: &usize| {
        let [run, group] = RUNS[variant - 1];
        let shares_rows = |rows: Axis| rows.dilation == 1 && rows.stride < rows.kernel;
        group <= hardware.group && rows.is_some_and(|rows| run == 1 || shares_rows(rows))
    };
    (1..=RUNS.len()).filter(suits).chain(geometry(node).map(|_| 0)).collect()
}

pub(crate) fn launches(plan: &Plan, node: &Node, hardware: &Hardware, variant: usize) -> Option<Vec<Launch>> {
    let geometry = geometry(node).filter(|_| variants(node, hardware).contains(&variant))?;
    let (&Convolution { batch, channels, .. }, axes) = (geometry, [geometry.axes[0], geometry.axes[1]]);
    let (width, is_dgrad) = (width_for(&[channels]), matches!(node.op, Op::ConvolveInputGradient(_)));
    let packs = channels / width;
    let launch = |entry, group, output: Arguments, items, divisors: [usize; 3], axes: [Axis; 2]| {
        let arguments =
            divisors.into_iter().fold(output.values(&node.inputs, 2).words([items, channels]), Arguments::divisor);
        let arguments = axes.iter().fold(arguments.words([is_dgrad.into()]), Arguments::axis);
        Launch {
            products: geometry.products(),
            ..Launch::new(file_named!("depthwise.cl"), entry, group, width, items, arguments)
        }
    };
    let (output, count) = (Arguments::default().output(plan, node), plan.tensor(node.outputs[0]).count());

    if let Op::ConvolveFilterGradient(_) = node.op {
        let lines = batch * axes[0].output;
        let parts = (hardware.compute_units * WGRAD_ITEMS_PER_COMPUTE_UNIT / (count / width)).min(lines).max(2);
        let to_workspace = Arguments::default().buffer(Operand::Workspace(0));
        let of_parts =
            launch("depthwise_wgrad", hardware.group, to_workspace, parts * count / width, [packs, lines, parts], axes);
        return Some(vec![of_parts, fold_parts(plan, node, hardware, Reduction::Sum, 1, parts)?]);
    }
    let Some([run, group]) = variant.checked_sub(1).map(|index| RUNS[index]) else {
        return Some(vec![launch("depthwise", hardware.group, output, count / width, [packs, 1, 1], axes)]);
    };
    let [rows, columns] = as_small_convolution(node)?;
    let breadth = packs.next_power_of_two().min(BREADTH);
    let (bands, runs) = (packs.div_ceil(breadth), rows.output.div_ceil(run));
    let items = batch * bands * runs * columns.output * breadth;
    let launch = launch("depthwise_runs", group, output, items, [breadth, bands, runs], [rows, columns])
        .defining([
            ("RUN", run),
            ("ROW_STRIDE", if run > 1 { rows.stride } else { 1 }),
            ("TURNS_WINDOW", is_dgrad.into()),
        ])
        .defining([("WINDOW_ROWS", rows.kernel), ("WINDOW_COLUMNS", columns.kernel)]);
    Some(vec![launch])
}
