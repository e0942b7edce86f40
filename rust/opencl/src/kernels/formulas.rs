//! Launches of maps and reductions, whose kernels are generated from their formulas.

use std::fmt::Write;

use ferrocaffe_engine::ir::{Binary, Formula, MatMul, Node, Op, Reduction, Term};
use ferrocaffe_engine::plan::{ALIGNMENT, Plan};
use ferrocaffe_gpu::formula::{Loop, constants, iterations, loops_of, statements};
use itertools::Itertools;

use super::{Arguments, File, Hardware, Launch, Operand, file_named, interpreter, width_for};

/// A reduction is split into more parts only while each work-item keeps this many packs.
const PACKS_PER_ITEM: usize = 8;
/// Fewer parts do not pay for the launch that folds them.
const FEWEST_PARTS: usize = 4;
const ITEMS_PER_COMPUTE_UNIT: usize = 1024;
/// So many neighbouring packs fill whole cache lines.
const NEIGHBOURS: usize = 16;

/// The room for parameters that every device has, less what the kernels themselves take.
const FORMULA_BYTES: usize = 1024 - 256;

/// A formula over nested loops.
pub(super) struct Nest<'a> {
    pub formula: &'a Formula,
    pub inputs: Vec<Operand>,
    /// Each innermost first, with the strides of the inputs, the coordinates and the output. The innermost of all
    /// counts packs.
    pub kept: Vec<Loop>,
    pub reduced: Vec<Loop>,
    pub innermost_is_kept: bool,
    pub width: usize,
    /// Each operand's stride within a pack.
    pub steps: Vec<usize>,
}

/// What a kernel needs to evaluate a nest.
pub(super) struct Evaluator {
    pub headers: Vec<File>,
    pub generated: String,
    /// How many results the kernel has parameters for.
    pub results: usize,
}

impl<'a> Nest<'a> {
    fn of_node(plan: &Plan, node: &Node, formula: &'a Formula, domain: &[usize]) -> Self {
        let mut loops = loops_of(plan, node, formula, domain);
        let width = width_for(&[loops[0].size]);
        let steps = loops[0].vectorise(width);
        let is_kept = |each: &Loop| matches!(node.op, Op::Map(_)) || each.strides.last() != Some(&0);
        let innermost_is_kept = is_kept(&loops[0]);
        let (kept, reduced) = loops.into_iter().partition(is_kept);
        let inputs = node.inputs.iter().copied().map(Operand::Value).collect();
        Self { formula, inputs, kept, reduced, innermost_is_kept, width, steps }
    }

    pub fn loops(&self) -> impl Iterator<Item = &Loop> {
        self.kept.iter().chain(&self.reduced)
    }

