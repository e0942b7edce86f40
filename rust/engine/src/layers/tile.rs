//! Tile: repeats its bottom along an axis.

use super::{Layer, LayerIo, Logic, Setup};
use crate::{Result, ensure, shape};

struct Tile {
    axis: i32,
    tiles: usize,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let param = setup.definition.tile_param.unwrap_or_default();
    ensure!(param.tiles() > 0, Definition, "tiles is {}, but must be at least 1", param.tiles());
    Logic::lowered(Tile { axis: param.axis(), tiles: param.tiles() as usize })
}

impl Layer for Tile {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (x, mut shape) = (io.bottom(0), io.bottom(0).shape());
        let axis = shape::axis_index(&shape, self.axis)?;
        let [outer, size, inner] = shape::around(&shape, axis);
        shape[axis] *= self.tiles;
        let tiled = match size {
            // An image keeps its layout this way.
            1 => x.broadcast(&shape),
            _ => x.reshape(&[outer, 1, size * inner]).broadcast(&[outer, self.tiles, size * inner]).reshape(&shape),
        };
        io.set_top(0, tiled);
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (dy, shape) = (io.top_diff(0), io.bottom(0).shape());
        let [outer, size, inner] = shape::around(&shape, shape::axis_index(&shape, self.axis)?);
        io.set_bottom_diff(0, || match size {
            1 => dy.sum_to(&shape),
            _ => dy.reshape(&[outer, self.tiles, size * inner]).sum_along(&[1]),
        });
        Ok(())
    }
}
