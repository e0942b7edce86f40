//! Reduction: the sum, the mean, or the sum of absolute values or squares, over the axes from `axis` on.

use ferrocaffe_proto::schema::ReductionParameter;
use ferrocaffe_proto::schema::reduction_parameter::ReductionOp;

use super::{Layer, LayerIo, Logic, Setup};
use crate::Result;
use crate::shape::{self, Shape};

struct Reduction(ReductionParameter);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    Logic::lowered(Reduction(setup.definition.reduction_param.unwrap_or_default()))
}

impl Reduction {
    /// The first folded axis, the bottom's shape with ones from there on, and the factor of each sum.
    fn folding(&self, bottom: &[usize]) -> Result<(usize, Shape, f32)> {
        let axis = shape::axis_index(bottom, self.0.axis())?;
        let mut folded = bottom.to_vec();
        folded[axis..].fill(1);
        let divisor = if self.0.operation() == ReductionOp::Mean { shape::count(&bottom[axis..]).max(1) } else { 1 };
        Ok((axis, folded, self.0.coeff() / divisor as f32))
    }
}

impl Layer for Reduction {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let x = io.bottom(0);
        let (axis, folded, factor) = self.folding(&x.shape())?;
        let terms = match self.0.operation() {
            ReductionOp::Sum | ReductionOp::Mean => x,
            ReductionOp::Asum => x.abs(),
            ReductionOp::Sumsq => x.square(),
        };
        io.set_top(0, (terms.sum_to(&folded) * factor).reshape(&folded[..axis]));
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let x = io.bottom(0);
        let (_, folded, factor) = self.folding(&x.shape())?;
        let dy = io.top_diff(0).reshape(&folded) * factor;
        io.set_bottom_diff(0, || match self.0.operation() {
            ReductionOp::Sum | ReductionOp::Mean => dy.broadcast(&x.shape()),
            ReductionOp::Asum => dy * x.sign(),
            ReductionOp::Sumsq => dy * 2.0 * x,
        });
        Ok(())
    }
}
