//! Reduction: the sum, the mean, or the sum of absolute values or squares, over the axes from `axis` on.

use ferrocaffe_proto::schema::ReductionParameter;
use ferrocaffe_proto::schema::reduction_parameter::ReductionOp;

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;
use crate::shape::{self, Shape};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    Logic::lowered(setup.definition.reduction_param.unwrap_or_default())
}

/// The first folded axis, the bottom's shape with ones from there on, and the factor of each sum.
fn folding(param: &ReductionParameter, bottom: &[usize]) -> Result<(usize, Shape, f32)> {
    let axis = shape::axis_index(bottom, param.axis())?;
    let mut folded = bottom.to_vec();
    folded[axis..].fill(1);
    let divisor = if param.operation() == ReductionOp::Mean { shape::count(&bottom[axis..]).max(1) } else { 1 };
    Ok((axis, folded, param.coeff() / divisor as f32))
}

impl Layer for ReductionParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let x = io.bottom(0);
        let (axis, folded, factor) = folding(self, &x.shape())?;
        let terms = match self.operation() {
            ReductionOp::Sum | ReductionOp::Mean => x,
            ReductionOp::Asum => x.abs(),
            ReductionOp::Sumsq => x.square(),
        };
        Ok(vec![(terms.sum_to(&folded) * factor).reshape(&folded[..axis])])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let x = io.bottom(0);
        let (_, folded, factor) = folding(self, &x.shape())?;
        let dy = io.top_diff(0).reshape(&folded) * factor;
        io.set_bottom_diff(0, || match self.operation() {
            ReductionOp::Sum | ReductionOp::Mean => dy.broadcast(&x.shape()),
            ReductionOp::Asum => dy * x.sign(),
            ReductionOp::Sumsq => dy * 2.0 * x,
        });
        Ok(())
    }
}
