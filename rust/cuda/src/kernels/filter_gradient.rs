//! Launches of our own kernel for filter gradients in TF32, which the libraries run at half their usual rate.

use ferrocaffe_engine::ir::{Axis, Convolution, Element, Node, Op};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::tiled::{MAX_EXTENT, add_parts, add_sweep, cut_depth};
use super::{BLOCK, Card, File, Launch, Params, Pointer};

/// The filters of a block, and how many blocks to aim at for each multiprocessor.
const BREADTHS: [usize; 4] = [128, 96, 64, 32];
const FILLINGS: [usize; 2] = [1, 2];

/// How many variants [`filter_gradient`] has.
pub const FILTER_GRADIENT_VARIANTS: usize = BREADTHS.len() * FILLINGS.len();

/// The registers of a thread that can hold sums.
const MAX_SUMS: usize = 192;

/// As in `filter_gradient.cu`.
const PIXELS: usize = 32;
const STAGES: usize = 4;

/// The launches of one variant, unless it cannot do this step or has no chance to be the fastest.
pub fn filter_gradient(plan: &Plan, node: &Node, variant: usize, card: &Card) -> Option<Vec<Launch>> {
    let Op::ConvolveFilterGradient(geometry @ Convolution { batch, groups, .. }) = &node.op else { return None };
    let (&[rows, columns], output) = (&geometry.axes[..], plan.tensor(node.outputs[0])) else { return None };
    let (channels, filters, taps) = (geometry.channels / groups, geometry.filters / groups, columns.kernel);
    let (breadth, filling) = (*BREADTHS.get(variant / FILLINGS.len())?, FILLINGS[variant % FILLINGS.len()]);
    let (pieces, block_lines) = if taps > 1 { (taps, BLOCK / 2) } else { (2, BLOCK) };
    // A row's right padding is the next row's left one.
    let padded_columns = if taps > 1 { columns.output.max(columns.input + columns.pad) } else { columns.output };
    let pixels = shape::count(&[*batch, rows.output, padded_columns]);
    let suits = card.has_warpgroups
        && output.element == Element::F32
        && node.epilogue.is_empty()
        && [channels, filters].iter().all(|count| count.is_multiple_of(4))
        && (taps == 1 || (columns.stride, columns.dilation) == (1, 1))
        && [rows, columns].iter().all(|axis| axis.input + 2 * axis.pad < MAX_EXTENT)
        && pixels < MAX_EXTENT;
    let fits = |breadth: usize| pieces * breadth / 2 <= MAX_SUMS;
    let padded_filters = |breadth: usize| filters.next_multiple_of(breadth);
    let is_outdone = BREADTHS.iter().any(|&wider| {
        wider >= 2 * breadth && fits(wider) && padded_filters(wider) <= padded_filters(breadth) && breadth < 64
    });
    if !suits || !fits(breadth) || is_outdone || (breadth > 32 && 2 * filters <= breadth) {
        return None;
    }

    let lines = rows.kernel * channels;
    let (line_tiles, stages) = (lines.div_ceil(block_lines), pixels.div_ceil(PIXELS));
    let tiles = line_tiles * filters.div_ceil(breadth);
    let parts_for =
        |filling: usize| cut_depth(stages, filling * card.multiprocessors / (tiles * groups), output.count(), *groups);
    let parts = parts_for(filling)?;
    if filling > 1 && Some(parts) == parts_for(1) {
        return None;
    }

    let params =
        Params::default().pointer(if parts > 1 { Pointer::Workspace } else { Pointer::Value(node.outputs[0]) });
    let params = params.value(node.inputs[0]).value(node.inputs[1]).divisor(channels).words([geometry.channels]);
    let params = [rows, Axis { output: padded_columns, kernel: 1, ..columns }].iter().fold(params, add_sweep);
    let params = params.words([lines, filters, pixels, stages.div_ceil(parts) * PIXELS]);
    let params = params.words([columns.output, geometry.filters, output.count()]).divisor(line_tiles).divisor(*groups);
    let mut launch = Launch::new(File::FilterGradient, "filter_gradient", 0, params);
    launch.grid = [tiles as u32, (parts * groups) as u32];
    launch.shared_bytes =
        1024 + size_of::<f32>() * (3 * breadth * PIXELS + STAGES * (PIXELS + taps - 1) * (block_lines + 4));
    launch.source.generated = format!(
        "constexpr u32 TAPS = {taps}, PIECES = {pieces}, LINES = {block_lines}, FILTERS = {breadth}, STAGES = {STAGES};\n\
         constexpr u32 SHARED_BYTES = {};\n{}",
        launch.shared_bytes,
        instruction(breadth)
    );
    Some([launch].into_iter().chain((parts > 1).then(|| add_parts(plan, node, parts, card))).collect())
}

/// The product of 64 lines and so many filters, over eight pixels. Its text names every register of the sums.
fn instruction(filters: usize) -> String {
    let list =
        |range: std::ops::Range<usize>, item: fn(usize) -> String| range.map(item).collect::<Vec<_>>().join(", ");
    let (sums, number) = (filters / 2, |index| format!("%{index}"));
    format!(
        "DEVICE void multiply_async(float (&sums)[{sums}], const u32 (&lines)[4], u64 filters) {{\n\
         asm volatile(\"wgmma.mma_async.sync.aligned.m64n{filters}k8.f32.tf32.tf32 {{{}}}, {{{}}}, %{}, 1, 1, 1;\"\n\
         : {} : {}, \"l\"(filters));\n}}\n",
        list(0..sums, number),
        list(sums..sums + 4, number),
        sums + 4,
        list(0..sums, |index| format!("\"+f\"(sums[{index}])")),
        list(0..4, |index| format!("\"r\"(lines[{index}])")),
    )
}
