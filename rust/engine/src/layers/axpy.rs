//! Axpy, from SENet: `a * x + y`, with one `a` for each item and channel.

use super::{Layer, LayerIo, Logic, Setup};
use crate::ir::Var;
use crate::shape::{self, describe};
use crate::{Result, ensure};

struct Axpy;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(3..=3, 1..=1)?;
    Logic::lowered(Axpy)
}

/// The factors, shaped to broadcast over the second bottom.
fn factors<'g>(io: &LayerIo<'_, 'g>, factors: Var<'g>) -> Result<Var<'g>> {
    let [a, x, y] = [factors, io.bottom(1), io.bottom(2)].map(|operand| operand.shape());
    ensure!(x == y, Shape, "its second and third bottoms differ in shape: {} and {}", describe(&x), describe(&y));
    let fits = a.len() >= 2 && x.starts_with(&a[..2]) && shape::count(&a[2..]) == 1;
    ensure!(fits, Shape, "shape {} is not one factor for each item and channel of {}", describe(&a), describe(&x));
    Ok(factors.reshape(&[&a[..2], &vec![1; x.len() - 2]].concat()))
}

impl Layer for Axpy {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_top(0, io.bottom(1) * factors(io, io.bottom(0))? + io.bottom(2));
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (a, dy) = (factors(io, io.bottom(0))?, io.top_diff(0));
        io.set_bottom_diff(0, || (dy * io.bottom(1)).sum_to(&a.shape()));
        io.set_bottom_diff(1, || dy * a);
        io.set_bottom_diff(2, || dy);
        Ok(())
    }
}
