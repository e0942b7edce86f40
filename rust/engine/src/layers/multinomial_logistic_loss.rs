//! MultinomialLogisticLoss: the cross-entropy of given probabilities.

use super::labels::{LEAST_PROBABILITY, Labels};
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;

struct MultinomialLogisticLoss;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.expect(2..=2, 1..=1)?;
    Logic::lowered(MultinomialLogisticLoss)
}

impl Layer for MultinomialLogisticLoss {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let labels = Labels::for_each_item(io)?;
        labels.check();
        Ok(vec![labels.pick(io.bottom(0)).max(LEAST_PROBABILITY).ln().sum() / -labels.items()])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(1, "labels")?;
        let labels = Labels::for_each_item(io)?;
        let probabilities = io.bottom(0).reshape(&labels.shape).max(LEAST_PROBABILITY);
        io.set_bottom_diff(0, || labels.one_hot().select(io.top_diff(0) / -labels.items() / probabilities, 0.0));
        Ok(())
    }
}
