//! TanH: the hyperbolic tangent.

use super::{Logic, Setup, neuron};
use crate::Result;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    neuron::create(setup, |x| x.tanh(), |at| at.dy * (1.0 - at.y.square()))
}
