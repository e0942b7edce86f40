//! Clip: limits each element to a range.

use super::{Logic, Setup, neuron};
use crate::{Result, ensure};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    ensure!(setup.definition.clip_param.is_some(), Definition, "clip_param, with min and max, is missing");
    let param = setup.definition.clip_param.unwrap_or_default();
    let (min, max) = (param.min, param.max);
    neuron::create(
        setup,
        move |x| x.min(max).max(min),
        move |at| at.dy.gate(at.x.greater_or_equal(min) - at.x.greater(max)),
    )
}
