//! Swish: `x * sigmoid(beta * x)`.

use super::{Logic, Setup, neuron};
use crate::Result;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let beta = setup.definition.swish_param.unwrap_or_default().beta();
    neuron::create(
        setup,
        move |x| x * neuron::logistic(x * beta),
        move |at| {
            let gate = neuron::logistic(at.x * beta);
            at.dy * gate * (1.0 + at.x * beta * (1.0 - gate))
        },
    )
}
