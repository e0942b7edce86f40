//! Permute, from SSD: reorders the axes. Those that `order` leaves out follow in their old order.

use super::{Layer, LayerIo, Logic, Setup};
use crate::shape::describe;
use crate::{Result, ensure};

struct Permute {
    first: Vec<usize>,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let order = setup.definition.permute_param.iter().flat_map(|param| &param.order);
    Logic::lowered(Permute { first: order.map(|&axis| axis as usize).collect() })
}

impl Permute {
    fn order(&self, bottom: &[usize]) -> Result<Vec<usize>> {
        for (index, axis) in self.first.iter().enumerate() {
            ensure!(*axis < bottom.len(), Shape, "axis {axis} does not exist in shape {}", describe(bottom));
            ensure!(!self.first[..index].contains(axis), Definition, "the order names axis {axis} twice");
        }
        Ok(self.first.iter().copied().chain((0..bottom.len()).filter(|axis| !self.first.contains(axis))).collect())
    }
}

impl Layer for Permute {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_top(0, io.bottom(0).permute(&self.order(&io.bottom(0).shape())?));
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let order = self.order(&io.bottom(0).shape())?;
        let mut inverse: Vec<usize> = (0..order.len()).collect();
        inverse.sort_by_key(|&axis| order[axis]);
        io.set_bottom_diff(0, || io.top_diff(0).permute(&inverse));
        Ok(())
    }
}
