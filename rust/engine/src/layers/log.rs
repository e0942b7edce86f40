//! Log: the logarithm of `shift + scale * x` to some base.

use super::{Logic, Setup, neuron};
use crate::{Result, ensure};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let param = setup.definition.log_param.unwrap_or_default();
    let (factor, scale, shift) = (neuron::ln_of_base(param.base())?.recip(), param.scale(), param.shift());
    ensure!(factor.is_finite(), Definition, "there is no logarithm to base {}", param.base());
    neuron::create(
        setup,
        move |x| (x * scale + shift).ln() * factor,
        move |at| at.dy * (scale * factor) / (at.x * scale + shift),
    )
}
