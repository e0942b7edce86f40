//! The launch of a 1x1 convolution together with the depthwise one after it.

use ferrocaffe_engine::ir::{Axis, Convolution, DType, Node, Parts};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_gpu::packs::PACK_BYTES;
use itertools::{Itertools, iproduct};

use super::channel_formula::ChannelFormula;
use super::fused_depthwise::is_depthwise_3x3;
use super::{Card, File, Launch, OperandDTypes, Params, Pointer, WARP, is_readable_early};

/// As in `pointwise_depthwise.cu`.
const WARP_CHANNELS: usize = 16;
const SLICE_BYTES: usize = 2 * PACK_BYTES;

/// A warp holds its filters in registers, and each warp reads the whole image. So only a narrow image suits.
const MAX_PIXEL_BYTES: usize = 512;

/// What a ring should hold, to hide the latency of memory.
const RING_BYTES: usize = 16 << 10;

/// The variants: a thread's pixels, the most warps of a block, and how often the blocks should fill the card. The
/// first of each is the likeliest to win.
const LANE_COLUMNS: [usize; 2] = [4, 2];
const MOST_WARPS: [usize; 3] = [8, 16, 4];
const WAVES: [usize; 2] = [1, 2];

pub(crate) const VARIANTS: usize = LANE_COLUMNS.len() * MOST_WARPS.len() * WAVES.len();

/// Whether the kernel takes these two convolutions.
pub(crate) fn can_join(pointwise: &Convolution, depthwise: &Convolution, dtype: DType) -> bool {
    let pixel_bytes = pointwise.channels * dtype.bytes();
    pointwise.groups == 1
        && pointwise.axes.iter().all(Axis::is_pointwise)
        && pixel_bytes.is_multiple_of(PACK_BYTES)
        && pixel_bytes <= MAX_PIXEL_BYTES
        && is_depthwise_3x3(depthwise)
}

/// How the blocks share the work.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Blocks {
    lane_columns: usize,
    /// How many warps the registers of a multiprocessor hold, and how many a block has.
    resident_warps: usize,
    warps: usize,
    /// The result's rows of a block.
    rows: usize,
}

struct Step<'a> {
    pointwise: &'a Node,
    parts: Parts<'a>,
    geometry: &'a Convolution,
    prologue: ChannelFormula<'a>,
    post_op: ChannelFormula<'a>,
    dtype: DType,
    image_channels: usize,
}

impl<'a> Step<'a> {
    fn new(plan: &Plan, node: &'a Node, card: &Card) -> Option<Self> {
        let parts = node.parts();
        let pointwise = parts.pointwise.filter(|_| card.has_tf32)?;
        let image = plan.tensor(pointwise.inputs[0]);
        Some(Self {
            pointwise,
            parts,
            geometry: parts.main.op.convolution()?,
            prologue: ChannelFormula::after(plan, parts.prologue, pointwise.outputs[0]),
            post_op: ChannelFormula::after(plan, parts.post_op, parts.main.outputs[0]),
            dtype: image.dtype,
            image_channels: image.shape[1],
        })
    }

    fn slices(&self) -> usize {
        (self.image_channels * self.dtype.bytes()).div_ceil(SLICE_BYTES)
    }

    fn item_columns(&self) -> usize {
        let Axis { input, stride, .. } = self.geometry.axes[1];
        (input + 1).next_multiple_of(stride)
    }

    fn strips(&self, lane_columns: usize) -> usize {
        (self.geometry.batch * self.item_columns() - 1).div_ceil(8 * lane_columns - 2)
    }

    fn channel_blocks(&self, warps: usize) -> usize {
        self.geometry.channels.div_ceil(warps * WARP_CHANNELS)
    }

