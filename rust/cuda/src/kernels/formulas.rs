//! Maps and reductions: their formulas as C++, and their loops as arguments.

use std::fmt::Write;

use ferrocaffe_engine::ir::{Binary, Formula, Node, Op, Reduction, Tensor, Term, Unary, ValueId, Walk};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use super::{BLOCK, File, Launch, Params, Pointer, WARP, is_bf16, pack_width, widest_pack};

/// Kernels have room for at least so many loops, so that an axis of size 1 does not make a new kernel.
const USUAL_LOOPS: usize = 4;

/// The most columns of blocks that can share outputs in a reduction.
pub(crate) const ARRIVAL_COUNTERS: usize = 1024;

/// A reduction's thread takes at least this many packs before more blocks are worth their meeting.
const PACKS_PER_THREAD: usize = 8;
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

/// The pack of the kernels for columns, and the fewest elements that are worth them.
const COLUMN_PACK: usize = 4;
const COLUMN_ELEMENTS: usize = 1 << 18;
const COLUMN_BLOCKS_PER_MULTIPROCESSOR: usize = 2;

/// What a thread of a map over columns loads at once. A reduction has fewer threads, and each loads twice as much.
const MAP_BYTES_IN_FLIGHT: usize = 128;

/// One loop: its size, and each operand's stride.
type Loop = (usize, Vec<usize>);

/// A walk in packs, innermost loop first.
struct Packed {
    width: usize,
    /// Each operand's distance between the elements of a pack.
    steps: Vec<usize>,
    loops: Vec<Loop>,
    /// Bits for the inputs that the kernels for columns read only once, if there are such kernels for this step.
    channel_inputs: Option<u32>,
    /// Whether those kernels serve: all other inputs are large, dense and channels-last.
    by_columns: bool,
}

/// Which inputs are the same for all pixels of an image. It goes by their kind and not by the image's size, even for
/// one pixel, since a new size must not make a new kernel.
fn channel_inputs(plan: &Plan, node: &Node, formula: &Formula, domain: &[usize]) -> Option<u32> {
    let per_channel = shape::per_channel(domain);
    let is_per_channel = |&value: &ValueId| {
        plan.tensor(value).shape == per_channel && (per_channel != domain || plan.values[value].stable)
    };
    let gains = matches!(node.op, Op::Reduce { .. }) || node.inputs.iter().any(is_per_channel);
    let suits =
        domain.len() == 4 && formula.coordinate_axes().next().is_none() && !node.inputs.iter().all(is_per_channel);
    (gains && suits).then(|| node.inputs.iter().rfold(0, |bits, value| bits << 1 | u32::from(is_per_channel(value))))
}

impl Packed {
    fn new(plan: &Plan, node: &Node, formula: &Formula, domain: &[usize]) -> Self {
        let inputs: Vec<&Tensor> = node.inputs.iter().map(|&value| plan.tensor(value)).collect();
        let Walk { sizes, strides } = Walk::of_formula(formula, domain, &inputs, plan.tensor(node.outputs[0]));
        let channel_inputs = channel_inputs(plan, node, formula, domain);
        let by_columns =
            channel_inputs.zip(<[usize; 2]>::try_from(&sizes[..]).ok()).is_some_and(|(fixed, [rows, breadth])| {
                let is_folded = |operand| operand == inputs.len() && matches!(node.op, Op::Reduce { .. });
                let fits = |(operand, strides): (usize, &Vec<usize>)| match fixed >> operand & 1 {
                    1 => strides[..] == [0, 1],
                    _ => strides[..] == [if is_folded(operand) { 0 } else { breadth }, 1],
                };
                breadth.is_multiple_of(COLUMN_PACK)
                    && rows * breadth >= COLUMN_ELEMENTS
                    && strides.iter().enumerate().all(fits)
            });
        let of_loop = |(index, size)| (size, strides.iter().map(|operand| operand[index]).collect());
        let mut loops: Vec<Loop> = sizes.into_iter().enumerate().rev().map(of_loop).collect();
        let (size, strides) = &mut loops[0];
        let width = if by_columns { COLUMN_PACK } else { pack_width(widest_pack(plan, node), &[*size]) };
        let steps = strides.clone();
        *size /= width;
        strides.iter_mut().for_each(|stride| *stride *= width);
        Self { width, steps, loops, channel_inputs, by_columns }
    }

