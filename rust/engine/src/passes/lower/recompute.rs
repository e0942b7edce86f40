//! Drops a very large result of a map while the pass needs most memory, and computes it again for its later readers.
//!
//! In training that is the image after BatchNorm and ReLU, which only wgrad reads. The image before them is kept anyway.

use itertools::Itertools;

use crate::ir::{Graph, Node, Op, ValueId};
use crate::passes::liveness::{LiveRange, live_bytes};
use crate::plan::Target;

/// To be worth another trip through memory, a value must lower the peak by one part in so many.
const PARTS: usize = 12;

/// Keeps planning linear.
const MAX_VALUES: usize = 4;

pub fn run(graph: &mut Graph, target: &Target) {
    let Some(least_bytes) = target.recompute_bytes else { return };
    for _ in 0..MAX_VALUES {
        let Some(Choice { map, readers, .. }) = choose(graph, least_bytes) else { return };
        let (value, stage) = (map.outputs[0], graph.nodes[readers[0]].stage);
        let again = graph.add_value(graph.values[value].clone());
        readers.iter().for_each(|&at| graph.nodes[at].replace_operand(value, again));
        graph.nodes.insert(readers[0], Node { outputs: vec![again], stage, ..map });
    }
}

struct Choice {
    map: Node,
    /// Those of its result after the peak, in order.
    readers: Vec<usize>,
    saved_bytes: usize,
}

/// The map that lowers the peak most, if any does by enough.
fn choose(graph: &Graph, least_bytes: usize) -> Option<Choice> {
    let is_large_map = |part: &&Node| match (&part.op, &part.outputs[..]) {
        (Op::Map(formula), &[value]) => formula.is_cheap() && graph.values[value].bytes() >= least_bytes,
        _ => false,
    };
    let mut maps = graph.nodes.iter().flat_map(Node::all_parts).filter(is_large_map).peekable();
    maps.peek()?;

    let (owners, readers) = (graph.owners(), graph.readers());
    let ranges = live_ranges(graph, &owners);
    let live = live_bytes(graph.nodes.len(), ranges.iter().flatten().copied());
    let (peak_step, &peak) = live.iter().enumerate().max_by_key(|&(_, bytes)| bytes)?;

    let choice = |map: &Node| {
        let value = map.outputs[0];
        let LiveRange { bytes, first, .. } =
            ranges[value].filter(|range| range.first <= peak_step && range.bytes * PARTS >= peak)?;
        let (early, late) = readers[value].split_at(readers[value].partition_point(|&at| at <= peak_step));
        // A prologue's first reader is its own step.
        let own_step = (graph.nodes[first] != *map).then_some(first);
        let (dropped, &needed) = (early.last().copied().or(own_step)?, late.first()?);
        // Holding another image for longer would undo the gain. A hidden result has no readers, and no memory.
        let is_at_hand = |input: ValueId| match ranges[owners[input]] {
            Some(held) => held.last >= needed || held.bytes * PARTS < bytes,
            None => !readers[input].is_empty(),
        };
        let without = |(at, &live)| if dropped < at && at < needed { live - bytes } else { live };
        let saved_bytes = peak - live.iter().enumerate().map(without).max()?;
        let pays = saved_bytes * PARTS >= peak
            && map.operands().all(is_at_hand)
            && owners.iter().filter(|&&owner| owner == value).count() == 1
            && late.iter().all(|&at| graph.nodes[at].stage == graph.nodes[needed].stage);
        pays.then(|| Choice { map: map.clone(), readers: late.to_vec(), saved_bytes })
    };
    maps.filter_map(choice).max_by_key(|choice| choice.saved_bytes)
}

/// For each value that will have a place of its own in the arena.
fn live_ranges(graph: &Graph, owners: &[ValueId]) -> Vec<Option<LiveRange>> {
    let mut ranges: Vec<Option<LiveRange>> = vec![None; owners.len()];
    for (index, node) in graph.nodes.iter().enumerate() {
        for owner in node.values().map(|value| owners[value]) {
            let bytes = graph.values[owner].bytes();
            ranges[owner].get_or_insert(LiveRange { bytes, first: index, last: index }).last = index;
        }
    }
    let in_slots =
        graph.sources.iter().map(|source| source.value).chain(graph.outputs.iter().map(|output| output.value));
    // A stable value is kept from pass to pass, and so would its copy be.
    let stable = graph.stable_values(|_| true).into_iter().positions(|is_stable| is_stable);
    in_slots.chain(stable).for_each(|value| ranges[owners[value]] = None);
    ranges
}
