//! ExpMax, from LiteFlowNet: `exp(x - m)`, where `m` is the greatest channel of the pixel.

use crate::Result;
use crate::ir::{Reduction, Var};
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};

struct ExpMax;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    Logic::lowered(ExpMax)
}

fn below_greatest(x: Var<'_>) -> Result<Var<'_>> {
    let [items, _, height, width] = axes::as_images(&x.shape())?;
    Ok(x - x.reduce_to(Reduction::Max, &[items, 1, height, width]))
}

impl Layer for ExpMax {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![below_greatest(io.bottom(0))?.exp()])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let exponent = below_greatest(io.bottom(0))?;
        let (direct, is_greatest) = (io.top_diff(0) * exponent.exp(), exponent.equal(0.0));
        io.set_bottom_diff(0, || direct - is_greatest * (direct.sum_along(&[1]) / is_greatest.sum_along(&[1])));
        Ok(())
    }
}
