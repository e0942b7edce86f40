//! Threshold: 1 above the threshold, else 0.

use super::{Logic, Setup, neuron};
use crate::Result;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let threshold = setup.definition.threshold_param.unwrap_or_default().threshold();
    neuron::create(setup, move |x| x.greater(threshold), |at| at.dy.zeros_like())
}
