//! MVN: gives each channel of each item, or each whole item, mean 0 and optionally variance 1.

use ferrocaffe_proto::schema::MvnParameter;

use super::{Layer, LayerIo, Logic, Setup};
use crate::ir::Var;
use crate::shape::{self, describe};
use crate::{Result, ensure};

struct Mvn(MvnParameter);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    setup.backward_ignores_bottoms();
    setup.backward_needs_tops();
    Logic::lowered(Mvn(setup.definition.mvn_param.unwrap_or_default()))
}

impl Mvn {
    fn mean<'g>(&self, image: Var<'g>) -> Var<'g> {
        let axes = if self.0.across_channels() { &[1, 2, 3][..] } else { &[2, 3] };
        image.sum_along(axes) * (shape::count(&image.shape()[axes[0]..]).max(1) as f32).recip()
    }
}

impl Layer for Mvn {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let mut shape = io.bottom(0).shape();
        ensure!(shape.len() <= 4, Shape, "a bottom of shape {} has more than 4 axes", describe(&shape));
        // As in Caffe, the top always has four axes.
        shape.resize(4, 1);
        let x = io.bottom(0).reshape(&shape);
        let center = self.mean(x);
        if self.0.normalize_variance() {
            let deviation = self.mean((x - center).square()).sqrt() + self.0.eps();
            io.set_top(0, (x - center) / io.save("deviation", deviation));
        } else {
            io.set_top(0, x - center);
        }
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (y, dy) = (io.top(0), io.top_diff(0));
        io.set_bottom_diff(0, || match self.0.normalize_variance() {
            true => (dy - self.mean(dy) - y * self.mean(dy * y)) / io.saved("deviation"),
            false => dy - self.mean(dy),
        });
        Ok(())
    }
}
