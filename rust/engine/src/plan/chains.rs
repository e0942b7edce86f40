//! Finds runs of steps that a backend may take together, a few rows at a time, so that the large images between them stay
//! in its cache.

use std::ops::Range;

use super::{DepthFirst, Location, Plan, Stage};
use crate::ir::{Node, ValueId};

/// The most steps in a chain. Threads compute the rows between their shares twice, and each step adds to those.
pub const MAX_CHAIN: usize = 4;

/// Call it before the arena is laid out.
pub(super) fn find(plan: &Plan, owners: &[ValueId], model: DepthFirst) -> Vec<Range<usize>> {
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
    chains
}
