//! SigmoidCrossEntropyLoss: the cross-entropy between each score's sigmoid and a target probability.

use ferrocaffe_proto::schema::LossParameter;
use ferrocaffe_proto::schema::loss_parameter::NormalizationMode::BatchSize;

use super::labels::{Labels, paired_rows, unweighted};
use super::neuron::logistic;
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;
use crate::ir::Var;

struct SigmoidCrossEntropyLoss {
    loss: LossParameter,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.expect(2..=2, 1..=1)?;
    Logic::lowered(SigmoidCrossEntropyLoss { loss: unweighted(setup)? })
}

impl SigmoidCrossEntropyLoss {
    /// The scores, the targets, and the targets as labels of one class, for counting and ignoring.
    fn operands<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<(Var<'g>, Var<'g>, Labels<'g>)> {
        let [items, width] = paired_rows(io)?;
        let labels = Labels::new(io.bottom(1), &[items, 1, width], 1, self.loss.ignore_label)?;
        Ok((io.bottom(0).reshape(&labels.shape), io.bottom(1).reshape(&labels.shape), labels))
    }
}

impl Layer for SigmoidCrossEntropyLoss {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (x, targets, labels) = self.operands(io)?;
        // Neither term can overflow, and they do not cancel.
        let surprise = x * (x.greater_or_equal(0.0) - targets) + (1.0 + (-x.abs()).exp()).ln();
        Ok(vec![labels.unless_ignored(surprise).sum() / labels.normalizer(&self.loss, BatchSize)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(1, "targets")?;
        let (x, targets, labels) = self.operands(io)?;
        let error = labels.unless_ignored(logistic(x) - targets);
        io.set_bottom_diff(0, || error * io.top_diff(0) / labels.normalizer(&self.loss, BatchSize));
        Ok(())
    }
}
