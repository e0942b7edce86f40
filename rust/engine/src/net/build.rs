//! Builds a net from its definition: blobs, layers, parameters, and who needs a gradient.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::param_spec::DimCheckMode;
use ferrocaffe_proto::schema::{BlobProto, FillerParameter, LayerParameter, NetParameter, ParamSpec};
use ferrocaffe_proto::upgrade;
use ferrocaffe_proto::weights::StoredBlob;

use super::structure::{NetBlob, NetLayer, Structure, blame};
use super::{aliasing, definition, lowering};
use crate::layers::{DeclaredParam, HostIo, Logic, MemoryUse, Setup, Sharing, forks, registry};
use crate::runtime::{Hidden, Table};
use crate::shape::describe;
use crate::{Blob, Param, Result, ensure, error, filler};

pub(super) fn build(definition: &NetParameter) -> Result<(Structure, Table)> {
    let _room = headroom::claim_for_net(definition, 5)?;
    let mut definition = definition.clone();
    upgrade::net(&mut definition).map_err(|cause| error!(Definition, "{cause}"))?;
    let state = definition.state.take().unwrap_or_default();
    let mut layers = definition::filter(std::mem::take(&mut definition.layer), &state)?;
    // An unknown type is reported first: its tops are often what seems to be missing later.
    registry::check_types(&layers)?;
    forks::complete(&mut layers)?;
    let (name, force_backward) = (definition.name().to_owned(), definition.force_backward());
    let net = Structure { name, phase: state.phase(), force_backward, ..Structure::default() };
    let mut builder = NetBuilder { net, ..NetBuilder::default() };
    for mut layer in definition::insert_splits(layers, &state)? {
        let stored = std::mem::take(&mut layer.blobs);
        let layer = Arc::new(layer);
        builder.add_layer(&layer, &stored).map_err(|error| blame(&layer, error))?;
    }
    builder.finish()
}

/// A net with the very definitions of another's layers, which are large. Its parameters are zeros.
pub(super) fn build_like(other: &Structure) -> Result<(Structure, Table)> {
    let _room = headroom::claim_for_layers(other.layers.iter().map(|layer| &*layer.definition), 2)?;
    let (name, phase, force_backward) = (other.name.clone(), other.phase, other.force_backward);
    let net = Structure { name, phase, force_backward, ..Structure::default() };
    let mut builder = NetBuilder { net, ..NetBuilder::default() };
    for layer in &other.layers {
        builder.add_layer(&layer.definition, &[]).map_err(|error| layer.blame(error))?;
    }
    builder.unfilled.clear();
    builder.finish()
}

#[derive(Default)]
struct NetBuilder {
    net: Structure,
    table: Table,
    /// Tops that no layer has read yet. At the end they are the outputs, in Caffe's alphabetical order.
    unread: BTreeSet<String>,
    /// For each blob that is a root, whether a parameter that learns lies beneath it.
    above_learning: Vec<bool>,
    /// For each layer, the bottoms that `force_backward` does not reach.
    unforced: Vec<Vec<usize>>,
    /// Each named parameter's index, and the multipliers given for it so far.
    shared: HashMap<String, (usize, ParamSpec)>,
    /// The first layer of each name that has parameters.
    layers_with_params: HashMap<String, usize>,
    /// The index of each parameter that a filler is to set.
    unfilled: Vec<(usize, FillerParameter)>,
}

impl NetBuilder {
    fn finish(mut self) -> Result<(Structure, Table)> {
        self.settle_memory()?;
        self.fill_blobs()?;
        self.settle_backward();
        self.net.outputs = self.unread.iter().map(|name| self.net.blob_indices[name]).collect();
        Ok((self.net, self.table))
    }

