//! Stores values in fewer bits where that is allowed: pooling's argmax as bytes, and images in the target's dtype.

use std::collections::{HashMap, HashSet};

use crate::ir::{DType, Graph, Node, Op, PoolMethod, Tensor, ValueId};
use crate::plan::Target;

/// Stores argmax as bytes where they go straight from pooling to its gradient.
pub fn narrow_argmax(graph: &mut Graph, _: &Target) {
    let (readers, kept) = (graph.readers(), graph.kept());
    for node in &graph.nodes {
        let (Op::Pool(pooling), &[_, argmax]) = (&node.op, &node.outputs[..]) else { continue };
        let only_as_argmax = |&reader: &usize| {
            let reader = &graph.nodes[reader];
            matches!(reader.op, Op::PoolGradient(_))
                && reader.operands().enumerate().all(|(position, value)| (value == argmax) == (position == 1))
        };
        if pooling.taps() <= usize::from(u8::MAX) && !kept[argmax] && readers[argmax].iter().all(only_as_argmax) {
            graph.values[argmax].dtype = DType::U8;
        }
    }
}

/// Gives the target's image dtype to the operands and results of two-dimensional convolutions, and to all that is
/// computed from those alone. Sums, slots and so the weights stay f32, as do [`wide_values`].
pub fn narrow_images(graph: &mut Graph, target: &Target) {
    let kept = graph.kept();
    let wide = if target.image_dtype == DType::Bf16 { wide_values(graph, &kept) } else { HashSet::new() };
    let mut preferences = vec![None; graph.values.len()];
    for node in graph.nodes.iter().rev() {
        if let Some(dtype) = target.dtype(&node.op) {
            node.operands().for_each(|value| preferences[value] = Some(dtype));
        }
    }
    let mut converted: HashMap<ValueId, ValueId> = HashMap::new();
    let mut convert = |graph: &mut Graph, neighbour: &Node, value: ValueId, dtype: DType| {
        if graph.values[value].dtype == dtype {
            return value;
        }
        *converted.entry(value).or_insert_with(|| {
            let tensor = Tensor { dtype, ..graph.values[value].clone() };
            let copy = Op::Copy { offsets: vec![0; tensor.shape.len()] };
            graph.emit(neighbour, copy, vec![value], tensor)
        })
    };

    let mut widened = HashMap::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        let fixed = target.dtype(&node.op);
        if let Some(dtype) = fixed {
            let neighbour = node.clone();
            for value in node.operands_mut().filter(|value| !wide.contains(value)) {
                *value = convert(graph, &neighbour, *value, dtype);
            }
        }
        let inherited = inherited_dtype(graph, &node, target.image_dtype);
        // The second output of pooling is its argmax.
        let results = if let Op::Pool(_) = node.op { &node.outputs[..1] } else { &node.outputs };
        for &value in results {
            let is_exact = kept[value] || wide.contains(&value) || matches!(node.op, Op::Reduce { .. } | Op::Moments);
            let free_choice = if is_exact { DType::F32 } else { preferences[value].unwrap_or(inherited) };
            graph.values[value].dtype = fixed.unwrap_or(free_choice);
        }
        graph.nodes.push(node.clone());
        for &value in results.iter().filter(|&&value| kept[value]) {
            widened.insert(value, convert(graph, &node, value, DType::F32));
        }
    }
    for output in &mut graph.outputs {
        output.value = widened.get(&output.value).copied().unwrap_or(output.value);
    }
}

/// The values whose rounding to bf16 would be the greatest error of all. A bias that a formula computes holds a folded
/// BatchNorm's mean, which can dwarf the result. An average on its way to a slot has more digits than its terms.
fn wide_values(graph: &Graph, kept: &[bool]) -> HashSet<ValueId> {
    let (producers, readers) = (graph.producers(), graph.readers());
    let producer = |value: ValueId| producers[value].map(|at| &graph.nodes[at]);
    let is_copy = |node: &Node| matches!(node.op, Op::Copy { .. });
    let is_computed = |&bias: &ValueId| {
        // Padding copies a bias.
        let unpadded = producer(bias).filter(|node| is_copy(node)).map_or(bias, |copy| copy.inputs[0]);
        producer(unpadded).is_some_and(|node| matches!(node.op, Op::Map(_)))
    };
    let is_last_average = |&value: &ValueId| {
        readers[value].len() == 1
            && producer(value).is_some_and(|node| matches!(node.op, Op::Pool(own) if own.method == PoolMethod::Average))
    };
    let biases = graph.nodes.iter().filter_map(|node| node.epilogue.bias).filter(is_computed);
    let copies_to_slots = graph.nodes.iter().filter(|node| is_copy(node) && kept[node.outputs[0]]);
    biases.chain(copies_to_slots.map(|copy| copy.inputs[0]).filter(is_last_average)).collect()
}

/// `narrow` if every value that the node mainly works on is.
fn inherited_dtype(graph: &Graph, node: &Node, narrow: DType) -> DType {
    let count = |&value: &ValueId| graph.values[value].count();
    let main: Vec<ValueId> = match node.op {
        Op::Map(_) => node.inputs.iter().copied().filter(|input| count(input) == count(&node.outputs[0])).collect(),
        Op::Concat { .. } => node.inputs.clone(),
        _ => node.inputs.iter().copied().take(1).chain(node.epilogue.addend).collect(),
    };
    let is_narrow = |&value: &ValueId| graph.values[value].dtype == narrow;
    if !main.is_empty() && main.iter().all(is_narrow) { narrow } else { DType::F32 }
}
