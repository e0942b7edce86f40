//! Launches for pooling and its gradient.

use ferrocaffe_engine::ir::{Axis, DType, Lrn, Node, Op, PoolMethod, Pooling, Tensor, ValueId};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::channel_formula::ChannelFormula;
use super::windows::{PACKED_LRN_SIZE, REGISTER_PACK, entry_name};
use super::{BLOCK, Card, File, Launch, Params, Pointer, WARP, moments, pack_width, widest_pack};

/// The most positions for which a kernel is unrolled.
const UNROLLED_POSITIONS: usize = 9;

/// The longest side, and stride, of a window for which a thread takes a patch of pixels.
const PATCH_WINDOW: usize = 3;

/// Lanes share a large window until so many threads fill the card, or until each has only one batch of loads.
const ENOUGH_THREADS: usize = 1 << 17;
const LOADS_PER_LANE: usize = 8;

/// As in `lrn_pool.cu`.
const WRITERS_PER_WARP: usize = WARP - 2;

/// For `pool_formulas.cu`: the most packs of channels of a block, and the blocks for each multiprocessor.
const FORMULA_BREADTH: usize = 16;
const FORMULA_BLOCKS: usize = 8;

/// A step that pools, or spreads a gradient.
struct Step<'a> {
    plan: &'a Plan,
    node: &'a Node,
    pooling: &'a Pooling,
    is_forward: bool,
    fractions: Option<ValueId>,
    argmax: Option<ValueId>,
}

impl Step<'_> {
    fn has_byte_argmax(&self) -> bool {
        self.argmax.is_some_and(|argmax| self.plan.tensor(argmax).dtype == DType::U8)
    }

    /// What `pool.cuh` expects to be defined.
    fn definitions(&self) -> String {
        let method = match self.pooling.method {
            PoolMethod::Max => 0,
            PoolMethod::Average => 1,
            PoolMethod::Stochastic => 2,
        };
        format!("constexpr u32 METHOD = {method};\nconstexpr bool ARGMAX_ARE_BYTES = {};\n", self.has_byte_argmax())
    }

    /// The `PoolParams` of `pool.cuh`.
    fn params(&self, packs: usize) -> Params {
        let Self { plan, node, pooling, fractions, argmax, .. } = *self;
        let params = Params::default().output(plan, node).value(node.inputs[0]).optional(fractions).optional(argmax);
        params
            .words([packs, plan.tensor(node.inputs[0]).pitch()])
            .divisor(pooling.channels)
            .axis(&pooling.rows)
            .axis(&pooling.columns)
    }

    /// The `PatchParams` of `patches.cuh`, and what that expects to be defined.
    fn by_patches(&self, width: usize) -> (Params, String) {
        let Patches { rows, columns, count } = patches(self.pooling, self.is_forward);
        let of_axis = |(axis, [size, stride]): (Axis, [&str; 2])| {
            let (Axis { kernel, stride: step, .. }, side) = (axis, patch_side(&axis));
            format!("constexpr u32 {size} = {kernel}, {stride}_STRIDE = {step}, PATCH_{size} = {side};\n")
        };
        let axes = [self.pooling.rows, self.pooling.columns].into_iter();
        let sizes: String = axes.zip([["HEIGHT", "ROW"], ["WIDTH", "COLUMN"]]).map(of_axis).collect();
        (self.params(count / width).aligned().divisor(rows).divisor(columns), self.definitions() + &sizes)
    }
}

fn patch_side(axis: &Axis) -> usize {
    axis.stride.max(2)
}

struct Patches {
    /// Down and across one image.
    rows: usize,
    columns: usize,
    /// The channels of all patches.
    count: usize,
}

fn patches(pooling: &Pooling, is_forward: bool) -> Patches {
    let along = |axis: Axis| if is_forward { axis.output } else { axis.input + axis.pad }.div_ceil(patch_side(&axis));
    let [rows, columns] = [pooling.rows, pooling.columns].map(along);
    Patches { rows, columns, count: shape::count(&[pooling.batch, rows, columns, pooling.channels]) }
}

