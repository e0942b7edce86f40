//! Merges chains of elementwise nodes, so that what passes between them never reaches memory.

use std::ops::Range;

use crate::ir::{Formula, Graph, Node, Op, Tensor, Term, ValueId};

/// Bounds on one formula. They keep kernels within their registers and planning linear.
const MAX_TERMS: usize = 64;
const MAX_INPUTS: usize = 12;
const MAX_OUTPUTS: usize = 4;

pub(super) fn merge_formulas(graph: &mut Graph) {
    let mut merger = Merger {
        producers: graph.producers(),
        readers: graph.readers(),
        kept: graph.kept(),
        nodes: graph.nodes.drain(..).map(Some).collect(),
        values: &graph.values,
    };
    for index in 0..merger.nodes.len() {
        while merger.absorb_one(index) {}
    }
    graph.nodes = merger.nodes.into_iter().flatten().collect();
}

struct Merger<'a> {
    values: &'a [Tensor],
    nodes: Vec<Option<Node>>,
    producers: Vec<Option<usize>>,
    readers: Vec<Vec<usize>>,
    kept: Vec<bool>,
}

impl Merger<'_> {
    /// Merges the producer of one input into the node, if any can be.
    fn absorb_one(&mut self, index: usize) -> bool {
        let Some(consumer) = self.nodes[index].clone().filter(|node| formula_of(node).is_some()) else { return false };
        for at in consumer.inputs.iter().filter_map(|&value| self.producers[value]).collect::<Vec<_>>() {
            let Some(producer) = self.nodes[at].clone().filter(|node| matches!(node.op, Op::Map(_))) else { continue };
            // Constants and coordinates are copied into each reader; anything else moves.
            let moves = !producer.inputs.is_empty();
            let exported = if moves { self.exports(&producer, &consumer, at..index) } else { Some(Vec::new()) };
            let Some(merged) = exported.and_then(|exported| merge(&producer, &consumer, &exported)) else { continue };
            if moves {
                self.nodes[at] = None;
                for &value in producer.inputs.iter().chain(&producer.outputs) {
                    self.readers[value].iter_mut().filter(|reader| **reader == at).for_each(|reader| *reader = index);
                }
                merged.outputs.iter().for_each(|&value| self.producers[value] = Some(index));
            }
            self.nodes[index] = Some(merged);
            return true;
        }
        false
    }

    /// The producer's outputs that others still need, or `None` if it cannot move that way to the consumer.
    fn exports(&self, producer: &Node, consumer: &Node, way: Range<usize>) -> Option<Vec<ValueId>> {
        let read_earlier = |value: &ValueId| self.readers[*value].iter().any(|&at| way.start < at && at < way.end);
        if producer.stage != consumer.stage || producer.outputs.iter().any(read_earlier) {
            return None;
        }
        let needed_later = |value: &ValueId| self.kept[*value] || self.readers[*value].iter().any(|&at| at > way.end);
        let exported: Vec<ValueId> = producer.outputs.iter().copied().filter(needed_later).collect();
        let (domain, can_export) = match &consumer.op {
            Op::Reduce { domain, .. } => (domain, false),
            _ => (&self.values[consumer.outputs[0]].shape, true),
        };
        let same_domain = self.values[producer.outputs[0]].shape == *domain;
        let allowed = match exported.is_empty() {
            true => same_domain || formula_of(producer)?.is_cheap(),
            false => same_domain && can_export,
        };
        allowed.then_some(exported)
    }
}

fn formula_of(node: &Node) -> Option<&Formula> {
    match &node.op {
        Op::Map(formula) | Op::Reduce { formula, .. } => Some(formula),
        _ => None,
    }
}

/// The consumer with the producer's terms before its own, or `None` if that is too large.
fn merge(producer: &Node, consumer: &Node, exported: &[ValueId]) -> Option<Node> {
    let mut merged = Merged::default();
    let produced = merged.append(formula_of(producer)?, &producer.inputs);
    merged.known.extend(producer.outputs.iter().copied().zip(produced));
    let mut results = merged.append(formula_of(consumer)?, &consumer.inputs);
    results.extend(exported.iter().map(|&value| merged.term_of(value)));
    if merged.terms.len() > MAX_TERMS || merged.inputs.len() > MAX_INPUTS || results.len() > MAX_OUTPUTS {
        return None;
    }
    let mut node = Node { inputs: merged.inputs, ..consumer.clone() };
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

    fn push(&mut self, term: Term) -> usize {
        self.terms.push(term);
        self.terms.len() - 1
    }
}
