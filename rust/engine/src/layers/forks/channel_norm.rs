//! Norms of each pixel's channels: FlowNet's ChannelNorm gives them, and the Normalize of the forks for face
//! recognition divides by them.

use ferrocaffe_proto::schema::NormalizeParameter;

use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::{Result, ensure, shape};

/// What that Normalize adds to each sum.
const EPS: f32 = 1e-6;

struct ChannelNorm;

struct Unit {
    is_l1: bool,
    /// As in the fork, unless it works in place.
    has_four_axes: bool,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    setup.backward_needs_tops();
    Logic::lowered(ChannelNorm)
}

pub(super) fn create_unit(setup: &mut Setup<'_>, param: &NormalizeParameter) -> Result<Logic> {
    let kind = param.normalize_type();
    ensure!(matches!(kind, "L1" | "L2"), Definition, "normalize_type is '{kind}', but must be 'L1' or 'L2'");
    let alone = NormalizeParameter { normalize_type: param.normalize_type.clone(), ..Default::default() };
    ensure!(*param == alone, Definition, "normalize_type excludes the settings of SSD's Normalize");
    Logic::lowered(Unit { is_l1: kind == "L1", has_four_axes: setup.definition.top != setup.definition.bottom })
}

impl Layer for ChannelNorm {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        axes::as_images(&io.bottom(0).shape())?;
        Ok(vec![io.bottom(0).square().sum_along(&[1]).sqrt()])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_bottom_diff(0, || io.bottom(0) * (io.top_diff(0) / (io.top(0) + 1e-9)));
        Ok(())
    }
}

impl Layer for Unit {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (x, mut shape) = (io.bottom(0), io.bottom(0).shape());
        shape::axis_index(&shape, 1)?;
        let norms = if self.is_l1 { x.abs().sum_along(&[1]) + EPS } else { (x.square().sum_along(&[1]) + EPS).sqrt() };
        if self.has_four_axes {
            shape.resize(shape.len().max(4), 1);
        }
        Ok(vec![(x / io.save("norms", norms)).reshape(&shape)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (x, norms) = (io.bottom(0), io.saved("norms"));
        let (dy, unit) = (io.top_diff(0).reshape(&x.shape()), x / norms);
        let norm_by_x = if self.is_l1 { x.sign() } else { unit };
        io.set_bottom_diff(0, || (dy - norm_by_x * (dy * unit).sum_along(&[1])) / norms);
        Ok(())
    }
}
