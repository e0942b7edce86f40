//! ContrastiveLoss: draws similar pairs together, and pushes the others apart up to a margin.

use ferrocaffe_proto::schema::ContrastiveLossParameter;

use super::labels::paired_rows;
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;
use crate::ir::Var;

/// Keeps the gradient finite for a pair that coincides.
const DISTANCE_FLOOR: f32 = 1e-4;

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
    Logic::lowered(setup.definition.contrastive_loss_param.unwrap_or_default())
}

fn pairs<'g>(param: &ContrastiveLossParameter, io: &LayerIo<'_, 'g>) -> Result<Pairs<'g>> {
    let matrix @ [items, _] = paired_rows(io)?;
    let difference = io.bottom(0).reshape(&matrix) - io.bottom(1).reshape(&matrix);
    let squared_distance = difference.square().sum_along(&[1]);
    let measure = if param.legacy_version() { squared_distance } else { squared_distance.sqrt() };
    let (similar, shortfall) = (io.bottom(2).reshape(&[items, 1]).trunc(), (param.margin() - measure).relu());
    Ok(Pairs { difference, squared_distance, similar, shortfall, count: items.max(1) as f32 })
}

impl Layer for ContrastiveLossParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let Pairs { squared_distance, similar, shortfall, count, .. } = pairs(self, io)?;
        let penalty = if self.legacy_version() { shortfall } else { shortfall.square() };
        Ok(vec![similar.select(squared_distance, penalty).sum() / (2.0 * count)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let Pairs { difference, squared_distance, similar, shortfall, count } = pairs(self, io)?;
        let push = match self.legacy_version() {
            true => shortfall.greater(0.0),
            false => shortfall / (squared_distance.sqrt() + DISTANCE_FLOOR),
        };
        let gradient = difference * (similar.select(1.0, -push) * io.top_diff(0) / count);
        io.set_bottom_diff(0, || gradient);
        io.set_bottom_diff(1, || -gradient);
        Ok(())
    }
}
