//! Finds chains of steps that a backend may run depth-first, a few rows at a time, so that the large images between
//! them stay in its cache.

use std::ops::Range;

use crate::ir::{Node, ValueId};
use crate::plan::{Location, MAX_CHAIN, PlanData, Stage, Target};

pub fn run(plan: &mut PlanData, owners: &[ValueId], target: &Target) {
    let Some(model) = target.depth_first else { return };
    let mut reads = vec![0; plan.values.len()];
    plan.steps.iter().flat_map(|step| step.node.operands()).for_each(|value| reads[owners[value]] += 1);
    // A slot may be written in place, while another thread still reads rows of it for an earlier step.
    let is_member = |node: &Node| {
        let is_in_arena = |&[output]: &[ValueId; 1]| plan.values[output].location == Location::Nowhere;
        node.stage == Stage::Main && node.outputs[..].try_into().is_ok_and(is_in_arena) && (model.admits)(plan, node)
    };
    let mut chains: Vec<Range<usize>> = Vec::new();
    for (index, pair) in plan.steps.windows(2).enumerate() {
        let [earlier, later] = [&pair[0].node, &pair[1].node];
        if !is_member(earlier) || !is_member(later) {
            continue;
        }
        let image = earlier.outputs[0];
        if later.inputs[0] == image && reads[image] == 1 && plan.tensor(image).bytes() >= model.least_bytes {
            match chains.last_mut().filter(|chain| chain.end == index + 1) {
                Some(chain) => chain.end += usize::from(chain.len() < MAX_CHAIN),
                None => chains.push(index..index + 2),
            }
        }
    }
    plan.chains = chains;
}
