//! Blobs that share memory, as the tops of Split and Reshape do in Caffe, and layers that overwrite memory in place.
//!
//! The values are Caffe's: a write to one alias reaches them all. The gradients are those of that forward pass, which
//! in Caffe they are not. So a layer's backward pass sees its blobs as they were when it ran, and the gradient of an
//! alias goes back through every in-place layer that wrote to it before it was read.

use std::collections::HashMap;
use std::sync::Arc;

use super::structure::Structure;
use crate::ir::{BlobId, Slot};
use crate::layers::{Diversion, Sharing};
use crate::runtime::{Alias, AliasGroups};

/// A bottom or a top of a layer.
#[derive(Clone, Copy)]
struct Port {
    layer: usize,
    position: usize,
}

/// What has happened to one piece of memory since it was last overwritten.
#[derive(Clone, Default)]
struct History {
    readers: Vec<Port>,
    writers: Vec<Port>,
    /// The latest in-place layer. A host layer does not count, since it sees no gradient but its own top's.
    overwriter: Option<Port>,
}

/// Fills in each layer's [`MemoryUse`](crate::layers::MemoryUse).
pub(super) fn analyse(net: &mut Structure) {
    let roots: Vec<usize> = net.blobs.iter().map(|blob| blob.root).collect();
    let mut histories = vec![History::default(); net.blobs.len()];
    let mut producers: Vec<Option<Port>> = vec![None; net.blobs.len()];
    for index in 0..net.layers.len() {
        let (bottoms, tops) = (net.layers[index].bottoms.clone(), net.layers[index].tops.clone());
        let is_lowered = !net.layers[index].is_on_host();
        for (position, &blob) in bottoms.iter().enumerate() {
            divert(net, blob, producers[blob].take(), histories[roots[blob]].overwriter);
            if is_lowered && net.layers[index].memory.reads_bottoms {
                histories[roots[blob]].readers.push(Port { layer: index, position });
            }
        }
        for (position, &blob) in tops.iter().enumerate() {
            let port = Port { layer: index, position };
            let history = &mut histories[roots[blob]];
            if bottoms.get(position) == Some(&blob) && net.layers[index].memory.sharing.is_none() {
                history.readers.drain(..).for_each(|at| net.layers[at.layer].memory.saved_bottoms.push(at.position));
                history.writers.drain(..).for_each(|at| net.layers[at.layer].memory.saved_tops.push(at.position));
                history.overwriter = is_lowered.then_some(port).or(history.overwriter);
            }
            let layer = &net.layers[index];
            history.writers.extend((is_lowered && layer.memory.reads_tops).then_some(port));
            // A loss is taken as soon as its top is written.
            producers[blob] = (is_lowered && layer.loss_weights[position] == 0.0).then_some(port);
        }
    }
    for (blob, producer) in producers.into_iter().enumerate() {
        divert(net, blob, producer, histories[roots[blob]].overwriter);
    }
    (0..net.layers.len()).for_each(|index| net.layers[index].memory.aliases = aliases_of(net, index));
    net.alias_groups = groups(net);
}

/// For a blob that is read now: its gradient belongs to whichever layer wrote its memory last.
fn divert(net: &mut Structure, blob: usize, producer: Option<Port>, overwriter: Option<Port>) {
    if let Some((producer, overwriter)) = producer.zip(overwriter)
        && producer.layer < overwriter.layer
    {
        net.layers[producer.layer].memory.diverted_tops.push(producer.position);
        let diversion = Diversion { top: overwriter.position, blob, id: net.blobs[blob].id };
        net.layers[overwriter.layer].memory.diversions.push(diversion);
    }
}

fn aliases_of(net: &Structure, index: usize) -> Vec<Alias> {
    let layer = &net.layers[index];
    let Some(sharing) = layer.memory.sharing else { return Vec::new() };
    let bottom = layer.bottoms.first().map(|&bottom| &net.blobs[bottom]);
    let owner: BlobId = bottom.map_or_else(|| net.params[layer.param_indices[0]].id, |bottom| bottom.id);
    let mut aliases = Vec::new();
    for top in layer.tops.iter().map(|&top| &net.blobs[top]).filter(|top| top.id != owner) {
        aliases.push(Alias { slot: Slot::Data(top.id), of: Slot::Data(owner) });
        // A diff that holds a loss weight must outlast the backward pass.
        let holds_no_weight = top.loss_weight == 0.0 && bottom.is_some_and(|bottom| bottom.loss_weight == 0.0);
        if sharing == Sharing::DataAndDiff && holds_no_weight && layer.memory.diverted_tops.is_empty() {
            aliases.push(Alias { slot: Slot::Diff(top.id), of: Slot::Diff(owner) });
        }
    }
    aliases
}

/// For each alias, all slots with its memory, in the order in which layers make them.
fn groups(net: &Structure) -> AliasGroups {
    let (mut roots, mut members) = (HashMap::new(), HashMap::new());
    for &Alias { slot, of } in net.layers.iter().flat_map(|layer| &layer.memory.aliases) {
        let root = roots.get(&of).copied().unwrap_or(of);
        roots.insert(slot, root);
        members.entry(root).or_insert_with(|| vec![root]).push(slot);
    }
    let members: HashMap<Slot, Arc<[Slot]>> = members.into_iter().map(|(root, all)| (root, all.into())).collect();
    roots.into_iter().map(|(slot, root)| (slot, members[&root].clone())).collect()
}
