//! Bias: adds a parameter or a second bottom that matches some axes.

use ferrocaffe_proto::schema::BiasParameter;

use super::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::ir::Var;
use crate::{Result, shape};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=2, 1..=1)?;
    setup.backward_ignores_bottoms();
    let param = setup.definition.bias_param.clone().unwrap_or_default();
    if let [bottom] = &setup.bottoms[..] {
        let shape = axes::span(bottom, shape::axis_index(bottom, param.axis())?, param.num_axes())?.to_vec();
        setup.add_param(shape, param.filler.as_ref());
    }
    Logic::lowered(param)
}

fn addend<'g>(io: &LayerIo<'_, 'g>, axis: i32) -> Result<Var<'g>> {
    axes::aligned(io.optional_param(0).unwrap_or_else(|| io.bottom(1)), io.bottom(0), axis)
}

impl Layer for BiasParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![io.bottom(0) + addend(io, self.axis())?])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (dy, shape) = (io.top_diff(0), addend(io, self.axis())?.shape());
        io.set_bottom_diff(0, || dy);
        io.set_bottom_diff(1, || dy.sum_to(&shape));
        io.add_param_diff(0, || dy.sum_to(&shape));
        Ok(())
    }
}
