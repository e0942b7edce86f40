//! HingeLoss: one class against all others, with the L1 or the L2 norm.

use ferrocaffe_proto::schema::HingeLossParameter;
use ferrocaffe_proto::schema::hinge_loss_parameter::Norm;

use super::labels::Labels;
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;
use crate::ir::Var;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.expect(2..=2, 1..=1)?;
    Logic::lowered(setup.definition.hinge_loss_param.unwrap_or_default())
}

/// The direction in which each score is wrong, and by how much it violates the margin.
fn violations<'g>(io: &LayerIo<'_, 'g>, labels: &Labels<'g>) -> (Var<'g>, Var<'g>) {
    let direction = labels.one_hot().select(-1.0, 1.0);
    (direction, (1.0 + direction * io.bottom(0).reshape(&labels.shape)).relu())
}

impl Layer for HingeLossParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let labels = Labels::for_each_item(io)?;
        labels.check();
        let (_, violation) = violations(io, &labels);
        Ok(vec![if self.norm() == Norm::L2 { violation.square() } else { violation }.sum() / labels.items()])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(1, "labels")?;
        let labels = Labels::for_each_item(io)?;
        let (direction, violation) = violations(io, &labels);
        let slope = if self.norm() == Norm::L2 { 2.0 * violation } else { violation.greater(0.0) };
        io.set_bottom_diff(0, || direction * slope * (io.top_diff(0) / labels.items()));
        Ok(())
    }
}
