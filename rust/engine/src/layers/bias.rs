//! Bias: adds a parameter or a second bottom that matches some axes.

use super::{Layer, LayerIo, Logic, Setup, axes};
use crate::ir::Var;
use crate::{Result, shape};

struct Bias {
    axis: i32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=2, 1..=1)?;
    setup.backward_ignores_bottoms();
    let param = setup.definition.bias_param.clone().unwrap_or_default();
    if let [bottom] = &setup.bottoms[..] {
        let shape = axes::span(bottom, shape::axis_index(bottom, param.axis())?, param.num_axes())?.to_vec();
        setup.add_param(shape, param.filler.as_ref());
    }
    Logic::lowered(Bias { axis: param.axis() })
}

impl Bias {
    fn addend<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<Var<'g>> {
        let addend = io.optional_param(0).unwrap_or_else(|| io.bottom(1));
        Ok(addend.reshape(&axes::aligned(&addend.shape(), &io.bottom(0).shape(), self.axis)?))
    }
}

impl Layer for Bias {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_top(0, io.bottom(0) + self.addend(io)?);
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (dy, shape) = (io.top_diff(0), self.addend(io)?.shape());
        io.set_bottom_diff(0, || dy);
        io.set_bottom_diff(1, || dy.sum_to(&shape));
        io.add_param_diff(0, || dy.sum_to(&shape));
        Ok(())
    }
}
