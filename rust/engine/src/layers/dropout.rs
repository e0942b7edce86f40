//! Dropout: in training it zeroes a random share of the elements and scales up the rest.

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::ir::Var;
use crate::{Phase, Result, ensure};

struct Dropout {
    /// 0 where nothing is dropped.
    ratio: f32,
    /// The factor of what is kept.
    scale: f32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    setup.backward_ignores_bottoms();
    let param = setup.definition.dropout_param.unwrap_or_default();
    let phase = if param.sample_weights_test() { Phase::Train } else { setup.phase() };
    let ratio = if phase == Phase::Train { param.dropout_ratio() } else { 0.0 };
    ensure!((0.0..1.0).contains(&ratio), Definition, "dropout_ratio is {ratio}, but must be at least 0 and below 1");
    // Without scale_train it is the test phase that makes up for what training drops.
    let scale = match (param.scale_train(), phase) {
        (true, _) => (1.0 - ratio).recip(),
        (false, Phase::Train) => 1.0,
        (false, Phase::Test) => 1.0 - param.dropout_ratio(),
    };
    Logic::lowered(Dropout { ratio, scale })
}

impl Dropout {
    fn thin<'g>(&self, values: Var<'g>, draws: impl FnOnce() -> Var<'g>) -> Var<'g> {
        if self.ratio == 0.0 {
            return values * self.scale;
        }
        values * (draws().greater_or_equal(self.ratio) * self.scale)
    }
}

impl Layer for Dropout {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let x = io.bottom(0);
        Ok(vec![self.thin(x, || io.save("draws", io.random(&x.shape())))])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_bottom_diff(0, || self.thin(io.top_diff(0), || io.saved("draws")));
        Ok(())
    }
}
