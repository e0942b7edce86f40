//! One request, compiled for the present shapes: what it stores, what it drops, and how to recompute that.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::checkpoints;
use super::dropped::Dropped;
use super::executable::{DeviceSession, Executable, StableSlots};
use super::lowered::{Lower, Lowered, Request};
use super::replay::{Origins, Replay, subgraph};
use super::table::Table;
use super::weight_cache::WeightCache;
use crate::Result;
use crate::ir::{Graph, IndexRange, Op, Slot, Stage, claim_for_nodes};
use crate::passes::remove_dead_code;
use crate::plan::Plan;

/// The host memory of a compiled pass: for itself, for each value of its graph, and for each step of its program.
const PASS_BYTES: usize = 12 << 10;
const VALUE_BYTES: usize = 1 << 10;
const STEP_BYTES: usize = 2 << 10;
/// An allowance for what a device's driver and libraries keep for each step after the set-up, which cannot be counted.
const DEVICE_STEP_BYTES: usize = 64 << 10;

/// Labels that are checked on the host before a run, so that a bad one changes nothing.
struct HostCheck {
    slot: Slot,
    range: IndexRange,
    layer: Arc<str>,
    passed_version: Option<u64>,
}

/// What one stage drops, and what it keeps so that it can be replayed.
struct StageRecord {
    dropped: Dropped,
    /// The slots to take snapshots of before the stage.
    recorded: Vec<Slot>,
    /// The slots to take snapshots of after it.
    checkpoints: Vec<Slot>,
}

pub(super) struct CompiledPass {
    pub request: Request,
    pub lowered: Lowered,
    pub executable: Executable,
    /// Some indices are computed within the pass, and can be checked only there.
    pub checks_while_running: bool,
    host_checks: Vec<HostCheck>,
    main: StageRecord,
    deferred: StageRecord,
    weight_cache: WeightCache,
    /// The weights that a later replay of either stage would need.
    recorded_weights: Vec<Slot>,
    /// Results that the deferred stage does not depend on, such as the loss, so that a caller may touch them before it.
    free_results: Vec<Slot>,
}

/// What a forward pass leaves for its deferred backward pass.
pub(crate) struct Handover {
    origins: Origins,
    /// Every data slot that the forward pass read or wrote, with its version afterwards.
    versions: Vec<(Slot, u64)>,
}

