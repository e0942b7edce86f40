//! Keeps predictions from coming out of layers that got no weights.

use super::{Net, NetLayer};
use crate::{Param, Result, error};
use itertools::Itertools;

impl Net {
    /// Fails if any of these blobs, indices into [`Net::blobs`], depends on a parameter that neither a weights file
    /// nor the definition has given values, and whose filler is random or absent.
    ///
    /// It is for nets that only predict: it knows nothing of training, or of values that the caller has written.
    pub fn require_weights_for(&self, blobs: &[usize]) -> Result<()> {
        if !self.params().iter().any(Param::lacks_weights) {
            return Ok(());
        }
        let lacks_weights =
            |layer: &&NetLayer| layer.param_indices.iter().any(|&index| self.params()[index].lacks_weights());
        for &blob in blobs {
            let names = self.layers_beneath(blob).into_iter().filter(lacks_weights).map(NetLayer::name).unique();
            let culprits = match &names.collect_vec()[..] {
                [] => continue,
                [name] => format!("the layer '{name}'"),
                names => format!("the layers '{}'", names.join("', '")),
            };
            return Err(error!(
                File,
                "'{}' depends on {culprits}, which got no weights. Weights are matched by layer name, and a random or \
                 absent filler cannot stand in for them",
                self.blobs()[blob].name
            ));
        }
        Ok(())
    }

    /// The layers that a blob's values come from, in order.
    fn layers_beneath(&self, blob: usize) -> Vec<&NetLayer> {
        let root = |blob: usize| self.blobs()[blob].root;
        // By root, since an in-place layer changes every blob that shares its memory.
        let mut needed = vec![false; self.blobs().len()];
        needed[root(blob)] = true;
        let mut layers = Vec::new();
        for layer in self.layers().iter().rev() {
            if layer.tops.iter().any(|&top| needed[root(top)]) {
                bottoms_read(layer).iter().for_each(|&bottom| needed[root(bottom)] = true);
                layers.push(layer);
            }
        }
        layers.reverse();
        layers
    }
}

/// The bottoms of which a layer takes more than the shape.
fn bottoms_read(layer: &NetLayer) -> &[usize] {
    match layer.type_name() {
        "Grid" | "PriorBox" => &[],
        "AutoCrop" | "Crop" | "Downsample" | "Interp" | "Resample" => &layer.bottoms[..1],
        _ => &layer.bottoms,
    }
}
