//! Spreads steps over streams, so that independent branches run side by side.

use crate::ir::ValueId;
use crate::plan::{PlanData, Stage, Step, Target};

/// Which steps are known to have finished when each step starts, and the waits that make it so.
#[derive(Clone)]
pub(super) struct Order {
    streams: usize,
    /// For each step, the earlier steps of its stage whose results or reads it depends on.
    needs: Vec<Vec<usize>>,
    /// Vector clocks: for each step so far, the latest step of each stream that precedes it or is it.
    clocks: Vec<Vec<Option<usize>>>,
    latest: Vec<Option<usize>>,
}

impl Order {
    /// With no step scheduled yet.
    pub fn new(plan: &PlanData, owners: &[ValueId], streams: usize) -> Self {
        Self { streams, needs: dependencies(plan, owners), clocks: Vec::new(), latest: vec![None; streams] }
    }

    pub fn streams(&self) -> usize {
        self.streams
    }

    /// Orders the next step after its stream's last one and after everything that it needs.
    pub fn schedule(&mut self, steps: &mut [Step], index: usize) {
        let stream = steps[index].stream;
        let mut clock = self.latest[stream].map_or_else(|| vec![None; self.streams], |last| self.clocks[last].clone());
        clock[stream] = Some(index);
        self.latest[stream] = Some(index);
        self.clocks.push(clock);
        for earlier in std::mem::take(&mut self.needs[index]).into_iter().rev() {
            self.wait(steps, index, earlier);
        }
    }

    pub fn precedes(&self, steps: &[Step], earlier: usize, index: usize) -> bool {
        steps[earlier].node.stage != steps[index].node.stage
            || self.clocks[index][steps[earlier].stream] >= Some(earlier)
    }

    /// Makes the latest scheduled step wait for an earlier one, unless it does already.
    pub fn wait(&mut self, steps: &mut [Step], index: usize, earlier: usize) {
        if !self.precedes(steps, earlier, index) {
            steps[index].waits.push(earlier);
            for stream in 0..self.streams {
                self.clocks[index][stream] = self.clocks[index][stream].max(self.clocks[earlier][stream]);
            }
        }
    }
}

/// List scheduling on estimated times. The first stream has each stage's critical path to itself, so that nothing
/// queues before it. Any other path keeps its stream along its longest continuation, and a branch takes the stream that
/// lets it start soonest.
pub fn run(plan: &mut PlanData, owners: &[ValueId], target: &Target) {
    let streams = target.streams;
    let needs = dependencies(plan, owners);
    let costs: Vec<f64> = plan.steps.iter().map(|step| microseconds(plan, step)).collect();

    // Of the steps that depend on one, its successor is that with the longest path to the end.
    let mut remaining = costs.clone();
    let mut successors = vec![None; plan.steps.len()];
    for index in (0..plan.steps.len()).rev() {
        for &earlier in &needs[index] {
            if remaining[index] + costs[earlier] >= remaining[earlier] {
                (remaining[earlier], successors[earlier]) = (remaining[index] + costs[earlier], Some(index));
            }
        }
    }

    let mut is_critical = vec![false; plan.steps.len()];
    for stage in Stage::ALL {
        let start = plan.stage(stage).max_by(|&a, &b| remaining[a].total_cmp(&remaining[b]));
        std::iter::successors(start, |&step| successors[step]).for_each(|step| is_critical[step] = true);
    }

    let mut finish = vec![0.0_f64; plan.steps.len()];
    let mut last: Vec<Option<usize>> = vec![None; streams];
    for index in 0..plan.steps.len() {
        let ready = needs[index].iter().map(|&earlier| finish[earlier]).fold(0.0, f64::max);
        let free_at = |stream: usize| last[stream].map_or(0.0, |step| finish[step]);
        let successor_of = |stream: usize| last[stream].and_then(|step| successors[step]);
        // A stream whose path goes on later is taken only when all are, and then that of the shortest path.
        let reserved = |stream: usize| {
            successor_of(stream).filter(|&successor| successor > index).map_or(0.0, |successor| remaining[successor])
        };
        let merit = |stream: usize| (reserved(stream), free_at(stream).max(ready), -free_at(stream));
        let allowed = if is_critical[index] { 0..1 } else { 1..streams };
        let continued = allowed.clone().filter(|&stream| successor_of(stream) == Some(index));
        let stream = continued
            .max_by(|&a, &b| free_at(a).total_cmp(&free_at(b)))
            .or_else(|| allowed.reduce(|best, stream| if merit(stream) < merit(best) { stream } else { best }))
            .unwrap_or(0);
        finish[index] = free_at(stream).max(ready) + costs[index];
        last[stream] = Some(index);
        plan.steps[index].stream = stream;
    }
}

/// For each step, in ascending order, the producers of its operands and the readers of the slots that it overwrites.
fn dependencies(plan: &PlanData, owners: &[ValueId]) -> Vec<Vec<usize>> {
    // By owner, the values that were written there, with their steps.
    let mut written: Vec<Vec<(ValueId, usize)>> = vec![Vec::new(); plan.values.len()];
    let mut slot_readers = vec![Vec::new(); plan.slots.len()];
    let slot_of = |value: ValueId| plan.values[value].location.slot();
    let mut all_needs = Vec::with_capacity(plan.steps.len());
    for (index, Step { node, .. }) in plan.steps.iter().enumerate() {
        let producers = |value: ValueId| {
            written[owners[value]].iter().filter(move |(part, _)| plan.values[*part].meets(&plan.values[value]))
        };
        let mut needs: Vec<usize> = node.operands().flat_map(producers).map(|&(_, step)| step).collect();
        for &value in &node.outputs {
            written[owners[value]].push((value, index));
            if let Some(slot) = slot_of(value) {
                needs.append(&mut slot_readers[slot]);
            }
        }
        node.operands().filter_map(|value| slot_of(owners[value])).for_each(|slot| slot_readers[slot].push(index));
        needs.retain(|&earlier| plan.steps[earlier].node.stage == node.stage);
        needs.sort_unstable();
        needs.dedup();
        all_needs.push(needs);
    }
    all_needs
}

/// A rough time on a large GPU. Only the proportions matter.
fn microseconds(plan: &PlanData, step: &Step) -> f64 {
    const LAUNCH: f64 = 2.5;
    const BYTES_PER_MICROSECOND: f64 = 2.5e6;
    const PRODUCTS_PER_MICROSECOND: f64 = 5e7;
    let bytes: usize = step.node.values().map(|value| plan.tensor(value).bytes()).sum();
    LAUNCH + bytes as f64 / BYTES_PER_MICROSECOND + step.node.op.products() as f64 / PRODUCTS_PER_MICROSECOND
}
