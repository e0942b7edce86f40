//! Merges formulas, so that what passes between them never reaches memory, and so that one read serves several.

use std::collections::HashMap;
use std::ops::Range;

use crate::ir::{Formula, Graph, Node, Op, Tensor, Term, ValueId};
use crate::plan::{Limits, Target};
use crate::shape;

/// The longest formula. It keeps kernels within their registers and planning linear.
const MAX_TERMS: usize = 64;

/// A formula is evaluated again by each of its readers if it is this short and reads so few full-size values.
const MAX_REPEATED_TERMS: usize = 24;
const MAX_REPEATED_READS: usize = 2;

/// Only so many readers of a value are looked at, which keeps planning linear.
const MAX_READERS: usize = 32;

pub fn run(graph: &mut Graph, target: &Target) {
    let mut merger = Merger {
        producers: graph.producers(),
        readers: graph.readers(),
        kept: graph.kept(),
        nodes: graph.nodes.drain(..).map(Some).collect(),
        values: &graph.values,
        rematerializes: target.rewrites.rematerialize,
        limits: target.limits,
    };
    for index in 0..merger.nodes.len() {
        while merger.absorb_one(index) {}
        if target.takes_joint_reductions
            && let Some(joint) = merger.join_reduction(index)
        {
            while merger.absorb_one(joint) {}
        }
    }
    graph.nodes = merger.nodes.into_iter().flatten().collect();
}

/// Joins the maps that work on the sums or moments of one node, such as BatchNorm's updates: each is nothing but a launch.
pub fn join_statistics(graph: &mut Graph, target: &Target) {
    // A parameter under another shape is there from the start.
    let made = graph.producers();
    graph.nodes.sort_by_key(|node| node.op != Op::Reshape || made[node.inputs[0]].is_some());
    let mut producers = graph.producers();
    let mut nodes: Vec<Option<Node>> = graph.nodes.drain(..).map(Some).collect();
    let mut latest_maps = HashMap::new();
    for index in 0..nodes.len() {
        let Some(later) = nodes[index].clone().filter(|node| matches!(node.op, Op::Map(_))) else { continue };
        let shape = &graph.values[later.outputs[0]].shape;
        let is_statistic =
            |value: &&ValueId| graph.values[**value].shape == *shape && *shape == shape::per_channel(shape);
        let folds =
            |&at: &usize| nodes[at].as_ref().is_some_and(|node| matches!(node.op, Op::Reduce { .. } | Op::Moments));
        let mut origins = later.inputs.iter().filter(is_statistic).filter_map(|&value| producers[value]);
        let Some(origin) = origins.find(folds) else { continue };
        let at = *latest_maps.entry((origin, later.stage)).or_insert(index);
        let ready = at < index && later.inputs.iter().all(|&value| producers[value] < Some(at));
        if let Some(joint) =
            nodes[at].as_ref().filter(|_| ready).and_then(|host| merge(&later, host, &later.outputs, target.limits))
        {
            later.outputs.iter().for_each(|&value| producers[value] = Some(at));
            (nodes[at], nodes[index]) = (Some(joint), None);
        } else {
            latest_maps.insert((origin, later.stage), index);
        }
    }
    graph.nodes = nodes.into_iter().flatten().collect();
}

struct Merger<'a> {
    values: &'a [Tensor],
    nodes: Vec<Option<Node>>,
    producers: Vec<Option<usize>>,
    /// May also list nodes that no longer read a value, which only makes merging more cautious.
    readers: Vec<Vec<usize>>,
    kept: Vec<bool>,
    rematerializes: bool,
    limits: Limits,
}

