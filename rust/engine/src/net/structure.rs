//! The parts of a net that never change once it is built.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use ferrocaffe_proto::schema::{LayerParameter, Phase};
use parking_lot::Mutex;

use crate::ir::BlobId;
use crate::layers::{HostIo, HostLayer, Logic, MemoryUse, Offload};
use crate::runtime::AliasGroups;
use crate::{Blob, Error, Param, Result, error};

/// A named blob of a net.
#[derive(Clone, Debug)]
pub struct NetBlob {
    pub name: String,
    pub blob: Blob,
    pub loss_weight: f32,
    /// The index of the first blob with this one's data, which is its own unless a layer such as Split made it.
    pub root: usize,
    pub(super) id: BlobId,
}

/// A layer of a net.
pub struct NetLayer {
    /// Its definition, without weights.
    pub definition: Arc<LayerParameter>,
    /// Indices into [`crate::Net::blobs`].
    pub bottoms: Vec<usize>,
    pub tops: Vec<usize>,
    /// The blobs themselves, and which of them need a gradient.
    pub io: HostIo,
    /// One for each top.
    pub loss_weights: Vec<f32>,
    pub needs_backward: bool,
    /// For each parameter, an index into [`crate::Net::params`].
    pub param_indices: Vec<usize>,
    pub(super) name: Arc<str>,
    pub(super) body: Logic,
    pub(super) offload: Option<Box<dyn Offload>>,
    pub(super) memory: MemoryUse,
    /// What the user has said since, in place of `io.param_needs_diff`.
    pub(super) param_overrides: Mutex<HashMap<usize, bool>>,
}

impl NetLayer {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn type_name(&self) -> &str {
        self.definition.r#type()
    }

    /// Whether it works on the host, between plans.
    pub fn is_on_host(&self) -> bool {
        matches!(self.body, Logic::Host(_))
    }

    /// The tops, as indices into [`crate::Net::blobs`], whose old values it replaces in every blob with their root.
    pub fn overwritten(&self) -> impl Iterator<Item = usize> {
        let in_place = self.tops.iter().zip(&self.bottoms).filter(|(top, bottom)| top == bottom);
        in_place.map(|(&top, _)| top).filter(|_| self.memory.sharing.is_none())
    }

    /// Its parameters, in Caffe's order.
    pub fn params(&self) -> &[Blob] {
        &self.io.params
    }

    /// Whether backward passes add to the diff of one of its parameters.
    pub fn param_needs_diff(&self, index: usize) -> bool {
        self.param_overrides.lock().get(&index).or(self.io.param_needs_diff.get(index)) == Some(&true)
    }

    /// Lends the host layer behind this layer, if it is a `T`.
    pub fn with_host_layer<T: HostLayer, R>(&self, borrower: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let other =
            || error!(InvalidArgument, "layer '{}' is of type {}, which has no such call", self.name, self.type_name());
        let Logic::Host(layer) = &self.body else { return Err(other()) };
        let mut layer = layer.lock();
        let layer: &mut dyn Any = &mut **layer;
        borrower(layer.downcast_mut().ok_or_else(other)?).map_err(|error| self.blame(error))
    }

    pub(super) fn blame(&self, error: Error) -> Error {
        blame(&self.definition, error)
    }
}

pub(super) fn blame(layer: &LayerParameter, error: Error) -> Error {
    error.within(format_args!("layer '{}' ({})", layer.name(), layer.r#type()))
}

#[derive(Default)]
pub(super) struct Structure {
    pub name: String,
    pub phase: Phase,
    pub force_backward: bool,
    pub layers: Vec<NetLayer>,
    pub blobs: Vec<NetBlob>,
    pub params: Vec<Param>,
    /// Indices into `blobs`.
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub blob_indices: HashMap<String, usize>,
    pub layer_indices: HashMap<String, usize>,
    /// The indices of the host layers, ascending.
    pub host_layers: Vec<usize>,
    /// The same for the layers that match boxes.
    pub matching_layers: Vec<usize>,
    pub alias_groups: AliasGroups,
}
