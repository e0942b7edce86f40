//! What a pass must keep so that its dropped blobs can still be recomputed after the weights have been updated.
//!
//! A parameter's checkpoint is its old values, or the results of the steps that read it if those are far smaller.

use std::collections::{HashMap, HashSet};

use super::lowered::Lowered;
use super::table::{Hidden, Table};
use crate::ir::{Graph, Node, Op, Output, Slot, Source, Stage, Term, ValueId};
use crate::passes::remove_dead_code;

/// Storing a step's result can undo its fusion. That pays only for large weights that are much larger than it.
const MIN_WEIGHT_COUNT: usize = 1 << 20;
const MIN_SIZE_RATIO: usize = 4;

/// Makes `dropped`, a part of the lowered graph, read checkpoints instead of the `updated` slots. Returns the
/// checkpoints, which are new outputs of the lowered graph.
pub(super) fn add(lowered: &mut Lowered, dropped: &mut Graph, updated: &HashSet<Slot>, table: &mut Table) -> Vec<Slot> {
    let mut slots = Vec::new();
    let mut keep = |lowered: &mut Lowered, value: ValueId| {
        let id = table.hidden(Hidden::Checkpoint(slots.len()));
        lowered.graph.outputs.push(Output { slot: Slot::Data(id), value, stage: Stage::Main });
        lowered.new_shapes.push((id, lowered.graph.values[value].shape.clone()));
        slots.push(Slot::Data(id));
        Slot::Data(id)
    };

    let results = small_results(dropped, updated);
    dropped.nodes.retain(|node| !node.outputs.iter().any(|value| results.contains(value)));
    // `Slot::Loss` is a placeholder: the sources that survive dead-code removal get their slots below.
    dropped.sources.extend(results.iter().map(|&value| Source { slot: Slot::Loss, value, stable: false }));
    remove_dead_code(dropped);

    let producers = lowered.graph.producers();
    let writers: HashMap<Slot, usize> =
        lowered.graph.outputs.iter().filter_map(|output| Some((output.slot, producers[output.value]?))).collect();
    let mut copies = Vec::new();
    for source in &mut dropped.sources {
        if results.contains(&source.value) {
            source.slot = keep(lowered, source.value);
        } else if updated.contains(&source.slot) {
            let graph = &mut lowered.graph;
            let copy = graph.add_value(graph.values[source.value].clone());
            if !writers.get(&source.slot).is_some_and(|&at| pass_through(&mut graph.nodes[at], source.value, copy)) {
                copies.push(Node::copy(source.value, copy, Stage::Main));
            }
            source.slot = keep(lowered, copy);
        }
    }
    lowered.graph.nodes.splice(..0, copies);
    lowered.new_shapes.sort_by_key(|(id, _)| *id);
    slots
}

/// The results of the nodes that read those parameters which are too large to copy.
fn small_results(graph: &Graph, updated: &HashSet<Slot>) -> Vec<ValueId> {
    let owners = graph.owners();
    let is_large = |source: &&Source| graph.values[source.value].count() >= MIN_WEIGHT_COUNT;
    let large = graph.sources.iter().filter(|source| updated.contains(&source.slot)).filter(is_large);
    let mut results = Vec::new();
    for weights in large.map(|source| source.value) {
        let reads = |node: &&Node| node.op != Op::Reshape && node.operands().any(|value| owners[value] == weights);
        let own: Vec<ValueId> = graph.nodes.iter().filter(reads).flat_map(|node| node.outputs.clone()).collect();
        let count: usize = own.iter().map(|&value| graph.values[value].count()).sum();
        if MIN_SIZE_RATIO * count <= graph.values[weights].count() {
            results.extend(own);
        }
    }
    results.sort_unstable();
    results.dedup();
    results
}

/// Lets the formula that updates the weights also write their old values, which spares reading them twice.
fn pass_through(update: &mut Node, weights: ValueId, copy: ValueId) -> bool {
    let Op::Map(formula) = &mut update.op else { return false };
    let is_weights = |term: &Term| matches!(*term, Term::Input(input) if update.inputs[input] == weights);
    let Some(term) = formula.terms.iter().position(is_weights) else { return false };
    formula.results.push(term);
    update.outputs.push(copy);
    true
}
