//! ArgMax: the positions, the values, or both, of the k greatest elements along an axis or of each item.

use ferrocaffe_proto::schema::ArgMaxParameter;

use super::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::{Result, ensure, shape};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let param = setup.definition.argmax_param.unwrap_or_default();
    ensure!(param.top_k() > 0, Definition, "top_k must be at least 1");
    Logic::lowered(param)
}

impl Layer for ArgMaxParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (x, k, with_values) = (io.bottom(0), self.top_k() as usize, self.out_max_val());
        if let Some(axis) = self.axis {
            let (values, positions) = x.top_k(shape::axis_index(&x.shape(), axis)?, k);
            return Ok(vec![if with_values { values } else { positions }]);
        }
        let matrix @ [items, _] = axes::as_rows(&x.shape())?;
        let (values, positions) = x.reshape(&matrix).top_k(1, k);
        let parts = if with_values { &[positions, values][..] } else { &[positions] };
        let mut top_shape = vec![items, parts.len(), k];
        top_shape.resize(x.shape().len().max(3), 1);
        Ok(vec![io.builder().concat(parts, 1).reshape(&top_shape)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_bottom_diff(0, || io.bottom(0).zeros_like());
        Ok(())
    }
}
