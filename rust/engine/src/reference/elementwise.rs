//! Formulas, reductions, softmax and random numbers.

use super::{Array, for_each_position, offset};
use crate::ir::{Formula, Reduction, Tensor, Term};
use crate::memory::try_zeros;
use crate::{Result, random, shape};

fn stretched_strides(array: &Array, domain: &[usize]) -> Vec<usize> {
    Tensor::row_major(array.shape.clone()).broadcast_strides(domain.len())
}

/// Calls `visit` with the index, the position and the value of every term, for each element of the domain.
fn evaluate(formula: &Formula, domain: &[usize], inputs: &[Array], mut visit: impl FnMut(usize, &[usize], &[f32])) {
    let strides: Vec<Vec<usize>> = inputs.iter().map(|input| stretched_strides(input, domain)).collect();
    let mut terms = vec![0.0_f32; formula.terms.len()];
    for_each_position(domain, |index, position| {
        for (place, term) in formula.terms.iter().enumerate() {
            terms[place] = match *term {
                Term::Input(input) => inputs[input].values[offset(position, &strides[input])],
                Term::Constant(value) => value,
                Term::Coordinate(axis) => position[axis] as f32,
                Term::Unary(function, x) => function.apply(terms[x]),
                Term::Binary(function, a, b) => function.apply(terms[a], terms[b]),
                Term::Select(test, yes, no) => terms[if terms[test] != 0.0 { yes } else { no }],
            };
        }
        visit(index, position, &terms);
    });
}

pub(super) fn map(formula: &Formula, inputs: &[Array], outputs: &mut [Array]) {
    evaluate(formula, &outputs[0].shape.clone(), inputs, |index, _, terms| {
        outputs.iter_mut().zip(&formula.results).for_each(|(output, &result)| output.values[index] = terms[result]);
    });
}

pub(super) fn reduce(
    reduction: Reduction,
    formula: &Formula,
    domain: &[usize],
    inputs: &[Array],
    outputs: &mut [Array],
) -> Result<()> {
    let (start, fold): (f64, fn(f64, f64) -> f64) = match reduction {
        Reduction::Sum => (0.0, |a, b| a + b),
        Reduction::Max => (f64::NEG_INFINITY, f64::max),
    };
    for (output, &result) in outputs.iter_mut().zip(&formula.results) {
        let strides = stretched_strides(output, domain);
        let mut totals: Vec<f64> = try_zeros(output.values.len())?;
        totals.fill(start);
        evaluate(formula, domain, inputs, |_, position, terms| {
            let total = &mut totals[offset(position, &strides)];
            *total = fold(*total, terms[result].into());
        });
        output.values.iter_mut().zip(totals).for_each(|(value, total)| *value = total as f32);
    }
    Ok(())
}

/// Fills the mean and the variance, if there are those outputs.
pub(super) fn moments(input: &Array, outputs: &mut [Array]) {
    let [means, variances] = outputs else { return };
    let [outer, channels, inner] = shape::around(&input.shape, 1);
    for channel in 0..channels {
        let values = input.values.chunks(inner).skip(channel).step_by(channels).flatten().map(|&x| f64::from(x));
        let count = (outer * inner) as f64;
        let mean = values.clone().sum::<f64>() / count;
        means.values[channel] = mean as f32;
        variances.values[channel] = (values.map(|x| (x - mean).powi(2)).sum::<f64>() / count) as f32;
    }
}

pub(super) fn softmax(axis: usize, input: &Array, output: &mut Array) {
    let [outer, classes, inner] = shape::around(&input.shape, axis);
    for line in 0..outer * inner {
        let indices = (0..classes).map(|class| (line / inner * classes + class) * inner + line % inner);
        let greatest = indices.clone().map(|index| input.values[index]).fold(f32::NEG_INFINITY, f32::max);
        let weight = |index: usize| f64::from(input.values[index] - greatest).exp();
        let total: f64 = indices.clone().map(weight).sum();
        indices.for_each(|index| output.values[index] = (weight(index) / total) as f32);
    }
}

pub(super) fn random(stream: u32, key: &Array, output: &mut Array) {
    let key = random::key_from_elements(&key.values);
    output.values.iter_mut().zip(0..).for_each(|(value, index)| *value = random::uniform_at(key, stream, index));
}
