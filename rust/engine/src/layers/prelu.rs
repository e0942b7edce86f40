//! PReLU: ReLU with a learned slope for negative inputs, for each channel or for all.

use super::{Layer, LayerIo, Logic, Setup, Tops, Unfilled, axes};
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

impl Layer for Prelu {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let x = io.bottom(0);
        Ok(vec![x.greater(0.0).select(x, x * axes::aligned(io.param(0), x, 1)?)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (x, dy, slopes) = (io.bottom(0), io.top_diff(0), axes::aligned(io.param(0), io.bottom(0), 1)?);
        io.add_param_diff(0, || (dy * x.min(0.0)).sum_to(&slopes.shape()));
        io.set_bottom_diff(0, || x.greater(0.0).select(dy, dy * slopes));
        Ok(())
    }
}
