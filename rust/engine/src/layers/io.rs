//! A layer's view of the net while it is being lowered.

use std::cell::RefCell;

use super::MemoryUse;
use crate::ir::{BlobId, Builder, Slot, Var};
use crate::runtime::{Hidden, Lowering};
use crate::{Result, ensure};

/// The blobs of one layer, as values of the graph.
pub struct LayerIo<'a, 'g> {
    pub(crate) lowering: &'a Lowering<'g>,
    /// The layer's position in its net.
    pub(crate) index: usize,
    pub(crate) memory: &'a MemoryUse,
    pub(crate) is_backward: bool,
    pub(crate) bottom_needs_diff: &'a [bool],
    pub(crate) param_needs_diff: Vec<bool>,
    /// They take effect when the layer returns, so that an in-place layer can still read its top's.
    pub(crate) bottom_diffs: RefCell<Vec<(BlobId, Var<'g>)>>,
}

impl<'g> LayerIo<'_, 'g> {
    fn hidden_id(&self, name: &'static str) -> BlobId {
        self.lowering.hidden(Hidden::OfLayer(self.index, name))
    }

    pub fn builder(&self) -> &'g Builder {
        self.lowering.builder
    }

    pub fn bottom_count(&self) -> usize {
        self.memory.bottoms.len()
    }

    pub fn top_count(&self) -> usize {
        self.memory.tops.len()
    }

    pub fn bottom(&self, index: usize) -> Var<'g> {
        self.lowering.data(match self.is_backward && self.memory.saved_bottoms.contains(&index) {
            true => self.lowering.hidden(Hidden::Bottom { layer: self.index, position: index }),
            false => self.memory.bottoms[index],
        })
    }

    pub fn bottoms(&self) -> Vec<Var<'g>> {
        (0..self.bottom_count()).map(|index| self.bottom(index)).collect()
    }

    pub fn param(&self, index: usize) -> Var<'g> {
        self.lowering.weights(self.memory.params[index]).reshape(&self.memory.param_shapes[index])
    }

    /// A parameter, such as a bias, that the layer may not have.
    pub fn optional_param(&self, index: usize) -> Option<Var<'g>> {
        (index < self.memory.param_shapes.len()).then(|| self.param(index))
    }

    /// What [`crate::layers::Setup::add_constant`] declared.
    pub fn constant(&self, name: &'static str) -> Var<'g> {
        self.lowering.weights(self.hidden_id(name))
    }

    // Forward.

    /// Replaces a parameter that holds statistics.
    pub fn set_param(&self, index: usize, value: Var<'g>) {
        let id = self.memory.params[index];
        self.lowering.write(Slot::Data(id), value.reshape(&self.lowering.shape(id)));
    }

    /// Keeps a value for the backward pass, and returns it. It costs nothing unless that pass reads it.
    pub fn save(&self, name: &'static str, value: Var<'g>) -> Var<'g> {
        self.lowering.define(self.hidden_id(name), value);
        value
    }

    /// What [`LayerIo::carry`] kept in the previous forward pass, or zeros if that had another shape.
    pub fn carried(&self, name: &'static str, shape: &[usize]) -> Var<'g> {
        let id = self.hidden_id(name);
        if self.lowering.shape(id) == shape { self.lowering.data(id) } else { self.builder().filled(shape, 0.0) }
    }

    /// Keeps a value for the next forward pass.
    pub fn carry(&self, name: &'static str, value: Var<'g>) {
        self.save(name, value);
        self.lowering.carry(self.hidden_id(name));
    }

    /// Uniform numbers in [0, 1), new in each pass. Call it once for a layer: a second call repeats them.
    pub fn random(&self, shape: &[usize]) -> Var<'g> {
        self.lowering.random_key().random(self.index as u32, shape)
    }

    // Backward.

    /// For a layer that has called [`crate::layers::Setup::backward_needs_tops`].
    pub fn top(&self, index: usize) -> Var<'g> {
        debug_assert!(self.memory.reads_tops, "layer {} has not asked for its tops", self.index);
        self.lowering.data(match self.memory.saved_tops.contains(&index) {
            true => self.lowering.hidden(Hidden::Top { layer: self.index, position: index }),
            false => self.memory.tops[index],
        })
    }

    /// The gradient of what this layer wrote, through whichever alias it was read.
    pub fn top_diff(&self, index: usize) -> Var<'g> {
        let (memory, id) = (self.memory, self.memory.tops[index]);
        let own = match memory.diverted_tops.contains(&index) {
            true => self.builder().filled(&self.lowering.shape(id), 0.0),
            false => self.lowering.diff(id),
        };
        let diverted = memory.diversions.iter().filter(|diversion| diversion.top == index);
        diverted.fold(own, |sum, other| sum + self.lowering.diff(other.id).reshape(&own.shape()))
    }

    pub fn saved(&self, name: &'static str) -> Var<'g> {
        self.lowering.data(self.hidden_id(name))
    }

    /// Fails if the net wants the gradient of a bottom that has none. `plural` says what the bottom holds.
    pub fn refuse_bottom_diff(&self, index: usize, plural: &str) -> Result<()> {
        ensure!(
            !self.needs_bottom_diff(index),
            Definition,
            "{plural} have no gradient; set propagate_down: false for them"
        );
        Ok(())
    }

    pub fn needs_bottom_diff(&self, index: usize) -> bool {
        self.bottom_needs_diff.get(index) == Some(&true)
    }

    /// Sets a bottom's diff, if it exists and is needed. The gradient may have any shape with that many elements.
    pub fn set_bottom_diff(&self, index: usize, gradient: impl FnOnce() -> Var<'g>) {
        if self.needs_bottom_diff(index) {
            let gradient = gradient();
            self.bottom_diffs.borrow_mut().push((self.memory.bottoms[index], gradient));
        }
    }

    /// Adds to a parameter's diff, if it exists and is needed. The gradient may have any shape with that many elements.
    pub fn add_param_diff(&self, index: usize, gradient: impl FnOnce() -> Var<'g>) {
        if self.param_needs_diff.get(index) == Some(&true) {
            let id = self.memory.params[index];
            let gradient = gradient();
            // Adding in the gradient's shape lets its producer do the sum.
            let sum = gradient + self.lowering.diff(id).reshape(&gradient.shape());
            self.lowering.write(Slot::Diff(id), sum.reshape(&self.lowering.shape(id)));
        }
    }
}
