//! The launches of a depthwise convolution, or of its gradients, with the formulas beside them.

use ferrocaffe_engine::ir::{Axis, Convolution, Node, Op, Parts};
use ferrocaffe_engine::plan::Plan;
use itertools::iproduct;

use super::channel_formula::{ChannelFormula, epilogue_definitions};
use super::implicit_gemm::split_k_reduce;
use super::windows::REGISTER_PACK;
use super::{BLOCK, Card, File, Launch, OperandDTypes, Params, Pointer, moments};

/// As in `fused_depthwise.cu`.
const MAX_BREADTH: usize = 48;

/// A strip's threads cover up to so many columns.
const MAX_LANES: usize = 64;

/// A block has at least so many rows, and one more on each side as a halo.
const LEAST_ROWS: usize = 8;

const MAX_GRID_ROWS: usize = 65_535;

/// Whether it has one padded 3x3 filter for each channel of whole packs, and a stride of 1 or 2.
pub(super) fn is_depthwise_3x3(&Convolution { channels, filters, groups, ref axes, .. }: &Convolution) -> bool {
    let suits = |axis: &Axis| (axis.kernel, axis.pad, axis.dilation, axis.stride) == (3, 1, 1, axes[0].stride);
    (channels, filters, axes.len()) == (groups, groups, 2)
        && channels.is_multiple_of(REGISTER_PACK)
        && axes.iter().all(suits)
        && axes[0].stride <= 2
}

/// Whether `fused_depthwise.cu` takes this convolution, or these gradients.
pub(crate) fn can_fuse_depthwise(op: &Op) -> bool {
    op.convolution().is_some_and(|geometry| is_depthwise_3x3(geometry) && geometry.axes[1].output <= MAX_GRID_ROWS)
}

/// How a block's threads cover a row.
struct Threads {
    /// The packs of channels, and the columns, of which so many on each side are a halo.
    breadth: usize,
    lanes: usize,
    halo: usize,
    /// The blocks that it takes to cover all channels, and all columns.
    columns: usize,
    strips: usize,
}

impl Threads {
    /// With the fewest blocks, if their accesses still fill sectors and mostly cache lines.
    fn new(packs: usize, width: usize, pack_bytes: usize) -> Self {
        let choices = iproduct!(1..=MAX_BREADTH.min(packs), [0, 1]).filter_map(|(breadth, halo)| {
            let most = (BLOCK / breadth).min(MAX_LANES) - 2 * halo;
            let strips = width.div_ceil(most);
            let lanes = width.div_ceil(strips) + 2 * halo;
            ((strips > 1) == (halo > 0)).then_some(Self {
                breadth,
                lanes,
                halo,
                columns: packs.div_ceil(breadth),
                strips,
            })
        });
        let cost = |threads: &Self| {
            let bytes = threads.breadth * pack_bytes;
            let waste = if threads.columns == 1 { 0 } else { 16 + if bytes.is_multiple_of(64) { 0 } else { 32 } };
            threads.columns * threads.strips * (100 + 100 * waste / bytes + 10 * threads.halo)
        };
        choices.min_by_key(cost).expect("one pack should fit any width")
    }
}

/// The launches of a step whose main part the kernel takes.
pub(crate) fn fused_depthwise(plan: &Plan, node: &Node, card: &Card) -> Option<Vec<Launch>> {
    let parts @ Parts { main, filter_gradient, .. } = node.parts();
    let (Op::Convolve(geometry) | Op::ConvolveInputGradient(geometry)) = &main.op else { return None };
    if !can_fuse_depthwise(&main.op) {
        return None;
    }
    let (image, result) = (main.inputs[0], main.outputs[0]);
    let (rows, columns, dtype) = (geometry.axes[0], geometry.axes[1], plan.tensor(result).dtype);
    let prologue = ChannelFormula::before(plan, parts.prologue, image);
    let sums = ChannelFormula::after(plan, parts.post_op, result);
    let input = filter_gradient.map(|wgrad| ChannelFormula::before(plan, parts.filter_prologue, wgrad.inputs[0]));
    let input = input.unwrap_or_default();
    let sides = Vec::from_iter(sums.images.iter().chain(&main.epilogue.addend).chain(&main.epilogue.gate));
    let side = sides.iter().position(|&side| Some(side) == input.images.first()).unwrap_or(sides.len());
    let stored = node.outputs.contains(&image).then_some(image);

    let is_gradient = matches!(main.op, Op::ConvolveInputGradient(_));
    let blocks = if is_gradient || !sides.is_empty() || prologue.images.len() > 1 { 1 } else { 2 };
    let threads = Threads::new(geometry.channels / REGISTER_PACK, columns.output, REGISTER_PACK * dtype.bytes());
    let all_rows = geometry.batch * (rows.output + 1);
    let shares = (blocks * card.multiprocessors / (threads.columns * threads.strips)).max(1);
    let block_rows = all_rows.div_ceil(shares).max(LEAST_ROWS);
    let grid_rows = threads.strips * all_rows.div_ceil(block_rows);

    let merge = moments::merge_parts(plan, parts, grid_rows);
    let offset = merge.as_ref().map_or(0, |merge| merge.workspace_bytes.next_multiple_of(16));
    let params = [&prologue, &sums, &input]
        .iter()
        .fold(Params::default().output(plan, main), |params, formula| params.formula_operands(plan, formula));
    let params = params.value(main.inputs[1]).optional(stored);
    let params = params.pointer(Pointer::Workspace).words([grid_rows, geometry.channels]);
    let params = params.pointer(Pointer::WorkspaceAt(offset)).words([geometry.channels, geometry.batch]);
    let params =
        [image, result].iter().fold(params, |params, &value| params.words(plan.tensor(value).shape[2..].to_vec()));
    let params = params.divisor(rows.output + 1).words([block_rows]).divisor(threads.breadth).divisor(threads.strips);
    let mut launch =
        Launch::new(File::FusedDepthwise, "fused_depthwise", 0, params.words([threads.lanes, threads.halo]));
    launch.grid = [threads.columns as u32, grid_rows as u32];
    launch.source.dtypes = OperandDTypes::of_product(plan, main);
    let step = match (rows.stride, is_gradient) {
        (1, _) => 3,
        (_, false) => 1,
        _ => 2,
    };
    launch.source.generated = format!(
        "constexpr u32 STRIDE = {}, STEP = {step}, BLOCKS = {blocks}, SIDE = {side};\n\
         constexpr bool IS_GRADIENT = {is_gradient}, HAS_WGRAD = {}, IS_STORED = {};\n{}{}{}",
        rows.stride,
        filter_gradient.is_some(),
        stored.is_some(),
        prologue.definition("Prologue"),
        input.definition("Input"),
        epilogue_definitions(parts, &sums),
    );
    let reduce = filter_gradient.map(|wgrad| split_k_reduce(plan, wgrad, grid_rows, card).with_workspace_at(offset));
    Some([launch].into_iter().chain(merge).chain(reduce).collect())
}
