//! Tile: repeats its bottom along an axis.

use ferrocaffe_proto::schema::TileParameter;

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::{Result, ensure, shape};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let param = setup.definition.tile_param.unwrap_or_default();
    ensure!(param.tiles() > 0, Definition, "tiles is {}, but must be at least 1", param.tiles());
    Logic::lowered(param)
}

impl Layer for TileParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (x, mut shape, tiles) = (io.bottom(0), io.bottom(0).shape(), self.tiles() as usize);
        let axis = shape::axis_index(&shape, self.axis())?;
        let [outer, size, inner] = shape::around(&shape, axis);
        shape[axis] *= tiles;
        let tiled = match size {
            // An image keeps its layout this way.
            1 => x.broadcast(&shape),
            _ => x.reshape(&[outer, 1, size * inner]).broadcast(&[outer, tiles, size * inner]).reshape(&shape),
        };
        Ok(vec![tiled])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (dy, shape, tiles) = (io.top_diff(0), io.bottom(0).shape(), self.tiles() as usize);
        let [outer, size, inner] = shape::around(&shape, shape::axis_index(&shape, self.axis())?);
        io.set_bottom_diff(0, || match size {
            1 => dy.sum_to(&shape),
            _ => dy.reshape(&[outer, tiles, size * inner]).sum_along(&[1]),
        });
        Ok(())
    }
}