    fn add_layer(&mut self, definition: &Arc<LayerParameter>, stored: &[BlobProto]) -> Result<()> {
        let index = self.net.layers.len();
        let bottoms = definition.bottom.iter().map(|name| self.take_bottom(name)).collect::<Result<Vec<_>>>()?;
        let mut setup = Setup::new(definition, bottoms.iter().map(|&blob| self.net.blobs[blob].blob.clone()).collect());
        let body = registry::create(&mut setup)?;
        let tops = (0..setup.top_count()).map(|top| self.add_top(&setup, top)).collect::<Result<Vec<_>>>()?;
        for (top, shape) in &setup.top_shapes {
            let NetBlob { name, blob, .. } = &self.net.blobs[tops[*top]];
            blob.reshape(shape).map_err(|error| error.within(format_args!("blob '{name}'")))?;
        }
        for (name, values) in &setup.constants {
            let id = self.table.hidden(Hidden::OfLayer(index, name));
            self.table.blob(id).copy_from(values, false, true)?;
        }
        let specs = param_specs(&setup)?;
        let (given, count) = (stored.len(), specs.len());
        let is_whole = given == 0 || given == count;
        ensure!(is_whole, Definition, "its definition holds {given} blobs, but it has {count} parameters");
        let add = |position| {
            let added = self.add_param(position, &setup.params[position], &specs[position], stored.get(position));
            added.map_err(|error| error.within(format_args!("parameter {position}")))
        };
        let (params, param_indices): (Vec<Blob>, Vec<usize>) = (0..count).map(add).collect::<Result<_>>()?;

        let sharing = Sharing::of(definition).filter(|_| matches!(body, Logic::Lowered(_)));
        if let (Some(_), Some(&bottom)) = (sharing, bottoms.first()) {
            tops.iter().for_each(|&top| self.net.blobs[top].root = self.net.blobs[bottom].root);
        }
        let inherited: Vec<bool> = bottoms.iter().map(|&blob| self.above_learning[self.net.blobs[blob].root]).collect();
        let (flags, count) = (definition.propagate_down.len(), bottoms.len());
        ensure!(flags == 0 || flags == count, Definition, "propagate_down is given {flags} times for {count} bottoms");
        let param_needs_diff: Vec<bool> = specs.iter().map(|spec| spec.lr_mult() != 0.0).collect();
        let needs_backward = inherited.contains(&true) || param_needs_diff.contains(&true);
        tops.iter().for_each(|&top| self.above_learning[self.net.blobs[top].root] |= needs_backward);

        let handles = |indices: &[usize]| indices.iter().map(|&blob| self.net.blobs[blob].blob.clone()).collect();
        let bottom_needs_diff = if flags == 0 { inherited } else { definition.propagate_down.clone() };
        let ids = |indices: &[usize]| indices.iter().map(|&blob| self.net.blobs[blob].id).collect();
        let memory = MemoryUse {
            bottoms: ids(&bottoms),
            tops: ids(&tops),
            params: param_indices.iter().map(|&index| self.net.params[index].id).collect(),
            param_shapes: setup.params.iter().map(|param| param.shape.clone()).collect(),
            sharing,
            reads_bottoms: setup.backward_reads_bottoms && sharing.is_none(),
            reads_tops: setup.backward_reads_tops,
            ..MemoryUse::default()
        };
        let io =
            HostIo { bottoms: handles(&bottoms), tops: handles(&tops), params, bottom_needs_diff, param_needs_diff };
        self.net.layers.push(NetLayer {
            definition: definition.clone(),
            io,
            loss_weights: loss_weights(&setup)?,
            name: definition.name().into(),
            bottoms,
            tops,
            needs_backward,
            param_overrides: Default::default(),
            param_indices,
            body,
            offload: setup.offload,
            memory,
        });
        self.net.matching_layers.extend(setup.matches_boxes.then_some(index));
        self.unforced.push(setup.unforced_bottoms);
        self.finish_layer(index)
    }

    fn finish_layer(&mut self, index: usize) -> Result<()> {
        self.check_name(index)?;
        lowering::reshape_layer(&self.net, &mut self.table, index)?;
        let layer = &self.net.layers[index];
        for (&top, &weight) in layer.tops.iter().zip(&layer.loss_weights) {
            self.net.blobs[top].loss_weight = weight;
        }
        if layer.type_name() == "Input" {
            self.net.inputs.extend(&layer.tops);
        }
        if layer.is_on_host() {
            self.net.host_layers.push(index);
        }
        self.net.layer_indices.insert(layer.name().to_owned(), index);
        Ok(())
    }

