//! ArgMax: the positions, the values, or both, of the k greatest elements along an axis or of each item.

use ferrocaffe_proto::schema::ArgMaxParameter;

use super::{Layer, LayerIo, Logic, Setup, axes};
use crate::{Result, ensure, shape};

struct ArgMax(ArgMaxParameter);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let param = setup.definition.argmax_param.unwrap_or_default();
    ensure!(param.top_k() > 0, Definition, "top_k must be at least 1");
    Logic::lowered(ArgMax(param))
}

impl Layer for ArgMax {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (x, k, with_values) = (io.bottom(0), self.0.top_k() as usize, self.0.out_max_val());
        if let Some(axis) = self.0.axis {
            let (values, positions) = x.top_k(shape::axis_index(&x.shape(), axis)?, k);
            io.set_top(0, if with_values { values } else { positions });
            return Ok(());
        }
        let matrix @ [items, _] = axes::as_rows(&x.shape())?;
        let (values, positions) = x.reshape(&matrix).top_k(1, k);
        let parts = if with_values { &[positions, values][..] } else { &[positions] };
        let mut top_shape = vec![items, parts.len(), k];
        top_shape.resize(x.shape().len().max(3), 1);
        io.set_top(0, io.builder().concat(parts, 1).reshape(&top_shape));
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_bottom_diff(0, || io.bottom(0).zeros_like());
        Ok(())
    }
}
