//! Launches of our own kernels on `wgmma`, for convolutions in TF32 that the libraries run at half their
//! usual rate: filter gradients, and passes with few filters or with groups.

use ferrocaffe_engine::ir::{Axis, Convolution, DType, Node, Op};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::implicit_gemm::{MAX_EXTENT, add_dgrad_window_axis, add_window_axis, split_count, split_k_reduce};
use super::{BLOCK, Card, File, Launch, Params, Pointer};

/// For a filter gradient: the filters of a block, and how many blocks to aim at for each multiprocessor.
const WGRAD_TILE_FILTERS: [usize; 4] = [128, 96, 64, 32];
const OCCUPANCIES: [usize; 2] = [1, 2];

/// For the other passes: the filters of a block, and its pieces of pixels.
const CONV_TILE_FILTERS: [usize; 5] = [128, 96, 64, 48, 32];
const CONV_PIECES: [usize; 2] = [2, 1];

/// How many variants [`wgrad_wgmma`] and [`conv_wgmma`] have.
pub const WGRAD_WGMMA_VARIANTS: usize = WGRAD_TILE_FILTERS.len() * OCCUPANCIES.len();
pub const CONV_WGMMA_VARIANTS: usize = CONV_TILE_FILTERS.len() * CONV_PIECES.len();

/// The registers of a thread that can hold sums, and those for weights on their way to shared memory.
const MAX_ACCUMULATORS: usize = 192;
const MAX_WEIGHTS: usize = 48;

/// As in `wgmma.cuh`.
const TILE_DEPTH: usize = 32;
const SWIZZLE_BYTES: usize = 1024;

/// The rows that a block's two warpgroups multiply at once.
const PIECE: usize = BLOCK / 2;

/// A convolution with its rows of pixels laid end to end.
struct Flat<'a> {
    geometry: &'a Convolution,
    rows: Axis,
    /// Of one group.
    channels: usize,
    filters: usize,
    /// The kernel's width.
    taps: usize,
    /// A window of one tap along the padded row of the image. A row's right padding is the next one's left.
    columns: Axis,
    pixels: usize,
}

impl<'a> Flat<'a> {
    fn new(plan: &Plan, node: &'a Node, card: &Card) -> Option<Self> {
        let geometry = node.op.convolution()?;
        let &[rows, mut columns] = &geometry.axes[..] else { return None };
        let [channels, filters] = [geometry.channels, geometry.filters].map(|count| count / geometry.groups);
        let (taps, mut result_rows) = (columns.kernel, rows.output);
        let suits = card.has_wgmma
            && node.inputs.iter().all(|&input| plan.tensor(input).gap == 0)
            && plan.tensor(node.outputs[0]).dtype == DType::F32
            && [channels, filters].iter().all(|count| count.is_multiple_of(4))
            && (taps == 1 || (columns.stride, columns.dilation) == (1, 1))
            && geometry.axes.iter().all(|axis| axis.input + 2 * axis.pad < MAX_EXTENT);
        if let Op::ConvolveInputGradient(_) = node.op {
            let pad = (taps - 1).checked_sub(columns.pad).filter(|_| rows.stride == 1)?;
            (columns, result_rows) =
                (Axis { input: columns.output, output: columns.input, pad, ..columns }, rows.input);
        }
        let output = if taps > 1 { columns.output.max(columns.input + columns.pad) } else { columns.output };
        let pixels = shape::count(&[geometry.batch, result_rows, output]);
        let columns = Axis { output, kernel: 1, ..columns };
        (suits && pixels < MAX_EXTENT).then_some(Self { geometry, rows, channels, filters, taps, columns, pixels })
    }
}

