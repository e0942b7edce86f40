//! Silence: takes blobs out of the net's outputs.

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;

struct Silence;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1.., 0..=0)?;
    Logic::lowered(Silence)
}

impl Layer for Silence {
    fn forward<'g>(&self, _: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(Vec::new())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        (0..io.bottom_count()).for_each(|index| io.set_bottom_diff(index, || io.bottom(index).zeros_like()));
        Ok(())
    }
}
