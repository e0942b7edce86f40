//! Turns a range of layers into a graph, following each blob through its versions.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};

use super::layer_io::LayerIo;
use super::structure::{Body, Structure};
use crate::ir::{BlobId, Builder, Slot, Stage, ValueId, Var};
use crate::runtime::{Alias, AssumedMemory, Hidden, Lower, Lowered, Request, Table};
use crate::shape::{self, Shape, describe};
use crate::update_rule::UpdateIo;
use crate::{Param, Result, ensure, error};

impl Lower for Structure {
    fn lower(&self, table: &mut Table, request: &Request) -> Result<Lowered> {
        if request.forward.is_empty() {
            for index in request.backward.clone().filter(|&index| self.layers[index].needs_backward) {
                check_unchanged(self, table, index).map_err(|error| self.layers[index].blame(error))?;
            }
        }
        let builder = Builder::default();
        let lowering = Lowering::new(&builder, self, table, !request.deferred);
        let mut loss = None;
        for index in request.forward.clone() {
            lowering.forward(index).map_err(|error| self.layers[index].blame(error))?;
            loss = lowering.add_losses(index, loss);
        }
        if let Some(loss) = loss {
            builder.output(Slot::Loss, loss, Stage::Main);
        }
        let stage = if request.deferred { Stage::Deferred } else { Stage::Main };
        for index in request.backward.clone().rev().filter(|&index| self.layers[index].needs_backward) {
            lowering.backward(index, stage).map_err(|error| self.layers[index].blame(error))?;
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
        let read_on_host = self.host_layers.iter().flat_map(|&index| &self.layers[index].bottoms);
        let read_on_host = read_on_host.map(|&blob| Slot::Data(self.blobs[blob].id));
        params.chain(outputs).chain(forced).chain(read_on_host).chain([Slot::Loss])
    }

    fn params(&self) -> &[Param] {
        &self.params
    }
}

fn lower_alone(net: &Structure, table: &mut Table, index: usize) -> Result<Lowered> {
    let builder = Builder::default();
    let lowering = Lowering::new(&builder, net, table, false);
    lowering.forward(index)?;
    lowering.finish()
}

/// Gives a layer's tops the shapes that its bottoms call for.
pub(super) fn reshape_layer(net: &Structure, table: &mut Table, index: usize) -> Result<()> {
    let layer = &net.layers[index];
    match &layer.body {
        Body::Lowered(_) => lower_alone(net, table, index)?.apply_shapes(table),
        Body::Host(host) => {
            host.lock().reshape(&layer.io)?;
            layer.tops.iter().try_for_each(|&top| table.restore_loss_weight(net.blobs[top].id))
        }
    }
}

/// A backward pass on its own needs the blobs shaped as a forward pass would leave them.
fn check_unchanged(net: &Structure, table: &mut Table, index: usize) -> Result<()> {
    let shapes = lower_alone(net, table, index)?.new_shapes;
    let unchanged = shapes.iter().all(|(id, shape)| table.blob(*id).has_shape(shape));
    ensure!(unchanged, State, "its blobs were reshaped after the forward pass; run forward again before backward");
    Ok(())
}

/// The state of the blobs, as values of a graph, at some point of a pass.
pub(super) struct Lowering<'g> {
    pub builder: &'g Builder,
    pub net: &'g Structure,
    /// Whether a diff that is known to be zeros may be taken as a constant.
    folds_zeros: bool,
    state: RefCell<State<'g>>,
}

struct State<'g> {
    table: &'g mut Table,
    /// Each slot's latest value. Here and in `written`, an alias is listed under its home.
    current: HashMap<Slot, Var<'g>>,
    /// Values under the shapes of the aliases that read them.
    views: HashMap<(ValueId, Shape), Var<'g>>,
    homes: HashMap<Slot, Slot>,
    new_aliases: Vec<Alias>,
    assumed_memory: Vec<AssumedMemory>,
    written: BTreeMap<Slot, Stage>,
    assumed_shapes: BTreeMap<BlobId, Shape>,
    assumed_zeros: Vec<(BlobId, bool)>,
    new_shapes: BTreeMap<BlobId, Shape>,
    carried: HashSet<Slot>,
    draws_random: bool,
}

