//! Axpy, from SENet: `a * x + y`, with one `a` for each item and channel.

use crate::ir::Var;
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops};
use crate::{Result, ensure, shape};

struct Axpy;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(3..=3, 1..=1)?;
    Logic::lowered(Axpy)
}

/// The factors, shaped to broadcast over the second bottom.
fn factors<'g>(io: &LayerIo<'_, 'g>) -> Result<Var<'g>> {
    let [a, x, y] = [0, 1, 2].map(|index| io.bottom(index));
    let (given, whole) = (a.shape(), x.shape());
    ensure!(whole == y.shape(), Shape, "its second and third bottoms differ in shape: {x} and {y}");
    let fits = given.len() >= 2 && whole.starts_with(&given[..2]) && shape::count(&given[2..]) == 1;
    ensure!(fits, Shape, "shape {a} is not one factor for each item and channel of {x}");
    Ok(a.reshape(&[&given[..2], &vec![1; whole.len() - 2]].concat()))
}

impl Layer for Axpy {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![io.bottom(1) * factors(io)? + io.bottom(2)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (a, dy) = (factors(io)?, io.top_diff(0));
        io.set_bottom_diff(0, || (dy * io.bottom(1)).sum_to(&a.shape()));
        io.set_bottom_diff(1, || dy * a);
        io.set_bottom_diff(2, || dy);
        Ok(())
    }
}
