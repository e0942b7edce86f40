//! Folds fixed factors and offsets for each channel, such as a trained BatchNorm and Scale, into the convolution or
//! deconvolution before them. The new filter and bias depend only on stable values, so the set-up stage computes them.

use std::collections::HashMap;

use crate::ir::{Binary, Formula, Graph, Node, Op, Tensor, Term, ValueId};
use crate::plan::Target;
use crate::shape;

pub fn run(graph: &mut Graph, _: &Target) {
    let (readers, kept, mut stable) = (graph.readers(), graph.kept(), graph.stable_sources());
    // A convolution with one reader is held back until that reader, whose operand may not exist before.
    let mut held: HashMap<ValueId, Node> = HashMap::new();
    let nodes = std::mem::take(&mut graph.nodes);
    for node in &nodes {
        let is_stable = node.operands().all(|value| stable[value]);
        node.outputs.iter().for_each(|&value| stable[value] = is_stable);
    }
    let folding = |value: ValueId, values: &[Tensor]| {
        let (&[reader], false) = (&readers[value][..], kept[value]) else { return None };
        let (reader, channels) = (&nodes[reader], &values[value].shape);
        let (Some(Term::Binary(function @ (Binary::Add | Binary::Sub | Binary::Mul), ..)), &[first, operand]) =
            (reader.single_term(), &reader.inputs[..])
        else {
            return None;
        };
        (first == value && stable[operand] && values[operand].shape == shape::per_channel(channels)).then_some(function)
    };

    for node in &nodes {
        let convolution = match node.inputs.first().and_then(|value| Some((held.remove(value)?, *value))) {
            Some((convolution, value)) => {
                folding(value, &graph.values).map(|function| fold(graph, convolution, node, function))
            }
            None => {
                let is_fixed = node.operands().skip(1).all(|value| stable[value]);
                (output_axis(&node.op).is_some() && is_fixed).then(|| node.clone())
            }
        };
        match convolution {
            Some(convolution) if folding(convolution.outputs[0], &graph.values).is_some() => {
                held.insert(convolution.outputs[0], convolution);
            }
            convolution => graph.nodes.push(convolution.unwrap_or_else(|| node.clone())),
        }
    }
}

/// The axis of the filter that runs over the output's channels, if one does.
fn output_axis(op: &Op) -> Option<usize> {
    match op {
        Op::Convolve(_) => Some(0),
        Op::ConvolveInputGradient(geometry) if geometry.groups == 1 => Some(1),
        _ => None,
    }
}

/// The convolution whose output is that of `map`.
fn fold(graph: &mut Graph, mut convolution: Node, map: &Node, function: Binary) -> Node {
    let mut add = |op, inputs, shape| graph.emit(&convolution, op, inputs, Tensor::row_major(shape));
    let filter_shape = convolution.op.convolution().map(|geometry| geometry.filter_shape()).unwrap_or_default();
    let axis = output_axis(&convolution.op).unwrap_or_default();
    let (operand, filters) = (map.inputs[1], filter_shape[axis]);

    let zeros = Op::Map(Formula::of_inputs(0, Term::Constant(0.0)));
    let bias = convolution.epilogue.bias.unwrap_or_else(|| add(zeros, Vec::new(), vec![filters]));
    let per_filter = add(Op::Reshape, vec![operand], vec![filters]);
    let bias = add(Op::binary(function), vec![bias, per_filter], vec![filters]);
    let mut filter = convolution.inputs[1];
    if function == Binary::Mul {
        let mut column = vec![1; filter_shape.len()];
        column[axis] = filters;
        let factors = add(Op::Reshape, vec![operand], column);
        filter = add(Op::binary(function), vec![filter, factors], filter_shape);
    }
    (convolution.inputs[1], convolution.epilogue.bias, convolution.outputs[0]) = (filter, Some(bias), map.outputs[0]);
    convolution
}
