//! Binds sources and outputs to their slots, writing in place wherever that is safe, and finds the set-up stage.

use std::collections::{HashMap, HashSet};

use crate::ir::{Graph, Home, Node, Op, Output, Slot, Source, Stage, ValueId};
use crate::plan::{Location, PlanData, SlotUse, Step, Value};

/// The plan's steps and slots, and the owner of each value's memory. Only values in slots are placed yet.
pub fn bind(mut graph: Graph) -> (PlanData, Vec<ValueId>) {
    rescue_overwritten_sources(&mut graph);
    let mut homes: HashMap<ValueId, Slot> = graph.sources.iter().map(|source| (source.value, source.slot)).collect();
    bind_outputs(&mut graph, &mut homes);
    let places = graph.homes();
    let owners = Vec::from_iter(places.iter().map(|place| place.owner));
    let stable = hoist_setup(&mut graph, &homes);
    graph.nodes.retain(|node| !node.op.is_alias());

    let unplaced = |(tensor, Home { owner, first_channel })| Value {
        tensor,
        location: Location::Nowhere,
        stable: stable[owner],
        first_channel,
    };
    let values = graph.values.into_iter().zip(places).map(unplaced).collect();
    let steps = graph.nodes.into_iter().map(|node| Step { node, stream: 0, waits: Vec::new() }).collect();
    let mut plan = PlanData { values, steps, ..PlanData::default() };
    locate(&mut plan, &homes, &owners);
    (plan, owners)
}

/// Copies each source that the main stage replaces, but whose old value the deferred stage reads, into the arena.
fn rescue_overwritten_sources(graph: &mut Graph) {
    let owners = graph.owners();
    let is_main = |output: &&Output| output.stage == Stage::Main;
    let replaced: HashSet<Slot> = graph.outputs.iter().filter(is_main).map(|output| output.slot).collect();
    let read_later = graph.nodes.iter().filter(|node| node.stage == Stage::Deferred).flat_map(Node::operands);
    let stored_later = graph.outputs.iter().filter(|output| !is_main(output)).map(|output| output.value);
    let needed_later: HashSet<ValueId> = read_later.chain(stored_later).map(|value| owners[value]).collect();
    let mut copies = Vec::new();
    for index in 0..graph.sources.len() {
        let Source { slot, value, .. } = graph.sources[index];
        if replaced.contains(&slot) && needed_later.contains(&value) {
            graph.sources[index].value = graph.add_value(graph.values[value].clone());
            copies.push(Node::copy(graph.sources[index].value, value, Stage::Main));
        }
    }
    graph.nodes.splice(..0, copies);
}

/// Lets each output's producer write straight into the slot, or else adds a copy at the end of the stage.
fn bind_outputs(graph: &mut Graph, homes: &mut HashMap<ValueId, Slot>) {
    let (places, producers) = (graph.homes(), graph.producers());
    let owners = Vec::from_iter(places.iter().map(|place| place.owner));
    let old_values: HashMap<Slot, ValueId> = graph.sources.iter().map(|source| (source.slot, source.value)).collect();
    let mut last_reader = vec![None; graph.values.len()];
    for (index, node) in graph.nodes.iter().enumerate().filter(|(_, node)| !node.op.is_alias()) {
        node.operands().for_each(|value| last_reader[owners[value]] = Some(index));
    }
    // An old value that is itself an output is read by a copy at the very end.
    graph.outputs.iter().for_each(|output| last_reader[owners[output.value]] = Some(usize::MAX));

    let (mut copies, mut in_place_maps) = (Vec::new(), Vec::new());
    for Output { slot, value, stage } in graph.outputs.clone() {
        let owner = owners[value];
        let old = old_values.get(&slot).copied();
        if old == Some(owner) {
            continue;
        }
        let direct = producers[owner].filter(|&at| {
            let node = &graph.nodes[at];
            let old_is_dead = |old| match last_reader[old] {
                Some(reader) if reader == at => reads_in_step(graph, node, owner, |value| owners[value] == old),
                reader => reader < Some(at),
            };
            node.stage == stage && old.is_none_or(old_is_dead)
        });
        if let (Some(at), Slot::Diff(_), None) = (direct, slot, old)
            && matches!(graph.nodes[at].op, Op::Map(_))
        {
            in_place_maps.push((at, owner, slot));
        }
        let tensor = graph.values[owner].clone();
        match direct {
            // The loss lives in the backend's own memory, which no later stage may read.
            Some(_) if !homes.contains_key(&owner) && slot != Slot::Loss => {
                homes.insert(owner, slot);
            }
            Some(at) if matches!(graph.nodes[at].op, Op::Map(_)) => {
                let twin = graph.add_value(tensor);
                repeat_result(&mut graph.nodes[at], owner, twin);
                homes.insert(twin, slot);
            }
            _ => copies.push((slot, owner, stage)),
        }
    }
    let mut has_views = vec![false; graph.values.len()];
    places.iter().for_each(|home| has_views[home.owner] |= home.first_channel.is_some());
    // A gradient waits for its update in the diff that the update replaces, instead of in the arena.
    for (at, result, slot) in in_place_maps {
        let map = &graph.nodes[at];
        let can_wait_there = |&input: &ValueId| {
            !homes.contains_key(&input)
                && last_reader[input] == Some(at)
                && !has_views[input]
                && producers[input].is_some_and(|producer| graph.nodes[producer].stage == map.stage)
                && reads_in_step(graph, map, result, |value| owners[value] == input)
        };
        let input = map.inputs.iter().map(|&input| owners[input]).find(can_wait_there);
        homes.extend(input.map(|input| (input, slot)));
    }
    add_copies(graph, homes, copies);
}

