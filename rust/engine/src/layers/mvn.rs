//! MVN: gives each channel of each item, or each whole item, mean 0 and optionally variance 1.

use ferrocaffe_proto::schema::MvnParameter;

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::ir::Var;
use crate::{Result, ensure, shape};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    setup.backward_ignores_bottoms();
    setup.backward_needs_tops();
    Logic::lowered(setup.definition.mvn_param.unwrap_or_default())
}

fn mean<'g>(param: &MvnParameter, image: Var<'g>) -> Var<'g> {
    let axes = if param.across_channels() { &[1, 2, 3][..] } else { &[2, 3] };
    image.sum_along(axes) * (shape::count(&image.shape()[axes[0]..]).max(1) as f32).recip()
}

impl Layer for MvnParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let mut shape = io.bottom(0).shape();
        ensure!(shape.len() <= 4, Shape, "a bottom of shape {} has more than 4 axes", io.bottom(0));
        // As in Caffe, the top always has four axes.
        shape.resize(4, 1);
        let x = io.bottom(0).reshape(&shape);
        let center = mean(self, x);
        if !self.normalize_variance() {
            return Ok(vec![x - center]);
        }
        let deviation = mean(self, (x - center).square()).sqrt() + self.eps();
        Ok(vec![(x - center) / io.save("deviation", deviation)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (y, dy) = (io.top(0), io.top_diff(0));
        io.set_bottom_diff(0, || match self.normalize_variance() {
            true => (dy - mean(self, dy) - y * mean(self, dy * y)) / io.saved("deviation"),
            false => dy - mean(self, dy),
        });
        Ok(())
    }
}
