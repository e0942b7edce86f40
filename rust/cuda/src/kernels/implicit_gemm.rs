//! Launches of our own matrix products: convolutions on tensor cores, and products that are too small for those.

use ferrocaffe_engine::ir::{Axis, Convolution, MatMul, Node, Op};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::{
    BLOCK, Card, File, Launch, OperandDTypes, PACK_BYTES, Params, Pointer, WARP, is_settled, moments, pack_width,
};

/// The elements that a thread writes at once.
const RESULT_PACK: usize = 4;

/// Sizes and offsets along an axis stay this far below `OUTSIDE` of `gather.cuh`.
pub(super) const MAX_EXTENT: usize = 1 << 28;

/// Partial sums must fit in this, and parts and groups in a grid's second axis.
const MAX_PARTIAL_BYTES: usize = 32 << 20;
const MAX_GRID_ROWS: usize = 65_535;

const SMALL_GEMM_MULTIPLY_ADDS: usize = 1 << 23;

/// The shape of a block's work, as `implicit_gemm.cu` describes it.
#[derive(Clone, Copy)]
struct Tile {
    rows: usize,
    columns: usize,
    depth_bytes: usize,
    warp_rows: usize,
    warp_columns: usize,
    stages: usize,
}

const TILES: [Tile; 6] = [
    Tile { rows: 128, columns: 128, depth_bytes: 128, warp_rows: 2, warp_columns: 4, stages: 3 },
    Tile { rows: 128, columns: 64, depth_bytes: 128, warp_rows: 4, warp_columns: 2, stages: 3 },
    Tile { rows: 64, columns: 64, depth_bytes: 128, warp_rows: 2, warp_columns: 2, stages: 4 },
    Tile { rows: 128, columns: 32, depth_bytes: 128, warp_rows: 4, warp_columns: 1, stages: 3 },
    Tile { rows: 32, columns: 32, depth_bytes: 256, warp_rows: 1, warp_columns: 1, stages: 5 },
    Tile { rows: 64, columns: 32, depth_bytes: 256, warp_rows: 2, warp_columns: 1, stages: 4 },
];

/// How a product's depth is cut into parts.
#[derive(Clone, Copy)]
struct Cut {
    /// Up to so many blocks for each multiprocessor. With 0 the depth stays whole.
    filling: usize,
    /// The most parts, if their blocks add up their sums as a cluster. Otherwise a second launch does that.
    cluster: Option<usize>,
}

const CUTS: [Cut; 6] = [
    Cut { filling: 0, cluster: None },
    Cut { filling: 1, cluster: None },
    Cut { filling: 2, cluster: None },
    Cut { filling: 1, cluster: Some(8) },
    Cut { filling: 1, cluster: Some(16) },
    Cut { filling: 2, cluster: Some(16) },
];

/// How many variants [`implicit_gemm`] has.
pub const IMPLICIT_GEMM_VARIANTS: usize = TILES.len() * CUTS.len();

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    InputGradient,
    FilterGradient,
}

/// A product or a convolution as `implicit_gemm.cu` sees it.
struct Problem {
    pass: Pass,
    geometry: Convolution,
    /// Of one group.
    rows: usize,
    columns: usize,
    depth: usize,
    element_bytes: usize,
}

