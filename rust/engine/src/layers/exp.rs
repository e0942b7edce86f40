//! Exp: `base ^ (shift + scale * x)`.

use super::{Logic, Setup, neuron};
use crate::Result;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let param = setup.definition.exp_param.unwrap_or_default();
    let ln_base = neuron::ln_of_base(param.base())?;
    let (scale, shift) = (ln_base * param.scale(), ln_base * param.shift());
    neuron::create(setup, move |x| (x * scale + shift).exp(), move |at| at.dy * at.y * scale)
}
