//! ReLU, with an optional slope for negative inputs.

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;

struct Relu {
    slope: f32,
    /// In place the top tells where the input was positive, so the input need not be kept.
    gates_by_top: bool,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let slope = setup.definition.relu_param.unwrap_or_default().negative_slope();
    let gates_by_top = setup.definition.bottom == setup.definition.top && slope >= 0.0;
    if gates_by_top {
        setup.backward_ignores_bottoms();
        setup.backward_needs_tops();
    }
    Logic::lowered(Relu { slope, gates_by_top })
}

impl Layer for Relu {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let x = io.bottom(0);
        Ok(vec![if self.slope == 0.0 { x.relu() } else { x.greater(0.0).select(x, x * self.slope) }])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (x, dy) = (if self.gates_by_top { io.top(0) } else { io.bottom(0) }, io.top_diff(0));
        let gradient = || if self.slope == 0.0 { dy.gate(x) } else { x.greater(0.0).select(dy, dy * self.slope) };
        io.set_bottom_diff(0, gradient);
        Ok(())
    }
}
