//! Packs the values between steps into one arena, reusing memory wherever that costs no concurrency.

use std::cmp::Reverse;

use super::streams::Order;
use crate::ir::ValueId;
use crate::passes::liveness::{LiveRange, live_bytes};
use crate::plan::{ALIGNMENT, Location, PlanData, Step, Target, Value};

/// For so many steps after its last use, memory that another stream may still be reading is not reused.
const QUARANTINE_STEPS: usize = 16;

/// A large value has as many of those steps as it fits into this, since its own kernels fill the device.
const QUARANTINE_BYTES: usize = 1 << 30;

/// Quarantine may raise the memory that is live to this. Beyond it, it only takes what the pass's peak leaves unused.
const SMALL_ARENA_BYTES: usize = 256 << 20;

/// With several streams, a value up to this size keeps its memory: waiting for it would cost more than it saves.
const NEVER_REUSED_BYTES: usize = 16 << 10;

/// So many values of neighbouring sizes share a part of the arena, which keeps planning linear.
const VALUES_PER_PART: usize = 1024;

/// A large arena that exceeds its live memory by more than one part in so many is placed in other orders too.
const TOLERATED_WASTE: usize = 32;

/// Those orders, as keys of which the greatest comes first. None suits every net.
const OTHER_ORDERS: [fn(&Block) -> usize; 4] = [
    |block| block.bytes.saturating_mul(block.last - block.first + 1),
    |block| block.last - block.first,
    |block| block.last,
    |block| usize::MAX - block.first,
];

#[derive(Clone)]
struct Block {
    value: ValueId,
    offset: usize,
    bytes: usize,
    /// The steps that write it and that touch it last.
    first: usize,
    last: usize,
    /// The last step of its quarantine.
    held_until: usize,
    /// All that write it, which are several if they do so through views.
    writers: Vec<usize>,
    /// The last step of each stream that touches it.
    users: Vec<Option<usize>>,
}

impl Block {
    fn end(&self) -> usize {
        self.offset + self.bytes
    }

    /// Whether all that touch it have ended when a step starts.
    fn is_over_at(&self, step: usize, order: &Order, steps: &[Step]) -> bool {
        self.users.iter().flatten().all(|&user| order.precedes(steps, user, step))
    }

    /// Whether a later block may have its memory.
    fn is_free_for(&self, later: &Self, order: &Order, steps: &[Step]) -> bool {
        self.last < later.first && (self.held_until < later.first || self.is_over_at(later.first, order, steps))
    }
}

/// Places every value that has no location yet, and gives the steps their waits.
pub fn run(plan: &mut PlanData, owners: &[ValueId], target: &Target) {
    let mut order = Order::new(plan, owners, target.streams);
    let mut blocks = blocks(plan, owners, order.streams());
    blocks.sort_by_key(|block| Reverse(block.bytes));
    let reused = blocks.partition_point(|block| order.streams() == 1 || block.bytes > NEVER_REUSED_BYTES);
    let (reused, never_reused) = blocks.split_at_mut(reused);

    // What is known without the waits that reusing memory adds.
    let mut by_operands = order.clone();
    (0..plan.steps.len()).for_each(|index| by_operands.schedule(&mut plan.steps, index));
    plan.steps.iter_mut().for_each(|step| step.waits.clear());
    if order.streams() > 1 {
        quarantine(reused, &by_operands, &plan.steps);
    }

    let mut predecessors = vec![vec![None; order.streams()]; plan.steps.len()];
    for part in reused.chunks_mut(VALUES_PER_PART).chain(never_reused.chunks_mut(1)) {
        let can_follow = |earlier: &Block, later: &Block| earlier.is_free_for(later, &by_operands, &plan.steps);
        place_tightly(part, plan.arena_bytes, plan.steps.len(), can_follow);
        for block in &*part {
            plan.values[block.value].location = Location::Arena(block.offset);
            plan.arena_bytes = plan.arena_bytes.max(block.end());
            let overlaps = |other: &&Block| other.offset < block.end() && block.offset < other.end();
            for earlier in part.iter().filter(|other| other.last < block.first).filter(overlaps) {
                for &writer in &block.writers {
                    let latest = predecessors[writer].iter_mut();
                    latest.zip(&earlier.users).for_each(|(latest, &user)| *latest = user.max(*latest));
                }
            }
        }
    }
    for (index, users) in predecessors.into_iter().enumerate() {
        order.schedule(&mut plan.steps, index);
        users.into_iter().flatten().for_each(|user| order.wait(&mut plan.steps, index, user));
    }
    for (value, &owner) in owners.iter().enumerate() {
        let Value { tensor, first_channel, .. } = &plan.values[value];
        plan.values[value].location = match (plan.values[owner].location, first_channel) {
            (Location::Arena(offset), Some(first)) => Location::Arena(offset + first * tensor.dtype.bytes()),
            (location, _) => location,
        };
    }
}

