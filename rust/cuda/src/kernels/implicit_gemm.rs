//! Launches of our own GEMMs: implicit ones on tensor cores, and products that are too small for those.

use ferrocaffe_engine::ir::{Axis, Convolution, MatMul, Node, Op};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::{
    BLOCK, Card, File, Launch, OperandDTypes, PACK_BYTES, Params, Pointer, WARP, is_readable_early, moments, pack_width,
};

/// The elements that a thread writes at once.
const RESULT_PACK: usize = 4;

/// Sizes and offsets along an axis stay this far below `OUTSIDE` of `gather.cuh`.
pub(super) const MAX_EXTENT: usize = 1 << 28;

/// Partial sums must fit in this, and splits times groups in a grid's second axis.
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

/// How a product's depth is split over blocks.
#[derive(Clone, Copy)]
struct SplitK {
    /// Up to so many blocks for each multiprocessor. With 0 the depth stays whole.
    occupancy: usize,
    /// The most splits, if their blocks add up their sums as a cluster. Otherwise a second launch does that.
    cluster: Option<usize>,
}

const SPLIT_KS: [SplitK; 6] = [
    SplitK { occupancy: 0, cluster: None },
    SplitK { occupancy: 1, cluster: None },
    SplitK { occupancy: 2, cluster: None },
    SplitK { occupancy: 1, cluster: Some(8) },
    SplitK { occupancy: 1, cluster: Some(16) },
    SplitK { occupancy: 2, cluster: Some(16) },
];

/// How many variants [`implicit_gemm`] has.
pub const IMPLICIT_GEMM_VARIANTS: usize = TILES.len() * SPLIT_KS.len();

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Fprop,
    Dgrad,
    Wgrad,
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
    /// Those of the two inputs, if they are views.
    gaps: [usize; 2],
}

impl Problem {
    fn new(plan: &Plan, node: &Node) -> Option<Self> {
        let pointwise =
            |batch, channels, filters| Convolution { batch, channels, filters, groups: 1, axes: vec![Axis::UNIT; 2] };
        let (pass, geometry) = match &node.op {
            Op::Convolve(geometry) => (Pass::Fprop, geometry.clone()),
            Op::ConvolveInputGradient(geometry) => (Pass::Dgrad, geometry.clone()),
            Op::ConvolveFilterGradient(geometry) => (Pass::Wgrad, geometry.clone()),
            &Op::MatMul(MatMul { rows, columns, depth, left_transposed, right_transposed }) => {
                match (left_transposed, right_transposed) {
                    (false, true) => (Pass::Fprop, pointwise(rows, depth, columns)),
                    (false, false) => (Pass::Dgrad, pointwise(rows, columns, depth)),
                    (true, false) => (Pass::Wgrad, pointwise(depth, columns, rows)),
                    (true, true) => return None,
                }
            }
            _ => return None,
        };
        let [channels, filters] = [geometry.channels, geometry.filters].map(|count| count / geometry.groups);
        let element_bytes = plan.tensor(node.outputs[0]).dtype.bytes();
        let suits = |axis: &Axis| {
            let extent = shape::count(&[axis.kernel, axis.dilation]).max(axis.input + 2 * axis.pad);
            extent < MAX_EXTENT && (pass != Pass::Dgrad || axis.stride == 1)
        };
        let is_packed = [channels, filters].iter().all(|count| (count * element_bytes).is_multiple_of(PACK_BYTES));
        let pixels = |shape: Vec<usize>| shape::count(&shape) / shape[1];
        let [rows, columns, depth] = match pass {
            Pass::Fprop => [pixels(geometry.output_shape()), filters, geometry.taps() * channels],
            Pass::Dgrad => [pixels(geometry.input_shape()), channels, geometry.taps() * filters],
            Pass::Wgrad => [filters, geometry.taps() * channels, pixels(geometry.output_shape())],
        };
        let is_supported = geometry.axes.len() == 2 && geometry.axes.iter().all(suits) && is_packed;
        let gaps = [0, 1].map(|input| plan.tensor(node.inputs[input]).gap);
        is_supported.then_some(Self { pass, geometry, rows, columns, depth, element_bytes, gaps })
    }

    /// Adds the `Image` of `gather.cuh`.
    fn add_image(&self, params: Params) -> Params {
        let is_dgrad = self.pass == Pass::Dgrad;
        let channels = if is_dgrad { self.geometry.filters } else { self.geometry.channels };
        let add_axis = if is_dgrad { add_dgrad_window_axis } else { add_window_axis };
        let params = params.divisor(channels / self.geometry.groups).words([channels + self.gaps[0]]);
        self.geometry.axes.iter().fold(params, add_axis)
    }

