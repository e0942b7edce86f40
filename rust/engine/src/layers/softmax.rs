//! Softmax along one axis.

use super::{Layer, LayerIo, Logic, Setup};
use crate::{Result, shape};

struct Softmax {
    axis: i32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    setup.backward_ignores_bottoms();
    setup.backward_needs_tops();
    Logic::lowered(Softmax { axis: setup.definition.softmax_param.unwrap_or_default().axis() })
}

impl Layer for Softmax {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let x = io.bottom(0);
        io.set_top(0, x.softmax(shape::axis_index(&x.shape(), self.axis)?));
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (y, dy) = (io.top(0), io.top_diff(0));
        let axis = shape::axis_index(&y.shape(), self.axis)?;
        io.set_bottom_diff(0, || (dy - (dy * y).sum_along(&[axis])) * y);
        Ok(())
    }
}
