//! Parameter: a learned blob as a top.

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::{Result, shape};

struct Parameter;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(0..=0, 1..=1)?;
    let param = setup.definition.parameter_param.clone().unwrap_or_default();
    setup.add_param(shape::from_signed(&param.shape.unwrap_or_default().dim)?, None);
    Logic::lowered(Parameter)
}

impl Layer for Parameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![io.param(0)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.add_param_diff(0, || io.top_diff(0));
        Ok(())
    }
}
