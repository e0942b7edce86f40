//! Caches a plan's bound weights, their lineages and their snapshots, so that a warm pass visits no parameter.
//!
//! Once two passes in a row have had the same weights, the cache watches them, and any change invalidates it.

use std::sync::{Arc, Weak};

use super::executable::{DeviceSession, Executable, StableSlots};
use super::lowered::Lowered;
use super::table::Table;
use crate::Result;
use crate::ir::{BlobId, Slot};
use crate::memory::{Memo, Snapshot, Watcher};
use crate::plan::Location;

pub(super) struct Weights {
    pub slots: StableSlots,
    /// Snapshots of the weights that a replay would need.
    pub origins: Arc<Vec<(Slot, Arc<Snapshot>)>>,
}

pub(super) struct WeightCache {
    /// The blobs whose data the pass reads as weights and does not write, in ascending order.
    blobs: Vec<BlobId>,
    /// Indices into [`Lowered::assumed_shapes`] of all other blobs.
    other_shapes: Vec<usize>,
    /// Whether the latest two passes had the same weights. In training they never have, and watching is wasted.
    were_unchanged: bool,
    memo: Option<Arc<Memo<Weights>>>,
}

impl WeightCache {
    pub fn new(lowered: &Lowered, executable: &Executable) -> Self {
        let (graph, plan) = (&lowered.graph, &executable.plan);
        let is_stable = graph.stable_sources();
        let of_graph = graph.sources.iter().filter(|source| is_stable[source.value]).map(|source| source.slot);
        let of_plan = plan.values.iter().filter_map(|value| match value.location {
            Location::Slot(index) if value.stable => Some(plan.slots[index].slot),
            _ => None,
        });
        let mut blobs: Vec<BlobId> = of_graph
            .chain(of_plan)
            .filter_map(|slot| if let Slot::Data(id) = slot { Some(id) } else { None })
            .collect();
        blobs.sort_unstable();
        blobs.dedup();
        let shapes = &lowered.assumed_shapes;
        let other_shapes = (0..shapes.len()).filter(|&at| blobs.binary_search(&shapes[at].0).is_err()).collect();
        Self { blobs, other_shapes, were_unchanged: false, memo: None }
    }

    pub fn covers(&self, slot: Slot) -> bool {
        matches!(slot, Slot::Data(id) if self.blobs.binary_search(&id).is_ok())
    }

    fn cached(&self) -> Option<Arc<Weights>> {
        self.memo.as_ref()?.get()
    }

    /// [`Lowered::applies`], without a look at weights that have not changed.
    pub fn applies(&self, lowered: &Lowered, table: &Table) -> bool {
        match self.cached() {
            Some(_) => lowered.applies_given(self.other_shapes.iter().map(|&at| &lowered.assumed_shapes[at]), table),
            None => lowered.applies(table),
        }
    }

    /// The weights for a main stage. `recorded` lists those to take snapshots of.
    pub fn weights(
        &mut self,
        lowered: &Lowered,
        executable: &Executable,
        recorded: &[Slot],
        table: &Table,
        session: &DeviceSession,
    ) -> Result<Arc<Weights>> {
        if let Some(weights) = self.cached() {
            return Ok(weights);
        }
        self.memo = self.were_unchanged.then(Memo::new);
        if let Some(memo) = &self.memo {
            let watcher: Weak<dyn Watcher> = Arc::<Memo<Weights>>::downgrade(memo);
            self.blobs.iter().for_each(|&id| table.blob(id).watch_data(&watcher));
            // Another thread may have reshaped one since the plan was chosen.
            let mut shapes = lowered.assumed_shapes.iter().filter(|(id, _)| self.covers(Slot::Data(*id)));
            if !shapes.all(|(id, shape)| table.blob(*id).has_shape(shape)) {
                memo.alert();
            }
        }
        let slots = executable.bind_stable(session, &|slot| table.storage(slot))?;
        self.were_unchanged = executable.last_ran_on(&slots);
        let origin = |&slot: &Slot| Ok((slot, table.storage(slot)?.snapshot()?));
        let weights =
            Arc::new(Weights { slots, origins: Arc::new(recorded.iter().map(origin).collect::<Result<_>>()?) });
        self.memo.iter().for_each(|memo| memo.set(weights.clone()));
        Ok(weights)
    }
}
