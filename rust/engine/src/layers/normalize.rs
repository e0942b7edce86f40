//! Normalize, from SSD: divides each item, or each pixel, by its L2 norm, and multiplies by a learned scale.

use super::{Layer, LayerIo, Logic, Setup, Unfilled, axes};
use crate::ir::Var;
use crate::{Result, ensure, shape};

struct Normalize {
    across_spatial: bool,
    eps: f32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let layer = setup.definition;
    let mut given = [&layer.norm_param, &layer.normalize_param, &layer.normalize_bbox_param].into_iter().flatten();
    let param = given.next().cloned().unwrap_or_default();
    ensure!(
        given.next().is_none(),
        Definition,
        "give only one of norm_param, normalize_param and normalize_bbox_param"
    );
    let channels = setup.bottoms[0][shape::axis_index(&setup.bottoms[0], 1)?];
    let shape = if param.channel_shared() { Vec::new() } else { vec![channels] };
    // In the forks for face recognition it has no scale. One for each channel is a sign of SSD's fork.
    let unfilled = Unfilled { value: 1.0, needs_weights: !param.channel_shared() };
    setup.add_param_or(shape, param.scale_filler.as_ref(), unfilled);
    Logic::lowered(Normalize { across_spatial: param.across_spatial(), eps: param.eps() })
}

impl Normalize {
    /// The sum over what shares one norm.
    fn sum<'g>(&self, values: Var<'g>) -> Var<'g> {
        let end = if self.across_spatial { values.shape().len() } else { 2 };
        values.sum_along(&(1..end).collect::<Vec<_>>())
    }

    fn inverse_norms<'g>(&self, x: Var<'g>) -> Var<'g> {
        1.0 / (self.sum(x.square()) + self.eps).sqrt()
    }
}

fn scales<'g>(io: &LayerIo<'_, 'g>) -> Result<Var<'g>> {
    Ok(io.param(0).reshape(&axes::aligned(&io.param(0).shape(), &io.bottom(0).shape(), 1)?))
}

impl Layer for Normalize {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let x = io.bottom(0);
        io.set_top(0, x * io.save("inverse norms", self.inverse_norms(x)) * scales(io)?);
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (dy, scales, inverse_norms) = (io.top_diff(0), scales(io)?, io.saved("inverse norms"));
        let (unit, scaled) = (io.bottom(0) * inverse_norms, dy * scales);
        io.add_param_diff(0, || (dy * unit).sum_to(&scales.shape()));
        io.set_bottom_diff(0, || (scaled - unit * self.sum(scaled * unit)) * inverse_norms);
        Ok(())
    }
}
