//! Power: `(shift + scale * x) ^ power`.

use super::{Logic, Setup, neuron};
use crate::Result;
use crate::ir::Var;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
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
