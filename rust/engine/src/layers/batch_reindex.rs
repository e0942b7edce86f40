//! BatchReindex: picks, repeats and reorders the items of a batch by the indices in its second bottom.

use super::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::ir::IndexRange;
use crate::{Result, ensure};

struct BatchReindex;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 1..=1)?;
    setup.set_forced_backward(1, false);
    Logic::lowered(BatchReindex)
}

impl Layer for BatchReindex {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (x, indices) = (io.bottom(0), io.bottom(1));
        ensure!(indices.shape().len() == 1, Shape, "the indices have shape {indices}, not one axis");
        let matrix @ [items, _] = axes::as_rows(&x.shape())?;
        indices.check_indices(IndexRange { noun: "index", limit: items, ignored: None });
        Ok(vec![x.reshape(&matrix).gather(indices).reshape(&[&indices.shape(), &x.shape()[1..]].concat())])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(1, "indices")?;
        let (indices, [items, width]) = (io.bottom(1), axes::as_rows(&io.bottom(0).shape())?);
        io.set_bottom_diff(0, || io.top_diff(0).reshape(&[indices.count(), width]).scatter(indices, items));
        Ok(())
    }
}
