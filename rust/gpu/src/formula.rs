//! Kernels for maps and reductions: the formula as C statements, and the loop nest as arguments.
//!
//! Sizes, strides and constants stay out of the text, so that a new shape or learning rate compiles nothing.

use std::fmt::Write;

use ferrocaffe_engine::ir::{Binary, Formula, Node, Op, Tensor, Term, Unary, ValueId, Walk};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::shape;

use crate::packs::{pack_width, widest_pack};

/// Kernels have room for at least so many loops, so that an axis of size 1 does not make a new kernel.
const USUAL_LOOPS: usize = 4;

/// The pack of column kernels, and the fewest elements for which they pay.
const COLUMN_PACK: usize = 4;
const COLUMN_ELEMENTS: usize = 1 << 18;

/// What a thread of a map's column kernel loads at once. A reduction has fewer threads, and each loads twice as much.
const MAP_BYTES_IN_FLIGHT: usize = 128;

#[derive(Clone, Debug)]
pub struct Loop {
    pub size: usize,
    /// Of the inputs, the coordinates and the output, in elements.
    pub strides: Vec<usize>,
}

impl Loop {
    /// Makes it count packs of so many elements. Returns each operand's stride within a pack.
    pub fn vectorise(&mut self, width: usize) -> Vec<usize> {
        let steps = self.strides.clone();
        self.size /= width;
        self.strides.iter_mut().for_each(|stride| *stride *= width);
        steps
    }
}

fn walk_of(plan: &Plan, node: &Node, formula: &Formula, domain: &[usize]) -> Walk {
    let inputs: Vec<&Tensor> = node.inputs.iter().map(|&value| plan.tensor(value)).collect();
    Walk::of_formula(formula, domain, &inputs, plan.tensor(node.outputs[0]))
}

/// The loops of a map or a reduction, innermost first.
pub fn loops_of(plan: &Plan, node: &Node, formula: &Formula, domain: &[usize]) -> Vec<Loop> {
    let Walk { sizes, strides } = walk_of(plan, node, formula, domain);
    let of_axis = |(axis, size)| Loop { size, strides: strides.iter().map(|operand| operand[axis]).collect() };
    sizes.into_iter().enumerate().rev().map(of_axis).collect()
}

/// The iterations of nested loops.
pub fn iterations(loops: &[Loop]) -> usize {
    loops.iter().map(|each| each.size).product()
}

/// The loops of a map or a reduction, with the innermost one vectorised.
///
/// In a *column kernel* a thread stays on one pack of channels of channels-last images, and so reads per-channel
/// inputs only once.
pub struct LoopNest {
    /// Innermost first. That one counts packs.
    pub loops: Vec<Loop>,
    /// The elements of a pack.
    pub width: usize,
    /// Each operand's stride within a pack.
    pub steps: Vec<usize>,
    /// Which inputs are per-channel. Empty if the formula has no column kernel.
    pub channel_inputs: Vec<bool>,
    /// How many packs of each image a thread of the column kernel has in flight; 0 if there is no such kernel.
    pub column_batch: usize,
    /// Whether the column kernel runs: all other inputs are large and channels-last.
    pub by_columns: bool,
}

impl LoopNest {
    pub fn new(plan: &Plan, node: &Node, formula: &Formula, domain: &[usize]) -> Self {
        let inputs: Vec<&Tensor> = node.inputs.iter().map(|&value| plan.tensor(value)).collect();
        let Walk { sizes, strides } = walk_of(plan, node, formula, domain);
        let is_reduction = matches!(node.op, Op::Reduce { .. });
        let channel_inputs = channel_inputs(plan, node, formula, domain);
        let by_columns = match (&channel_inputs, &sizes[..]) {
            (Some(per_channel), &[rows, channels]) => {
                let fits = |(operand, strides): (usize, &Vec<usize>)| {
                    let is_reduced = is_reduction && operand == inputs.len();
                    let is_fixed = is_reduced || per_channel.get(operand) == Some(&true);
                    let pitch = channels + inputs.get(operand).copied().unwrap_or(plan.tensor(node.outputs[0])).gap;
                    strides[..] == [if is_fixed { 0 } else { pitch }, 1]
                };
                channels.is_multiple_of(COLUMN_PACK)
                    && rows * channels >= COLUMN_ELEMENTS
                    && strides.iter().enumerate().all(fits)
            }
            _ => false,
        };
        let column_batch = channel_inputs.as_ref().map_or(0, |per_channel| {
            let images = inputs.iter().zip(per_channel).filter(|&(_, &is_per_channel)| !is_per_channel);
            let bytes: usize = images.map(|(image, _)| COLUMN_PACK * image.dtype.bytes()).sum();
            let in_flight = if is_reduction { 2 * MAP_BYTES_IN_FLIGHT } else { MAP_BYTES_IN_FLIGHT };
            (in_flight / bytes).clamp(2, 8)
        });

        let mut loops = loops_of(plan, node, formula, domain);
        let width = if by_columns { COLUMN_PACK } else { pack_width(widest_pack(plan, node), &[loops[0].size]) };
        let steps = loops[0].vectorise(width);
        Self { loops, width, steps, channel_inputs: channel_inputs.unwrap_or_default(), column_batch, by_columns }
    }

    /// How many loops the kernel is compiled for.
    pub fn capacity(&self) -> usize {
        self.loops.len().max(USUAL_LOOPS)
    }
}

/// Which inputs are the same for all pixels of an image, if a column kernel would gain from that. The answer does not
/// depend on the image's size, even at one pixel, since a new size must not make a new kernel.
fn channel_inputs(plan: &Plan, node: &Node, formula: &Formula, domain: &[usize]) -> Option<Vec<bool>> {
    let per_channel = shape::per_channel(domain);
    let is_per_channel = |&value: &ValueId| {
        plan.tensor(value).shape == per_channel && (per_channel != domain || plan.values[value].stable)
    };
    let gains = matches!(node.op, Op::Reduce { .. }) || node.inputs.iter().any(is_per_channel);
    let suits =
        domain.len() == 4 && formula.coordinate_axes().next().is_none() && !node.inputs.iter().all(is_per_channel);
    (gains && suits).then(|| node.inputs.iter().map(is_per_channel).collect())
}

/// The values of the array `constants` that [`statements`] reads.
pub fn constants(formula: &Formula) -> impl Iterator<Item = f32> {
    formula.terms.iter().filter_map(|term| if let Term::Constant(value) = term { Some(*value) } else { None })
}

/// C statements that compute the results `y[]` from `constants[]` and `x[]`, which holds so many inputs and then the
/// coordinates. They call C's functions for floats, and `relu`.
pub fn statements(formula: &Formula, inputs: usize) -> String {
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
    body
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
