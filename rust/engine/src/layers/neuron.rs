//! The common part of layers that apply one function to each element.

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;
use crate::ir::Var;

/// What a gradient may depend on: the input, the output and the output's gradient.
pub(super) struct Point<'g> {
    pub x: Var<'g>,
    pub y: Var<'g>,
    pub dy: Var<'g>,
}

struct Neuron<F, G> {
    function: F,
    gradient: G,
}

pub(super) fn create(
    setup: &mut Setup<'_>,
    function: impl for<'g> Fn(Var<'g>) -> Var<'g> + Send + Sync + 'static,
    gradient: impl for<'g> Fn(Point<'g>) -> Var<'g> + Send + Sync + 'static,
) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    setup.backward_needs_tops();
    Logic::lowered(Neuron { function, gradient })
}

impl<F, G> Layer for Neuron<F, G>
where
    F: for<'g> Fn(Var<'g>) -> Var<'g> + Send + Sync,
    G: for<'g> Fn(Point<'g>) -> Var<'g> + Send + Sync,
{
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![(self.function)(io.bottom(0))])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_bottom_diff(0, || (self.gradient)(Point { x: io.bottom(0), y: io.top(0), dy: io.top_diff(0) }));
        Ok(())
    }
}

/// The logistic function. Where the exponential overflows, it is 0.
pub(super) fn logistic(x: Var<'_>) -> Var<'_> {
    1.0 / (1.0 + (-x).exp())
}