/// One for each value that needs a place, in the order of their steps.
fn blocks(plan: &PlanData, owners: &[ValueId], streams: usize) -> Vec<Block> {
    let mut blocks: Vec<Block> = Vec::new();
    let mut indices = vec![None; plan.values.len()];
    for (index, Step { node, stream, .. }) in plan.steps.iter().enumerate() {
        let results = node.outputs.iter().map(|&value| owners[value]);
        for value in results.filter(|&value| plan.values[value].location == Location::Nowhere) {
            let at = *indices[value].get_or_insert_with(|| {
                let (bytes, users) = (plan.tensor(value).bytes().next_multiple_of(ALIGNMENT), vec![None; streams]);
                blocks.push(Block {
                    value,
                    offset: 0,
                    bytes,
                    first: index,
                    last: index,
                    held_until: 0,
                    writers: Vec::new(),
                    users,
                });
                blocks.len() - 1
            });
            blocks[at].writers.push(index);
        }
        for at in node.values().filter_map(|value| indices[owners[value]]) {
            (blocks[at].last, blocks[at].users[*stream]) = (index, Some(index));
        }
    }
    for chain in &plan.chains {
        let passed_on = |value| plan.steps[chain.clone()].iter().any(|step| step.node.outputs == [value]);
        let operands = plan.steps[chain.clone()].iter().flat_map(|step| step.node.operands());
        for at in operands.filter(|&value| !passed_on(value)).filter_map(|value| indices[owners[value]]) {
            blocks[at].last = blocks[at].last.max(chain.end - 1);
        }
    }
    blocks
}

fn live_at_each_step(blocks: &[Block], steps: usize) -> Vec<usize> {
    live_bytes(steps, blocks.iter().map(|&Block { bytes, first, last, .. }| LiveRange { bytes, first, last }))
}

/// Holds each block after its last use, for as long as there is room. The smallest come first, since their kernels gain
/// most from running side by side.
fn quarantine(blocks: &mut [Block], order: &Order, steps: &[Step]) {
    let mut live = live_at_each_step(blocks, steps.len());
    let room = live.iter().copied().fold(SMALL_ARENA_BYTES, usize::max);
    for block in blocks.iter_mut().rev() {
        let length = QUARANTINE_STEPS.min(QUARANTINE_BYTES / block.bytes);
        for (step, live) in live.iter_mut().enumerate().skip(block.last + 1).take(length) {
            let bytes = if block.is_over_at(step, order, steps) { 0 } else { block.bytes };
            if *live + bytes > room {
                break;
            }
            (*live, block.held_until) = (*live + bytes, step);
        }
    }
}

/// Places blocks that come largest first, so that small ones split no gap that a large one needs. That mostly leaves
/// little unused, but short-lived large blocks can leave gaps that the long-lived ones do not fit.
fn place_tightly(blocks: &mut [Block], start: usize, steps: usize, can_follow: impl Fn(&Block, &Block) -> bool) {
    let bytes = |blocks: &[Block]| blocks.iter().map(Block::end).fold(start, usize::max) - start;
    place(blocks, start, &can_follow);
    if bytes(blocks) <= SMALL_ARENA_BYTES {
        return;
    }
    let peak = live_at_each_step(blocks, steps).into_iter().fold(0, usize::max);
    for key in OTHER_ORDERS {
        if bytes(blocks) - peak <= peak / TOLERATED_WASTE {
            return;
        }
        let mut reordered = blocks.to_vec();
        reordered.sort_by_key(|block| Reverse((key(block), block.bytes)));
        place(&mut reordered, start, &can_follow);
        if bytes(&reordered) < bytes(blocks) {
            blocks.swap_with_slice(&mut reordered);
        }
    }
}

/// Gives each block in turn the lowest place from `start` on.
fn place(blocks: &mut [Block], start: usize, can_follow: impl Fn(&Block, &Block) -> bool) {
    let mut by_offset: Vec<usize> = Vec::with_capacity(blocks.len());
    for index in 0..blocks.len() {
        let (block, mut offset) = (&blocks[index], start);
        for other in by_offset.iter().map(|&at| &blocks[at]) {
            if offset + block.bytes <= other.offset {
                break;
            }
            if other.end() > offset && !can_follow(other, block) && !can_follow(block, other) {
                offset = other.end();
            }
        }
        blocks[index].offset = offset;
        by_offset.insert(by_offset.partition_point(|&at| blocks[at].offset <= offset), index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Rng;

    #[test]
    fn other_orders_shrink_some_large_arenas_and_overlap_nothing() {
        const STEPS: usize = 24;
        let can_follow = |earlier: &Block, later: &Block| earlier.last < later.first;
        let end = |blocks: &[Block]| blocks.iter().map(Block::end).max().unwrap();
        let mut shrunk = 0;
        for seed in 0..100 {
            let mut rng = Rng::new(seed);
            let mut blocks = Vec::from_iter((0..30).map(|value| {
                let (bytes, first) = ((3 + rng.below(6)) << 25, rng.below(STEPS));
                let last = first + rng.below(STEPS - first);
                Block { value, offset: 0, bytes, first, last, held_until: 0, writers: Vec::new(), users: Vec::new() }
            }));
            blocks.sort_by_key(|block| Reverse(block.bytes));
            let mut by_size = blocks.clone();
            place(&mut by_size, 0, can_follow);
            place_tightly(&mut blocks, 0, STEPS, can_follow);
            for (at, a) in blocks.iter().enumerate() {
                let is_apart = |b: &Block| a.end() <= b.offset || b.end() <= a.offset;
                assert!(blocks[..at].iter().all(|b| is_apart(b) || can_follow(a, b) || can_follow(b, a)));
            }
            assert!(end(&blocks) <= end(&by_size));
            shrunk += usize::from(end(&blocks) < end(&by_size));
        }
        assert!(shrunk >= 20, "only {shrunk} arenas shrank");
    }
}