impl CompiledPass {
    pub fn new(net: &impl Lower, table: &mut Table, session: &mut DeviceSession, request: &Request) -> Result<Self> {
        let mut lowered = net.lower(table, request)?;
        lowered.graph.calibration = table.calibration.clone();
        let room_for_copies = claim_for_nodes(3 * lowered.graph.values.len())?;
        remove_dead_code(&mut lowered.graph);
        let host_checks = take_host_checks(&mut lowered.graph);
        let graph = &lowered.graph;

        let sources: HashSet<Slot> = graph.sources.iter().map(|source| source.slot).collect();
        let always: HashSet<Slot> =
            net.always_stored().map(|slot| lowered.homes.get(&slot).copied().unwrap_or(slot)).collect();
        let is_stored = |slot: Slot| {
            always.contains(&slot)
                || sources.contains(&slot)
                || lowered.carried.contains(&slot)
                || table.storage(slot).is_ok_and(|storage| storage.is_wanted())
        };
        let mut stored: HashSet<Slot> =
            graph.outputs.iter().map(|output| output.slot).filter(|&slot| is_stored(slot)).collect();
        let [mut main, deferred] = [Stage::Main, Stage::Deferred]
            .map(|stage| subgraph(graph, |slot, at| at == stage && !stored.contains(&slot)));
        let mut checkpoints = Vec::new();
        if request.update.is_some() || request.precedes_update {
            let updated = net.params().iter().map(|param| Slot::Data(param.id)).collect();
            checkpoints = checkpoints::add(&mut lowered, &mut main, &updated, table);
        }
        let kept: HashSet<Slot> = checkpoints.iter().copied().collect();
        stored.extend(&kept);

        let graph = &lowered.graph;
        let mut planned = graph.clone();
        planned.outputs.retain(|output| stored.contains(&output.slot));
        drop(room_for_copies);
        let executable = session.compile(planned)?;
        let _room = claim_for_nodes(lowered.graph.values.len())?;
        let weight_cache = WeightCache::new(&lowered, &executable);
        let mut free_results = if request.deferred { unread_by_deferred(graph, &executable.plan) } else { Vec::new() };
        free_results.retain(|slot| always.contains(slot) && !sources.contains(slot));
        // The forward pass records the data for both stages, since it may overwrite some.
        let (data, diffs): (Vec<Slot>, Vec<Slot>) =
            deferred.sources.iter().map(|source| source.slot).partition(is_data);
        let needed = main.sources.iter().map(|source| source.slot).filter(|slot| !kept.contains(slot));
        let (recorded_weights, others) = needed.chain(data).partition(|&slot| weight_cache.covers(slot));
        let main = StageRecord { dropped: Dropped::new(&lowered, Stage::Main, main), recorded: others, checkpoints };
        let dropped = Dropped::new(&lowered, Stage::Deferred, deferred);
        let deferred = StageRecord { dropped, recorded: diffs, checkpoints: Vec::new() };
        Ok(Self {
            request: request.clone(),
            checks_while_running: graph.nodes.iter().any(|node| matches!(node.op, Op::CheckIndices(_))),
            executable,
            weight_cache,
            recorded_weights,
            free_results,
            lowered,
            host_checks,
            main,
            deferred,
        })
    }

    /// The memory that it holds, without its constants.
    pub fn estimated_bytes(&self) -> usize {
        let Executable { plan, is_on_device, .. } = &self.executable;
        let on_device = if *is_on_device { plan.steps.len() - plan.stage(Stage::Setup).len() } else { 0 };
        let of_steps = plan.steps.len() * STEP_BYTES + on_device * DEVICE_STEP_BYTES;
        PASS_BYTES + self.lowered.graph.values.len() * VALUE_BYTES + of_steps
    }

    /// Whether the blobs are still as the plan assumed.
    pub fn applies(&self, table: &Table) -> bool {
        self.weight_cache.applies(&self.lowered, table)
    }

    /// Whether someone has since asked for a value that this plan drops.
    pub fn is_outdated(&self, table: &Table) -> bool {
        self.main.dropped.is_wanted(table) || self.deferred.dropped.is_wanted(table)
    }

    /// Whether the blobs are as the forward pass left them, so that the deferred stage may run.
    pub fn can_resume(&self, table: &Table, handover: &Handover) -> bool {
        let Lowered { assumed_shapes, new_shapes, .. } = &self.lowered;
        let reshaped = |id| new_shapes.binary_search_by_key(id, |(id, _)| *id).is_ok();
        let is_unchanged =
            |&(slot, version): &(Slot, u64)| table.storage(slot).is_ok_and(|now| now.version() == version);
        table.has_shapes(assumed_shapes.iter().filter(|(id, _)| !reshaped(id)).chain(new_shapes))
            && self.lowered.aliases_hold(table)
            && handover.versions.iter().all(is_unchanged)
    }