    /// The steps from group to group of the left and right operands and the result, then the pitches.
    fn distances(&self) -> [usize; 5] {
        let Convolution { channels, filters, groups, .. } = self.geometry;
        let filter_step = shape::count(&self.geometry.filter_shape()) / groups;
        let filter_pitch = self.geometry.taps() * channels / groups;
        match self.pass {
            Pass::Fprop => [channels / groups, filter_step, filters / groups, filter_pitch, filters],
            Pass::Dgrad => [filters / groups, filter_step, channels / groups, filter_pitch, channels],
            Pass::Wgrad => [filters / groups, channels / groups, filter_step, filters + self.gaps[1], filter_pitch],
        }
    }
}

/// Adds the `WindowAxis` of `gather.cuh` that reads a convolution's input.
pub(super) fn add_window_axis(params: Params, axis: &Axis) -> Params {
    let Axis { input, output, kernel, stride, pad, dilation } = *axis;
    params.divisor(output).divisor(kernel).words([input, stride, pad.wrapping_neg(), dilation])
}

/// Adds the one that reads its output's gradient, if its stride is 1.
pub(super) fn add_dgrad_window_axis(params: Params, axis: &Axis) -> Params {
    params.divisor(axis.input).divisor(axis.kernel).words([axis.output, 1, axis.pad, axis.dilation.wrapping_neg()])
}

/// The split-K factor for so many steps along the depth, with no split empty. `None` if a grid cannot hold the groups.
pub(super) fn split_count(steps: usize, wanted: usize, output_count: usize, groups: usize) -> Option<usize> {
    let most = (steps / 2).min(MAX_PARTIAL_BYTES / size_of::<f32>() / output_count);
    let splits = steps.div_ceil(steps.div_ceil(wanted.min(most).max(1)));
    (splits * groups <= MAX_GRID_ROWS).then_some(splits)
}

impl Tile {
    /// A filter gradient has few rows and many columns, where the other passes have the opposite.
    fn oriented(self, problem: &Problem) -> Self {
        let Self { rows, columns, warp_rows, warp_columns, .. } = self;
        match problem.pass == Pass::Wgrad && problem.rows <= problem.columns && rows != columns {
            true => Self { rows: columns, columns: rows, warp_rows: warp_columns, warp_columns: warp_rows, ..self },
            false => self,
        }
    }

    /// The shared memory of one stage of the pipeline.
    fn stage_bytes(&self, problem: &Problem) -> usize {
        let operand = |lines: usize, along_depth: bool| match along_depth {
            true => lines * (self.depth_bytes + PACK_BYTES),
            false => (lines + 8) * self.depth_bytes,
        };
        operand(self.rows, problem.pass != Pass::Wgrad) + operand(self.columns, problem.pass == Pass::Fprop)
    }

    /// The shared memory through which the sums leave.
    fn staged_bytes(&self) -> usize {
        let layers = BLOCK / WARP / (self.warp_rows * self.warp_columns);
        layers * self.rows * (self.columns + 8) * size_of::<f32>()
    }

    fn definitions(&self, problem: &Problem) -> String {
        let Self { rows, columns, warp_rows, warp_columns, stages, .. } = self;
        let pass = problem.pass as usize;
        let depth = self.depth_bytes / problem.element_bytes;
        let stage_bytes = self.stage_bytes(problem);
        let staged_bytes = self.staged_bytes();
        format!(
            "constexpr u32 PASS = {pass}, ROWS = {rows}, COLUMNS = {columns}, DEPTH = {depth};\n\
             constexpr u32 WARP_ROWS = {warp_rows}, WARP_COLUMNS = {warp_columns}, STAGES = {stages};\n\
             constexpr u32 STAGE_BYTES = {stage_bytes}, STAGED_BYTES = {staged_bytes};\n"
        )
    }
}