impl Merger<'_> {
    fn domain<'n>(&'n self, node: &'n Node) -> &'n [usize] {
        match &node.op {
            Op::Reduce { domain, .. } => domain,
            _ => &self.values[node.outputs[0]].shape,
        }
    }

    /// The inputs that are as large as the work of `reader`.
    fn full_inputs(&self, node: &Node, reader: &Node) -> Vec<ValueId> {
        let count = shape::count(self.domain(reader));
        node.inputs.iter().copied().filter(|&value| self.values[value].count() == count).collect()
    }

    fn put(&mut self, index: usize, node: Node) {
        for &value in &node.inputs {
            if !self.readers[value].iter().rev().take(MAX_READERS).any(|&reader| reader == index) {
                self.readers[value].push(index);
            }
        }
        node.outputs.iter().for_each(|&value| self.producers[value] = Some(index));
        self.nodes[index] = Some(node);
    }

    /// The nodes that read a value.
    fn live_readers(&self, value: ValueId) -> impl Iterator<Item = (usize, &Node)> {
        let readers = self.readers[value].iter().filter_map(|&at| Some((at, self.nodes[at].as_ref()?)));
        readers.filter(move |(_, node)| node.operands().any(|operand| operand == value))
    }

    /// Merges the producer of one input into the node, if any can be.
    fn absorb_one(&mut self, index: usize) -> bool {
        let Some(consumer) = self.nodes[index].clone().filter(|node| formula_of(node).is_some()) else { return false };
        for at in consumer.inputs.iter().filter_map(|&value| self.producers[value]).collect::<Vec<_>>() {
            let Some(producer) = self.nodes[at].clone().filter(|node| matches!(node.op, Op::Map(_))) else { continue };
            let exports = self.exports(&producer, &consumer, at..index);
            // Moving is best if nobody else needs the value; repeating is next, since the value may then be stored
            // nowhere. A constant or a coordinate is always repeated.
            let repeats = producer.inputs.is_empty()
                || (!exports.as_ref().is_some_and(Vec::is_empty) && self.is_worth_repeating(&producer, &consumer));
            let exported = if repeats { Some(Vec::new()) } else { exports };
            let Some(merged) = exported.and_then(|exported| merge(&producer, &consumer, &exported, self.limits)) else {
                continue;
            };
            if !repeats {
                self.nodes[at] = None;
            }
            self.put(index, merged);
            return true;
        }
        false
    }

    /// The producer's outputs that others still need, or `None` if it cannot move across `span` to the consumer.
    fn exports(&self, producer: &Node, consumer: &Node, span: Range<usize>) -> Option<Vec<ValueId>> {
        let read_earlier = |&value: &ValueId| self.live_readers(value).any(|(at, _)| at < span.end);
        if producer.stage != consumer.stage || producer.outputs.iter().any(read_earlier) {
            return None;
        }
        let needed_later = |&value: &ValueId| self.kept[value] || self.live_readers(value).any(|(at, _)| at > span.end);
        let exported: Vec<ValueId> = producer.outputs.iter().copied().filter(needed_later).collect();
        let same_domain = self.domain(producer) == self.domain(consumer);
        let allowed = match exported.is_empty() {
            true => same_domain || formula_of(producer)?.is_cheap(),
            false => same_domain && matches!(consumer.op, Op::Map(_)),
        };
        allowed.then_some(exported)
    }

    /// Whether the consumer moves fewer bytes by evaluating the producer's formula itself.
    fn is_worth_repeating(&self, producer: &Node, consumer: &Node) -> bool {
        let is_short = |formula: &Formula| formula.is_cheap() && formula.terms.len() <= MAX_REPEATED_TERMS;
        let (&[value], true) =
            (&producer.outputs[..], self.rematerializes && formula_of(producer).is_some_and(is_short))
        else {
            return false;
        };
        let reads = self.full_inputs(producer, consumer);
        let is_formula_input = |(_, reader): (usize, &Node)| formula_of(reader).is_some() && reader.epilogue.is_empty();
        let never_stored = !self.kept[value]
            && self.readers[value].len() <= MAX_READERS
            && self.live_readers(value).all(is_formula_input);
        let already_read = !reads.is_empty() && reads.iter().all(|value| consumer.inputs.contains(value));
        already_read || (never_stored && reads.len() <= MAX_REPEATED_READS)
    }

    /// Joins a reduction with an earlier one over some of the same values. Returns where the joint node is.
    fn join_reduction(&mut self, index: usize) -> Option<usize> {
        let later = self.nodes[index].as_ref()?;
        let signature = |node: &Node| match &node.op {
            Op::Reduce { reduction, domain, .. } if node.epilogue.is_empty() => {
                Some((*reduction, domain.clone(), self.values[node.outputs[0]].shape.clone(), node.stage))
            }
            _ => None,
        };
        let wanted = signature(later)?;
        let shared =
            self.full_inputs(later, later).into_iter().filter(|&value| self.readers[value].len() <= MAX_READERS);
        let (at, joint) = shared.flat_map(|value| self.live_readers(value)).find_map(|(at, earlier)| {
            let ready = later.inputs.iter().all(|&value| self.producers[value].is_none_or(|producer| producer < at));
            let suits = at < index && ready && signature(earlier).as_ref() == Some(&wanted);
            Some((at, suits.then(|| merge(later, earlier, &later.outputs, self.limits))??))
        })?;
        self.nodes[index] = None;
        self.put(at, joint);
        Some(at)
    }
}

