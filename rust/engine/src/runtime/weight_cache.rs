//! Caches a plan's bound weights, their lineages and their snapshots, so that a warm pass visits no parameter.
//!
//! Once two passes in a row have had the same weights, the cache watches them, and any change invalidates it.

use std::sync::{Arc, Weak};

use itertools::Itertools;

use super::executable::{DeviceSession, Executable, StableSlots};
use super::lowered::Lowered;
use super::table::Table;
use crate::ir::{BlobId, Slot};
use crate::memory::{Memo, Snapshot, Watcher};
use crate::{Result, Shape};

pub(super) struct Weights {
    pub slots: StableSlots,
    /// Snapshots of the weights that a replay would need.
    pub origins: Arc<Vec<(Slot, Arc<Snapshot>)>>,
}

pub(super) struct WeightCache {
    /// The blobs whose data the pass reads as weights and does not write, in ascending order.
    blobs: Vec<BlobId>,
    /// The [`Lowered::assumed_shapes`] of all other blobs.
    other_shapes: Vec<(BlobId, Shape)>,
    /// Whether the latest two passes had the same weights. In training they never have, and watching is wasted.
    were_unchanged: bool,
    memo: Option<Arc<Memo<Weights>>>,
}

impl WeightCache {
    pub fn new(lowered: &Lowered, executable: &Executable) -> Self {
        let (graph, plan) = (&lowered.graph, &executable.plan);
        let is_stable = graph.stable_sources();
        let of_graph = graph.sources.iter().filter(|source| is_stable[source.value]).map(|source| source.slot);
        let slots = of_graph.chain(plan.stable_slots().map(|index| plan.slots[index].slot));
        let data = slots.filter_map(|slot| if let Slot::Data(id) = slot { Some(id) } else { None });
        let blobs: Vec<BlobId> = data.sorted_unstable().dedup().collect();
        let other_shapes = lowered.assumed_shapes.iter().filter(|(id, _)| blobs.binary_search(id).is_err());
        let other_shapes = other_shapes.cloned().collect();
        Self { blobs, other_shapes, were_unchanged: false, memo: None }
    }

    pub fn covers(&self, slot: Slot) -> bool {
        matches!(slot, Slot::Data(id) if self.blobs.binary_search(&id).is_ok())
    }

    fn cached(&self) -> Option<Arc<Weights>> {
        self.memo.as_ref()?.get()
    }

    /// Whether the blobs are still as the graph assumed. It takes no look at weights that have not changed.
    pub fn applies(&self, lowered: &Lowered, table: &Table) -> bool {
        let in_doubt = if self.cached().is_some() { &self.other_shapes } else { &lowered.assumed_shapes };
        table.has_shapes(in_doubt) && lowered.memory_is_as_assumed(table)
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
            if !table.has_shapes(lowered.assumed_shapes.iter().filter(|(id, _)| self.covers(Slot::Data(*id)))) {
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
