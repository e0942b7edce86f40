//! SmoothL1Loss, from Fast R-CNN: a loss that is quadratic for small differences and linear for large ones.
//!
//! A third bottom multiplies the differences, and a fourth their losses.

use crate::ir::Var;
use crate::layers::labels::paired_rows;
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops};
use crate::{Result, ensure};

struct SmoothL1Loss {
    /// The square of sigma. The loss is quadratic up to its inverse.
    curvature: f32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.mark_as_loss();
    setup.expect(2..=4, 1..=1)?;
    (1..4).for_each(|bottom| setup.set_forced_backward(bottom, bottom == 1));
    let sigma = setup.definition.smooth_l1_loss_param.unwrap_or_default().sigma();
    ensure!(sigma > 0.0, Definition, "sigma is {sigma}, but must be positive");
    Logic::lowered(SmoothL1Loss { curvature: sigma * sigma })
}

/// The weighted differences, their weights, and the factors of their losses.
fn operands<'g>(io: &LayerIo<'_, 'g>) -> Result<[Var<'g>; 3]> {
    let ([items, _], x) = (paired_rows(io)?, io.bottom(0));
    let other = |index| match index < io.bottom_count() {
        true => io.bottom(index).reshape(&x.shape()),
        false => io.builder().constant(1.0),
    };
    Ok([(x - other(1)) * other(2), other(2), other(3) / items.max(1) as f32])
}

impl Layer for SmoothL1Loss {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let [difference, _, factors] = operands(io)?;
        let (size, bend) = (difference.abs(), self.curvature.recip());
        let losses = size.greater_or_equal(bend).select(size - 0.5 * bend, size.square() * (0.5 * self.curvature));
        Ok(vec![(losses * factors).sum()])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let [difference, weights, factors] = operands(io)?;
        let slope = (difference * self.curvature).max(-1.0).min(1.0) * weights * factors * io.top_diff(0);
        io.set_bottom_diff(0, || slope);
        io.set_bottom_diff(1, || -slope);
        (2..4).for_each(|bottom| io.set_bottom_diff(bottom, || io.bottom(bottom).zeros_like()));
        Ok(())
    }
}
