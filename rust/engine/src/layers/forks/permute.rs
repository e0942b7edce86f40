//! Permute, from SSD: reorders the axes. Those that `order` leaves out follow in their old order.

use ferrocaffe_proto::schema::PermuteParameter;

use crate::layers::{Layer, LayerIo, Logic, Setup, Tops};
use crate::shape::describe;
use crate::{Result, ensure};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    Logic::lowered(setup.definition.permute_param.clone().unwrap_or_default())
}

/// Transpose, from the forks for reading text, which names every axis.
pub(super) fn create_transpose(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let order = setup.definition.transpose_param.clone().unwrap_or_default().dim;
    let (given, axes) = (order.len(), setup.bottoms[0].len());
    ensure!(given == axes, Definition, "dim is given {given} times for {axes} axes");
    Logic::lowered(PermuteParameter { order })
}

fn whole_order(param: &PermuteParameter, bottom: &[usize]) -> Result<Vec<usize>> {
    let first: Vec<usize> = param.order.iter().map(|&axis| axis as usize).collect();
    for (index, axis) in first.iter().enumerate() {
        ensure!(*axis < bottom.len(), Shape, "axis {axis} does not exist in shape {}", describe(bottom));
        ensure!(!first[..index].contains(axis), Definition, "the order names axis {axis} twice");
    }
    Ok(first.iter().copied().chain((0..bottom.len()).filter(|axis| !first.contains(axis))).collect())
}

impl Layer for PermuteParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![io.bottom(0).permute(&whole_order(self, &io.bottom(0).shape())?)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let order = whole_order(self, &io.bottom(0).shape())?;
        let mut inverse: Vec<usize> = (0..order.len()).collect();
        inverse.sort_by_key(|&axis| order[axis]);
        io.set_bottom_diff(0, || io.top_diff(0).permute(&inverse));
        Ok(())
    }
}
