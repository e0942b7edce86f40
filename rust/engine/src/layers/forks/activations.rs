//! The forks' functions of each element.

use crate::Result;
use crate::layers::{Logic, Setup, neuron};

/// ReLU6, from MobileNet: ReLU that goes no higher than 6.
pub(super) fn relu6(setup: &mut Setup<'_>) -> Result<Logic> {
    const CEILING: f32 = 6.0;
    let own = setup.definition.relu6_param.and_then(|param| param.negative_slope);
    let slope = own.unwrap_or(setup.definition.relu_param.unwrap_or_default().negative_slope());
    neuron::create(
        setup,
        move |x| if slope == 0.0 { x.max(0.0).min(CEILING) } else { x.greater(0.0).select(x.min(CEILING), x * slope) },
        move |at| at.x.greater(0.0).select(at.dy.gate(CEILING - at.x), at.dy * slope),
    )
}

/// NegSquare, from LiteFlowNet: `-x²`.
pub(super) fn neg_square(setup: &mut Setup<'_>) -> Result<Logic> {
    neuron::create(setup, |x| -x.square(), |at| at.dy * at.x * -2.0)
}
