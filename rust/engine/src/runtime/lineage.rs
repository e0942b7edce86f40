//! Names a plan's stable values by how they are made, so that other plans and nets can recognise them.

use std::collections::HashMap;

use crate::ir::{Stage, ValueId};
use crate::memory::{Fingerprint, Lineage};
use crate::plan::{Location, Plan};

/// Lineages are kept in a list of those of the plan's slots, and then those of the set-up stage's results.
pub(super) struct LineageTracer {
    /// For each result, all about its step but the operands, and where those are in the list.
    results: Vec<(Fingerprint, Vec<usize>)>,
    /// Where in the list each stable value is that a later stage reads.
    read: Vec<(ValueId, usize)>,
    /// The constants: their places, and where they are in the list.
    constants: (Fingerprint, Vec<usize>),
    values: usize,
}

impl LineageTracer {
    /// `executor` stands for whatever runs the plan, since another may round differently.
    pub fn new(plan: &Plan, executor: Fingerprint) -> Self {
        // A value that is another under a new shape is known only by its location.
        let mut holders: HashMap<Location, usize> =
            (0..plan.slots.len()).map(|slot| (Location::Slot(slot), slot)).collect();
        let location = |value: ValueId| plan.values[value].location;
        let (mut results, mut offsets, mut constants) = (Vec::new(), Vec::new(), Vec::new());
        let set_up = plan.stage(Stage::Setup);
        for node in plan.steps[set_up.clone()].iter().map(|step| &step.node) {
            let operands: Vec<usize> = node.operands().map(|value| holders[&location(value)]).collect();
            let tensors: Vec<_> = node.operands().chain(node.outputs.clone()).map(|value| plan.tensor(value)).collect();
            let mut work = node.clone();
            work.operands_mut().for_each(|value| *value = 0);
            let method = Fingerprint::of((executor, work.op, work.epilogue, tensors));
            for (position, &value) in node.outputs.iter().enumerate() {
                let index = plan.slots.len() + results.len();
                results.push((Fingerprint::of((method, position)), operands.clone()));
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
        let constants = (Fingerprint::of((executor, offsets)), constants);
        Self { results, read: read.collect(), constants, values: plan.values.len() }
    }

    /// From the lineages of the slots, those of the stable values by their ids, and that of the constants as a whole.
    pub fn trace(&self, mut list: Vec<Lineage>) -> (Vec<Lineage>, Lineage) {
        let derive = |list: &[Lineage], (method, operands): &(Fingerprint, Vec<usize>)| {
            Lineage::derived(method, &operands.iter().map(|&index| list[index]).collect::<Vec<_>>())
        };
        for result in &self.results {
            list.push(derive(&list, result));
        }
        let mut values = vec![Lineage::default(); self.values];
        self.read.iter().for_each(|&(value, index)| values[value] = list[index]);
        (values, derive(&list, &self.constants))
    }
}
