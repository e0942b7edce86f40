//! Follows each blob through its versions while a pass becomes a graph, and notes what that graph assumes.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use super::lowered::{AssumedMemory, Lowered};
use super::table::{Alias, AliasGroups, Hidden, Table};
use crate::ir::{BlobId, Builder, Slot, Stage, ValueId, Var};
use crate::update_rule::UpdateIo;
use crate::{Result, Shape};

/// The state of the blobs, as values of a graph, at some point of a pass.
pub(crate) struct Lowering<'g> {
    pub builder: &'g Builder,
    table: RefCell<&'g mut Table>,
    alias_groups: &'g AliasGroups,
    /// Whether a diff that is known to be zeros may be taken as a constant.
    folds_zeros: bool,
    state: RefCell<State<'g>>,
}

#[derive(Default)]
struct State<'g> {
    /// Each slot's latest value. Here and in `written`, an alias is listed under its home.
    current: HashMap<Slot, Var<'g>>,
    /// Values under the shapes of the aliases that read them.
    views: HashMap<(ValueId, Shape), Var<'g>>,
    written: BTreeMap<Slot, Stage>,
    assumed_shapes: BTreeMap<BlobId, Shape>,
    new_shapes: BTreeMap<BlobId, Shape>,
    /// The result so far, but for its graph and those shapes.
    lowered: Lowered,
}

impl<'g> Lowering<'g> {
    pub fn new(builder: &'g Builder, table: &'g mut Table, alias_groups: &'g AliasGroups, folds_zeros: bool) -> Self {
        Self { builder, table: RefCell::new(table), alias_groups, folds_zeros, state: RefCell::default() }
    }

    /// Gives a slot the memory of another from now on.
    pub fn share(&self, alias: Alias) {
        if let Slot::Diff(id) = alias.slot {
            let is_foreign = self.table.borrow().blob(id).has_foreign_diff();
            self.state.borrow_mut().lowered.assumed_memory.push(AssumedMemory::ForeignDiff(id, is_foreign));
            if is_foreign {
                return;
            }
        }
        let home = self.home(alias.of);
        let lowered = &mut self.state.borrow_mut().lowered;
        lowered.homes.insert(alias.slot, home);
        lowered.new_aliases.push(alias);
    }

    /// The slot that stands for all that have this one's memory.
    pub fn home(&self, slot: Slot) -> Slot {
        let Some(group) = self.alias_groups.get(&slot) else { return slot };
        let lowered = &mut self.state.borrow_mut().lowered;
        *lowered.homes.entry(slot).or_insert_with(|| {
            let home = self.table.borrow().present_home(group, slot);
            lowered.assumed_memory.push(AssumedMemory::Home { slot, group: group.clone(), home });
            home
        })
    }

    pub fn finish(self) -> Result<Lowered> {
        let State { current, written, assumed_shapes, new_shapes, lowered, .. } = self.state.into_inner();
        written.into_iter().for_each(|(slot, stage)| self.builder.output(slot, current[&slot], stage));
        let [assumed_shapes, new_shapes] = [assumed_shapes, new_shapes].map(Vec::from_iter);
        Ok(Lowered { graph: self.builder.finish()?, assumed_shapes, new_shapes, ..lowered })
    }

    pub fn hidden(&self, key: Hidden) -> BlobId {
        self.table.borrow_mut().hidden(key)
    }

    /// A blob's shape at this point of the pass.
    pub fn shape(&self, id: BlobId) -> Shape {
        let state = &mut *self.state.borrow_mut();
        let assumed = || state.assumed_shapes.entry(id).or_insert_with(|| self.table.borrow().blob(id).shape()).clone();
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
            let table = self.table.borrow();
            if self.folds_zeros && !table.is_loss(owner) {
                let zeros = table.blob(owner).diff().is_zeros();
                self.state.borrow_mut().lowered.assumed_zeros.push((owner, zeros));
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

    pub fn reshape(&self, id: BlobId, shape: Shape) {
        self.state.borrow_mut().new_shapes.insert(id, shape);
    }

    /// Gives a blob new data, and its shape.
    pub fn define(&self, id: BlobId, value: Var<'g>) {
        self.reshape(id, value.shape());
        self.write(Slot::Data(id), value);
    }

    pub fn carry(&self, id: BlobId) {
        self.state.borrow_mut().lowered.carried.insert(Slot::Data(id));
    }

    /// A small hidden blob that is set before each run.
    fn setting(&self, key: Hidden, count: usize) -> Var<'g> {
        let slot = Slot::Data(self.hidden(key));
        self.read(slot, || self.builder.source(slot, vec![count], false))
    }

    pub fn random_key(&self) -> Var<'g> {
        self.state.borrow_mut().lowered.draws_random = true;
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
        self.state.borrow_mut().lowered.carried.insert(slot);
    }
}