    /// Weights are found by name, so layers of one name must have the same ones.
    fn check_name(&mut self, index: usize) -> Result<()> {
        let layer = &self.net.layers[index];
        if layer.param_indices.is_empty() {
            return Ok(());
        }
        let first = &self.net.layers[*self.layers_with_params.entry(layer.name().to_owned()).or_insert(index)];
        ensure!(
            first.param_indices == layer.param_indices && first.memory.param_shapes == layer.memory.param_shapes,
            Definition,
            "another layer with weights has this name, and the two do not share all their parameters, so weights \
             could not be told apart"
        );
        Ok(())
    }

    fn settle_memory(&mut self) -> Result<()> {
        aliasing::analyse(&mut self.net);
        for (index, layer) in self.net.layers.iter().enumerate().filter(|(_, layer)| layer.memory.has_more_blobs()) {
            lowering::reshape_layer(&self.net, &mut self.table, index).map_err(|error| layer.blame(error))?;
        }
        Ok(())
    }

    /// Nothing is allocated before this, so an absurd shape anywhere in the net is refused at once.
    fn fill_blobs(&mut self) -> Result<()> {
        for (index, filler) in &self.unfilled {
            let Param { blob, layer, .. } = &self.net.params[*index];
            filler::fill_when_read(blob, filler).map_err(|error| self.net.layers[*layer].blame(error))?;
        }
        self.net.blobs.iter().try_for_each(|named| self.table.set_loss_weight(named.id, named.loss_weight))
    }

    fn take_bottom(&mut self, name: &str) -> Result<usize> {
        ensure!(self.unread.remove(name), Definition, "the blob '{name}' is not available to read");
        Ok(self.net.blob_indices[name])
    }

    fn add_top(&mut self, setup: &Setup<'_>, position: usize) -> Result<usize> {
        let layer = setup.definition;
        let name = layer.top.get(position);
        if let Some(name) = name {
            self.unread.insert(name.clone());
            if layer.bottom.get(position) == Some(name) {
                return Ok(self.net.blob_indices[name]);
            }
            let fresh = self.net.blob_indices.insert(name.clone(), self.net.blobs.len()).is_none();
            ensure!(
                fresh,
                Definition,
                "its top '{name}' is already made by another layer, and this one is not in place"
            );
        }
        let name = name.map_or("(automatic)", String::as_str).to_owned();
        let blob = setup.top_blobs.get(position).cloned().unwrap_or_else(Blob::empty);
        let id = self.table.add(blob.clone());
        let root = self.net.blobs.len();
        self.net.blobs.push(NetBlob { name, id, blob, root, loss_weight: 0.0 });
        self.above_learning.push(false);
        Ok(self.net.blobs.len() - 1)
    }

    /// A parameter's blob, and its index among the net's.
    fn add_param(
        &mut self,
        position: usize,
        DeclaredParam { shape, filler, needs_weights, values, own, .. }: &DeclaredParam,
        spec: &ParamSpec,
        stored: Option<&BlobProto>,
    ) -> Result<(Blob, usize)> {
        let blob = own.clone().map_or_else(|| Blob::new(shape), Ok)?;
        if let Some((index, known)) = self.shared.get_mut(spec.name()) {
            share(&blob, spec, &mut self.net.params[*index], known)?;
            return Ok((blob, *index));
        }
        let index = self.net.params.len();
        if let Some(stored) = stored {
            blob.load(&StoredBlob::from_proto(stored)?, false)?;
        } else if let Some(values) = values {
            blob.data().set(values)?;
        } else if own.is_none() {
            filler::check(filler, shape)?;
            self.unfilled.push((index, filler.clone()));
        }
        self.net.params.push(Param {
            blob: blob.clone(),
            lr_mult: spec.lr_mult(),
            decay_mult: spec.decay_mult(),
            layer: self.net.layers.len(),
            position,
            id: self.table.add(blob.clone()),
            lacks_weights: Arc::new((*needs_weights && stored.is_none()).into()),
        });
        if !spec.name().is_empty() {
            self.shared.insert(spec.name().to_owned(), (index, spec.clone()));
        }
        Ok((blob, index))
    }

