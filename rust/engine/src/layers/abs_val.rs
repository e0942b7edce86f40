//! AbsVal: the absolute value.

use super::{Logic, Setup, neuron};
use crate::Result;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    neuron::create(setup, |x| x.abs(), |at| at.dy * at.x.sign())
}
