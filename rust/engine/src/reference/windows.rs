//! Pooling and local response normalisation.

use super::Array;
use crate::ir::{Lrn, PoolMethod, Pooling};
use crate::shape;

/// The divisor of an output's average, and the tap and input index of each element of its window.
fn window(pooling: &Pooling, output: usize) -> (f32, impl Iterator<Item = (usize, usize)> + Clone) {
    let Pooling { rows, columns, .. } = *pooling;
    let (plane, row, column) =
        (output / (rows.output * columns.output), output / columns.output % rows.output, output % columns.output);
    let elements = rows.covered(row).flat_map(move |y| {
        columns.covered(column).map(move |x| {
            let tap = (y + rows.pad - row * rows.stride) * columns.kernel + x + columns.pad - column * columns.stride;
            (tap, (plane * rows.input + y) * columns.input + x)
        })
    });
    ((rows.averaged(row) * columns.averaged(column)) as f32, elements)
}

pub(super) fn pool(pooling: &Pooling, inputs: &[Array], outputs: &mut [Array]) {
    for output in 0..outputs[0].values.len() {
        let (divisor, elements) = window(pooling, output);
        let mut elements = elements.map(|(tap, index)| (tap, inputs[0].values[index]));
        let none = pooling.taps();
        let (winner, value) = match pooling.method {
            PoolMethod::Max => elements.fold((none, f32::MIN), |best, next| if next.1 > best.1 { next } else { best }),
            PoolMethod::Average => (none, elements.map(|(_, value)| f64::from(value)).sum::<f64>() as f32 / divisor),
            PoolMethod::Stochastic => {
                let threshold = inputs[1].values[output] * elements.clone().map(|(_, value)| value).sum::<f32>();
                let mut running = 0.0;
                let reaches = |&(_, value): &(usize, f32)| {
                    running += value;
                    running >= threshold
                };
                elements.find(reaches).unwrap_or((none, 0.0))
            }
        };
        outputs[0].values[output] = value;
        if let Some(argmax) = outputs.get_mut(1) {
            argmax.values[output] = winner as f32;
        }
    }
}

pub(super) fn pool_gradient(pooling: &Pooling, gradients: &Array, argmax: Option<&Array>, result: &mut Array) {
    for (output, &gradient) in gradients.values.iter().enumerate() {
        let (divisor, elements) = window(pooling, output);
        for (tap, index) in elements {
            result.values[index] += match argmax {
                None => gradient / divisor,
                Some(argmax) if argmax.values[output] == tap as f32 => gradient,
                Some(_) => 0.0,
            };
        }
    }
}

/// The indices of an element and of its neighbours across channels.
fn neighbours(lrn: &Lrn, input: &Array, index: usize) -> impl Iterator<Item = usize> + use<> {
    let [_, channels, inner] = shape::around(&input.shape, 1);
    let (channel, reach) = (index / inner % channels, lrn.size / 2);
    (channel.saturating_sub(reach)..channels.min(channel + reach + 1)).map(move |c| index - channel * inner + c * inner)
}

fn scale(lrn: &Lrn, input: &Array, index: usize) -> f64 {
    let squares: f64 = neighbours(lrn, input, index).map(|at| f64::from(input.values[at]).powi(2)).sum();
    f64::from(lrn.k) + f64::from(lrn.alpha) / lrn.size as f64 * squares
}

pub(super) fn lrn(lrn: &Lrn, input: &Array, output: &mut Array) {
    for (index, value) in output.values.iter_mut().enumerate() {
        *value = input.values[index] * scale(lrn, input, index).powf(-f64::from(lrn.beta)) as f32;
    }
}

pub(super) fn lrn_gradient(lrn: &Lrn, input: &Array, gradient: &Array, result: &mut Array) {
    let beta = f64::from(lrn.beta);
    let (x, dy) = (|at: usize| f64::from(input.values[at]), |at: usize| f64::from(gradient.values[at]));
    for (index, value) in result.values.iter_mut().enumerate() {
        let through_scales: f64 =
            neighbours(lrn, input, index).map(|at| dy(at) * x(at) * scale(lrn, input, at).powf(-beta - 1.0)).sum();
        let slope = 2.0 * f64::from(lrn.alpha) * beta / lrn.size as f64;
        *value = (dy(index) * scale(lrn, input, index).powf(-beta) - slope * x(index) * through_scales) as f32;
    }
}
