//! Sigmoid: the logistic function.

use super::{Logic, Setup, neuron};
use crate::Result;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    neuron::create(setup, neuron::logistic, |at| at.dy * at.y * (1.0 - at.y))
}
