//! CenterLoss: half the mean squared distance of features from the learned centres of their classes.

use crate::ir::Var;
use crate::layers::labels::Labels;
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops};
use crate::{Result, ensure};

struct CenterLoss {
    axis: i32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.expect(2..=2, 1..=1)?;
    let param = setup.definition.center_loss_param.clone().unwrap_or_default();
    ensure!(param.num_output() > 0, Definition, "num_output must be at least 1");
    let [_, features] = super::margins::as_matrix(&setup.bottoms[0], param.axis())?;
    setup.add_param(vec![param.num_output() as usize, features], param.center_filler.as_ref());
    Logic::lowered(CenterLoss { axis: param.axis() })
}

impl CenterLoss {
    /// Each item less its centre, and the labels.
    fn distances<'g>(&self, io: &LayerIo<'_, 'g>) -> Result<(Var<'g>, Labels<'g>)> {
        let (x, labels) = super::margins::features_and_labels(io, self.axis)?;
        Ok((x - io.param(0).gather(io.bottom(1)), labels))
    }
}

impl Layer for CenterLoss {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (distances, labels) = self.distances(io)?;
        labels.check();
        Ok(vec![distances.square().sum() / (2.0 * labels.items())])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(1, "labels")?;
        let (distances, labels) = self.distances(io)?;
        io.set_bottom_diff(0, || distances * io.top_diff(0) / labels.items());
        // The paper's rule, which is not the gradient: a centre moves to its class's mean, whatever the loss weighs.
        io.add_param_diff(0, || {
            let classes = labels.shape[1];
            let members = labels.one_hot().sum_along(&[0]).reshape(&[classes, 1]);
            -distances.scatter(io.bottom(1), classes) / (members + 1.0)
        });
        Ok(())
    }
}
