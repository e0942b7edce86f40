//! Recomputes the values that a plan did not store, so that optimisation stays invisible.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::executable::DeviceSession;
use crate::ir::{Graph, Op, Slot, Stage};
use crate::memory::{Recompute, Snapshot};
use crate::passes::remove_dead_code;
use crate::{Backend, Precision, Result, Storage, error, ir::claim_for_nodes};

/// Snapshots of a pass's sources from when it began, and of its checkpoints.
#[derive(Clone)]
pub(super) struct Origins {
    /// Shared by all passes over the same weights.
    pub weights: Arc<Vec<(Slot, Arc<Snapshot>)>>,
    pub others: Vec<(Slot, Arc<Snapshot>)>,
}

/// The part of a pass that computes these of its outputs.
pub(super) fn subgraph(graph: &Graph, wanted: impl Fn(Slot, Stage) -> bool) -> Graph {
    if !graph.outputs.iter().any(|output| wanted(output.slot, output.stage)) {
        return Graph::default();
    }
    let mut graph = graph.clone();
    graph.outputs.retain(|output| wanted(output.slot, output.stage));
    graph.nodes.retain(|node| !matches!(node.op, Op::CheckIndices(_)));
    remove_dead_code(&mut graph);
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
    fn value(&self, slot: Slot) -> Result<Arc<Snapshot>> {
        let mut results = self.results.lock();
        if !results.contains_key(&slot) {
            // A caller that reads one blob often reads them all, so all data, or all diffs, are recomputed at once.
            let same_kind = |other: Slot, _| matches!(other, Slot::Diff(_)) == matches!(slot, Slot::Diff(_));
            drop(claim_for_nodes(2 * self.graph.values.len())?);
            let graph = subgraph(&self.graph, same_kind);
            log::debug!("Replaying a pass for {} blobs that it did not store: {slot:?} is read", graph.outputs.len());
            results.extend(self.run(graph)?);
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

/// What dropped blobs refer to: the latest pass of one stage of a plan.
pub(super) struct LatestPass {
    graph: Arc<Graph>,
    record: Mutex<Record>,
}

#[derive(Clone)]
pub(super) enum Record {
    Finished(Arc<Replay>),
    /// The next pass is running, or has failed. Its blobs read as zeros, as those that it stores do after a failure.
    Unfinished,
    /// By [`crate::Net::forget_pass`]. Reading its blobs is an error.
    Forgotten,
}

impl LatestPass {
    pub fn new(replay: Arc<Replay>) -> Self {
        Self { graph: replay.graph.clone(), record: Mutex::new(Record::Finished(replay)) }
    }

    /// Lets go of the previous record, and so of the inputs that only it still needed.
    pub fn set(&self, record: Record) {
        *self.record.lock() = record;
    }
}

impl Recompute for LatestPass {
    fn value(&self, slot: Slot) -> Result<Option<Arc<Snapshot>>> {
        let record = self.record.lock().clone();
        match record {
            Record::Finished(replay) => replay.value(slot).map(Some),
            Record::Unfinished => {
                let output = self.graph.outputs.iter().find(|output| output.slot == slot);
                let output = output.ok_or_else(|| error!(Internal, "the pass did not compute {slot:?}"))?;
                Storage::new(self.graph.values[output.value].count()).snapshot().map(Some)
            }
            Record::Forgotten => Ok(None),
        }
    }
}