impl Problem {
    fn new(plan: &Plan, node: &Node) -> Option<Self> {
        let pointwise =
            |batch, channels, filters| Convolution { batch, channels, filters, groups: 1, axes: vec![Axis::UNIT; 2] };
        let (pass, geometry) = match &node.op {
            Op::Convolve(geometry) => (Pass::Forward, geometry.clone()),
            Op::ConvolveInputGradient(geometry) => (Pass::InputGradient, geometry.clone()),
            Op::ConvolveFilterGradient(geometry) => (Pass::FilterGradient, geometry.clone()),
            &Op::MatMul(MatMul { rows, columns, depth, left_transposed, right_transposed }) => {
                match (left_transposed, right_transposed) {
                    (false, true) => (Pass::Forward, pointwise(rows, depth, columns)),
                    (false, false) => (Pass::InputGradient, pointwise(rows, columns, depth)),
                    (true, false) => (Pass::FilterGradient, pointwise(depth, columns, rows)),
                    (true, true) => return None,
                }
            }
            _ => return None,
        };
        let [channels, filters] = [geometry.channels, geometry.filters].map(|count| count / geometry.groups);
        let element_bytes = plan.tensor(node.outputs[0]).dtype.bytes();
        let suits = |axis: &Axis| {
            let extent = shape::count(&[axis.kernel, axis.dilation]).max(axis.input + 2 * axis.pad);
            extent < MAX_EXTENT && (pass != Pass::InputGradient || axis.stride == 1)
        };
        let is_packed = [channels, filters].iter().all(|count| (count * element_bytes).is_multiple_of(PACK_BYTES));
        let pixels = |shape: Vec<usize>| shape::count(&shape) / shape[1];
        let [rows, columns, depth] = match pass {
            Pass::Forward => [pixels(geometry.output_shape()), filters, geometry.taps() * channels],
            Pass::InputGradient => [pixels(geometry.input_shape()), channels, geometry.taps() * filters],
            Pass::FilterGradient => [filters, geometry.taps() * channels, pixels(geometry.output_shape())],
        };
        (geometry.axes.len() == 2 && geometry.axes.iter().all(suits) && is_packed).then_some(Self {
            pass,
            geometry,
            rows,
            columns,
            depth,
            element_bytes,
        })
    }

    /// Adds the `Image` of `gather.cuh`.
    fn add_image(&self, params: Params) -> Params {
        let is_backward = self.pass == Pass::InputGradient;
        let pitch = if is_backward { self.geometry.filters } else { self.geometry.channels };
        let sweep = if is_backward { add_backward_sweep } else { add_sweep };
        self.geometry.axes.iter().fold(params.divisor(pitch / self.geometry.groups).words([pitch]), sweep)
    }

    /// The steps from group to group of the left and right operands and the result, then the pitches.
    fn distances(&self) -> [usize; 5] {
        let Convolution { channels, filters, groups, .. } = self.geometry;
        let (filter_step, filter_pitch) =
            (shape::count(&self.geometry.filter_shape()) / groups, self.geometry.taps() * channels / groups);
        match self.pass {
            Pass::Forward => [channels / groups, filter_step, filters / groups, filter_pitch, filters],
            Pass::InputGradient => [filters / groups, filter_step, channels / groups, filter_pitch, channels],
            Pass::FilterGradient => [filters / groups, channels / groups, filter_step, filters, filter_pitch],
        }
    }
}

/// Adds the `Sweep` of `gather.cuh` that reads a convolution's input.
pub(super) fn add_sweep(params: Params, axis: &Axis) -> Params {
    params.divisor(axis.output).divisor(axis.kernel).words([
        axis.input,
        axis.stride,
        axis.pad.wrapping_neg(),
        axis.dilation,
    ])
}

/// Adds the one that reads its output's gradient, if its stride is 1.
pub(super) fn add_backward_sweep(params: Params, axis: &Axis) -> Params {
    params.divisor(axis.input).divisor(axis.kernel).words([axis.output, 1, axis.pad, axis.dilation.wrapping_neg()])
}

/// Into how many parts, none empty, to cut so many steps of a product's depth. `None` if a grid cannot hold the groups.
pub(super) fn cut_depth(steps: usize, wanted: usize, output_count: usize, groups: usize) -> Option<usize> {
    let most = (steps / 2).min(MAX_PARTIAL_BYTES / size_of::<f32>() / output_count);
    let parts = steps.div_ceil(steps.div_ceil(wanted.min(most).max(1)));
    (parts * groups <= MAX_GRID_ROWS).then_some(parts)
}

