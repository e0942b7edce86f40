//! Turns a range of layers into a graph.

use super::structure::{NetLayer, Structure};
use crate::ir::{Builder, Slot, Stage, Var};
use crate::layers::{LayerIo, Logic};
use crate::runtime::{Alias, Hidden, Lower, Lowered, Lowering, Request, Table};
use crate::shape::{self, describe};
use crate::{Param, Result, ensure, error};

impl Lower for Structure {
    fn lower(&self, table: &mut Table, request: &Request) -> Result<Lowered> {
        if request.forward.is_empty() {
            for index in request.backward.clone().filter(|&index| self.layers[index].needs_backward) {
                check_unchanged(self, table, index).map_err(|error| self.layers[index].blame(error))?;
            }
        }
        let builder = Builder::default();
        let lowering = Lowering::new(&builder, table, &self.alias_groups, !request.deferred);
        let mut loss = None;
        for index in request.forward.clone() {
            forward(self, &lowering, index).map_err(|error| self.layers[index].blame(error))?;
            loss = add_losses(&self.layers[index], &lowering, loss);
        }
        if request.offloads {
            let index = request.forward.end;
            offload(&self.layers[index], &lowering, index).map_err(|error| self.layers[index].blame(error))?;
        }
        if let Some(loss) = loss {
            builder.output(Slot::Loss, loss, Stage::Main);
        }
        let stage = if request.deferred { Stage::Deferred } else { Stage::Main };
        for index in request.backward.clone().rev().filter(|&index| self.layers[index].needs_backward) {
            backward(&self.layers[index], &lowering, index, stage).map_err(|error| self.layers[index].blame(error))?;
        }
        if let Some(rule) = &request.update {
            builder.enter("(update)".into(), stage);
            rule.lower(&self.params, &lowering);
        }
        lowering.finish()
    }

    fn always_stored(&self) -> impl Iterator<Item = Slot> {
        let params = self.params.iter().flat_map(|param| [Slot::Data(param.id), Slot::Diff(param.id)]);
        let outputs = self.outputs.iter().map(|&blob| Slot::Data(self.blobs[blob].id));
        let forced = self.inputs.iter().filter(|_| self.force_backward).map(|&blob| Slot::Diff(self.blobs[blob].id));
        params.chain(outputs).chain(forced).chain(read_across_cuts(self)).chain([Slot::Loss])
    }

    fn params(&self) -> &[Param] {
        &self.params
    }
}

/// The blobs that a host layer reads, or that a layer after it reads of those before it.
fn read_across_cuts(net: &Structure) -> Vec<Slot> {
    let (mut slots, mut cuts) = (Vec::new(), 0);
    // For each root, how many cuts came before it was last written.
    let mut written_after = vec![0; net.blobs.len()];
    for layer in &net.layers {
        cuts += usize::from(layer.is_on_host() && !layer.bottoms.is_empty());
        let roots = layer.bottoms.iter().map(|&blob| net.blobs[blob].root);
        slots.extend(roots.filter(|&root| written_after[root] < cuts).map(|root| Slot::Data(net.blobs[root].id)));
        layer.tops.iter().filter(|&&top| net.blobs[top].root == top).for_each(|&top| written_after[top] = cuts);
    }
    slots
}

fn lower_alone(net: &Structure, table: &mut Table, index: usize) -> Result<Lowered> {
    let builder = Builder::default();
    let lowering = Lowering::new(&builder, table, &net.alias_groups, false);
    forward(net, &lowering, index)?;
    lowering.finish()
}

/// Gives a layer's tops the shapes that its bottoms call for.
pub(super) fn reshape_layer(net: &Structure, table: &mut Table, index: usize) -> Result<()> {
    let layer = &net.layers[index];
    match &layer.body {
        Logic::Lowered(_) => lower_alone(net, table, index)?.apply_shapes(table),
        Logic::Host(host) => {
            host.lock().reshape(&layer.io)?;
            layer.memory.tops.iter().try_for_each(|&top| table.restore_loss_weight(top))
        }
    }
}