/// Whether the node reads each element of some memory only as it writes the same element of `output`.
fn reads_in_step(graph: &Graph, node: &Node, output: ValueId, is_old: impl Fn(ValueId) -> bool) -> bool {
    match node.op {
        Op::Map(_) => node.inputs.iter().all(|&input| !is_old(input) || graph.values[input] == graph.values[output]),
        _ => node.all_parts().iter().filter(|part| part.operands().any(&is_old)).all(|part| {
            let only_adds = part.op.accumulates_in_place() && part.epilogue.only_adds();
            only_adds && part.outputs == [output] && !part.inputs.iter().any(|&input| is_old(input))
        }),
    }
}

fn repeat_result(map: &mut Node, output: ValueId, twin: ValueId) {
    if let (Op::Map(formula), Some(position)) = (&mut map.op, map.outputs.iter().position(|&value| value == output)) {
        formula.results.push(formula.results[position]);
        map.outputs.push(twin);
    }
}

fn add_copies(graph: &mut Graph, homes: &mut HashMap<ValueId, Slot>, mut copies: Vec<(Slot, ValueId, Stage)>) {
    let copy = |graph: &mut Graph, from: ValueId, stage| {
        // The owner's layout, not the output's: a reshape may have come between.
        let to = graph.add_value(graph.values[from].clone());
        graph.nodes.push(Node::copy(from, to, stage));
        to
    };
    // What one copy reads, another may overwrite: such values take a detour through the arena.
    let overwritten: HashSet<Slot> = copies.iter().map(|&(slot, ..)| slot).collect();
    for (_, from, stage) in &mut copies {
        if homes.get(from).is_some_and(|home| overwritten.contains(home)) {
            *from = copy(graph, *from, *stage);
        }
    }
    for (slot, from, stage) in copies {
        homes.insert(copy(graph, from, stage), slot);
    }
}

/// Moves the nodes that depend only on stable sources into the set-up stage. Returns which values are stable.
fn hoist_setup(graph: &mut Graph, homes: &HashMap<ValueId, Slot>) -> Vec<bool> {
    let stable = graph.stable_values(|node| !node.outputs.iter().any(|value| homes.contains_key(value)));
    let is_stable = |node: &&mut Node| node.outputs.first().is_some_and(|&value| stable[value]);
    graph.nodes.iter_mut().filter(is_stable).for_each(|node| node.stage = Stage::Setup);
    graph.nodes.sort_by_key(|node| node.stage);
    stable
}

fn locate(plan: &mut PlanData, homes: &HashMap<ValueId, Slot>, owners: &[ValueId]) {
    let mut indices = HashMap::new();
    let mut produced_in = vec![None; plan.values.len()];
    for Step { node, .. } in &plan.steps {
        let operands = node.operands().map(|value| (owners[value], false));
        for (owner, is_output) in operands.chain(node.outputs.iter().map(|&value| (value, true))) {
            let value = &mut plan.values[owner];
            match homes.get(&owner) {
                Some(Slot::Loss) => value.location = Location::Loss,
                Some(&slot) => {
                    let index = *indices.entry(slot).or_insert_with(|| {
                        plan.slots.push(SlotUse { slot, count: 0, read: [false; 3], written: None });
                        plan.slots.len() - 1
                    });
                    value.location = Location::Slot(index);
                    let used = &mut plan.slots[index];
                    used.count = used.count.max(value.tensor.count());
                    if is_output {
                        (used.written, produced_in[owner]) = (Some(node.stage), Some(node.stage));
                    } else if produced_in[owner] != Some(node.stage) {
                        used.read[node.stage as usize] = true;
                    }
                }
                None => {}
            }
        }
    }
}
