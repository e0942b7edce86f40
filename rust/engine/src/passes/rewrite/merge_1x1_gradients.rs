//! Merges the gradients of 1x1 convolutions that read one image, as an inception module's do.
//!
//! Alone, each reads that image for its filter's gradient, and reads and writes the sum of the image's gradients.
//! With their outputs' gradients joined, which are narrower, that happens once.

use std::collections::HashMap;

use itertools::Itertools;

use crate::ir::{Axis, Binary, Convolution, Graph, Node, Op, Tensor, Term, ValueId};
use crate::plan::Target;

/// Longer sums are left alone, which keeps planning linear.
const MAX_TERMS: usize = 8;

pub fn run(graph: &mut Graph, _: &Target) {
    let (readers, kept, producers) = (graph.readers(), graph.kept(), graph.producers());
    let is_private = |value: ValueId| readers[value].len() == 1 && !kept[value];
    let mut nodes: Vec<Vec<Node>> = graph.nodes.drain(..).map(|node| vec![node]).collect();
    // The terms of each sum that only goes into a longer one.
    let mut partial_sums: HashMap<ValueId, Vec<ValueId>> = HashMap::new();
    for index in 0..nodes.len() {
        let Some(sum) = nodes[index].first().filter(|node| is_sum(node, &graph.values)).cloned() else { continue };
        let terms_of = |value: &ValueId| partial_sums.remove(value).unwrap_or_else(|| vec![*value]);
        let terms: Vec<ValueId> = sum.inputs.iter().flat_map(terms_of).collect();
        let total = sum.outputs[0];
        let goes_on = |&next: &usize| matches!(&nodes[next][..], [next] if is_sum(next, &graph.values) && next.stage == sum.stage);
        if is_private(total) && terms.len() < MAX_TERMS && readers[total].iter().all(goes_on) {
            partial_sums.insert(total, terms);
            continue;
        }
        let sibling = |&term: &ValueId| {
            let [node] = &nodes[producers[term].filter(|_| is_private(term))?][..] else { return None };
            let geometry = pointwise_input_gradient(node).filter(|_| node.stage == sum.stage)?;
            let is_twin = |&at: &usize| {
                matches!(&nodes[at][..], [twin] if twin.op == Op::ConvolveFilterGradient(geometry.clone())
                    && (twin.inputs[1], twin.stage) == (node.inputs[0], sum.stage))
            };
            let twin = readers[node.inputs[0]].iter().copied().find(is_twin)?;
            Some(Sibling {
                term,
                geometry: geometry.clone(),
                output_gradient: node.inputs[0],
                filter: node.inputs[1],
                image: nodes[twin][0].inputs[0],
                twin,
            })
        };
        let mut siblings: Vec<Sibling> = terms.iter().filter_map(sibling).collect();
        let image = siblings.first().map(|sibling| sibling.image);
        siblings.retain(|sibling| Some(sibling.image) == image);
        if is_worth_merging(&siblings) {
            let others =
                terms.iter().copied().filter(|&term| siblings.iter().all(|sibling| sibling.term != term)).collect();
            let twins: Vec<Node> =
                siblings.iter().flat_map(|sibling| std::mem::take(&mut nodes[sibling.twin])).collect();
            nodes[index] = merged(graph, &sum, &siblings, &twins, others);
        }
    }
    graph.nodes = topologically_sorted(nodes.into_iter().flatten().collect(), graph.values.len());
}

struct Sibling {
    /// Its share of the image's gradient.
    term: ValueId,
    geometry: Convolution,
    output_gradient: ValueId,
    filter: ValueId,
    image: ValueId,
    /// The node of its filter's gradient.
    twin: usize,
}

fn is_sum(node: &Node, values: &[Tensor]) -> bool {
    matches!(node.single_term(), Some(Term::Binary(Binary::Add, ..)))
        && node.inputs.iter().all(|&input| values[input] == values[node.outputs[0]])
}

fn pointwise_input_gradient(node: &Node) -> Option<&Convolution> {
    let Op::ConvolveInputGradient(geometry) = &node.op else { return None };
    (geometry.groups == 1 && geometry.axes.iter().all(Axis::is_pointwise) && node.epilogue.is_empty())
        .then_some(geometry)
}

/// Joining costs two passes over the outputs' gradients, and spares three over the image for each sibling but one.
fn is_worth_merging(siblings: &[Sibling]) -> bool {
    let [first, rest @ ..] = siblings else { return false };
    let filters: usize = siblings.iter().map(|sibling| sibling.geometry.filters).sum();
    let joint = Convolution { filters, ..first.geometry.clone() };
    let fits = [joint.output_shape(), joint.filter_shape()].iter().all(|shape| crate::shape::check(shape).is_ok());
    siblings.iter().map(|sibling| sibling.twin).all_unique() && fits && filters < rest.len() * first.geometry.channels
}

/// The nodes that give a sum and the twins' results. The sum's old terms and partial sums are dead then.
fn merged(graph: &mut Graph, sum: &Node, siblings: &[Sibling], twins: &[Node], others: Vec<ValueId>) -> Vec<Node> {
    let filters = siblings.iter().map(|sibling| sibling.geometry.filters).sum();
    let joint = Convolution { filters, ..siblings[0].geometry.clone() };
    let mut nodes = Vec::new();
    let mut add = |op: Op, inputs: Vec<ValueId>, shape| {
        let value = graph.add_value(Tensor::row_major(shape));
        nodes.push(sum.sibling(op, inputs, value));
        value
    };
    let gradients = siblings.iter().map(|sibling| sibling.output_gradient).collect();
    let filters = siblings.iter().map(|sibling| sibling.filter).collect();
    let gradient = add(Op::Concat { axis: 1 }, gradients, joint.output_shape());
    let filter = add(Op::Concat { axis: 0 }, filters, joint.filter_shape());
    let of_filter =
        add(Op::ConvolveFilterGradient(joint.clone()), vec![siblings[0].image, gradient], joint.filter_shape());
    let of_image = add(Op::ConvolveInputGradient(joint.clone()), vec![gradient, filter], joint.input_shape());
    let plus = |total, term| add(Op::binary(Binary::Add), vec![total, term], joint.input_shape());
    others.into_iter().fold(of_image, plus);
    nodes.last_mut().into_iter().for_each(|last| last.outputs[0] = sum.outputs[0]);

    let mut start = 0;
    for (sibling, twin) in siblings.iter().zip(twins) {
        let mut offsets = vec![0; joint.axes.len() + 2];
        offsets[0] = start;
        start += sibling.geometry.filters as isize;
        nodes.push(twin.sibling(Op::Copy { offsets }, vec![of_filter], twin.outputs[0]));
    }
    nodes
}

/// The nodes in their order, but for those that must wait for a later one.
fn topologically_sorted(nodes: Vec<Node>, values: usize) -> Vec<Node> {
    let mut is_pending = vec![false; values];
    nodes.iter().flat_map(|node| &node.outputs).for_each(|&value| is_pending[value] = true);
    let mut ordered = Vec::with_capacity(nodes.len());
    let mut waiting: HashMap<ValueId, Vec<Node>> = HashMap::new();
    let mut due: Vec<Node> = nodes.into_iter().rev().collect();
    while let Some(node) = due.pop() {
        let missing = node.operands().find(|&value| is_pending[value]);
        if let Some(missing) = missing {
            waiting.entry(missing).or_default().push(node);
            continue;
        }
        for &value in &node.outputs {
            is_pending[value] = false;
            due.extend(waiting.remove(&value).into_iter().flatten().rev());
        }
        ordered.push(node);
    }
    ordered
}