fn formula_of(node: &Node) -> Option<&Formula> {
    match &node.op {
        Op::Map(formula) | Op::Reduce { formula, .. } => Some(formula),
        _ => None,
    }
}

/// The host with the guest's terms before its own, and these of the guest's outputs after its own. `None` if that is
/// too large.
fn merge(guest: &Node, host: &Node, exported: &[ValueId], limits: Limits) -> Option<Node> {
    let mut merged = Merged::default();
    let produced = merged.append(formula_of(guest)?, &guest.inputs);
    merged.known.extend(guest.outputs.iter().copied().zip(produced));
    let mut results = merged.append(formula_of(host)?, &host.inputs);
    results.extend(exported.iter().map(|&value| merged.term_of(value)));
    if merged.terms.len() > MAX_TERMS
        || merged.inputs.len() > limits.formula_inputs
        || results.len() > limits.formula_outputs
    {
        return None;
    }
    let mut node = Node { inputs: merged.inputs, ..host.clone() };
    node.outputs.extend(exported);
    if let Op::Map(formula) | Op::Reduce { formula, .. } = &mut node.op {
        *formula = Formula { terms: merged.terms, results };
    }
    Some(node)
}

#[derive(Default)]
struct Merged {
    terms: Vec<Term>,
    inputs: Vec<ValueId>,
    /// The term that holds each value met so far.
    known: Vec<(ValueId, usize)>,
}

impl Merged {
    /// Adds a formula's terms, and returns where its results are.
    fn append(&mut self, formula: &Formula, inputs: &[ValueId]) -> Vec<usize> {
        let mut places: Vec<usize> = Vec::with_capacity(formula.terms.len());
        for &term in &formula.terms {
            let place = match term {
                Term::Input(input) => self.term_of(inputs[input]),
                _ => self.push(term.renumbered(|operand| places[operand])),
            };
            places.push(place);
        }
        formula.results.iter().map(|&result| places[result]).collect()
    }

    fn term_of(&mut self, value: ValueId) -> usize {
        if let Some(&(_, term)) = self.known.iter().find(|(known, _)| *known == value) {
            return term;
        }
        let term = self.push(Term::Input(self.inputs.len()));
        self.inputs.push(value);
        self.known.push((value, term));
        term
    }

    /// Adds a term unless it is there already.
    fn push(&mut self, term: Term) -> usize {
        let is_same = |known: &Term| match (*known, term) {
            (Term::Constant(a), Term::Constant(b)) => a.to_bits() == b.to_bits(),
            (known, term) => known == term,
        };
        self.terms.iter().position(is_same).unwrap_or_else(|| {
            self.terms.push(term);
            self.terms.len() - 1
        })
    }
}