/// A global window changes with the shape, which must not compile a kernel.
fn is_global(pooling: &Pooling) -> bool {
    [pooling.rows, pooling.columns].iter().all(|axis| axis.kernel == axis.input && axis.stride == 1 && axis.pad == 0)
}

fn suits_patches(pooling: &Pooling, is_forward: bool) -> bool {
    !is_global(pooling)
        && [pooling.rows, pooling.columns].iter().all(|axis| axis.kernel.max(axis.stride) <= PATCH_WINDOW)
        && patches(pooling, is_forward).count <= shape::MAX_COUNT
}

/// How many threads share each window: a power of two.
fn window_lanes(pooling: &Pooling, packs: usize) -> usize {
    if pooling.method == PoolMethod::Stochastic {
        return 1;
    }
    let most = 1 << (ENOUGH_THREADS / packs.max(1)).clamp(1, BLOCK).ilog2();
    pooling.taps().div_ceil(LOADS_PER_LANE).next_power_of_two().min(most)
}

pub(super) fn pool(plan: &Plan, node: &Node, pooling: &Pooling) -> Launch {
    let is_forward = matches!(node.op, Op::Pool(_));
    let axes = [pooling.rows, pooling.columns];
    let (fractions, argmax) = match is_forward {
        true => (node.inputs.get(1).copied(), node.outputs.get(1).copied()),
        false => (None, node.inputs.get(1).copied()),
    };
    let step = Step { plan, node, pooling, is_forward, fractions, argmax };
    let takes_patches = suits_patches(pooling, is_forward)
        && (step.has_byte_argmax() || argmax.is_none())
        && plan.tensor(node.inputs[0]).gap == 0
        && (!is_forward || (pooling.method == PoolMethod::Max && axes.iter().all(|axis| axis.stride == 1)));
    if takes_patches {
        let width = pack_width(REGISTER_PACK, &[pooling.channels]);
        let count = patches(pooling, is_forward).count;
        let (params, definitions) = step.by_patches(width);
        let mut launch = Launch::packed(File::PoolPatches, &(entry_name(node) + "_patches"), width, count, params);
        launch.source.generated = definitions;
        return launch;
    }

    let count = plan.tensor(node.outputs[0]).count();
    let width = pack_width(widest_pack(plan, node), &[pooling.channels]);
    let bounds = axes.map(|axis| if is_forward { axis.kernel } else { axis.kernel.div_ceil(axis.stride) });
    let is_unrolled = shape::count(&bounds) <= UNROLLED_POSITIONS && !is_global(pooling);
    let ([height, breadth], packs) = (if is_unrolled { bounds } else { [0; 2] }, count / width);
    let lanes = if is_forward && !is_unrolled { window_lanes(pooling, packs) } else { 1 };
    let mut launch = match lanes {
        1 => Launch::packed(File::Pool, &entry_name(node), width, count, step.params(packs)),
        _ => {
            let params = step.params(packs).aligned().words([lanes]);
            Launch::packed(File::Pool, "pool_by_lanes", width, count * lanes, params)
        }
    };
    launch.source.generated = format!("{}constexpr u32 HEIGHT = {height}, WIDTH = {breadth};\n", step.definitions());
    launch
}

/// With a smaller stride each pixel would be normalised too often, and with a larger one patches outgrow the registers.
pub(crate) fn can_join_lrn(lrn: &Lrn, pooling: &Pooling) -> bool {
    (pooling.method, pooling.rows.stride, pooling.columns.stride) == (PoolMethod::Max, 2, 2)
        && lrn.size <= PACKED_LRN_SIZE
        && pooling.channels.is_multiple_of(REGISTER_PACK)
        && [true, false].into_iter().all(|is_forward| suits_patches(pooling, is_forward))
}

