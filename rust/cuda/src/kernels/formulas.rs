//! Launches of maps and reductions, whose kernels are generated from their formulas.

use ferrocaffe_engine::ir::{Formula, Node, Reduction, ValueId};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_gpu::formula::{Loop, LoopNest, constants, iterations, statements};

use super::{BLOCK, File, Launch, Params, Pointer, WARP};

/// The most columns of blocks that can share outputs in a reduction.
pub(crate) const ARRIVAL_COUNTERS: usize = 1024;

/// A reduction is split over more blocks only while each thread keeps this many packs: combining them costs time too.
const PACKS_PER_THREAD: usize = 8;
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
const COLUMN_BLOCKS_PER_MULTIPROCESSOR: usize = 2;

/// So many neighbouring packs are a cache line.
const LANES_PER_LINE: usize = 8;

fn launch(nest: &LoopNest, file: File, name: &str, threads: usize, params: Params) -> Launch {
    match nest.by_columns {
        true => Launch::new(file, format!("{name}_columns"), threads, params),
        false => Launch::packed(file, name, nest.width, threads * nest.width, params),
    }
}

impl Params {
    /// Adds the `Formula` of `formula.cuh`.
    fn formula(self, nest: &LoopNest, node: &Node, formula: &Formula) -> Self {
        let params = node.inputs.iter().fold(self, |params, &input| params.value(input)).optional(None);
        params.floats(constants(formula).chain([0.0])).words(nest.steps.iter().copied()).aligned()
    }

    /// Adds a `Loops` of `formula.cuh`.
    fn loops(self, nest: &LoopNest, iterations: usize, loops: &[Loop]) -> Self {
        let mut padded = loops.to_vec();
        padded.resize(nest.capacity(), Loop { size: 1, strides: vec![0; nest.steps.len()] });
        let params =
            padded.iter().fold(self.words([iterations, loops.len()]), |params, each| params.divisor(each.size));
        params.words(padded.into_iter().flat_map(|each| each.strides))
    }
}

pub(super) fn map(plan: &Plan, node: &Node, formula: &Formula) -> Launch {
    let output = plan.tensor(node.outputs[0]);
    let nest = LoopNest::new(plan, node, formula, &output.shape);
    let params = node.outputs.iter().fold(Params::default(), |params, &output| params.value(output));
    let mut loops = nest.loops.clone();
    let packs = iterations(&loops);
    let mut threads = packs;
    if nest.by_columns {
        let span = BLOCK.next_multiple_of(loops[0].size);
        loops[1].size = span;
        threads = packs.div_ceil(span * nest.column_batch) * span;
    }
    let params = params.range_check().formula(&nest, node, formula).loops(&nest, packs, &loops);
    let mut launch = launch(&nest, File::Map, "map", threads, params);
    launch.source.generated = definitions(plan, node, formula, &nest);
    launch
}

pub(super) fn reduce(
    plan: &Plan,
    node: &Node,
    reduction: Reduction,
    formula: &Formula,
    domain: &[usize],
    multiprocessors: usize,
) -> Launch {
    let nest = LoopNest::new(plan, node, formula, domain);
    let is_kept = |each: &Loop| each.strides.last() != Some(&0);
    let innermost_is_kept = is_kept(&nest.loops[0]);
    let (kept, reduced): (Vec<Loop>, Vec<Loop>) = nest.loops.iter().cloned().partition(is_kept);
    let (outputs, length) = (iterations(&kept), iterations(&reduced));

    // Half a warp's packs are enough for whole cache lines, and leave more lanes for the reduced axes.
    let most_lanes = if innermost_is_kept { BLOCK / outputs.next_power_of_two().min(WARP / 2) } else { BLOCK };
    // Many outputs fill the card even so, and need not pay for combining their lanes.
    let filling_lanes = (multiprocessors * BLOCKS_PER_MULTIPROCESSOR * BLOCK).div_ceil(outputs);
    let enough_lanes = if innermost_is_kept { filling_lanes } else { filling_lanes.max(LANES_PER_LINE) };
    let lanes = length.min(enough_lanes).next_power_of_two().min(most_lanes);
    let columns = outputs.div_ceil(BLOCK / lanes);
    let resident = if nest.by_columns { COLUMN_BLOCKS_PER_MULTIPROCESSOR } else { BLOCKS_PER_MULTIPROCESSOR };
    let useful_rows = (multiprocessors * resident / columns).min(length / (lanes * PACKS_PER_THREAD));
    let rows = if columns <= ARRIVAL_COUNTERS { useful_rows.max(1) } else { 1 };

    let params =
        node.outputs[1..].iter().fold(Params::default().output(plan, node), |params, &output| params.value(output));
    let params = params.optional(None).pointer(Pointer::Workspace).pointer(Pointer::Arrivals);
    let params = params.formula(&nest, node, formula).loops(&nest, outputs, &kept);
    let params = params.loops(&nest, length, &reduced).words([lanes, innermost_is_kept.into()]);
    let mut launch = launch(&nest, File::Reduce, "reduce", 0, params);
    launch.grid = [columns as u32, rows as u32];
    launch.workspace_bytes =
        if rows > 1 { rows * outputs * node.outputs.len() * nest.width * size_of::<f32>() } else { 0 };
    launch.source.generated = format!(
        "constexpr bool TAKES_MAXIMUM = {};\n{}",
        reduction == Reduction::Max,
        definitions(plan, node, formula, &nest)
    );
    launch
}

/// What `formula.cuh` expects to be defined.
fn definitions(plan: &Plan, node: &Node, formula: &Formula, nest: &LoopNest) -> String {
    let halves = |values: &[ValueId]| bit_mask(values.iter().map(|&value| plan.tensor(value).dtype.bytes() == 2));
    let (inputs, results) = (node.inputs.len(), formula.results.len());
    format!(
        "constexpr int INPUTS = {inputs}, COORDINATES = {coordinates}, CONSTANTS = {constants};\n\
         constexpr int RESULTS = {results}, LOOPS = {loops};\n\
         constexpr u32 HALF_INPUTS = {half_inputs}, HALF_RESULTS = {half_results};\n\
         constexpr u32 CHANNEL_INPUTS = {channel_inputs}, COLUMN_BATCH = {batch};\n\
         DEVICE void evaluate(const float* x, const float* constants, float* y) {{\n{body}}}\n",
        coordinates = formula.coordinate_axes().count(),
        constants = constants(formula).count(),
        loops = nest.capacity(),
        half_inputs = halves(&node.inputs),
        half_results = halves(&node.outputs),
        channel_inputs = bit_mask(nest.channel_inputs.iter().copied()),
        batch = nest.column_batch,
        body = statements(formula, inputs),
    )
}

/// The first flag is the lowest bit.
fn bit_mask(flags: impl DoubleEndedIterator<Item = bool>) -> u32 {
    flags.rfold(0, |bits, flag| bits << 1 | u32::from(flag))
}
