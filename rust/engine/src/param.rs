//! A learnable parameter, as a net lists it and an update rule sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Blob;
use crate::ir::BlobId;

/// A parameter that a solver updates. One that several layers share appears once.
#[derive(Clone, Debug)]
pub struct Param {
    pub blob: Blob,
    pub lr_mult: f32,
    pub decay_mult: f32,
    /// The index of the layer that owns it.
    pub layer: usize,
    /// Its index among that layer's parameters.
    pub position: usize,
    pub(crate) id: BlobId,
    /// It has had no stored values, and its filler is random or absent.
    pub(crate) lacks_weights: Arc<AtomicBool>,
}

impl Param {
    pub(crate) fn lacks_weights(&self) -> bool {
        self.lacks_weights.load(Ordering::Relaxed)
    }

    pub(crate) fn set_lacks_weights(&self, lacks: bool) {
        self.lacks_weights.store(lacks, Ordering::Relaxed);
    }
}
