//! Accuracy: the share of labels among the top k scores. A second top gives it for each class.

use ferrocaffe_proto::schema::AccuracyParameter;

use super::labels::Labels;
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::{Result, ensure};

/// For each top, what the layer keeps of a pass for a mean over several: the weight of each value. That is how often a
/// class occurred, and 0 where no label counted.
pub(crate) const WEIGHTS_IN_MEAN: [&str; 2] = ["has labels", "class counts"];

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 1..=2)?;
    Logic::lowered(setup.definition.accuracy_param.unwrap_or_default())
}

impl Layer for AccuracyParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let labels = Labels::new(io.bottom(1), &io.bottom(0).shape(), self.axis(), self.ignore_label)?;
        let (top_k, classes) = (self.top_k() as usize, labels.shape[1]);
        ensure!(top_k <= classes, Shape, "top_k {top_k} exceeds the {classes} classes");
        labels.check();

        // A tie counts against the label, as in Caffe's master, so that constant scores do not look perfect.
        let scores = io.bottom(0).reshape(&labels.shape);
        let rank = scores.greater_or_equal(labels.pick(scores)).sum_along(&[1]);
        // A NaN score has rank 0, and is wrong.
        let correct = labels.unless_ignored((1.0 - rank.greater(top_k as f32)).gate(rank));
        let counted = labels.counted();
        let mut tops = vec![correct.sum() / counted.max(1.0)];
        if self.ignore_label.is_some() {
            io.carry(WEIGHTS_IN_MEAN[0], counted.min(1.0));
        }
        if io.top_count() > 1 {
            let hits = (labels.one_hot() * correct).sum_per_channel();
            let totals = labels.unless_ignored(labels.one_hot()).sum_per_channel();
            io.carry(WEIGHTS_IN_MEAN[1], totals);
            tops.push((hits / totals.max(1.0)).reshape(&[classes]));
        }
        Ok(tops)
    }
}