/// The launches of one variant of `implicit_gemm.cu`, unless it cannot do this step or cannot be the fastest.
pub fn implicit_gemm(plan: &Plan, node: &Node, variant: usize, card: &Card) -> Option<Vec<Launch>> {
    let problem = Problem::new(plan, node).filter(|_| card.has_tf32)?;
    let tile = TILES.get(variant / SPLIT_KS.len())?.oriented(&problem);
    let split_k_index = variant % SPLIT_KS.len();
    let split_k = SPLIT_KS[split_k_index];
    let is_cluster = split_k.cluster.is_some();
    let groups = problem.geometry.groups;
    let output_count = plan.tensor(node.outputs[0]).count();
    let [row_tiles, column_tiles] = [problem.rows.div_ceil(tile.rows), problem.columns.div_ceil(tile.columns)];
    let blocks = row_tiles * column_tiles * groups;
    let tile_depth = tile.depth_bytes / problem.element_bytes;
    let steps = problem.depth.div_ceil(tile_depth);
    let splits_for = |split_k: SplitK| {
        let wanted = (split_k.occupancy * card.multiprocessors / blocks).min(split_k.cluster.unwrap_or(usize::MAX));
        split_count(steps, wanted, output_count, groups)
    };
    let splits = splits_for(split_k)?;
    let split_steps = steps.div_ceil(splits);
    let shared_bytes = tile.staged_bytes().max(tile.stage_bytes(&problem) * tile.stages.min(split_steps));

    let overhangs = |size: usize, edge: usize| edge > WARP && 2 * size <= edge;
    let is_same =
        |&other: &SplitK| splits_for(other) == Some(splits) && (splits == 1 || other.cluster.is_some() == is_cluster);
    let is_hopeless = overhangs(problem.rows, tile.rows)
        || overhangs(problem.columns, tile.columns)
        || SPLIT_KS[..split_k_index].iter().any(is_same)
        || (split_k.occupancy == 0 && splits_for(SPLIT_KS[1]) > Some(16));
    if is_hopeless || shared_bytes > card.shared_bytes || (is_cluster && !card.has_wgmma) {
        return None;
    }

    let takes_moments = node.moments().is_some() && splits == 1;
    let (left, right) = match node.op {
        Op::ConvolveFilterGradient(_) => (node.inputs[1], node.inputs[0]),
        _ => (node.inputs[0], node.inputs[1]),
    };
    let params = Params::default().output(plan, node).value(left).value(right);
    let leaves_partials = splits > 1 && !is_cluster;
    let params = if leaves_partials { params.pointer(Pointer::Workspace) } else { params.optional(None) };
    let params = if takes_moments { params.pointer(Pointer::Workspace) } else { params.optional(None) };
    let params = problem.add_image(params.words([row_tiles, problem.geometry.filters]));
    let params = params.words([problem.rows, problem.columns, problem.depth, split_steps * tile_depth, output_count]);
    let params =
        params.divisor(column_tiles).divisor(splits).words([is_readable_early(plan, node, node.inputs[1]).into()]);
    let mut launch = Launch::new(File::ImplicitGemm, "implicit_gemm", 0, params.words(problem.distances()));
    launch.cluster = if is_cluster { splits as u32 } else { 1 };
    launch.grid = [(row_tiles * column_tiles) as u32, (splits * groups) as u32];
    (launch.shared_bytes, launch.source.generated) = (shared_bytes, tile.definitions(&problem));
    launch.source.dtypes = OperandDTypes::of_product(plan, node);

    let mut launches = vec![launch];
    launches.extend(leaves_partials.then(|| split_k_reduce(plan, node, splits, card)));
    match takes_moments {
        true => launches.push(moments::merge(plan, node, row_tiles)?),
        false => launches.extend(moments::launches(plan, node, card)),
    }
    Some(launches)
}

/// The launches of the variant that is likely to be fast, with no timing: the largest tile that fills the card.
pub fn likely_implicit_gemm(plan: &Plan, node: &Node, card: &Card) -> Option<Vec<Launch>> {
    /// Indices of [`TILES`].
    const LARGEST_FIRST: [usize; 4] = [0, 1, 3, 4];
    let mut smallest = None;
    for tile in LARGEST_FIRST {
        let of_split_k = |split_k: usize| implicit_gemm(plan, node, tile * SPLIT_KS.len() + split_k, card);
        let Some(launches) = of_split_k(1).or_else(|| of_split_k(0)) else { continue };
        if 2 * launches[0].grid[0] as usize >= card.multiprocessors {
            return Some(launches);
        }
        smallest = Some(launches);
    }
    smallest
}

/// The launch that adds up a split-K product's partial sums in the workspace, and applies the epilogue.
pub(super) fn split_k_reduce(plan: &Plan, node: &Node, splits: usize, card: &Card) -> Launch {
    let count = plan.tensor(node.outputs[0]).count();
    let packs = count / RESULT_PACK;
    let lanes =
        (2 * card.multiprocessors * BLOCK / packs).min(splits.div_ceil(4)).next_power_of_two().min(BLOCK / WARP);
    let params = Params::default().output(plan, node).pointer(Pointer::Workspace).words([packs, splits, lanes]);
    let mut launch = Launch::new(File::Epilogue, "split_k_reduce", packs * lanes, params).typed(plan, node, None);
    launch.workspace_bytes = splits * count * size_of::<f32>();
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
    let lanes = depth.div_ceil(8 * width).next_power_of_two().min(if right_transposed { WARP } else { 8 });
    let params = Params::default().output(plan, node).value(node.inputs[0]).value(node.inputs[1]).divisor(columns);
    let params = params.words([count, depth, lanes]).words(left).words(right);
    Some(Launch::packed(File::SmallGemm, "small_gemm", width, count * lanes * width, params).typed(plan, node, None))
}