/// Whether blocks of so many filters may be best: of the sizes that fit, the two that waste least are tried.
fn is_promising(tile_filters: usize, fitting: impl Iterator<Item = usize>, filters: usize) -> bool {
    // A block spends as long on its image as on this many filters.
    const OVERHEAD: usize = 32;
    let cost = |tile_filters: usize| (filters.div_ceil(tile_filters) * (tile_filters + OVERHEAD), tile_filters);
    let mut ranked: Vec<usize> = fitting.collect();
    ranked.sort_by_key(|&tile_filters| cost(tile_filters));
    ranked.iter().take(2).any(|&tried| tried == tile_filters && cost(tile_filters).0 < 3 * cost(ranked[0]).0 / 2)
}

fn with_definitions(mut launch: Launch, shared_floats: usize, filters: usize, constants: &str) -> Launch {
    launch.shared_bytes = SWIZZLE_BYTES + size_of::<f32>() * shared_floats;
    let (bytes, instruction) = (launch.shared_bytes, instruction(filters));
    launch.source.generated =
        format!("constexpr u32 FILTERS = {filters}, SHARED_BYTES = {bytes}, {constants};\n{instruction}");
    launch
}

/// The launches of one variant for a filter gradient, unless it cannot do this step or has no chance to be the fastest.
pub fn wgrad_wgmma(plan: &Plan, node: &Node, variant: usize, card: &Card) -> Option<Vec<Launch>> {
    const STAGES: usize = 4;
    let flat = Flat::new(plan, node, card).filter(|_| matches!(node.op, Op::ConvolveFilterGradient(_)))?;
    let Flat { geometry, rows, channels, filters, taps, columns, pixels } = flat;
    let tile_filters = *WGRAD_TILE_FILTERS.get(variant / OCCUPANCIES.len())?;
    let occupancy = OCCUPANCIES[variant % OCCUPANCIES.len()];
    let (pieces, block_lines) = if taps > 1 { (taps, PIECE) } else { (2, 2 * PIECE) };
    let fitting = WGRAD_TILE_FILTERS.into_iter().filter(|tile_filters| pieces * tile_filters / 2 <= MAX_ACCUMULATORS);
    if !node.epilogue.is_empty() || !is_promising(tile_filters, fitting, filters) {
        return None;
    }

    let lines = rows.kernel * channels;
    let groups = geometry.groups;
    let count = plan.tensor(node.outputs[0]).count();
    let line_tiles = lines.div_ceil(block_lines);
    let stages = pixels.div_ceil(TILE_DEPTH);
    let tiles = line_tiles * filters.div_ceil(tile_filters);
    let splits_for =
        |occupancy: usize| split_count(stages, occupancy * card.multiprocessors / (tiles * groups), count, groups);
    let splits = splits_for(occupancy).filter(|&splits| occupancy == 1 || Some(splits) != splits_for(1))?;

    let params =
        Params::default().pointer(if splits > 1 { Pointer::Workspace } else { Pointer::Value(node.outputs[0]) });
    let params = params.value(node.inputs[0]).value(node.inputs[1]).divisor(channels).words([geometry.channels]);
    let params = [rows, columns].iter().fold(params, add_window_axis);
    let params = params.words([lines, filters, pixels, stages.div_ceil(splits) * TILE_DEPTH]);
    let params = params.words([geometry.axes[1].output, geometry.filters, count]).divisor(line_tiles).divisor(groups);
    let launch = Launch {
        grid: [tiles as u32, (splits * groups) as u32],
        ..Launch::new(File::WgradWgmma, "wgrad_wgmma", 0, params)
    };
    let shared_floats = 3 * tile_filters * TILE_DEPTH + STAGES * (TILE_DEPTH + taps - 1) * (block_lines + 4);
    let constants = format!("TAPS = {taps}, PIECES = {pieces}, LINES = {block_lines}, STAGES = {STAGES}");
    let launch = with_definitions(launch, shared_floats, tile_filters, &constants);
    Some([launch].into_iter().chain((splits > 1).then(|| split_k_reduce(plan, node, splits, card))).collect())
}

