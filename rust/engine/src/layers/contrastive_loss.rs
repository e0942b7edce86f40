//! ContrastiveLoss: draws similar pairs together, and pushes the others apart up to a margin.

use ferrocaffe_proto::schema::ContrastiveLossParameter;

use super::labels::paired_rows;
use super::{Layer, LayerIo, Logic, Setup};
use crate::Result;
use crate::ir::Var;

/// Keeps the gradient finite for a pair that coincides.
const DISTANCE_FLOOR: f32 = 1e-4;

struct ContrastiveLoss(ContrastiveLossParameter);

struct Pairs<'g> {
    difference: Var<'g>,
    squared_distance: Var<'g>,
    similar: Var<'g>,
    /// By how much each pair is closer than the margin.
    shortfall: Var<'g>,
    count: f32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.set_forced_backward(1, true);
    setup.set_forced_backward(2, false);
    setup.expect(3..=3, 1..=1)?;
    Logic::lowered(ContrastiveLoss(setup.definition.contrastive_loss_param.unwrap_or_default()))
}

impl ContrastiveLoss {
    fn pairs<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<Pairs<'g>> {
        let matrix @ [items, _] = paired_rows(io)?;
        let difference = io.bottom(0).reshape(&matrix) - io.bottom(1).reshape(&matrix);
        let squared_distance = difference.square().sum_along(&[1]);
        let measure = if self.0.legacy_version() { squared_distance } else { squared_distance.sqrt() };
        let (similar, shortfall) = (io.bottom(2).reshape(&[items, 1]).trunc(), (self.0.margin() - measure).relu());
        Ok(Pairs { difference, squared_distance, similar, shortfall, count: items.max(1) as f32 })
    }
}

impl Layer for ContrastiveLoss {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let Pairs { squared_distance, similar, shortfall, count, .. } = self.pairs(io)?;
        let penalty = if self.0.legacy_version() { shortfall } else { shortfall.square() };
        io.set_top(0, similar.select(squared_distance, penalty).sum() / (2.0 * count));
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let Pairs { difference, squared_distance, similar, shortfall, count } = self.pairs(io)?;
        let push = match self.0.legacy_version() {
            true => shortfall.greater(0.0),
            false => shortfall / (squared_distance.sqrt() + DISTANCE_FLOOR),
        };
        let gradient = difference * (similar.select(1.0, -push) * io.top_diff(0) / count);
        io.set_bottom_diff(0, || gradient);
        io.set_bottom_diff(1, || -gradient);
        Ok(())
    }
}