    /// How many packs of each image a thread of a kernel for columns has in flight; 0 if there is no such kernel.
    fn column_batch(&self, plan: &Plan, node: &Node) -> usize {
        let Some(fixed) = self.channel_inputs else { return 0 };
        let images = node.inputs.iter().enumerate().filter(|(index, _)| fixed >> index & 1 == 0);
        let bytes: usize = images.map(|(_, &value)| COLUMN_PACK * plan.tensor(value).dtype.bytes()).sum();
        let in_flight = if let Op::Map(_) = node.op { MAP_BYTES_IN_FLIGHT } else { 2 * MAP_BYTES_IN_FLIGHT };
        (in_flight / bytes).clamp(2, 8)
    }

    fn launch(&self, file: File, name: &str, threads: usize, params: Params) -> Launch {
        match self.by_columns {
            true => Launch::new(file, format!("{name}_columns"), threads, params),
            false => Launch::packed(file, name, self.width, threads * self.width, params),
        }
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
    fn add_loops(&self, params: Params, turns: usize, loops: &[Loop]) -> Params {
        let mut padded = loops.to_vec();
        padded.resize(self.room(), (1, vec![0; self.steps.len()]));
        let params = padded.iter().fold(params.words([turns, loops.len()]), |params, (size, _)| params.divisor(*size));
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
    let (mut loops, packs) = (packed.loops.clone(), turns(&packed.loops));
    let mut threads = packs;
    if packed.by_columns {
        let span = BLOCK.next_multiple_of(loops[0].0);
        (loops[1].0, threads) = (span, packs.div_ceil(span * packed.column_batch(plan, node)) * span);
    }
    let params = packed.add_loops(packed.add_formula(params, node, formula), packs, &loops);
    let mut launch = packed.launch(File::Map, "map", threads, params);
    launch.source.generated = definitions(plan, node, formula, &packed);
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
    let resident = if packed.by_columns { COLUMN_BLOCKS_PER_MULTIPROCESSOR } else { BLOCKS_PER_MULTIPROCESSOR };
    let useful_rows = (multiprocessors * resident / columns).min(length / (lanes * PACKS_PER_THREAD));
    let rows = if columns <= ARRIVAL_COUNTERS { useful_rows.max(1) } else { 1 };

    let params =
        node.outputs[1..].iter().fold(Params::default().output(plan, node), |params, &output| params.value(output));
    let params = params.optional(None).pointer(Pointer::Workspace).pointer(Pointer::Arrivals);
    let params = packed.add_loops(packed.add_formula(params, node, formula), outputs, &kept);
    let params = packed.add_loops(params, length, &folded).words([lanes, innermost_is_kept.into()]);
    let mut launch = packed.launch(File::Reduce, "reduce", 0, params);
    launch.grid = [columns as u32, rows as u32];
    launch.workspace_bytes =
        if rows > 1 { rows * outputs * node.outputs.len() * packed.width * size_of::<f32>() } else { 0 };
    launch.source.generated = format!(
        "constexpr bool TAKES_MAXIMUM = {};\n{}",
        reduction == Reduction::Max,
        definitions(plan, node, formula, &packed)
    );
    launch
}

/// What `formula.cuh` expects to be defined.
fn definitions(plan: &Plan, node: &Node, formula: &Formula, packed: &Packed) -> String {
    let (loops, fixed, batch) = (packed.room(), packed.channel_inputs.unwrap_or(0), packed.column_batch(plan, node));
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
         constexpr u32 CHANNEL_INPUTS = {fixed}, COLUMN_BATCH = {batch};\n\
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
