//! Traces the lineage of a plan's stable values: the key under which plans and nets share them.

use std::collections::HashMap;

use crate::ir::{Stage, ValueId};
use crate::memory::{Fingerprint, Lineage};
use crate::plan::{Location, Plan};

/// A lineage as a function of earlier ones.
struct Derivation {
    /// All that matters but the operands' values.
    method: Fingerprint,
    operands: Vec<usize>,
}

impl Derivation {
    fn apply(&self, list: &[Lineage]) -> Lineage {
        Lineage::derived(self.method, &self.operands.iter().map(|&index| list[index]).collect::<Vec<_>>())
    }
}

/// All indices are into one list of lineages: first those of the plan's slots, then those of `results`.
pub(super) struct LineageTracer {
    /// One for each output of a set-up step.
    results: Vec<Derivation>,
    /// Each stable value that a later stage reads, with its index.
    read: Vec<(ValueId, usize)>,
    /// The block of constants as a whole.
    constants: Derivation,
    value_count: usize,
}

impl LineageTracer {
    /// `executor` stands for whatever runs the plan, since another may round differently.
    pub fn new(plan: &Plan, executor: Fingerprint) -> Self {
        // By location, since a reshaped value has another id than the step's output.
        let mut holders: HashMap<Location, usize> =
            (0..plan.slots.len()).map(|slot| (Location::Slot(slot), slot)).collect();
        let location = |value: ValueId| plan.values[value].location;
        let mut results = Vec::new();
        let (mut constants, mut offsets) = (Vec::new(), Vec::new());
        let set_up = plan.stage(Stage::Setup);
        for node in plan.steps[set_up.clone()].iter().map(|step| &step.node) {
            let operands: Vec<usize> = node.operands().map(|value| holders[&location(value)]).collect();
            let tensors: Vec<_> = node.values().map(|value| plan.tensor(value)).collect();
            let mut work = node.clone();
            work.operands_mut().for_each(|value| *value = 0);
            let method = Fingerprint::of((executor, work.op, work.epilogue, tensors));
            for (position, &value) in node.outputs.iter().enumerate() {
                let index = plan.slots.len() + results.len();
                results.push(Derivation { method: Fingerprint::of((method, position)), operands: operands.clone() });
                holders.insert(location(value), index);
                if let Location::Constants(offset) = location(value) {
                    offsets.push(offset);
                    constants.push(index);
                }
            }
        }
        let read_later = plan.steps[set_up.end..].iter().flat_map(|step| step.node.operands());
        let read =
            read_later.filter(|&value| plan.values[value].stable).map(|value| (value, holders[&location(value)]));
        let constants = Derivation { method: Fingerprint::of((executor, offsets)), operands: constants };
        Self { results, read: read.collect(), constants, value_count: plan.values.len() }
    }

    /// Given the slots' lineages, returns the stable values' lineages by value id, and the lineage of the constants.
    pub fn trace(&self, mut list: Vec<Lineage>) -> (Vec<Lineage>, Lineage) {
        for result in &self.results {
            list.push(result.apply(&list));
        }
        let mut values = vec![Lineage::default(); self.value_count];
        self.read.iter().for_each(|&(value, index)| values[value] = list[index]);
        (values, self.constants.apply(&list))
    }
}