/// The launch of one variant for a convolution or its dgrad, unless it cannot do this step or cannot be the fastest.
pub fn conv_wgmma(plan: &Plan, node: &Node, variant: usize, card: &Card) -> Option<Launch> {
    const STAGES: usize = 3;
    let flat = Flat::new(plan, node, card)
        .filter(|flat| flat.taps > 1 && !matches!(node.op, Op::ConvolveFilterGradient(_)))?;
    let Flat { geometry, rows, taps, columns, pixels, .. } = flat;
    let tile_filters = *CONV_TILE_FILTERS.get(variant / CONV_PIECES.len())?;
    let pieces = CONV_PIECES[variant % CONV_PIECES.len()];
    let is_gradient = matches!(node.op, Op::ConvolveInputGradient(_));
    let groups = geometry.groups;
    let (channels, filters) = if is_gradient { (flat.filters, flat.channels) } else { (flat.channels, flat.filters) };
    let fitting =
        CONV_TILE_FILTERS.into_iter().filter(|tile_filters| taps * tile_filters * TILE_DEPTH <= MAX_WEIGHTS * BLOCK);
    let filter_tiles = filters.div_ceil(tile_filters);
    let tiles = pixels.div_ceil(pieces * PIECE) * filter_tiles;
    // Small blocks only serve to fill the card.
    let suits_card = if pieces == 1 {
        tiles * groups <= 4 * card.multiprocessors
    } else {
        2 * tiles * groups >= card.multiprocessors
    };
    if !is_promising(tile_filters, fitting, filters) || !suits_card || groups > usize::from(u16::MAX) {
        return None;
    }

    let params = Params::default().output(plan, node).value(node.inputs[0]).value(node.inputs[1]);
    let params = params.divisor(channels).words([channels * groups]);
    let params = add_window_axis(
        if is_gradient { add_dgrad_window_axis(params, &rows) } else { add_window_axis(params, &rows) },
        &columns,
    );
    let weights = shape::count(&geometry.filter_shape());
    let output_columns = plan.tensor(node.outputs[0]).shape[3];
    let params = params.words([rows.kernel * channels, filters, weights / groups, weights / geometry.filters]);
    let params = params.words([pixels, output_columns, filters * groups]).divisor(filter_tiles);
    let launch =
        Launch { grid: [tiles as u32, groups as u32], ..Launch::new(File::ConvWgmma, "conv_wgmma", 0, params) };
    let shared_floats = 2 * taps * tile_filters * TILE_DEPTH + STAGES * (pieces * PIECE + taps - 1) * (TILE_DEPTH + 4);
    let constants = format!("IS_GRADIENT = {is_gradient}, TAPS = {taps}, PIECES = {pieces}, STAGES = {STAGES}");
    Some(with_definitions(launch, shared_floats, tile_filters, &constants))
        .filter(|launch| launch.shared_bytes <= card.shared_bytes)
}

/// The product of 64 rows and so many filters, eight deep. Its text names every register of the sums.
fn instruction(filters: usize) -> String {
    let list =
        |range: std::ops::Range<usize>, item: fn(usize) -> String| range.map(item).collect::<Vec<_>>().join(", ");
    let (sums, number) = (filters / 2, |index| format!("%{index}"));
    format!(
        "DEVICE void multiply_async(float (&sums)[{sums}], const u32 (&rows)[4], u64 filters) {{\n\
         asm volatile(\"wgmma.mma_async.sync.aligned.m64n{filters}k8.f32.tf32.tf32 {{{}}}, {{{}}}, %{}, 1, 1, 1;\"\n\
         : {} : {}, \"l\"(filters));\n}}\n",
        list(0..sums, number),
        list(sums..sums + 4, number),
        sums + 4,
        list(0..sums, |index| format!("\"+f\"(sums[{index}])")),
        list(0..4, |index| format!("\"r\"(rows[{index}])")),
    )
}
