//! Moves work across Concat, to the side on which it is done once or in another step's epilogue.

use std::collections::HashMap;

use itertools::Itertools;

use crate::ir::{Binary, Formula, Graph, Node, Op, Reduction, Tensor, Term, ValueId};
use crate::plan::Target;
use crate::shape;

pub fn run(graph: &mut Graph, _: &Target) {
    if graph.nodes.iter().any(|node| node.op == Op::Concat { axis: 1 }) {
        share_moments(graph);
        join_gates(graph);
        join_sums(graph);
    }
}

/// The moments of joined channels are those of the parts, which nets such as DenseNet join again and again.
fn share_moments(graph: &mut Graph) {
    let mut joined: HashMap<ValueId, Vec<ValueId>> = HashMap::new();
    let mut known: HashMap<ValueId, Vec<ValueId>> = HashMap::new();
    for node in std::mem::take(&mut graph.nodes) {
        if node.op == (Op::Concat { axis: 1 }) {
            joined.insert(node.outputs[0], node.inputs.clone());
        }
        if node.op != Op::Moments {
            graph.nodes.push(node);
            continue;
        }
        let image = node.inputs[0];
        match joined.get(&image).filter(|parts| parts.iter().any(|part| known.contains_key(part))) {
            None => graph.nodes.push(node.clone()),
            Some(parts) => {
                for &part in parts {
                    known.entry(part).or_insert_with(|| {
                        let statistic = Tensor::row_major(shape::per_channel(&graph.values[part].shape));
                        let outputs = vec![graph.add_value(statistic.clone()), graph.add_value(statistic)];
                        graph.nodes.push(Node { inputs: vec![part], outputs: outputs.clone(), ..node.clone() });
                        outputs
                    });
                }
                for (which, &output) in node.outputs.iter().enumerate() {
                    let inputs = parts.iter().map(|part| known[part][which]).collect();
                    graph.nodes.push(node.sibling(Op::Concat { axis: 1 }, inputs, output));
                }
            }
        }
        known.insert(image, node.outputs);
    }
}

/// A node that reads a range of channels of a larger value.
struct SliceReader {
    at: usize,
    first: usize,
    count: usize,
}

/// The values whose channels are divided among nodes that `is_wanted` accepts, with those in the channels' order.
fn divided(graph: &Graph, is_wanted: impl Fn(&Node) -> bool) -> Vec<(ValueId, Vec<SliceReader>)> {
    let producers = graph.producers();
    let of_slice = |(at, node): (usize, &Node)| {
        let slice = &graph.nodes[is_wanted(node).then(|| producers[node.inputs[0]])??];
        let first = slice.first_channel(|value| &graph.values[value])?;
        Some((slice.inputs[0], SliceReader { at, first, count: graph.values[slice.outputs[0]].shape[1] }))
    };
    let mut wholes = Vec::from_iter(graph.nodes.iter().enumerate().filter_map(of_slice).into_group_map());
    wholes.sort_by_key(|&(whole, _)| whole);
    wholes.retain_mut(|(whole, readers)| {
        readers.sort_by_key(|reader| reader.first);
        let end = readers.iter().try_fold(0, |end, reader| (reader.first == end).then_some(end + reader.count));
        end == Some(graph.values[*whole].shape[1]) && readers.iter().map(|each| graph.nodes[each.at].stage).all_equal()
    });
    wholes
}

/// Replaces the readers by slices of what one node makes of the whole. That goes before the first of them.
fn replace(graph: &mut Graph, wholes: Vec<(Op, Vec<ValueId>, Tensor, Vec<SliceReader>)>) {
    let mut joint_nodes = HashMap::new();
    for (op, inputs, tensor, readers) in wholes {
        let Some(earliest) = readers.iter().map(|reader| reader.at).min() else { continue };
        let (axes, whole) = (tensor.shape.len(), graph.add_value(tensor));
        joint_nodes.insert(earliest, graph.nodes[earliest].sibling(op, inputs, whole));
        for SliceReader { at, first, .. } in readers {
            let offsets = (0..axes).map(|axis| if axis == 1 { first as isize } else { 0 }).collect();
            graph.nodes[at] = graph.nodes[at].sibling(Op::Copy { offsets }, vec![whole], graph.nodes[at].outputs[0]);
        }
    }
    let nodes = std::mem::take(&mut graph.nodes).into_iter().enumerate();
    graph.nodes = nodes.flat_map(|(at, node)| joint_nodes.remove(&at).into_iter().chain([node])).collect();
}

/// Where each input of Concat comes from a ReLU, gates the whole gradient by its result.
fn join_gates(graph: &mut Graph) {
    let concats = graph.nodes.iter().enumerate().filter(|(_, node)| node.op == Op::Concat { axis: 1 });
    let concats: HashMap<_, _> = concats.map(|(at, node)| (node.inputs.clone(), (at, node.outputs[0]))).collect();
    let is_gate = |node: &Node| {
        matches!(node.single_term(), Some(Term::Binary(Binary::Gate, ..)))
            && node.inputs.iter().all(|&input| graph.values[input].shape == graph.values[node.outputs[0]].shape)
    };
    let joint = |(whole, readers): (ValueId, Vec<SliceReader>)| {
        let gates = Vec::from_iter(readers.iter().map(|reader| graph.nodes[reader.at].inputs[1]));
        let &(_, gate) = concats.get(&gates).filter(|(at, _)| readers.iter().all(|reader| *at < reader.at))?;
        Some((Op::binary(Binary::Gate), vec![whole, gate], graph.values[whole].clone(), readers))
    };
    let wholes = divided(graph, is_gate).into_iter().filter_map(joint).collect();
    replace(graph, wholes);
}

/// Takes the gradients of all the parts' biases in one sum.
fn join_sums(graph: &mut Graph) {
    let joint = |(whole, readers): (ValueId, Vec<SliceReader>)| {
        let domain = graph.values[whole].shape.clone();
        let sums = Tensor::row_major(shape::per_channel(&domain));
        (Op::Reduce { reduction: Reduction::Sum, formula: Formula::identity(), domain }, vec![whole], sums, readers)
    };
    let wholes = divided(graph, |node| node.sums_channels(|value| graph.values[value].shape.clone()));
    let wholes = wholes.into_iter().map(joint).collect();
    replace(graph, wholes);
}
