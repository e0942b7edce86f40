//! Concat: joins its bottoms along an axis.

use super::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::{Result, shape};

struct Concat {
    axis: i32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1.., 1..=1)?;
    let param = setup.definition.concat_param.unwrap_or_default();
    Logic::lowered(Concat { axis: axes::either(param.axis, "concat_dim", param.concat_dim)? })
}

impl Layer for Concat {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![io.builder().concat(&io.bottoms(), shape::axis_index(&io.bottom(0).shape(), self.axis)?)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let axis = shape::axis_index(&io.bottom(0).shape(), self.axis)?;
        let mut start = 0;
        for (index, bottom) in io.bottoms().into_iter().enumerate() {
            let length = bottom.shape()[axis];
            io.set_bottom_diff(index, || io.top_diff(0).slice(axis, start, length));
            start += length;
        }
        Ok(())
    }
}
