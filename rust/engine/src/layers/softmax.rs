//! Softmax along one axis.

use ferrocaffe_proto::schema::SoftmaxParameter;

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::{Result, shape};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    setup.backward_ignores_bottoms();
    setup.backward_needs_tops();
    Logic::lowered(setup.definition.softmax_param.unwrap_or_default())
}

impl Layer for SoftmaxParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let x = io.bottom(0);
        Ok(vec![x.softmax(shape::axis_index(&x.shape(), self.axis())?)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (y, dy) = (io.top(0), io.top_diff(0));
        let axis = shape::axis_index(&y.shape(), self.axis())?;
        io.set_bottom_diff(0, || (dy - (dy * y).sum_along(&[axis])) * y);
        Ok(())
    }
}
