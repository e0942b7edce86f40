//! Filter: passes on the items whose selector, the last bottom, is not zero. Its shapes depend on those values.

use ferrocaffe_proto::headroom;

use super::{HostIo, HostLayer, Logic, Setup, axes};
use crate::shape::describe;
use crate::{Blob, Result, ensure};

struct Filter {
    /// The items that the latest forward pass let through.
    chosen: Vec<usize>,
    /// How many it had in all.
    items: usize,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let selector = setup.bottoms.len().saturating_sub(1);
    setup.expect(2.., selector..=selector)?;
    let in_place = setup.definition.top.iter().zip(&setup.definition.bottom).any(|(top, bottom)| top == bottom);
    ensure!(!in_place, Definition, "it cannot work in place");
    setup.set_forced_backward(selector, false);
    Logic::host(Filter { chosen: Vec::new(), items: 0 })
}

/// Shapes a top for some of its bottom's items.
fn shape_for(top: &Blob, bottom: &Blob, items: usize) -> Result<()> {
    let mut shape = bottom.shape();
    shape.splice(..shape.len().min(1), [items]);
    top.reshape(&shape)
}

/// The number of elements in one item of a blob that must have this many items.
fn item_size(blob: &Blob, items: usize) -> Result<usize> {
    let [given, size] = axes::as_rows(&blob.shape())?;
    ensure!(given == items, Shape, "a blob of shape {} does not have {items} items", describe(&blob.shape()));
    Ok(size)
}

impl HostLayer for Filter {
    /// The selector is not known yet, so the tops get room for every item.
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        let selector = io.bottoms[io.tops.len()].shape();
        let [items, width] = axes::as_rows(&selector)?;
        ensure!(width == 1, Shape, "the selector has shape {}, not one value for each item", describe(&selector));
        for (top, bottom) in io.tops.iter().zip(&io.bottoms) {
            item_size(bottom, items)?;
            shape_for(top, bottom, items)?;
        }
        Ok(())
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let selector = io.bottoms[io.tops.len()].data().to_vec()?;
        headroom::check(2 * selector.len() * size_of::<usize>(), 1)?;
        self.items = selector.len();
        self.chosen = (0..self.items).filter(|&item| selector[item] != 0.0).collect();
        for (top, bottom) in io.tops.iter().zip(&io.bottoms) {
            let (size, values) = (item_size(bottom, self.items)?, bottom.data().to_vec()?);
            shape_for(top, bottom, self.chosen.len())?;
            let passed = self.chosen.iter().flat_map(|item| &values[item * size..][..size]);
            top.data().overwrite(|top| top.iter_mut().zip(passed).for_each(|(to, from)| *to = *from))?;
        }
        Ok(())
    }

    fn backward(&mut self, io: &HostIo) -> Result<()> {
        let refused = io.bottom_needs_diff[io.tops.len()];
        ensure!(!refused, Definition, "the selector has no gradient; set propagate_down: false for it");
        for ((top, bottom), _) in
            io.tops.iter().zip(&io.bottoms).zip(&io.bottom_needs_diff).filter(|(_, needed)| **needed)
        {
            let (shape, gradient) = (bottom.shape(), top.diff().to_vec()?);
            let [items, size] = axes::as_rows(&shape)?;
            let unchanged = items == self.items && gradient.len() == self.chosen.len() * size;
            ensure!(unchanged, State, "its blobs are not as a forward pass left them; run forward before backward");
            bottom.diff().overwrite(|diff| {
                diff.fill(0.0);
                for (&item, row) in self.chosen.iter().zip(gradient.chunks(size.max(1))) {
                    diff[item * size..][..size].copy_from_slice(row);
                }
            })?;
        }
        Ok(())
    }
}
