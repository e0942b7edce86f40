//! ELU: the identity for positive inputs, and `alpha * (exp(x) - 1)` for the others.

use super::{Logic, Setup, neuron};
use crate::Result;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let alpha = setup.definition.elu_param.unwrap_or_default().alpha();
    neuron::create(
        setup,
        move |x| x.relu() + alpha * (x.min(0.0).exp() - 1.0),
        move |at| at.x.greater(0.0).select(at.dy, at.dy * (at.y + alpha)),
    )
}