    fn blocks(&self, variant: usize, card: &Card) -> Option<Blocks> {
        let (lane_columns, most_warps, waves) = iproduct!(LANE_COLUMNS, MOST_WARPS, WAVES).nth(variant)?;
        let numbers = self.prologue.channel_inputs.len() + self.post_op.channel_inputs.len();
        let Axis { output: rows, stride, .. } = self.geometry.axes[0];
        // As NVRTC 13.0 allots them. Each quarter of a multiprocessor has 512 for each lane.
        let registers = 68 + lane_columns * (6 + 12 / stride) + 4 * (self.slices() + numbers);
        let resident_warps = 4 * (512 / registers).clamp(2, 4);
        let channel_blocks = self.channel_blocks(most_warps.min(resident_warps));
        let warps = self.geometry.channels.div_ceil(channel_blocks * WARP_CHANNELS);
        let wanted = resident_warps / warps * card.multiprocessors * waves;
        let row_blocks = (wanted / (channel_blocks * self.strips(lane_columns))).max(1);
        Some(Blocks { lane_columns, resident_warps, warps, rows: rows.div_ceil(row_blocks) })
    }
}

/// The variants that differ for this step; none unless it is such a pair.
pub(crate) fn shortlist(plan: &Plan, node: &Node, card: &Card) -> Vec<usize> {
    let distinct = |step: Step<'_>| (0..VARIANTS).unique_by(|&variant| step.blocks(variant, card)).collect();
    Step::new(plan, node, card).map_or(Vec::new(), distinct)
}

pub(crate) fn launch(plan: &Plan, node: &Node, variant: usize, card: &Card) -> Option<Launch> {
    let step = Step::new(plan, node, card)?;
    let Blocks { lane_columns, resident_warps, warps, rows: block_rows } = step.blocks(variant, card)?;
    let Step { pointwise, parts: Parts { main, .. }, geometry, .. } = step;
    let (image, rows, columns) = (pointwise.inputs[0], geometry.axes[0], geometry.axes[1]);
    let (channel_blocks, row_blocks) = (step.channel_blocks(warps), rows.output.div_ceil(block_rows));
    let are_weights_stable = node.inputs.iter().all(|&value| value == image || is_readable_early(plan, node, value));
    let early_blocks = if are_weights_stable { resident_warps / warps * card.multiprocessors } else { 0 };

    let weights = |params: Params, part: &Node| params.value(part.inputs[1]).optional(part.epilogue.bias);
    let params = [pointwise, main].into_iter().fold(Params::default().value(image).value(node.outputs[0]), weights);
    let params = params.formula_operands(plan, &step.prologue).formula_operands(plan, &step.post_op);
    let params = params.range_check().pointer(Pointer::IsReversed).words([early_blocks, geometry.batch]);
    let params = params.words([step.image_channels, plan.tensor(image).pitch(), geometry.channels]);
    let params = params.words([rows.input, columns.input, rows.output, columns.output, block_rows]);
    let params = params.divisor(step.item_columns()).divisor(channel_blocks).divisor(row_blocks);

    let strip = 8 * lane_columns;
    let slot_bytes = strip * (step.slices() * SLICE_BYTES + PACK_BYTES);
    let slots = (RING_BYTES / slot_bytes).clamp(3, 8);
    let mut launch = Launch::new(File::PointwiseDepthwise, "pointwise_depthwise", 0, params);
    launch.grid[0] = (step.strips(lane_columns) * row_blocks * channel_blocks) as u32;
    launch.threads = warps * WARP;
    launch.shared_bytes = slots * slot_bytes + strip * size_of::<u32>();
    launch.source.dtypes = OperandDTypes::of_product(plan, main);
    let pointwise_bias = if OperandDTypes::of_product(plan, pointwise).bias == step.dtype { "First" } else { "float" };
    launch.source.generated = format!(
        "constexpr u32 LANE_COLUMNS = {lane_columns}, STRIDE = {}, SLICES = {}, SLOTS = {slots}, THREADS = {};\n\
         constexpr bool POINTWISE_RELU = {}, DEPTHWISE_RELU = {};\n\
         typedef {pointwise_bias} PointwiseBias;\n{}{}",
        rows.stride,
        step.slices(),
        resident_warps * WARP,
        pointwise.epilogue.relu,
        main.epilogue.relu,
        step.prologue.definition("Prologue"),
        step.post_op.definition("PostOp"),
    );
    Some(launch)
}
