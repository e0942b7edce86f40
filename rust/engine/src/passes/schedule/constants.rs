//! Places the results of the set-up stage. Only those that a later stage needs are kept.

use crate::ir::{Node, Op, Stage, ValueId};
use crate::plan::{ALIGNMENT, Location, PlanData, Target};

/// What is left without a location is read within the set-up stage alone, and goes into the arena.
pub fn run(plan: &mut PlanData, owners: &[ValueId], target: &Target) {
    skip_reordering(plan, owners);
    let setup = plan.stage(Stage::Setup);
    // Whether a step needs the value in memory, or needs it only to pack it.
    let (mut is_read, mut is_packed) = (vec![false; plan.values.len()], vec![false; plan.values.len()]);
    let mut is_read_later = is_read.clone();
    for node in plan.steps.iter().map(|step| &step.node) {
        let is_later = node.stage != Stage::Setup;
        for (position, owner) in node.operands().map(|value| owners[value]).enumerate() {
            let packs = target.packs_filters && is_later && node.is_filter(position);
            is_packed[owner] |= packs;
            is_read[owner] |= !packs;
            is_read_later[owner] |= is_later;
        }
    }
    // Backwards, since a step that runs on demand needs its own operands later.
    for node in plan.steps[setup].iter().rev().map(|step| &step.node) {
        if let &[filter] = &node.outputs[..]
            && is_packed[filter]
            && !is_read[filter]
            && matches!(node.op, Op::Map(_))
        {
            plan.values[filter].location = Location::OnDemand(filter);
            node.operands().for_each(|value| is_read_later[owners[value]] = true);
            continue;
        }
        for &value in node.outputs.iter().filter(|&&value| is_read_later[value]) {
            plan.values[value].location = Location::Constants(plan.constants_bytes);
            plan.constants_bytes += plan.values[value].tensor.bytes().next_multiple_of(ALIGNMENT);
        }
    }
}

/// Lets a formula write its result in the layout that is needed, so that no net has to have room for the other.
fn skip_reordering(plan: &mut PlanData, owners: &[ValueId]) {
    let mut reads = vec![0; plan.values.len()];
    plan.steps.iter().flat_map(|step| step.node.operands()).for_each(|value| reads[owners[value]] += 1);
    for index in plan.stage(Stage::Setup).rev() {
        let Node { op: Op::Copy { offsets }, inputs, outputs, epilogue, .. } = &plan.steps[index].node else {
            continue;
        };
        let (from, to) = (inputs[0], outputs[0]);
        let only_reorders = epilogue.is_empty()
            && offsets.iter().all(|&offset| offset == 0)
            && plan.tensor(from).shape == plan.tensor(to).shape;
        let is_formula = |node: &&mut Node| matches!(node.op, Op::Map(_)) && node.outputs == [from];
        let formula = plan.steps[..index].iter_mut().map(|step| &mut step.node).find(is_formula);
        if let Some(formula) = formula.filter(|_| only_reorders && reads[from] == 1) {
            formula.outputs[0] = to;
            plan.steps.remove(index);
        }
    }
}
