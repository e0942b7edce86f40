//! Every blob that a net's plans may touch: the named ones, the parameters, and the hidden ones.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::replay::{LatestPass, Record};
use crate::ir::{BlobId, Calibration, Slot};
use crate::{Blob, Result, Shape, Storage, error};

/// A blob that has no name in the net.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Hidden {
    /// What a layer keeps for its backward pass, or for its next forward pass.
    OfLayer(usize, &'static str),
    /// A layer's bottom or top, by position, from before an in-place layer overwrote it.
    Bottom {
        layer: usize,
        position: usize,
    },
    Top {
        layer: usize,
        position: usize,
    },
    /// What a plan computes for the host layer with this index.
    Offloaded(usize),
    /// What recomputing a pass needs in place of the weights from before its update.
    Checkpoint(usize),
    RandomKey,
    LearningRate,
}

/// A slot that takes the memory of another whenever its layer runs or is reshaped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Alias {
    pub slot: Slot,
    pub of: Slot,
}

/// For each slot that takes another's memory, all slots with that memory, the owner first.
pub(crate) type AliasGroups = HashMap<Slot, Arc<[Slot]>>;

#[derive(Default)]
pub(crate) struct Table {
    blobs: Vec<Blob>,
    /// The loss weight that each blob's diff is filled with, if any.
    loss_weights: Vec<f32>,
    hidden: HashMap<Hidden, BlobId>,
    /// The passes that dropped values still refer to.
    passes: Mutex<Vec<Weak<LatestPass>>>,
    /// It belongs to the parameters.
    pub calibration: Arc<Calibration>,
}

impl Table {
    pub fn add(&mut self, blob: Blob) -> BlobId {
        self.blobs.push(blob);
        self.loss_weights.push(0.0);
        self.blobs.len() - 1
    }

    pub fn blob(&self, id: BlobId) -> &Blob {
        &self.blobs[id]
    }

    pub fn hidden(&mut self, key: Hidden) -> BlobId {
        if let Some(&id) = self.hidden.get(&key) {
            return id;
        }
        let id = self.add(Blob::empty());
        self.hidden.insert(key, id);
        id
    }

    /// Sets a small hidden blob. Values that it has already are not sent to a device again.
    pub fn set_hidden(&mut self, key: Hidden, values: &[f32]) -> Result<()> {
        let id = self.hidden(key);
        self.blobs[id].reshape(&[values.len()])?;
        let data = self.blobs[id].data();
        let same = data.read(|held| held.iter().zip(values).all(|(a, b)| a.to_bits() == b.to_bits()))?;
        if same { Ok(()) } else { data.set(values) }
    }

    pub fn storage(&self, slot: Slot) -> Result<Storage> {
        match slot {
            Slot::Data(id) => Ok(self.blobs[id].data()),
            Slot::Diff(id) => Ok(self.blobs[id].diff()),
            Slot::Loss => Err(error!(Internal, "the loss has no storage")),
        }
    }

    /// Whether both slots are the same elements.
    pub(super) fn is_shared(&self, alias: Alias) -> bool {
        let (Ok(own), Ok(other)) = (self.storage(alias.slot), self.storage(alias.of)) else { return false };
        own.is_same(&other) && own.len() == other.len()
    }

    /// The first slot of a group that has this slot's memory now. A user may have reshaped or re-pointed any of them.
    pub fn present_home(&self, group: &[Slot], slot: Slot) -> Slot {
        group.iter().copied().find(|&other| self.is_shared(Alias { slot, of: other })).unwrap_or(slot)
    }

    pub(super) fn share(&self, alias: Alias) -> Result<()> {
        match (alias.slot, alias.of) {
            (Slot::Data(id), Slot::Data(owner)) => self.blobs[id].share_data(&self.blobs[owner]),
            (Slot::Diff(id), Slot::Diff(owner)) => self.blobs[id].alias_diff(&self.blobs[owner]),
            _ => Err(error!(Internal, "{alias:?} mixes data and diffs")),
        }
    }

    /// Recomputes all dropped data, without asking later plans to store it.
    pub fn recover_all(&self) -> Result<()> {
        self.blobs.iter().try_for_each(|blob| blob.data().recover())
    }

    pub(super) fn note_pass(&self, pass: &Arc<LatestPass>) {
        let mut passes = self.passes.lock();
        passes.retain(|known| known.strong_count() > 0);
        passes.push(Arc::downgrade(pass));
    }

    /// Gives up the means to recompute any dropped value.
    pub fn forget_passes(&self) {
        self.passes.lock().iter().filter_map(Weak::upgrade).for_each(|pass| pass.set(Record::Forgotten));
    }

    pub fn is_loss(&self, id: BlobId) -> bool {
        self.loss_weights[id] != 0.0
    }

    /// As in Caffe, a loss weight lives in the blob's diff, where the backward pass finds it.
    pub fn set_loss_weight(&mut self, id: BlobId, weight: f32) -> Result<()> {
        self.loss_weights[id] = weight;
        self.restore_loss_weight(id)
    }

    pub fn restore_loss_weight(&self, id: BlobId) -> Result<()> {
        if self.is_loss(id) { self.blobs[id].diff().fill(self.loss_weights[id]) } else { Ok(()) }
    }

    pub fn has_shapes<'a>(&self, shapes: impl IntoIterator<Item = &'a (BlobId, Shape)>) -> bool {
        shapes.into_iter().all(|(id, shape)| self.blobs[*id].has_shape(shape))
    }

    pub fn reshape(&self, shapes: &[(BlobId, Shape)]) -> Result<()> {
        let mut changes = shapes.iter().filter(|(id, shape)| !self.blobs[*id].has_shape(shape));
        changes.try_for_each(|(id, shape)| self.blobs[*id].reshape(shape).and_then(|()| self.restore_loss_weight(*id)))
    }
}