impl Tile {
    /// A filter gradient has few rows and many columns, where the other passes have the opposite.
    fn oriented(self, problem: &Problem) -> Self {
        let Self { rows, columns, warp_rows, warp_columns, .. } = self;
        match problem.pass == Pass::FilterGradient && problem.rows <= problem.columns && rows != columns {
            true => Self { rows: columns, columns: rows, warp_rows: warp_columns, warp_columns: warp_rows, ..self },
            false => self,
        }
    }

    /// The shared memory of one stage, and that through which the sums leave.
    fn shared_bytes(&self, problem: &Problem) -> [usize; 2] {
        let operand = |lines: usize, along_depth: bool| match along_depth {
            true => lines * (self.depth_bytes + PACK_BYTES),
            false => (lines + 8) * self.depth_bytes,
        };
        let layers = BLOCK / WARP / (self.warp_rows * self.warp_columns);
        [
            operand(self.rows, problem.pass != Pass::FilterGradient)
                + operand(self.columns, problem.pass == Pass::Forward),
            layers * self.rows * (self.columns + 8) * size_of::<f32>(),
        ]
    }

    fn definitions(&self, problem: &Problem) -> String {
        let Self { rows, columns, warp_rows, warp_columns, stages, .. } = self;
        let (pass, depth) = (problem.pass as usize, self.depth_bytes / problem.element_bytes);
        let [stage_bytes, staged_bytes] = self.shared_bytes(problem);
        format!(
            "constexpr u32 PASS = {pass}, ROWS = {rows}, COLUMNS = {columns}, DEPTH = {depth};\n\
             constexpr u32 WARP_ROWS = {warp_rows}, WARP_COLUMNS = {warp_columns}, STAGES = {stages};\n\
             constexpr u32 STAGE_BYTES = {stage_bytes}, STAGED_BYTES = {staged_bytes};\n"
        )
    }
}

/// The launches of one variant of our tensor-core kernel, unless it cannot do this step or has no chance to be the fastest.
pub fn implicit_gemm(plan: &Plan, node: &Node, variant: usize, card: &Card) -> Option<Vec<Launch>> {
    let problem = Problem::new(plan, node)?;
    let (tile, cut_index) = (TILES.get(variant / CUTS.len())?.oriented(&problem), variant % CUTS.len());
    let (cut, is_cluster) = (CUTS[cut_index], CUTS[cut_index].cluster.is_some());
    let (groups, output_count) = (problem.geometry.groups, plan.tensor(node.outputs[0]).count());
    let [row_tiles, column_tiles] = [problem.rows.div_ceil(tile.rows), problem.columns.div_ceil(tile.columns)];
    let (blocks, tile_depth) = (row_tiles * column_tiles * groups, tile.depth_bytes / problem.element_bytes);
    let steps = problem.depth.div_ceil(tile_depth);
    let parts_for = |cut: Cut| {
        let wanted = (cut.filling * card.multiprocessors / blocks).min(cut.cluster.unwrap_or(usize::MAX));
        cut_depth(steps, wanted, output_count, groups)
    };
    let (parts, [stage_bytes, staged_bytes]) = (parts_for(cut)?, tile.shared_bytes(&problem));
    let part_steps = steps.div_ceil(parts);
    let shared_bytes = staged_bytes.max(stage_bytes * tile.stages.min(part_steps));

    let overhangs = |size: usize, edge: usize| edge > WARP && 2 * size <= edge;
    let is_same =
        |&other: &Cut| parts_for(other) == Some(parts) && (parts == 1 || other.cluster.is_some() == is_cluster);
    let is_hopeless = overhangs(problem.rows, tile.rows)
        || overhangs(problem.columns, tile.columns)
        || CUTS[..cut_index].iter().any(is_same)
        || (cut.filling == 0 && parts_for(CUTS[1]) > Some(16));
    if is_hopeless || shared_bytes > card.shared_bytes || (is_cluster && !card.has_wgmma) {
        return None;
    }

    let takes_moments = node.moments().is_some() && parts == 1;
    let swaps = matches!(node.op, Op::ConvolveFilterGradient(_));
    let params = Params::default()
        .output(plan, node)
        .value(node.inputs[usize::from(swaps)])
        .value(node.inputs[usize::from(!swaps)]);
    let leaves_parts = parts > 1 && !is_cluster;
    let params = if leaves_parts { params.pointer(Pointer::Workspace) } else { params.optional(None) };
    let params = if takes_moments { params.pointer(Pointer::Workspace) } else { params.optional(None) };
    let params = problem.add_image(params.words([row_tiles, problem.geometry.filters]));
    let params = params.words([problem.rows, problem.columns, problem.depth, part_steps * tile_depth, output_count]);
    let params = params.divisor(column_tiles).divisor(parts).words([is_settled(plan, node, node.inputs[1]).into()]);
    let mut launch = Launch::new(File::ImplicitGemm, "implicit_gemm", 0, params.words(problem.distances()));
    launch.cluster = if is_cluster { parts as u32 } else { 1 };
    launch.grid = [(row_tiles * column_tiles) as u32, (parts * groups) as u32];
    (launch.shared_bytes, launch.source.generated) = (shared_bytes, tile.definitions(&problem));
    // All operands have one type, and naming it for absent ones too spares compilations.
    launch.source.dtypes = OperandDTypes::all(plan.tensor(node.outputs[0]).dtype);

    let mut launches = vec![launch];
    launches.extend(leaves_parts.then(|| split_k_reduce(plan, node, parts, card)));
    match takes_moments {
        true => launches.push(moments::merge(plan, node, row_tiles)?),
        false => launches.extend(moments::launches(plan, node, card)),
    }
    Some(launches)
}

