//! PReLU: ReLU with a learned slope for negative inputs, for each channel or for all.

use super::{Layer, LayerIo, Logic, Setup, Unfilled, axes};
use crate::ir::Var;
use crate::{Result, shape};

struct Prelu;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let param = setup.definition.prelu_param.clone().unwrap_or_default();
    let channels = setup.bottoms[0][shape::axis_index(&setup.bottoms[0], 1)?];
    let shape = if param.channel_shared() { Vec::new() } else { vec![channels] };
    setup.add_param_or(shape, param.filler.as_ref(), Unfilled::starts_as(0.25));
    Logic::lowered(Prelu)
}

fn slopes<'g>(io: &LayerIo<'_, 'g>) -> Result<Var<'g>> {
    Ok(io.param(0).reshape(&axes::aligned(&io.param(0).shape(), &io.bottom(0).shape(), 1)?))
}

impl Layer for Prelu {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let x = io.bottom(0);
        io.set_top(0, x.greater(0.0).select(x, x * slopes(io)?));
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (x, dy, slopes) = (io.bottom(0), io.top_diff(0), slopes(io)?);
        io.add_param_diff(0, || (dy * x.min(0.0)).sum_to(&slopes.shape()));
        io.set_bottom_diff(0, || x.greater(0.0).select(dy, dy * slopes));
        Ok(())
    }
}