pub(super) fn with_lrn(plan: &Plan, node: &Node, lrn: &Lrn, pooling: &Pooling) -> Launch {
    let is_forward = matches!(node.op, Op::LrnPool(..));
    let argmax = if is_forward { node.outputs.get(1) } else { node.inputs.get(2) }.copied();
    let step = Step { plan, node, pooling, is_forward, fractions: None, argmax };
    let (params, definitions) = step.by_patches(REGISTER_PACK);
    let params = params.optional(node.inputs.get(1).copied()).lrn(lrn);
    let warps = (patches(pooling, is_forward).count / REGISTER_PACK).div_ceil(WRITERS_PER_WARP);
    let mut launch = Launch::new(File::LrnPool, entry_name(node), warps * WARP, params);
    launch.source.generated = format!("{definitions}constexpr u32 REACH = {};\n", lrn.size / 2);
    launch
}

/// Whether `pool_formulas.cu` takes this pooling or its gradient. With a stride of 1 each pixel is in too many windows.
pub(crate) fn can_fuse_pooling(node: &Node, values: &[Tensor]) -> bool {
    let (Op::Pool(pooling) | Op::PoolGradient(pooling)) = &node.op else { return false };
    let argmax = if matches!(node.op, Op::Pool(_)) { node.outputs.get(1) } else { node.inputs.get(1) };
    pooling.method != PoolMethod::Stochastic
        && (pooling.rows.stride, pooling.columns.stride) == (2, 2)
        && pooling.channels.is_multiple_of(REGISTER_PACK)
        && values[node.inputs[0]].dtype == values[node.outputs[0]].dtype
        && argmax.is_none_or(|&argmax| values[argmax].dtype == DType::U8)
        && suits_patches(pooling, false)
}

/// The launches of a fusion whose main part pools, or spreads a gradient.
pub(super) fn with_formula(plan: &Plan, node: &Node, pooling: &Pooling, card: &Card) -> Vec<Launch> {
    let parts = node.parts();
    let (main, is_forward) = (parts.main, parts.post_op.is_none());
    let argmax = if is_forward { main.outputs.get(1) } else { main.inputs.get(1) }.copied();
    let (params, definitions) =
        Step { plan, node: main, pooling, is_forward, fractions: None, argmax }.by_patches(REGISTER_PACK);
    let formula = match is_forward {
        true => ChannelFormula::before(plan, parts.prologue, main.inputs[0]),
        false => ChannelFormula::after(plan, parts.post_op, main.outputs[0]),
    };
    let map = parts.post_op.filter(|post_op| matches!(post_op.op, Op::Map(_))).map(|map| map.outputs[0]);
    let is_sums = !is_forward && map.is_none();

    let elements = if is_forward { plan.tensor(main.outputs[0]).count() } else { patches(pooling, false).count };
    let (packs, count) = (pooling.channels / REGISTER_PACK, elements / pooling.channels);
    let breadth = packs.next_power_of_two().min(FORMULA_BREADTH);
    let columns = packs.div_ceil(breadth);
    let rows = (FORMULA_BLOCKS * card.multiprocessors / columns).clamp(1, count.div_ceil(BLOCK / breadth));
    let params = params.formula_operands(plan, &formula).pointer(map.map_or(Pointer::Workspace, Pointer::Value));
    let params = params.words([map.map_or(0, |image| plan.tensor(image).pitch()), breadth, count]);
    let params = params.without(node.hidden().next());
    let entry = if is_forward { "pool_of_map" } else { "of_pool_gradient" };
    let mut launch = Launch::new(File::PoolFormulas, entry, 0, params).typed(plan, main, Some(main.inputs[0]));
    launch.grid = [columns as u32, rows as u32];
    launch.source.generated = format!(
        "{definitions}constexpr bool IS_SUMS = {is_sums}, IS_STORED = {};\n{}",
        node.hidden().next().is_none(),
        formula.definition("Fused")
    );
    [launch].into_iter().chain(is_sums.then(|| moments::merge_parts(plan, parts, rows)).flatten()).collect()
}