/// A backward pass on its own needs the blobs shaped as a forward pass would leave them.
fn check_unchanged(net: &Structure, table: &mut Table, index: usize) -> Result<()> {
    let shapes = lower_alone(net, table, index)?.new_shapes;
    let unchanged = table.has_shapes(&shapes);
    ensure!(unchanged, State, "its blobs were reshaped after the forward pass; run forward again before backward");
    Ok(())
}

fn layer_io<'a, 'g>(layer: &'a NetLayer, lowering: &'a Lowering<'g>, index: usize) -> LayerIo<'a, 'g> {
    LayerIo {
        lowering,
        index,
        memory: &layer.memory,
        is_backward: false,
        bottom_needs_diff: &layer.io.bottom_needs_diff,
        param_needs_diff: (0..layer.params().len()).map(|param| layer.param_needs_diff(param)).collect(),
        bottom_diffs: Default::default(),
    }
}

fn forward(net: &Structure, lowering: &Lowering<'_>, index: usize) -> Result<()> {
    let layer @ NetLayer { memory, .. } = &net.layers[index];
    lowering.builder.enter(layer.name.clone(), Stage::Main);
    let Logic::Lowered(body) = &layer.body else { return Ok(()) };
    let io = layer_io(layer, lowering, index);
    let tops = body.forward(&io)?;
    lowering.builder.check()?;
    for &position in &memory.saved_bottoms {
        lowering.define(lowering.hidden(Hidden::Bottom { layer: index, position }), io.bottom(position));
    }
    memory.aliases.iter().for_each(|&alias| lowering.share(alias));
    for (position, value) in tops.into_iter().enumerate() {
        let (blob, shape) = (&net.blobs[layer.tops[position]], value.shape());
        shape::check(&shape).map_err(|error| error.within(format_args!("blob '{}'", blob.name)))?;
        if memory.bottoms.contains(&blob.id) && lowering.shape(blob.id) != shape {
            let (from, to) = (describe(&lowering.shape(blob.id)), describe(&shape));
            return Err(error!(Definition, "it changes shape {from} to {to}, so it cannot work in place"));
        }
        if memory.saved_tops.contains(&position) {
            lowering.define(lowering.hidden(Hidden::Top { layer: index, position }), value);
        }
        match memory.sharing {
            Some(_) => lowering.reshape(blob.id, shape),
            None => lowering.define(blob.id, value),
        }
    }
    Ok(())
}

fn offload(layer: &NetLayer, lowering: &Lowering<'_>, index: usize) -> Result<()> {
    let Some(offload) = &layer.offload else { return Ok(()) };
    lowering.builder.enter(layer.name.clone(), Stage::Main);
    let (result, id) = (offload.lower(&layer_io(layer, lowering, index))?, lowering.hidden(Hidden::Offloaded(index)));
    lowering.builder.check()?;
    shape::check(&result.shape())?;
    lowering.define(id, result);
    lowering.carry(id);
    Ok(())
}

fn add_losses<'g>(layer: &NetLayer, lowering: &Lowering<'g>, mut total: Option<Var<'g>>) -> Option<Var<'g>> {
    for (&top, _) in layer.memory.tops.iter().zip(&layer.loss_weights).filter(|(_, weight)| **weight != 0.0) {
        let loss = (lowering.data(top) * lowering.diff(top)).sum();
        total = Some(total.map_or(loss, |total| total + loss));
    }
    total
}

fn backward(layer: &NetLayer, lowering: &Lowering<'_>, index: usize, stage: Stage) -> Result<()> {
    lowering.builder.enter(layer.name.clone(), stage);
    let Logic::Lowered(body) = &layer.body else { return Ok(()) };
    let is_shared = |&Alias { slot, of }| matches!(slot, Slot::Diff(_)) && lowering.home(slot) == lowering.home(of);
    if layer.memory.aliases.iter().any(is_shared) {
        return Ok(());
    }
    let io = LayerIo { is_backward: true, ..layer_io(layer, lowering, index) };
    body.backward(&io)?;
    for (bottom, value) in io.bottom_diffs.into_inner() {
        lowering.write(Slot::Diff(bottom), value.reshape(&lowering.shape(bottom)));
    }
    lowering.builder.check()
}
