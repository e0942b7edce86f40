//! SoftmaxWithLoss: the cross-entropy of a softmax. A second top gives the probabilities.

use ferrocaffe_proto::schema::LossParameter;
use ferrocaffe_proto::schema::loss_parameter::NormalizationMode::Valid;

use super::labels::Labels;
use super::{Layer, LayerIo, Logic, Setup, Tops, forks};
use crate::ir::Var;
use crate::{Result, ensure};

struct SoftmaxLoss {
    axis: i32,
    loss: LossParameter,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.expect(2..=2, 1..=2)?;
    let axis = setup.definition.softmax_param.unwrap_or_default().axis();
    let loss = setup.definition.loss_param.clone().unwrap_or_default();
    if loss.weight_by_label_freqs() {
        setup.add_constant(
            "class weights",
            forks::constant(&[1, loss.class_weighting.len(), 1], &loss.class_weighting)?,
        );
    }
    Logic::lowered(SoftmaxLoss { axis, loss })
}

impl SoftmaxLoss {
    /// The values, times the weight of each label's class if there are any.
    fn weighted<'g>(&self, io: &LayerIo<'_, 'g>, labels: &Labels<'g>, values: Var<'g>) -> Var<'g> {
        if !self.loss.weight_by_label_freqs() {
            return values;
        }
        values * labels.one_hot().select(io.constant("class weights"), 0.0).sum_along(&[1])
    }
}

impl Layer for SoftmaxLoss {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let labels = Labels::new(io.bottom(1), &io.bottom(0).shape(), self.axis, self.loss.ignore_label)?;
        let (given, classes) = (self.loss.class_weighting.len(), labels.shape[1]);
        let fits = given == classes || !self.loss.weight_by_label_freqs();
        ensure!(fits, Shape, "class_weighting is given {given} times for {classes} classes");
        labels.check();
        let probabilities = io.bottom(0).reshape(&labels.shape).softmax(1);
        let surprise = -labels.pick(probabilities).max(f32::MIN_POSITIVE).ln();
        let loss =
            labels.unless_ignored(self.weighted(io, &labels, surprise)).sum() / labels.normalizer(&self.loss, Valid);
        io.save("probabilities", probabilities);
        Ok(if io.top_count() > 1 { vec![loss, probabilities.reshape(&io.bottom(0).shape())] } else { vec![loss] })
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(1, "labels")?;
        let labels = Labels::new(io.bottom(1), &io.bottom(0).shape(), self.axis, self.loss.ignore_label)?;
        io.set_bottom_diff(0, || {
            let error = labels.unless_ignored(io.saved("probabilities") - labels.one_hot());
            self.weighted(io, &labels, error) * io.top_diff(0) / labels.normalizer(&self.loss, Valid)
        });
        Ok(())
    }
}
