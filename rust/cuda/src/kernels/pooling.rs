//! Launches for pooling and its gradient.

use ferrocaffe_engine::ir::{Axis, Element, Node, Op, PoolMethod, Pooling};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::windows::{REGISTER_PACK, entry_name};
use super::{File, Launch, Params, pack_width, widest_pack};

/// The most positions for which a kernel is unrolled.
const UNROLLED_POSITIONS: usize = 9;

/// The longest side, and stride, of a window for which a thread takes a patch of pixels.
const PATCH_WINDOW: usize = 3;

/// With up to so many packs of results the card is mostly idle, and a team of threads shares a large window.
const FEW_PACKS: usize = 1 << 14;
const TEAM: usize = 8;

pub(super) fn pool(plan: &Plan, node: &Node, pooling: &Pooling) -> Launch {
    let (is_forward, axes) = (matches!(node.op, Op::Pool(_)), [pooling.rows, pooling.columns]);
    let (fractions, winners) = match is_forward {
        true => (node.inputs.get(1).copied(), node.outputs.get(1).copied()),
        false => (None, node.inputs.get(1).copied()),
    };
    let are_bytes = winners.is_some_and(|winners| plan.tensor(winners).element == Element::U8);
    let method = match pooling.method {
        PoolMethod::Max => 0,
        PoolMethod::Average => 1,
        PoolMethod::Stochastic => 2,
    };
    let shared = format!("constexpr u32 METHOD = {method};\nconstexpr bool WINNERS_ARE_BYTES = {are_bytes};\n");
    let params = |packs: usize| {
        let params = Params::default().output(plan, node).value(node.inputs[0]).optional(fractions).optional(winners);
        axes.iter().fold(params.words([packs]).divisor(pooling.channels), Params::axis)
    };
    // A global window changes with the shape, which must not compile a kernel.
    let is_global = axes.iter().all(|axis| axis.kernel == axis.input && axis.stride == 1 && axis.pad == 0);
    let takes_patches = !is_global
        && axes.iter().all(|axis| axis.kernel.max(axis.stride) <= PATCH_WINDOW)
        && (are_bytes || winners.is_none())
        && (!is_forward || (pooling.method == PoolMethod::Max && axes.iter().all(|axis| axis.stride == 1)));

    if takes_patches {
        let width = pack_width(REGISTER_PACK, &[pooling.channels]);
        let side = |axis: Axis| axis.stride.max(2);
        let [rows, columns] =
            axes.map(|axis| if is_forward { axis.output } else { axis.input + axis.pad }.div_ceil(side(axis)));
        let count = pooling.batch * rows * columns * pooling.channels;
        if count <= shape::MAX_COUNT {
            let params = params(count / width).aligned().divisor(rows).divisor(columns);
            let mut launch = Launch::packed(File::PoolPatches, &(entry_name(node) + "_patches"), width, count, params);
            let of_axis = |(axis, [size, stride]): (Axis, [&str; 2])| {
                let Axis { kernel, stride: step, .. } = axis;
                format!("constexpr u32 {size} = {kernel}, {stride}_STRIDE = {step}, PATCH_{size} = {};\n", side(axis))
            };
            let sizes: String = axes.into_iter().zip([["HEIGHT", "ROW"], ["WIDTH", "COLUMN"]]).map(of_axis).collect();
            launch.source.generated = shared + &sizes;
            return launch;
        }
    }

    let (count, width) =
        (plan.tensor(node.outputs[0]).count(), pack_width(widest_pack(plan, node), &[pooling.channels]));
    let bounds = axes.map(|axis| if is_forward { axis.kernel } else { axis.kernel.div_ceil(axis.stride) });
    let [height, breadth] = if shape::count(&bounds) <= UNROLLED_POSITIONS && !is_global { bounds } else { [0; 2] };
    let packs = count / width;
    let takes_teams = is_forward && pooling.method == PoolMethod::Average && height == 0 && packs <= FEW_PACKS;
    let (entry, team) = if takes_teams { ("average_by_team".into(), TEAM) } else { (entry_name(node), 1) };
    let mut launch = Launch::packed(File::Pool, &entry, width, count * team, params(packs));
    launch.source.generated = format!("{shared}constexpr u32 HEIGHT = {height}, WIDTH = {breadth};\n");
    launch
}
