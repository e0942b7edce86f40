//! A formula and its loops as the table that `interpreter.cl` reads.

use ferrocaffe_engine::ir::{Binary, Term, Unary};
use itertools::Itertools;

use super::arguments::divisor;
use super::formulas::{Evaluator, Nest, parameters};
use super::{Argument, Arguments, file_named};

const INPUTS: usize = 16;
pub(super) const RESULTS: usize = 6;
const MAX_LOOPS: usize = 16;
const MAX_TERMS: usize = 96;

/// The codes of the terms, in the order of the kernel's. The functions follow these four.
const INPUT: usize = 0;
const CONSTANT: usize = 1;
const COORDINATE: usize = 2;
const SELECT: usize = 3;
const UNARY: [Unary; 7] = [Unary::Abs, Unary::Exp, Unary::Ln, Unary::Sqrt, Unary::Tanh, Unary::Trunc, Unary::Relu];
const BINARY: [Binary; 11] = {
    use Binary::*;
    [Add, Sub, Mul, Div, Pow, Max, Min, Greater, GreaterOrEqual, Equal, Gate]
};

/// `None` if the interpreter cannot take the formula.
pub(super) fn table(nest: &Nest<'_>) -> Option<Vec<u32>> {
    let (terms, results) = (&nest.formula.terms, &nest.formula.results);
    if nest.inputs.len() > INPUTS
        || results.len() > RESULTS
        || nest.loops().count() > MAX_LOOPS
        || terms.len() > MAX_TERMS
    {
        return None;
    }
    let mut words = Vec::from_iter(nest.loops().flat_map(|each| divisor(each.size)));
    for (operand, &step) in nest.steps.iter().enumerate() {
        words.extend([step].into_iter().chain(nest.loops().map(|each| each.strides[operand])));
    }
    let mut coordinates = nest.inputs.len()..;
    for term in terms {
        words.extend(match *term {
            Term::Input(input) => [INPUT, input, 0, 0],
            Term::Constant(value) => [CONSTANT, value.to_bits() as usize, 0, 0],
            Term::Coordinate(_) => [COORDINATE, coordinates.next()?, 0, 0],
            Term::Select(test, yes, no) => [SELECT, test, yes, no],
            Term::Unary(function, x) => [SELECT + 1 + UNARY.iter().position(|&known| known == function)?, x, x, 0],
            Term::Binary(function, a, b) => {
                [SELECT + 1 + UNARY.len() + BINARY.iter().position(|&known| known == function)?, a, b, 0]
            }
        });
    }
    Some(words.iter().chain(results).map(|&word| word as u32).collect())
}

pub(super) fn evaluator(nest: &Nest<'_>, table: Vec<u32>, arguments: Arguments) -> (Evaluator, Arguments) {
    let names = (0..INPUTS).map(|index| format!("input{index}"));
    let generated = format!(
        "#define MAX_LOOPS {MAX_LOOPS}\n#define MAX_TERMS {MAX_TERMS}\n#define INPUTS {}\n{}",
        names.clone().map(|name| format!("VALUE({name})")).join(", "),
        parameters(names.chain(["table".to_owned()]))
    );
    let counts =
        [nest.kept.len(), nest.loops().count(), nest.steps.len(), nest.formula.terms.len(), nest.formula.results.len()];
    let arguments = arguments.buffers(nest.inputs.iter().copied(), INPUTS).with(Argument::Table(table)).words(counts);
    let headers = vec![file_named!("formula.cl"), file_named!("interpreter.cl")];
    (Evaluator { headers, generated, results: RESULTS }, arguments)
}
