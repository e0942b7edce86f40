//! BNLL: `ln(1 + exp(x))`.

use super::{Logic, Setup, neuron};
use crate::Result;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    neuron::create(setup, neuron::softplus, |at| at.dy * neuron::logistic(at.x))
}
