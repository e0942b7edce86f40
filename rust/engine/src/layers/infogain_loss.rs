//! InfogainLoss: the cross-entropy of a softmax against the row of a matrix that each label names.
//!
//! The matrix is a third bottom or a file. A second top gives the probabilities.

use std::path::Path;

use ferrocaffe_proto::schema::LossParameter;
use ferrocaffe_proto::schema::loss_parameter::NormalizationMode::Valid;
use ferrocaffe_proto::weights;

use super::labels::{LEAST_PROBABILITY, Labels, unweighted};
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::ir::Var;
use crate::{Blob, Result, ensure, error};

struct InfogainLoss {
    axis: i32,
    loss: LossParameter,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.set_forced_backward(2, false);
    setup.expect(2..=3, 1..=2)?;
    let param = setup.definition.infogain_loss_param.clone().unwrap_or_default();
    if setup.bottoms.len() == 2 {
        let source = param.source.as_ref().ok_or_else(|| error!(Definition, "it needs a source or a third bottom"))?;
        let matrix = Blob::default();
        matrix.load(&weights::read_blob(Path::new(source))?, true)?;
        setup.add_constant("matrix", matrix);
    }
    Logic::lowered(InfogainLoss { axis: param.axis(), loss: unweighted(setup)? })
}

impl InfogainLoss {
    /// The labels, and the weight of each class for each of them.
    fn targets<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<(Labels<'g>, Var<'g>)> {
        let labels = Labels::new(io.bottom(1), &io.bottom(0).shape(), self.axis, self.loss.ignore_label)?;
        let matrix = if io.bottom_count() > 2 { io.bottom(2) } else { io.constant("matrix") };
        let classes = labels.shape[1];
        let fits = matrix.count() == classes * classes;
        ensure!(fits, Shape, "{classes} classes need a {classes}x{classes} matrix, but it has shape {matrix}");
        let targets = labels.unless_ignored(labels.rows_of(matrix));
        Ok((labels, targets))
    }
}

impl Layer for InfogainLoss {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (labels, targets) = self.targets(io)?;
        labels.check();
        let probabilities = io.save("probabilities", io.bottom(0).reshape(&labels.shape).softmax(1));
        let gain = (targets * probabilities.max(LEAST_PROBABILITY).ln()).sum();
        let loss = -gain / labels.normalizer(&self.loss, Valid);
        Ok(if io.top_count() > 1 { vec![loss, probabilities.reshape(&io.bottom(0).shape())] } else { vec![loss] })
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(1, "labels")?;
        io.refuse_bottom_diff(2, "the infogain weights")?;
        let (labels, targets) = self.targets(io)?;
        let error = io.saved("probabilities") * targets.sum_along(&[1]) - targets;
        io.set_bottom_diff(0, || error * io.top_diff(0) / labels.normalizer(&self.loss, Valid));
        Ok(())
    }
}
