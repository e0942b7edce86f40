//! SoftmaxWithLoss: the cross-entropy of a softmax. A second top gives the probabilities.

use ferrocaffe_proto::schema::LossParameter;
use ferrocaffe_proto::schema::loss_parameter::NormalizationMode::Valid;

use super::labels::Labels;
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;

struct SoftmaxLoss {
    axis: i32,
    loss: LossParameter,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.expect(2..=2, 1..=2)?;
    let axis = setup.definition.softmax_param.unwrap_or_default().axis();
    Logic::lowered(SoftmaxLoss { axis, loss: setup.definition.loss_param.unwrap_or_default() })
}

impl Layer for SoftmaxLoss {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let labels = Labels::new(io.bottom(1), &io.bottom(0).shape(), self.axis, self.loss.ignore_label)?;
        labels.check();
        let probabilities = io.bottom(0).reshape(&labels.shape).softmax(1);
        let surprise = -labels.pick(probabilities).max(f32::MIN_POSITIVE).ln();
        let loss = labels.unless_ignored(surprise).sum() / labels.normalizer(&self.loss, Valid);
        io.save("probabilities", probabilities);
        Ok(if io.top_count() > 1 { vec![loss, probabilities.reshape(&io.bottom(0).shape())] } else { vec![loss] })
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(1, "labels")?;
        let labels = Labels::new(io.bottom(1), &io.bottom(0).shape(), self.axis, self.loss.ignore_label)?;
        io.set_bottom_diff(0, || {
            let error = labels.unless_ignored(io.saved("probabilities") - labels.one_hot());
            error * io.top_diff(0) / labels.normalizer(&self.loss, Valid)
        });
        Ok(())
    }
}
