//! Packs the values between steps into one arena, reusing memory as soon as that costs no concurrency.

use std::collections::BTreeMap;

use super::lanes::Order;
use super::{ALIGNMENT, Location, Plan};
use crate::ir::ValueId;

/// For so many steps after its last use, a block that another lane may still be reading is not reused.
const QUARANTINE_STEPS: usize = 16;

/// With several lanes, a value up to this size keeps its memory: waiting for it would cost more than it saves.
const NEVER_REUSED_BYTES: usize = 16 << 10;

#[derive(Clone)]
struct Block {
    offset: usize,
    bytes: usize,
    /// The last step of each lane that touched it.
    users: Vec<Option<usize>>,
}

impl Block {
    fn end(&self) -> usize {
        self.offset + self.bytes
    }

    fn joined(self, next: Self) -> Self {
        let users = self.users.iter().zip(next.users).map(|(&a, b)| a.max(b)).collect();
        Self { offset: self.offset, bytes: self.bytes + next.bytes, users }
    }
}

#[derive(Default)]
struct Allocator {
    free: BTreeMap<usize, Block>,
    end: usize,
}

impl Allocator {
    /// The smallest free block that is large enough, or else new memory at the end.
    fn take(&mut self, bytes: usize, lanes: usize) -> Block {
        let fitting = self.free.values().filter(|block| block.bytes >= bytes).min_by_key(|block| block.bytes);
        let at_end = self.free.values().next_back().filter(|block| block.end() == self.end);
        let chosen = fitting.or(at_end).map(|block| block.offset);
        let fresh = Block { offset: self.end, bytes, users: vec![None; lanes] };
        let block = chosen.and_then(|offset| self.free.remove(&offset)).unwrap_or(fresh);
        if block.bytes > bytes {
            let rest = Block { offset: block.offset + bytes, bytes: block.bytes - bytes, users: block.users.clone() };
            self.free.insert(rest.offset, rest);
        }
        self.end = self.end.max(block.offset + bytes);
        Block { bytes, ..block }
    }

    fn give_back(&mut self, mut block: Block) {
        if let Some(next) = self.free.remove(&block.end()) {
            block = block.joined(next);
        }
        let before = self.free.range(..block.offset).next_back().map(|(_, before)| before);
        if let Some(before) = before.filter(|before| before.end() == block.offset) {
            block = before.clone().joined(block);
        }
        self.free.insert(block.offset, block);
    }
}

/// Places every value that has no location yet, and gives the steps their waits.
pub(super) fn lay_out(plan: &mut Plan, owners: &[ValueId], mut order: Order) {
    let touched = |plan: &Plan, index: usize| -> Vec<ValueId> {
        let node = &plan.steps[index].node;
        node.operands().chain(node.outputs.iter().copied()).map(|value| owners[value]).collect()
    };
    let mut last_use = vec![0; plan.values.len()];
    for index in 0..plan.steps.len() {
        touched(plan, index).into_iter().for_each(|owner| last_use[owner] = index);
    }

    let mut allocator = Allocator::default();
    let mut live: Vec<Option<Block>> = vec![None; plan.values.len()];
    let mut never_reused = Vec::new();
    let mut quarantine: Vec<(usize, Block)> = Vec::new();
    for index in 0..plan.steps.len() {
        order.schedule(&mut plan.steps, index);
        let is_safe = |(freed, block): &mut (usize, Block)| {
            *freed + QUARANTINE_STEPS < index
                || block.users.iter().flatten().all(|&user| order.precedes(&plan.steps, user, index))
        };
        quarantine.extract_if(.., is_safe).for_each(|(_, block)| allocator.give_back(block));

        for value in plan.steps[index].node.outputs.clone() {
            if plan.values[value].location != Location::Nowhere {
                continue;
            }
            let bytes = plan.tensor(value).bytes().next_multiple_of(ALIGNMENT);
            if order.lanes() > 1 && bytes <= NEVER_REUSED_BYTES {
                never_reused.push((value, bytes));
                continue;
            }
            let block = allocator.take(bytes, order.lanes());
            block.users.iter().flatten().for_each(|&user| order.wait(&mut plan.steps, index, user));
            plan.values[value].location = Location::Arena(block.offset);
            live[value] = Some(Block { users: vec![None; order.lanes()], ..block });
        }
        for owner in touched(plan, index) {
            if let Some(block) = &mut live[owner] {
                block.users[plan.steps[index].lane] = Some(index);
            }
            quarantine.extend(live[owner].take_if(|_| last_use[owner] == index).map(|block| (index, block)));
        }
    }
    // Among the others they would keep free blocks from joining.
    plan.arena_bytes = allocator.end;
    for (value, bytes) in never_reused {
        plan.values[value].location = Location::Arena(plan.arena_bytes);
        plan.arena_bytes += bytes;
    }
    for (value, &owner) in owners.iter().enumerate() {
        plan.values[value].location = plan.values[owner].location;
    }
}
