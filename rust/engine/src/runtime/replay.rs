//! Recomputes the values that a plan did not store, so that optimisation stays invisible.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::executable::DeviceSession;
use crate::ir::{Graph, Op, Slot, Stage};
use crate::memory::{Recompute, Snapshot};
use crate::plan::prune;
use crate::{Backend, Precision, Result, Storage, error, ir::claim_for_nodes};

/// What a pass's sources held when it began, and its checkpoints. Those of unchanged weights serve many passes.
#[derive(Clone)]
pub(super) struct Origins {
    pub weights: Arc<Vec<(Slot, Arc<Snapshot>)>>,
    pub others: Vec<(Slot, Arc<Snapshot>)>,
}

/// The part of a pass that computes these of its outputs.
pub(super) fn subgraph(graph: &Graph, wanted: impl Fn(Slot, Stage) -> bool) -> Graph {
    let mut graph = graph.clone();
    graph.outputs.retain(|output| wanted(output.slot, output.stage));
    graph.nodes.retain(|node| !matches!(node.op, Op::CheckIndices(_)));
    prune(&mut graph);
    graph
}

/// One finished pass. It needs neither the net nor its lock, and lives as long as a blob refers to it.
pub(super) struct Replay {
    /// Its outputs are the dropped slots.
    pub graph: Arc<Graph>,
    pub origins: Origins,
    pub backend: Arc<dyn Backend>,
    pub precision: Precision,
    pub results: Mutex<HashMap<Slot, Arc<Snapshot>>>,
}

impl Replay {
    pub fn value(&self, slot: Slot) -> Result<Arc<Snapshot>> {
        let mut results = self.results.lock();
        if !results.contains_key(&slot) {
            // Who reads one blob often reads them all, so all data, or all diffs, are recomputed at once.
            let same_kind = |other: Slot, _| matches!(other, Slot::Diff(_)) == matches!(slot, Slot::Diff(_));
            drop(claim_for_nodes(2 * self.graph.values.len())?);
            results.extend(self.run(subgraph(&self.graph, same_kind))?);
        }
        results.get(&slot).cloned().ok_or_else(|| error!(Internal, "the pass did not compute {slot:?}"))
    }

    fn run(&self, mut graph: Graph) -> Result<Vec<(Slot, Arc<Snapshot>)>> {
        graph.nodes.iter_mut().for_each(|node| node.stage = Stage::Main);
        graph.outputs.iter_mut().for_each(|output| output.stage = Stage::Main);
        let outputs: Vec<Slot> = graph.outputs.iter().map(|output| output.slot).collect();
        let blank = |output: &crate::ir::Output| (output.slot, Storage::new(graph.values[output.value].count()));
        let mut storages: HashMap<Slot, Storage> = graph.outputs.iter().map(blank).collect();
        for (slot, origin) in self.origins.weights.iter().chain(&self.origins.others) {
            storages.insert(*slot, Storage::from_snapshot(origin.clone()));
        }
        let storage_of =
            |slot| storages.get(&slot).cloned().ok_or_else(|| error!(Internal, "{slot:?} was not recorded"));

        let mut session = DeviceSession::open(self.backend.clone(), self.precision)?;
        let mut executable = session.compile(graph)?;
        let stable = executable.bind_stable(&session, &storage_of)?;
        executable.run(&mut session, Stage::Main, &stable, &storage_of, &mut || Ok(()))?;
        outputs.into_iter().map(|slot| Ok((slot, storage_of(slot)?.snapshot()?))).collect()
    }
}

/// Where dropped values come from. With no pass they are zeros.
pub(super) struct LatestPass {
    pub graph: Arc<Graph>,
    pub replay: Mutex<Option<Arc<Replay>>>,
}

impl LatestPass {
    /// Lets go of the pass, and so of the inputs that only it still needed.
    pub fn forget(&self) {
        *self.replay.lock() = None;
    }
}

impl Recompute for LatestPass {
    fn value(&self, slot: Slot) -> Result<Arc<Snapshot>> {
        let replay = self.replay.lock().clone();
        if let Some(replay) = replay {
            return replay.value(slot);
        }
        let output = self.graph.outputs.iter().find(|output| output.slot == slot);
        let output = output.ok_or_else(|| error!(Internal, "the pass did not compute {slot:?}"))?;
        Storage::new(self.graph.values[output.value].count()).snapshot()
    }
}