impl<'g> Lowering<'g> {
    fn new(builder: &'g Builder, net: &'g Structure, table: &'g mut Table, folds_zeros: bool) -> Self {
        let state = State {
            table,
            current: HashMap::new(),
            views: HashMap::new(),
            homes: HashMap::new(),
            new_aliases: Vec::new(),
            assumed_memory: Vec::new(),
            written: BTreeMap::new(),
            assumed_shapes: BTreeMap::new(),
            assumed_zeros: Vec::new(),
            new_shapes: BTreeMap::new(),
            carried: HashSet::new(),
            draws_random: false,
        };
        Self { builder, net, folds_zeros, state: RefCell::new(state) }
    }

    fn forward(&self, index: usize) -> Result<()> {
        let layer = &self.net.layers[index];
        self.builder.enter(layer.name.clone(), Stage::Main);
        let Body::Lowered(body) = &layer.body else { return Ok(()) };
        let io = LayerIo::forward(self, index);
        body.forward(&io)?;
        self.builder.check()?;
        for &position in &layer.memory.saved_bottoms {
            self.define(self.hidden(Hidden::Bottom { layer: index, position }), io.bottom(position));
        }
        layer.memory.aliases.iter().for_each(|&alias| self.share(alias));
        for (top, value) in io.into_results() {
            let blob = &self.net.blobs[layer.tops[top]];
            let shape = value.shape();
            shape::check(&shape).map_err(|error| error.within(format_args!("blob '{}'", blob.name)))?;
            if layer.bottoms.contains(&layer.tops[top]) && self.shape(blob.id) != shape {
                let (from, to) = (describe(&self.shape(blob.id)), describe(&shape));
                return Err(error!(Definition, "it changes shape {from} to {to}, so it cannot work in place"));
            }
            if layer.memory.saved_tops.contains(&top) {
                self.define(self.hidden(Hidden::Top { layer: index, position: top }), value);
            }
            match layer.memory.sharing {
                Some(_) => drop(self.state.borrow_mut().new_shapes.insert(blob.id, shape)),
                None => self.define(blob.id, value),
            }
        }
        Ok(())
    }

    fn share(&self, alias: Alias) {
        if let Slot::Diff(id) = alias.slot {
            let state = &mut *self.state.borrow_mut();
            let is_foreign = state.table.blob(id).has_foreign_diff();
            state.assumed_memory.push(AssumedMemory::ForeignDiff(id, is_foreign));
            if is_foreign {
                return;
            }
        }
        let home = self.home(alias.of);
        let mut state = self.state.borrow_mut();
        state.homes.insert(alias.slot, home);
        state.new_aliases.push(alias);
    }

    /// The slot that stands for all that have this one's memory.
    fn home(&self, slot: Slot) -> Slot {
        let Some(group) = self.net.alias_groups.get(&slot) else { return slot };
        let state = &mut *self.state.borrow_mut();
        *state.homes.entry(slot).or_insert_with(|| {
            let home = state.table.present_home(group, slot);
            state.assumed_memory.push(AssumedMemory::Home { slot, group: group.clone(), home });
            home
        })
    }