    /// A launch whose arguments are the first output's, the further outputs, the formula's, and `params`.
    fn launch(
        &self,
        hardware: &Hardware,
        (file, entry): (File, &'static str),
        first_output: Arguments,
        further_outputs: impl IntoIterator<Item = Operand>,
    ) -> Launch {
        let elements = iterations(&self.kept) * iterations(&self.reduced) * self.width;
        let strides = self.loops().count() * (self.steps.len() + 3) + self.steps.len();
        let buffers = self.inputs.len() + self.formula.results.len();
        let is_too_large = 4 * (strides + constants(self.formula).count()) + 16 * buffers > FORMULA_BYTES;
        let table =
            (elements < hardware.interpreted_elements || is_too_large).then(|| interpreter::table(self)).flatten();
        let results = table.as_ref().map_or(self.formula.results.len(), |_| interpreter::RESULTS);
        let arguments = first_output.buffers(further_outputs, results - 1);
        let (evaluator, arguments) = match table {
            Some(table) => interpreter::evaluator(self, table, arguments),
            None => self.compiled(arguments),
        };
        let mut launch = Launch::new(file, entry, hardware.group, self.width, 0, arguments.next_struct());
        let further = 1..evaluator.results;
        launch.source.headers = evaluator.headers;
        launch.source.generated = format!(
            "#define RESULTS {}\n#define FURTHER_PARAMETERS {}\n#define FURTHER_RESULTS {}\n{}",
            evaluator.results,
            further.clone().map(|index| format!(", OUT(result{index})")).join(""),
            further.map(|index| format!(", VALUE(result{index})")).join(""),
            evaluator.generated
        );
        launch
    }

    /// Sizes, strides and constants are arguments. Only which strides are 0 or 1 is compiled in, so that a load is one
    /// instruction, and one that a loop does not move leaves that loop.
    fn compiled(&self, arguments: Arguments) -> (Evaluator, Arguments) {
        let (inputs, results, output) = (self.inputs.len(), self.formula.results.len(), self.steps.len() - 1);
        let mut strides = Vec::new();
        let mut stride = |value: usize| {
            strides.push(value);
            format!("formula.strides[{}]", strides.len() - 1)
        };
        let mut offset = |operand: usize| {
            let moving = self.loops().enumerate().filter(|(_, each)| each.strides[operand] != 0);
            let terms = moving.map(|(at, each)| format!(" + at{at} * {}", stride(each.strides[operand]))).join("");
            let step = self.steps[operand];
            (
                format!("(0u{terms})"),
                (self.width > 1 && step > 1).then(|| stride(step)).unwrap_or(step.min(1).to_string()),
            )
        };
        let mut loads = String::new();
        for operand in 0..output {
            let _ = match offset(operand) {
                (at, step) if operand >= inputs => {
                    writeln!(loads, "  const Pack x{operand} = coordinates({at}, {step});")
                }
                (at, step) => {
                    let address = format!("VALUE(input{operand}), {at}");
                    match &*step {
                        "0" if self.width > 1 => {
                            writeln!(loads, "  const Pack x{operand} = (Pack)(load_one({address}));")
                        }
                        "0" | "1" => writeln!(loads, "  const Pack x{operand} = load({address});"),
                        _ => writeln!(loads, "  const Pack x{operand} = load_strided({address}, {step});"),
                    }
                }
            };
        }
        let (result_index, _) = offset(output);
        let positions = |turn: &str, first: usize, count: usize| {
            let position = |at| {
                if at + 1 == first + count { turn.to_owned() } else { format!("pop(&{turn}, formula.sizes[{at}])") }
            };
            (first..first + count).map(|at| format!("  const uint at{at} = {};\n", position(at))).join("")
        };
        let (kept, reduced) =
            (positions("kept", 0, self.kept.len()), positions("reduced", self.kept.len(), self.reduced.len()));
        // The arrays have a spare element, because C has no empty ones.
        let generated = format!(
            "typedef struct {{ Divisor sizes[{loops}]; uint strides[{strides} + 1]; float constants[{constants} + 1]; }} Formula;\n\
             {parameters}\
             #define EACH_RESULT(r) UNROLLED(r, RESULTS)\n\
             #define BATCH {batch}\n\
             DEVICE uint result_index(FORMULA_PARAMETERS, uint kept) {{\n{kept}  return {result_index};\n}}\n\
             DEVICE void compute(const float *x, const float *constants, float *y) {{\n{body}}}\n\
             DEVICE void evaluate(FORMULA_PARAMETERS, uint kept, uint reduced, Pack *results) {{\n{kept}{reduced}{loads}\
             #define COMPUTE(lane, of) {{ const float x[] = {{{operands}0.0f}}; float y[RESULTS]; \
             compute(x, formula.constants, y); EACH_RESULT(r) results[r] of = y[r]; }}\n  EACH_LANE(COMPUTE)\n}}\n",
            loops = self.loops().count(),
            strides = strides.len(),
            constants = constants(self.formula).count(),
            parameters = parameters((0..inputs).map(|index| format!("input{index}"))),
            batch = if inputs > 6 { 2 } else { 4 },
            body = statements(self.formula, inputs),
            operands = (0..output).map(|operand| format!("x{operand} of, ")).join(""),
        );
        let arguments = arguments.buffers(self.inputs.iter().copied(), inputs).next_struct();
        let arguments = self.loops().fold(arguments, |arguments, each| arguments.divisor(each.size));
        let arguments = arguments.words(strides).words([0]).floats(constants(self.formula).chain([0.0]));
        (Evaluator { headers: vec![file_named!("formula.cl")], generated, results }, arguments)
    }

    /// The launches that fold the reduced loops into a node's outputs, which are the first so many.
    fn reduction(
        &self,
        plan: &Plan,
        node: &Node,
        hardware: &Hardware,
        reduction: Reduction,
        may_split: bool,
    ) -> Vec<Launch> {
        let (kept, reduced, group) = (iterations(&self.kept), iterations(&self.reduced), hardware.group);
        let wanted_items = hardware.compute_units * ITEMS_PER_COMPUTE_UNIT;
        let lanes = match self.innermost_is_kept {
            // Lanes cost barriers, so there are only enough of them to fill the device.
            true => (group / kept.next_power_of_two().min(NEIGHBOURS)).min((wanted_items / kept).next_power_of_two()),
            false => group.min((wanted_items / kept).next_power_of_two().max(2 * NEIGHBOURS)),
        };
        let lanes = lanes.min(reduced.next_power_of_two()).max(1);
        let columns = kept.div_ceil(group / lanes);
        let (results, count) = (self.formula.results.len(), plan.tensor(node.outputs[0]).count());
        let parts = (wanted_items / group / columns).min(reduced / (lanes * PACKS_PER_ITEM));
        let parts = parts.min(hardware.workspace_bytes / (results * count * size_of::<f32>()));
        let parts = if may_split && parts >= FEWEST_PARTS { parts } else { 1 };

        let (source, result_bytes) = ((file_named!("reduce.cl"), "reduce"), result_bytes(parts, count));
        let mut launch = if parts > 1 {
            let further = (1..results).map(|result| Operand::Workspace(result * result_bytes));
            self.launch(hardware, source, Arguments::default().workspace_output(), further)
        } else {
            let further = node.outputs[1..results].iter().copied().map(Operand::Value);
            self.launch(hardware, source, Arguments::default().output(plan, node), further)
        };
        let step = self.steps[self.steps.len() - 1];
        launch.arguments = launch.arguments.words([kept, reduced, lanes, self.innermost_is_kept.into(), step]);
        launch.arguments = launch.arguments.divisor(columns).words([parts, count]);
        launch.groups = columns * parts;
        let launch = launch.defining([("TAKES_MAXIMUM", usize::from(reduction == Reduction::Max))]);
        [launch].into_iter().chain(fold_parts(plan, node, hardware, reduction, results, parts)).collect()
    }
}

/// Defines the `FORMULA_PARAMETERS` and `FORMULA_ARGUMENTS` for buffers of these names.
pub(super) fn parameters(names: impl Iterator<Item = String> + Clone) -> String {
    format!(
        "#define FORMULA_PARAMETERS {}const Formula formula\n#define FORMULA_ARGUMENTS {}formula\n",
        names.clone().map(|name| format!("SHARED({name}), ")).join(""),
        names.map(|name| format!("{name}_buffer, {name}_offset, ")).join("")
    )
}

/// What the parts of one result take of the workspace.
fn result_bytes(parts: usize, count: usize) -> usize {
    (parts * count * size_of::<f32>()).next_multiple_of(ALIGNMENT)
}

/// The launch that folds the parts that lie in the workspace into a node's first outputs, with its epilogue. There is
/// none for one part.
pub(super) fn fold_parts(
    plan: &Plan,
    node: &Node,
    hardware: &Hardware,
    reduction: Reduction,
    results: usize,
    parts: usize,
) -> Option<Launch> {
    let output = Some(plan.tensor(node.outputs[0])).filter(|_| parts > 1)?;
    let count = output.count();
    let width = width_for(&[node.epilogue.bias.map_or(count, |_| output.shape[1])]);
    let formula = Formula { terms: (0..results).map(Term::Input).collect(), results: (0..results).collect() };
    let nest = Nest {
        formula: &formula,
        inputs: (0..results).map(|result| Operand::Workspace(result * result_bytes(parts, count))).collect(),
        kept: vec![Loop { size: count / width, strides: vec![width; results + 1] }],
        reduced: vec![Loop { size: parts, strides: [vec![count; results], vec![0]].concat() }],
        innermost_is_kept: true,
        width,
        steps: vec![1; results + 1],
    };
    let launch = nest.reduction(plan, node, hardware, reduction, false).pop()?;
    Some(Launch { workspace_bytes: results * result_bytes(parts, count), ..launch })
}

pub(super) fn map(plan: &Plan, node: &Node, hardware: &Hardware, formula: &Formula) -> Launch {
    let nest = Nest::of_node(plan, node, formula, &plan.tensor(node.outputs[0]).shape);
    let (first, further) = (Arguments::default().output(plan, node), &node.outputs[1..]);
    let launch =
        nest.launch(hardware, (file_named!("map.cl"), "map"), first, further.iter().copied().map(Operand::Value));
    let packs = iterations(&nest.kept);
    Launch { arguments: launch.arguments.words([packs]), groups: packs.div_ceil(hardware.group), ..launch }
}

pub(super) fn reduce(
    plan: &Plan,
    node: &Node,
    hardware: &Hardware,
    reduction: Reduction,
    formula: &Formula,
    domain: &[usize],
) -> Vec<Launch> {
    Nest::of_node(plan, node, formula, domain).reduction(plan, node, hardware, reduction, true)
}

/// Whether tiles would be mostly empty, or too few to hide their latency.
pub(crate) fn suits_dot(node: &Node) -> bool {
    matches!(node.op, Op::MatMul(MatMul { rows, columns, .. }) if rows.min(columns) <= 4 || node.op.products() <= 1 << 20)
}

/// A matrix product as the sum of its operands' products.
pub(crate) fn dot(plan: &Plan, node: &Node, hardware: &Hardware) -> Option<Vec<Launch>> {
    let Op::MatMul(MatMul { rows, columns, depth, left_transposed, right_transposed }) = node.op else { return None };
    let [left_row, left_depth] = if left_transposed { [1, rows] } else { [depth, 1] };
    let [right_depth, right_column] = if right_transposed { [1, depth] } else { [columns, 1] };
    let mut kept = vec![
        Loop { size: columns, strides: vec![0, right_column, 1] },
        Loop { size: rows, strides: vec![left_row, 0, columns] },
    ];
    let mut reduced = vec![Loop { size: depth, strides: vec![left_depth, right_depth, 0] }];
    // The innermost loop is the one along which the right matrix, which is usually the weights, lies in memory.
    let inner = if right_transposed { &mut reduced[0] } else { &mut kept[0] };
    let width = width_for(&[inner.size]);
    let steps = inner.vectorise(width);
    let formula = Formula::of_inputs(2, Term::Binary(Binary::Mul, 0, 1));
    let inputs = node.inputs.iter().copied().map(Operand::Value).collect();
    let nest = Nest { formula: &formula, inputs, kept, reduced, innermost_is_kept: !right_transposed, width, steps };
    let mut launches = nest.reduction(plan, node, hardware, Reduction::Sum, true);
    launches[0].products = node.op.products();
    Some(launches)
}
