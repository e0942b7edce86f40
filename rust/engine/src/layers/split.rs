//! Split: one blob for several readers, whose gradients are summed.

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::{Result, ensure};

struct Split;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..)?;
    ensure!(setup.definition.top[0] != setup.definition.bottom[0], Definition, "it cannot work in place");
    Logic::lowered(Split)
}

impl Layer for Split {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![io.bottom(0); io.top_count()])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        // The last reader's gradient comes first, so each later one can add the sum so far in its epilogue.
        let last = io.top_count() - 1;
        io.set_bottom_diff(0, || (0..last).rev().fold(io.top_diff(last), |sum, top| sum + io.top_diff(top)));
        Ok(())
    }
}
