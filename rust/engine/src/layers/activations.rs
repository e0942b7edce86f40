//! Layers that apply one function to each element, and have no parameters.

use super::neuron::{self, logistic};
use super::{Logic, Setup};
use crate::ir::Var;
use crate::{Result, ensure};

/// AbsVal: the absolute value.
pub(super) fn abs_val(setup: &mut Setup<'_>) -> Result<Logic> {
    neuron::create(setup, |x| x.abs(), |at| at.dy * at.x.sign())
}

/// BNLL: `ln(1 + exp(x))`.
pub(super) fn bnll(setup: &mut Setup<'_>) -> Result<Logic> {
    neuron::create(setup, softplus, |at| at.dy * logistic(at.x))
}

/// Clip: limits each element to a range.
pub(super) fn clip(setup: &mut Setup<'_>) -> Result<Logic> {
    ensure!(setup.definition.clip_param.is_some(), Definition, "clip_param, with min and max, is missing");
    let param = setup.definition.clip_param.unwrap_or_default();
    let (min, max) = (param.min, param.max);
    neuron::create(
        setup,
        move |x| x.min(max).max(min),
        move |at| at.dy.gate(at.x.greater_or_equal(min) - at.x.greater(max)),
    )
}

/// ELU: the identity for positive inputs, and `alpha * (exp(x) - 1)` for the others.
pub(super) fn elu(setup: &mut Setup<'_>) -> Result<Logic> {
    let alpha = setup.definition.elu_param.unwrap_or_default().alpha();
    neuron::create(
        setup,
        move |x| x.relu() + alpha * (x.min(0.0).exp() - 1.0),
        move |at| at.x.greater(0.0).select(at.dy, at.dy * (at.y + alpha)),
    )
}

/// Exp: `base ^ (shift + scale * x)`.
pub(super) fn exp(setup: &mut Setup<'_>) -> Result<Logic> {
    let param = setup.definition.exp_param.unwrap_or_default();
    let ln_base = ln_of_base(param.base())?;
    let (scale, shift) = (ln_base * param.scale(), ln_base * param.shift());
    neuron::create(setup, move |x| (x * scale + shift).exp(), move |at| at.dy * at.y * scale)
}

/// Log: the logarithm of `shift + scale * x` to some base.
pub(super) fn log(setup: &mut Setup<'_>) -> Result<Logic> {
    let param = setup.definition.log_param.unwrap_or_default();
    let (factor, scale, shift) = (ln_of_base(param.base())?.recip(), param.scale(), param.shift());
    ensure!(factor.is_finite(), Definition, "there is no logarithm to base {}", param.base());
    neuron::create(
        setup,
        move |x| (x * scale + shift).ln() * factor,
        move |at| at.dy * (scale * factor) / (at.x * scale + shift),
    )
}

/// Power: `(shift + scale * x) ^ power`.
pub(super) fn power(setup: &mut Setup<'_>) -> Result<Logic> {
    let param = setup.definition.power_param.unwrap_or_default();
    let (power, scale, shift) = (param.power(), param.scale(), param.shift());
    if power * scale == 0.0 {
        let value = shift.powf(power);
        return neuron::create(setup, move |x| x.builder().filled(&x.shape(), value), |at| at.dy.zeros_like());
    }
    neuron::create(
        setup,
        move |x| raised(x * scale + shift, power),
        move |at| {
            let linear = at.dy * (power * scale);
            if power == 1.0 { linear } else { linear * raised(at.x * scale + shift, power - 1.0) }
        },
    )
}

/// The common exponents need no general power function.
fn raised(base: Var<'_>, exponent: f32) -> Var<'_> {
    match exponent {
        2.0 => base.square(),
        0.5 => base.sqrt(),
        -0.5 => 1.0 / base.sqrt(),
        -1.0 => 1.0 / base,
        _ => base.pow(exponent),
    }
}

/// Sigmoid: the logistic function.
pub(super) fn sigmoid(setup: &mut Setup<'_>) -> Result<Logic> {
    neuron::create(setup, logistic, |at| at.dy * at.y * (1.0 - at.y))
}

/// Swish: `x * sigmoid(beta * x)`.
pub(super) fn swish(setup: &mut Setup<'_>) -> Result<Logic> {
    let beta = setup.definition.swish_param.unwrap_or_default().beta();
    neuron::create(
        setup,
        move |x| x * logistic(x * beta),
        move |at| {
            let gate = logistic(at.x * beta);
            at.dy * gate * (1.0 + at.x * beta * (1.0 - gate))
        },
    )
}

/// TanH: the hyperbolic tangent.
pub(super) fn tanh(setup: &mut Setup<'_>) -> Result<Logic> {
    neuron::create(setup, |x| x.tanh(), |at| at.dy * (1.0 - at.y.square()))
}

/// Threshold: 1 above the threshold, else 0.
pub(super) fn threshold(setup: &mut Setup<'_>) -> Result<Logic> {
    let threshold = setup.definition.threshold_param.unwrap_or_default().threshold();
    neuron::create(setup, move |x| x.greater(threshold), |at| at.dy.zeros_like())
}

/// `ln(1 + exp(x))`, without overflow.
fn softplus(x: Var<'_>) -> Var<'_> {
    x.relu() + (1.0 + (-x.abs()).exp()).ln()
}

/// The natural logarithm of a `base` setting, in which -1 stands for e.
fn ln_of_base(base: f32) -> Result<f32> {
    let logarithm = if base == -1.0 { 1.0 } else { base.ln() };
    ensure!(logarithm.is_finite(), Definition, "the base is {base}, but must be positive, or -1 for e");
    Ok(logarithm)
}