/// The launch that sums the parts of a product in the workspace, and finishes its result.
pub(super) fn split_k_reduce(plan: &Plan, node: &Node, parts: usize, card: &Card) -> Launch {
    let count = plan.tensor(node.outputs[0]).count();
    let packs = count / RESULT_PACK;
    let lanes = (2 * card.multiprocessors * BLOCK / packs).min(parts.div_ceil(4)).next_power_of_two().min(BLOCK / WARP);
    let params = Params::default().output(plan, node).pointer(Pointer::Workspace).words([packs, parts, lanes]);
    let mut launch = Launch::new(File::Epilogue, "split_k_reduce", packs * lanes, params).typed(plan, node, None);
    launch.workspace_bytes = parts * count * size_of::<f32>();
    launch
}

/// The launch of a matrix product in exact f32, if it is small.
pub fn small_gemm(plan: &Plan, node: &Node) -> Option<Launch> {
    let Op::MatMul(MatMul { rows, columns, depth, left_transposed, right_transposed }) = node.op else { return None };
    let count = rows * columns;
    if count * depth > SMALL_GEMM_MULTIPLY_ADDS {
        return None;
    }
    let left = if left_transposed { [1, rows] } else { [depth, 1] };
    let right = if right_transposed { [depth, 1] } else { [1, columns] };
    let width = if left[1] == 1 && right[1] == 1 { pack_width(RESULT_PACK, &[depth, left[0], right[0]]) } else { 1 };
    // A thread has eight loads in flight, and neighbouring threads should read neighbouring elements.
    let team = depth.div_ceil(8 * width).next_power_of_two().min(if right_transposed { WARP } else { 8 });
    let params = Params::default().output(plan, node).value(node.inputs[0]).value(node.inputs[1]).divisor(columns);
    let params = params.words([count, depth, team]).words(left).words(right);
    Some(Launch::packed(File::SmallGemm, "small_gemm", width, count * team * width, params).typed(plan, node, None))
}