    /// A layer needs no backward pass unless it lies beneath a loss and some gradient reaches it.
    fn settle_backward(&mut self) {
        let mut beneath_loss = vec![false; self.net.blobs.len()];
        let mut blocked = vec![false; self.net.blobs.len()];
        for (layer, unforced) in self.net.layers.iter_mut().zip(&self.unforced).rev() {
            let diverted = layer.memory.diversions.iter().map(|diversion| diversion.blob);
            let mut written = layer.tops.iter().copied().chain(diverted);
            let contributes = layer.loss_weights.iter().any(|&weight| weight != 0.0)
                || written.clone().any(|blob| beneath_loss[blob]);
            let cut_off = layer.needs_backward && written.all(|blob| blocked[blob]);
            if cut_off || !contributes {
                layer.needs_backward = false;
                layer.io.bottom_needs_diff.fill(false);
            }
            for (position, (&bottom, needed)) in layer.bottoms.iter().zip(&mut layer.io.bottom_needs_diff).enumerate() {
                beneath_loss[bottom] |= contributes;
                blocked[bottom] |= !*needed;
                *needed |= self.net.force_backward && !unforced.contains(&position);
            }
            if self.net.force_backward {
                layer.needs_backward = true;
                layer.io.param_needs_diff.fill(true);
            }
        }
    }
}

/// One spec for each parameter.
fn param_specs(setup: &Setup<'_>) -> Result<Vec<ParamSpec>> {
    let mut specs = setup.definition.param.clone();
    let (given, count) = (specs.len(), setup.params.len());
    ensure!(given <= count, Definition, "it has {given} param entries, but only {count} parameters");
    specs.resize(count, ParamSpec::default());
    for (spec, param) in specs.iter_mut().zip(&setup.params).filter(|(_, param)| param.is_statistic || param.is_frozen)
    {
        let learns = spec.lr_mult.replace(0.0).is_some_and(|multiplier| multiplier != 0.0);
        ensure!(!learns || param.is_frozen, Definition, "its parameters are statistics, so their lr_mult must be 0");
    }
    Ok(specs)
}

fn loss_weights(setup: &Setup<'_>) -> Result<Vec<f32>> {
    let given = &setup.definition.loss_weight;
    let tops = setup.top_count();
    if given.is_empty() {
        return Ok((0..tops).map(|top| if setup.is_loss && top == 0 { 1.0 } else { 0.0 }).collect());
    }
    ensure!(given.len() == tops, Definition, "loss_weight is given {} times for {tops} tops", given.len());
    Ok(given.clone())
}

fn share(blob: &Blob, spec: &ParamSpec, owner: &mut Param, known: &mut ParamSpec) -> Result<()> {
    let name = spec.name();
    let own = blob.shape();
    let owners = owner.blob.shape();
    let fits = own == owners || (spec.share_mode() == DimCheckMode::Permissive && blob.count() == owner.blob.count());
    ensure!(
        fits,
        Shape,
        "'{name}' is shared with shape {}, but this layer needs {}",
        describe(&owners),
        describe(&own)
    );
    for (field, given, known) in
        [("lr_mult", spec.lr_mult, &mut known.lr_mult), ("decay_mult", spec.decay_mult, &mut known.decay_mult)]
    {
        if let Some(given) = given {
            let first = *known.get_or_insert(given);
            ensure!(first == given, Definition, "the shared '{name}' has {field} {first} elsewhere, but {given} here");
        }
    }
    (owner.lr_mult, owner.decay_mult) = (known.lr_mult(), known.decay_mult());
    blob.share_data(&owner.blob)?;
    blob.share_diff(&owner.blob)
}
