//! Maps and reductions: their formulas as C++, and their loops as arguments.

use std::fmt::Write;

use ferrocaffe_engine::ir::{Binary, Formula, Node, Reduction, Tensor, Term, Unary, ValueId, Walk};
use ferrocaffe_engine::plan::Plan;

use super::{BLOCK, File, Launch, Params, Pointer, WARP, is_bf16, pack_width, widest_pack};

/// Kernels have room for at least so many loops, so that an axis of size 1 does not make a new kernel.
const USUAL_LOOPS: usize = 4;

/// The most columns of blocks that can share outputs in a reduction.
pub(crate) const ARRIVAL_COUNTERS: usize = 1024;

/// A reduction's thread takes at least this many packs before more blocks are worth their meeting.
const PACKS_PER_THREAD: usize = 8;
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

/// One loop: its size, and each operand's stride.
type Loop = (usize, Vec<usize>);

/// A walk in packs, innermost loop first.
struct Packed {
    width: usize,
    /// Each operand's distance between the elements of a pack.
    steps: Vec<usize>,
    loops: Vec<Loop>,
}

impl Packed {
    fn new(plan: &Plan, node: &Node, formula: &Formula, domain: &[usize]) -> Self {
        let inputs: Vec<&Tensor> = node.inputs.iter().map(|&value| plan.tensor(value)).collect();
        let Walk { sizes, strides } = Walk::of_formula(formula, domain, &inputs, plan.tensor(node.outputs[0]));
        let of_loop = |(index, size)| (size, strides.iter().map(|operand| operand[index]).collect());
        let mut loops: Vec<Loop> = sizes.into_iter().enumerate().rev().map(of_loop).collect();
        let (size, strides) = &mut loops[0];
        let (width, steps) = (pack_width(widest_pack(plan, node), &[*size]), strides.clone());
        *size /= width;
        strides.iter_mut().for_each(|stride| *stride *= width);
        Self { width, steps, loops }
    }

    fn room(&self) -> usize {
        self.loops.len().max(USUAL_LOOPS)
    }

    /// Adds the `Formula` of `formula.cuh`.
    fn add_formula(&self, params: Params, node: &Node, formula: &Formula) -> Params {
        let constants =
            formula.terms.iter().filter_map(|term| if let Term::Constant(value) = term { Some(*value) } else { None });
        let params = node.inputs.iter().fold(params, |params, &input| params.value(input)).optional(None);
        params.floats(constants.chain([0.0])).words(self.steps.iter().copied()).aligned()
    }

    /// Adds a `Loops` of `formula.cuh`.
    fn add_loops(&self, params: Params, loops: &[Loop]) -> Params {
        let mut padded = loops.to_vec();
        padded.resize(self.room(), (1, vec![0; self.steps.len()]));
        let params = params.words([turns(loops), loops.len()]);
        let params = padded.iter().fold(params, |params, (size, _)| params.divisor(*size));
        params.words(padded.into_iter().flat_map(|(_, strides)| strides))
    }
}

fn turns(loops: &[Loop]) -> usize {
    loops.iter().map(|(size, _)| size).product()
}

