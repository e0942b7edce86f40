//! LRN: local response normalisation, across channels or within each.

use ferrocaffe_proto::schema::lrn_parameter::NormRegion;

use super::pooling::Pooling;
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::ir::{self, Lrn, PoolMethod, Var};
use crate::{Phase, Result, ensure};

struct AcrossChannels(Lrn);

/// As in Caffe, `k` is taken to be 1 here.
struct WithinChannel(Lrn);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let param = setup.definition.lrn_param.unwrap_or_default();
    let lrn = Lrn { size: param.local_size() as usize, alpha: param.alpha(), beta: param.beta(), k: param.k() };
    ensure!(lrn.size % 2 == 1, Definition, "local_size is {}, but must be odd", lrn.size);
    match param.norm_region() {
        NormRegion::AcrossChannels => Logic::lowered(AcrossChannels(lrn)),
        NormRegion::WithinChannel => Logic::lowered(WithinChannel(lrn)),
    }
}

impl AcrossChannels {
    /// The same normalisation with a window that reaches no further than the channels do.
    fn fitted(&self, x: Var<'_>) -> Lrn {
        let size = self.0.size.min(2 * x.shape().get(1).copied().unwrap_or(0) + 1);
        Lrn { size, alpha: self.0.alpha * (size as f32 / self.0.size as f32), ..self.0 }
    }
}

impl Layer for AcrossChannels {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let x = io.bottom(0);
        Ok(vec![x.lrn(self.fitted(x))])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let x = io.bottom(0);
        io.set_bottom_diff(0, || x.lrn_gradient(io.top_diff(0), self.fitted(x)));
        Ok(())
    }
}

impl WithinChannel {
    fn neighbourhood(&self, x: Var<'_>) -> Result<ir::Pooling> {
        let (kernel, pad) = (Some([self.0.size; 2]), [self.0.size / 2; 2]);
        Pooling { method: PoolMethod::Average, kernel, stride: [1; 2], pad, rounds_up: true, phase: Phase::Test }
            .geometry(&x.shape())
    }
}

impl Layer for WithinChannel {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let x = io.bottom(0);
        let energy = io.save("energy", x.square().pool(&self.neighbourhood(x)?, None).0);
        Ok(vec![x * (1.0 + self.0.alpha * energy).pow(-self.0.beta)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (x, dy, Lrn { alpha, beta, .. }) = (io.bottom(0), io.top_diff(0), self.0);
        let scale = 1.0 + alpha * io.saved("energy");
        let direct = dy * scale.pow(-beta);
        let through_energy = (direct * x / scale).pool_gradient(&self.neighbourhood(x)?, None);
        io.set_bottom_diff(0, || direct - 2.0 * alpha * beta * x * through_energy);
        Ok(())
    }
}
