//! Normalize, from SSD: divides each item, or each pixel, by its L2 norm, and multiplies by a learned scale.

use ferrocaffe_proto::schema::NormalizeParameter;

use crate::ir::Var;
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, Unfilled, axes};
use crate::{Result, ensure, shape};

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
    if param.normalize_type.is_some() {
        return super::channel_norm::create_unit(setup, &param);
    }
    let channels = setup.bottoms[0][shape::axis_index(&setup.bottoms[0], 1)?];
    let shape = if param.channel_shared() { Vec::new() } else { vec![channels] };
    // In the forks for face recognition it has no scale. One for each channel is a sign of SSD's fork.
    let unfilled = Unfilled { value: 1.0, needs_weights: !param.channel_shared() };
    setup.add_param_or(shape, param.scale_filler.as_ref(), unfilled);
    Logic::lowered(param)
}

/// The sum over what shares one norm.
fn sum<'g>(param: &NormalizeParameter, values: Var<'g>) -> Var<'g> {
    let end = if param.across_spatial() { values.shape().len() } else { 2 };
    values.sum_along(&(1..end).collect::<Vec<_>>())
}

impl Layer for NormalizeParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let x = io.bottom(0);
        let inverse_norms = io.save("inverse norms", 1.0 / (sum(self, x.square()) + self.eps()).sqrt());
        Ok(vec![x * inverse_norms * axes::aligned(io.param(0), x, 1)?])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (dy, scales) = (io.top_diff(0), axes::aligned(io.param(0), io.bottom(0), 1)?);
        let inverse_norms = io.saved("inverse norms");
        let (unit, scaled) = (io.bottom(0) * inverse_norms, dy * scales);
        io.add_param_diff(0, || (dy * unit).sum_to(&scales.shape()));
        io.set_bottom_diff(0, || (scaled - unit * sum(self, scaled * unit)) * inverse_norms);
        Ok(())
    }
}
