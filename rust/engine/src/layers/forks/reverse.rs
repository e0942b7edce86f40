//! Reverse turns one axis round, and Flip the height or the width of images.

use crate::ir::{MAX_POSITIONS, Var};
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::{Result, ensure, shape};

struct Reverse(Vec<i32>);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    Logic::lowered(Reverse(vec![setup.definition.reverse_param.unwrap_or_default().axis()]))
}

pub(super) fn create_flip(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    axes::as_images(&setup.bottoms[0])?;
    let param = setup.definition.flip_param.unwrap_or_default();
    Logic::lowered(Reverse(
        param.flip_height().then_some(2).into_iter().chain(param.flip_width().then_some(3)).collect(),
    ))
}

fn reversed(x: Var<'_>, axis: i32) -> Result<Var<'_>> {
    let [outer, size, inner] = shape::around(&x.shape(), shape::axis_index(&x.shape(), axis)?);
    if x.count() == 0 {
        return Ok(x);
    }
    let (grid, positions) = ([outer, size], if inner == 1 { size } else { outer * size });
    ensure!(positions <= MAX_POSITIONS, Shape, "shape {x} has {positions} positions; the limit is {MAX_POSITIONS}");
    let mirrored = (size - 1) as f32 - x.builder().coordinate(&grid, 1);
    let y = match inner {
        1 => x.reshape(&grid).pick(mirrored.broadcast(&grid)),
        _ => x.reshape(&[positions, inner]).gather(x.builder().coordinate(&grid, 0) * size as f32 + mirrored),
    };
    Ok(y.reshape(&x.shape()))
}

impl Layer for Reverse {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![self.0.iter().copied().try_fold(io.bottom(0), reversed)?])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let dx = self.0.iter().copied().try_fold(io.top_diff(0), reversed)?;
        io.set_bottom_diff(0, || dx);
        Ok(())
    }
}
