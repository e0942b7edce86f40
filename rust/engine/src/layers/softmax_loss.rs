//! SoftmaxWithLoss: the cross-entropy of a softmax. A second top gives the probabilities.

use ferrocaffe_proto::schema::loss_parameter::NormalizationMode;

use super::labels::{Labels, normalization};
use super::{Layer, LayerIo, Logic, Setup};
use crate::Result;

struct SoftmaxLoss {
    axis: i32,
    ignored: Option<i32>,
    normalization: NormalizationMode,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.expect(2..=2, 1..=2)?;
    let loss = setup.definition.loss_param.unwrap_or_default();
    Logic::lowered(SoftmaxLoss {
        axis: setup.definition.softmax_param.unwrap_or_default().axis(),
        ignored: loss.ignore_label,
        normalization: normalization(&loss, NormalizationMode::Valid),
    })
}

impl SoftmaxLoss {
    fn labels<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<Labels<'g>> {
        Labels::new(io.bottom(1), &io.bottom(0).shape(), self.axis, self.ignored)
    }
}

impl Layer for SoftmaxLoss {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let labels = self.labels(io)?;
        labels.check();
        let probabilities = io.bottom(0).reshape(&labels.shape).softmax(1);
        let surprise = -labels.pick(probabilities).max(f32::MIN_POSITIVE).ln();
        io.set_top(0, labels.unless_ignored(surprise).sum() / labels.normalizer(self.normalization));
        io.save("probabilities", probabilities);
        if io.top_count() > 1 {
            io.set_top(1, probabilities.reshape(&io.bottom(0).shape()));
        }
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(1, "labels")?;
        let labels = self.labels(io)?;
        io.set_bottom_diff(0, || {
            let error = labels.unless_ignored(io.saved("probabilities") - labels.one_hot());
            error * io.top_diff(0) / labels.normalizer(self.normalization)
        });
        Ok(())
    }
}
