//! Scale: multiplies by a parameter or a second bottom that matches some axes, and may add a bias of that shape.

use super::{Layer, LayerIo, Logic, Setup, Tops, Unfilled, axes};
use crate::ir::Var;
use crate::{Result, shape};

struct Scale {
    axis: i32,
    /// The index of the bias among the parameters, if there is one.
    bias: usize,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=2, 1..=1)?;
    let param = setup.definition.scale_param.clone().unwrap_or_default();
    let shape = match &setup.bottoms[..] {
        [_, factors] => factors.clone(),
        bottoms => axes::span(&bottoms[0], shape::axis_index(&bottoms[0], param.axis())?, param.num_axes())?.to_vec(),
    };
    let learns_factors = setup.bottoms.len() == 1;
    if learns_factors {
        setup.add_param_or(shape.clone(), param.filler.as_ref(), Unfilled::starts_as(1.0));
    }
    if param.bias_term() {
        setup.add_param(shape, param.bias_filler.as_ref());
    }
    Logic::lowered(Scale { axis: param.axis(), bias: usize::from(learns_factors) })
}

impl Scale {
    fn factors<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<Var<'g>> {
        axes::aligned(if io.bottom_count() > 1 { io.bottom(1) } else { io.param(0) }, io.bottom(0), self.axis)
    }

    fn bias<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<Option<Var<'g>>> {
        io.optional_param(self.bias).map(|bias| axes::aligned(bias, io.bottom(0), self.axis)).transpose()
    }
}

impl Layer for Scale {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let scaled = io.bottom(0) * self.factors(io)?;
        Ok(vec![self.bias(io)?.map_or(scaled, |bias| scaled + bias)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (dy, factors) = (io.top_diff(0), self.factors(io)?);
        if let Some(bias) = self.bias(io)? {
            io.add_param_diff(self.bias, || dy.shared_sum(None, &bias.shape()));
        }
        let gradient = || dy.shared_sum(Some(io.bottom(0)), &factors.shape());
        match io.bottom_count() {
            1 => io.add_param_diff(0, gradient),
            _ => io.set_bottom_diff(1, gradient),
        }
        io.set_bottom_diff(0, || dy * factors);
        Ok(())
    }
}