    fn add_losses(&self, index: usize, mut total: Option<Var<'g>>) -> Option<Var<'g>> {
        let layer = &self.net.layers[index];
        for (&top, _) in layer.tops.iter().zip(&layer.loss_weights).filter(|(_, weight)| **weight != 0.0) {
            let id = self.net.blobs[top].id;
            let loss = (self.data(id) * self.diff(id)).sum();
            total = Some(total.map_or(loss, |total| total + loss));
        }
        total
    }

    fn backward(&self, index: usize, stage: Stage) -> Result<()> {
        let layer = &self.net.layers[index];
        self.builder.enter(layer.name.clone(), stage);
        let Body::Lowered(body) = &layer.body else { return Ok(()) };
        let is_shared =
            |alias: &Alias| matches!(alias.slot, Slot::Diff(_)) && self.home(alias.slot) == self.home(alias.of);
        if layer.memory.aliases.iter().any(is_shared) {
            return Ok(());
        }
        let io = LayerIo::backward(self, index);
        body.backward(&io)?;
        for (bottom, value) in io.into_results() {
            let id = self.net.blobs[layer.bottoms[bottom]].id;
            self.write(Slot::Diff(id), value.reshape(&self.shape(id)));
        }
        self.builder.check()
    }

    fn finish(self) -> Result<Lowered> {
        let state = self.state.into_inner();
        for (slot, &stage) in &state.written {
            self.builder.output(*slot, state.current[slot], stage);
        }
        Ok(Lowered {
            graph: self.builder.finish()?,
            assumed_shapes: state.assumed_shapes.into_iter().collect(),
            assumed_zeros: state.assumed_zeros,
            assumed_memory: state.assumed_memory,
            new_shapes: state.new_shapes.into_iter().collect(),
            new_aliases: state.new_aliases,
            homes: state.homes,
            carried: state.carried,
            draws_random: state.draws_random,
        })
    }

    pub fn hidden(&self, key: Hidden) -> BlobId {
        self.state.borrow_mut().table.hidden(key)
    }

    /// A blob's shape at this point of the pass.
    pub fn shape(&self, id: BlobId) -> Shape {
        let state = &mut *self.state.borrow_mut();
        let assumed = || state.assumed_shapes.entry(id).or_insert_with(|| state.table.blob(id).shape()).clone();
        state.new_shapes.get(&id).cloned().unwrap_or_else(assumed)
    }

    fn read(&self, slot: Slot, first_read: impl FnOnce() -> Var<'g>) -> Var<'g> {
        let known = self.state.borrow().current.get(&slot).copied();
        known.unwrap_or_else(|| {
            let value = first_read();
            self.state.borrow_mut().current.insert(slot, value);
            value
        })
    }

    /// A blob's data or diff, under its own shape. `first_read` is given the blob that stands for it, and that shape.
    fn view(&self, slot: Slot, id: BlobId, first_read: impl FnOnce(BlobId, Shape) -> Var<'g>) -> Var<'g> {
        let home = self.home(slot);
        let shape = self.shape(id);
        let owner = home.blob().unwrap_or(id);
        let value = self.read(home, || first_read(owner, self.shape(owner)));
        if value.shape() == shape {
            return value;
        }
        *self.state.borrow_mut().views.entry((value.id(), shape.clone())).or_insert_with(|| value.reshape(&shape))
    }

    pub fn data(&self, id: BlobId) -> Var<'g> {
        self.view(Slot::Data(id), id, |owner, shape| self.builder.source(Slot::Data(owner), shape, false))
    }

    /// The data of a parameter, which seldom changes.
    pub fn weights(&self, id: BlobId) -> Var<'g> {
        self.view(Slot::Data(id), id, |owner, shape| self.builder.source(Slot::Data(owner), shape, true))
    }

    pub fn diff(&self, id: BlobId) -> Var<'g> {
        self.view(Slot::Diff(id), id, |owner, shape| {
            let state = &mut *self.state.borrow_mut();
            if self.folds_zeros && !state.table.is_loss(owner) {
                let zeros = state.table.blob(owner).diff().is_zeros();
                state.assumed_zeros.push((owner, zeros));
                if zeros {
                    return self.builder.filled(&shape, 0.0);
                }
            }
            self.builder.source(Slot::Diff(owner), shape, false)
        })
    }

    /// Gives a slot a new value with as many elements as it has.
    pub fn write(&self, slot: Slot, value: Var<'g>) {
        let home = self.home(slot);
        let mut state = self.state.borrow_mut();
        state.current.insert(home, value);
        state.written.insert(home, self.builder.stage());
    }

    /// Gives a blob new data, and its shape.
    pub fn define(&self, id: BlobId, value: Var<'g>) {
        self.state.borrow_mut().new_shapes.insert(id, value.shape());
        self.write(Slot::Data(id), value);
    }

    pub fn carry(&self, id: BlobId) {
        self.state.borrow_mut().carried.insert(Slot::Data(id));
    }

    /// A small hidden blob that is set before each run.
    fn setting(&self, key: Hidden, count: usize) -> Var<'g> {
        let slot = Slot::Data(self.hidden(key));
        self.read(slot, || self.builder.source(slot, vec![count], false))
    }

    pub fn random_key(&self) -> Var<'g> {
        self.state.borrow_mut().draws_random = true;
        self.setting(Hidden::RandomKey, 2)
    }
}

impl<'g> UpdateIo<'g> for Lowering<'g> {
    fn rate(&self) -> Var<'g> {
        self.setting(Hidden::LearningRate, 1).reshape(&[])
    }

    fn get(&self, slot: Slot) -> Var<'g> {
        match slot {
            Slot::Data(id) => self.data(id),
            Slot::Diff(id) => self.diff(id),
            Slot::Loss => self.builder.constant(0.0),
        }
    }

    fn set(&self, slot: Slot, value: Var<'g>) {
        self.write(slot, value.reshape(&self.get(slot).shape()));
        self.state.borrow_mut().carried.insert(slot);
    }
}
