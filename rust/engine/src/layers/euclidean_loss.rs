//! EuclideanLoss: half the squared distance between its bottoms, averaged over the batch.

use super::labels::paired_rows;
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;
use crate::ir::Var;

struct EuclideanLoss;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.set_forced_backward(1, true);
    setup.expect(2..=2, 1..=1)?;
    Logic::lowered(EuclideanLoss)
}

/// The difference of the bottoms, and the batch size.
fn difference<'g>(io: &LayerIo<'_, 'g>) -> Result<(Var<'g>, f32)> {
    let [items, _] = paired_rows(io)?;
    Ok((io.bottom(0) - io.bottom(1).reshape(&io.bottom(0).shape()), items.max(1) as f32))
}

impl Layer for EuclideanLoss {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (difference, items) = difference(io)?;
        Ok(vec![difference.square().sum() / (2.0 * items)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (difference, items) = difference(io)?;
        for (index, sign) in [1.0, -1.0].into_iter().enumerate() {
            io.set_bottom_diff(index, || difference * (io.top_diff(0) * (sign / items)));
        }
        Ok(())
    }
}