pub(super) fn map(plan: &Plan, node: &Node, formula: &Formula) -> Launch {
    let output = plan.tensor(node.outputs[0]);
    let packed = Packed::new(plan, node, formula, &output.shape);
    let params = node.outputs.iter().fold(Params::default(), |params, &output| params.value(output));
    let params = packed.add_loops(packed.add_formula(params, node, formula), &packed.loops);
    let mut launch = Launch::packed(File::Map, "map", packed.width, output.count(), params);
    launch.source.generated = definitions(plan, node, formula, packed.room());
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
    let packed = Packed::new(plan, node, formula, domain);
    let is_kept = |(_, strides): &Loop| strides.last() != Some(&0);
    let innermost_is_kept = is_kept(&packed.loops[0]);
    let (kept, folded): (Vec<Loop>, Vec<Loop>) = packed.loops.iter().cloned().partition(is_kept);
    let (outputs, length) = (turns(&kept), turns(&folded));

    // Half a warp's packs are enough for whole cache lines, and leave more lanes to fold.
    let most_lanes = if innermost_is_kept { BLOCK / outputs.next_power_of_two().min(WARP / 2) } else { BLOCK };
    let lanes = length.next_power_of_two().min(most_lanes);
    let columns = outputs.div_ceil(BLOCK / lanes);
    let useful_rows = (multiprocessors * BLOCKS_PER_MULTIPROCESSOR / columns).min(length / (lanes * PACKS_PER_THREAD));
    let rows = if columns <= ARRIVAL_COUNTERS { useful_rows.max(1) } else { 1 };

    let params =
        node.outputs[1..].iter().fold(Params::default().output(plan, node), |params, &output| params.value(output));
    let params = params.optional(None).pointer(Pointer::Workspace).pointer(Pointer::Arrivals);
    let params = packed.add_loops(packed.add_loops(packed.add_formula(params, node, formula), &kept), &folded);
    let mut launch =
        Launch::packed(File::Reduce, "reduce", packed.width, 0, params.words([lanes, innermost_is_kept.into()]));
    launch.grid = [columns as u32, rows as u32];
    launch.workspace_bytes =
        if rows > 1 { rows * outputs * node.outputs.len() * packed.width * size_of::<f32>() } else { 0 };
    launch.source.generated = format!(
        "constexpr bool TAKES_MAXIMUM = {};\n{}",
        reduction == Reduction::Max,
        definitions(plan, node, formula, packed.room())
    );
    launch
}

/// What `formula.cuh` expects to be defined.
fn definitions(plan: &Plan, node: &Node, formula: &Formula, loops: usize) -> String {
    let narrow =
        |values: &[ValueId]| values.iter().rfold(0, |bits, &value| bits << 1 | u32::from(is_bf16(plan, value)));
    let (inputs, narrow_inputs, narrow_results) = (node.inputs.len(), narrow(&node.inputs), narrow(&node.outputs));
    let (mut constants, mut coordinates, mut body) = (0, 0, String::new());
    let next = |counter: &mut usize| std::mem::replace(counter, *counter + 1);
    for (index, term) in formula.terms.iter().enumerate() {
        let expression = match *term {
            Term::Input(input) => format!("x[{input}]"),
            Term::Constant(_) => format!("constants[{}]", next(&mut constants)),
            Term::Coordinate(_) => format!("x[{}]", inputs + next(&mut coordinates)),
            Term::Unary(function, x) => format!("{}(t{x})", unary(function)),
            Term::Binary(function, a, b) => binary(function, &format!("t{a}"), &format!("t{b}")),
            Term::Select(test, yes, no) => format!("t{test} != 0.0f ? t{yes} : t{no}"),
        };
        let _ = writeln!(body, "  const float t{index} = {expression};");
    }
    for (index, result) in formula.results.iter().enumerate() {
        let _ = writeln!(body, "  y[{index}] = t{result};");
    }
    let results = formula.results.len();
    format!(
        "constexpr int INPUTS = {inputs}, COORDINATES = {coordinates}, CONSTANTS = {constants};\n\
         constexpr int RESULTS = {results}, LOOPS = {loops};\n\
         constexpr u32 BF16_INPUTS = {narrow_inputs}, BF16_RESULTS = {narrow_results};\n\
         DEVICE void evaluate(const float* x, const float* constants, float* y) {{\n{body}}}\n"
    )
}

fn unary(function: Unary) -> &'static str {
    match function {
        Unary::Abs => "fabsf",
        Unary::Exp => "expf",
        Unary::Ln => "logf",
        Unary::Sqrt => "sqrtf",
        Unary::Tanh => "tanhf",
        Unary::Trunc => "truncf",
        Unary::Relu => "relu",
    }
}

fn binary(function: Binary, a: &str, b: &str) -> String {
    match function {
        Binary::Add => format!("{a} + {b}"),
        Binary::Sub => format!("{a} - {b}"),
        Binary::Mul => format!("{a} * {b}"),
        Binary::Div => format!("{a} / {b}"),
        Binary::Pow => format!("powf({a}, {b})"),
        Binary::Max => format!("{b} > {a} ? {b} : {a}"),
        Binary::Min => format!("{b} < {a} ? {b} : {a}"),
        Binary::Greater => format!("{a} > {b}"),
        Binary::GreaterOrEqual => format!("{a} >= {b}"),
        Binary::Equal => format!("{a} == {b}"),
        Binary::Gate => format!("{b} > 0.0f ? {a} : 0.0f"),
    }
}