    /// Runs the main stage. Returns the loss, and what a deferred stage will need if there is one.
    pub fn run(&mut self, table: &Table, session: &mut DeviceSession) -> Result<(f32, Option<Handover>)> {
        for check in &mut self.host_checks {
            let labels = table.storage(check.slot)?;
            let version = Some(labels.version());
            if check.passed_version != version {
                labels.read(|values| check.range.check(&check.layer, values))??;
                check.passed_version = version;
            }
        }
        self.main.dropped.before_pass(&self.lowered, table)?;
        let weights =
            self.weight_cache.weights(&self.lowered, &self.executable, &self.recorded_weights, table, session)?;
        let origins = Origins { weights: weights.origins.clone(), others: Vec::new() };
        let (loss, origins) = self.run_stage(table, session, Stage::Main, &weights.slots, origins)?;
        if !self.request.deferred {
            return Ok((loss, None));
        }
        let Graph { sources, outputs, .. } = &self.lowered.graph;
        let slots = sources.iter().map(|source| source.slot).chain(outputs.iter().map(|output| output.slot));
        let versions = slots
            .filter(|slot| is_data(slot) && !self.free_results.contains(slot))
            .map(|slot| Ok((slot, table.storage(slot)?.version())));
        Ok((loss, Some(Handover { origins, versions: versions.collect::<Result<_>>()? })))
    }

    /// Runs the deferred stage.
    pub fn resume(&mut self, table: &Table, session: &mut DeviceSession, mut handover: Handover) -> Result<()> {
        handover.origins.others.retain(|(slot, _)| is_data(slot));
        self.deferred.dropped.before_pass(&self.lowered, table)?;
        let stable = self.executable.bind_stable(session, &|slot| table.storage(slot))?;
        self.run_stage(table, session, Stage::Deferred, &stable, handover.origins).map(drop)
    }

    fn run_stage(
        &mut self,
        table: &Table,
        session: &mut DeviceSession,
        stage: Stage,
        stable: &StableSlots,
        mut origins: Origins,
    ) -> Result<(f32, Origins)> {
        let StageRecord { dropped, recorded, checkpoints } =
            if stage == Stage::Deferred { &mut self.deferred } else { &mut self.main };
        let mut record = |slots: &[Slot]| {
            for &slot in slots {
                origins.others.push((slot, table.storage(slot)?.snapshot()?));
            }
            Ok(())
        };
        let storage_of = |slot| table.storage(slot);
        let loss = self.executable.run(session, stage, stable, &storage_of, &mut || record(recorded))?;
        record(checkpoints)?;

        if !dropped.graph.outputs.is_empty() {
            let replay = Replay {
                graph: dropped.graph.clone(),
                origins: origins.clone(),
                backend: session.backend.clone(),
                precision: session.precision,
                results: Default::default(),
            };
            dropped.after_pass(&self.lowered, table, replay)?;
        }
        Ok((loss, origins))
    }
}

fn is_data(slot: &Slot) -> bool {
    matches!(slot, Slot::Data(_))
}

/// The main stage's outputs that the deferred stage reads neither in the graph nor in its plan.
fn unread_by_deferred(graph: &Graph, plan: &Plan) -> Vec<Slot> {
    let owners = graph.owners();
    let operands = graph.nodes.iter().filter(|node| node.stage == Stage::Deferred).flat_map(|node| &node.inputs);
    let results = graph.outputs.iter().filter(|output| output.stage == Stage::Deferred).map(|output| &output.value);
    let values: HashSet<_> = operands.chain(results).map(|&value| owners[value]).collect();
    let planned = plan.slots.iter().filter(|used| used.read[Stage::Deferred as usize]);
    let slots: HashSet<Slot> = planned.map(|used| used.slot).collect();
    let unread = graph.outputs.iter().filter(|output| !values.contains(&owners[output.value]));
    unread.map(|output| output.slot).filter(|slot| !slots.contains(slot)).collect()
}

/// Takes the checks of indices that exist before the pass out of the graph.
fn take_host_checks(graph: &mut Graph) -> Vec<HostCheck> {
    let owners = graph.owners();
    let sources: HashMap<_, _> = graph.sources.iter().map(|source| (source.value, source.slot)).collect();
    let mut checks = Vec::new();
    graph.nodes.retain(|node| {
        let Op::CheckIndices(range) = &node.op else { return true };
        let Some(&slot) = sources.get(&owners[node.inputs[0]]) else { return true };
        checks.push(HostCheck { slot, range: range.clone(), layer: node.layer.clone(), passed_version: None });
        false
    });
    checks
}
