//! Moves work to the small side of pooling.
//!
//! A strided convolution with a 1x1 window is a selection of pixels and then a plain matrix product. Gradients are summed
//! and gated before they are spread over the larger image, which the backward pass then need not keep.

use std::collections::{HashMap, HashSet};

use crate::ir::{
    Axis, Binary, Convolution, Formula, Graph, Node, Op, PoolMethod, Pooling, Reduction, Tensor, Term, ValueId,
};

/// The selection of pixels and the convolution after it, if that is all a convolution's stride does.
fn selection(geometry: &Convolution) -> Option<(Pooling, Convolution)> {
    let &[rows, columns] = &geometry.axes[..] else { return None };
    let only_strides = geometry.axes.iter().all(|axis| axis.kernel == 1 && axis.pad == 0);
    let [rows, columns] = [rows, columns].map(|axis| Axis { dilation: 1, ..axis });
    let dense = |axis: Axis| Axis { input: axis.output, output: axis.output, ..Axis::UNIT };
    let Convolution { batch, channels, .. } = *geometry;
    (only_strides && (rows.output < rows.input || columns.output < columns.input)).then(|| {
        let pooling = Pooling { method: PoolMethod::Average, batch, channels, rows, columns };
        (pooling, Convolution { axes: vec![dense(rows), dense(columns)], ..geometry.clone() })
    })
}

/// Splits such convolutions where the gradient of their input is taken. Otherwise the selection would only be one more step.
pub(super) fn select_pixels(graph: &mut Graph) {
    let differentiated = graph.nodes.iter().filter_map(|node| match &node.op {
        Op::ConvolveInputGradient(geometry) => Some(geometry.clone()),
        _ => None,
    });
    let differentiated: HashSet<Convolution> = differentiated.collect();
    let mut selected: HashMap<(ValueId, Pooling), ValueId> = HashMap::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        let split = node.op.convolution().filter(|geometry| differentiated.contains(geometry)).and_then(selection);
        let mut spreading = None;
        match (split, &mut node.op) {
            (Some((pooling, dense)), Op::Convolve(geometry) | Op::ConvolveFilterGradient(geometry)) => {
                *geometry = dense;
                node.inputs[0] = *selected.entry((node.inputs[0], pooling)).or_insert_with(|| {
                    let pixels = graph.add_value(Tensor::row_major(pooling.output_shape()));
                    graph.nodes.push(node.sibling(Op::Pool(pooling), vec![node.inputs[0]], pixels));
                    pixels
                });
            }
            // A deconvolution's bias goes to the pixels between the selected ones too.
            (Some((pooling, dense)), Op::ConvolveInputGradient(geometry)) if node.epilogue.is_empty() => {
                *geometry = dense;
                let pixels = graph.add_value(Tensor::row_major(pooling.output_shape()));
                spreading = Some(node.sibling(Op::PoolGradient(pooling), vec![pixels], node.outputs[0]));
                node.outputs[0] = pixels;
            }
            _ => {}
        }
        graph.nodes.extend([node].into_iter().chain(spreading));
    }
}

/// Moves sums and gates from after the gradient of pooling to before it. The nodes that they leave are dead.
pub(super) fn hoist_before_gradients(graph: &mut Graph) {
    let (readers, kept) = (graph.readers(), graph.kept());
    // The outputs of each pooling, and the inputs of each of its gradients that has one reader.
    let mut pooled: HashMap<(ValueId, Pooling), Vec<ValueId>> = HashMap::new();
    let mut gradients: HashMap<ValueId, (Pooling, Vec<ValueId>)> = HashMap::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        if let (Some(Term::Binary(function, ..)), &[first, second]) = (node.single_term(), &node.inputs[..])
            && let Some((pooling, inputs)) = gradients.get(&first)
        {
            // The second operand on the small side, if it goes by the same argmax.
            let counterpart = match function {
                Binary::Add => gradients.get(&second).filter(|(other, _)| other == pooling).map(|(_, inputs)| inputs),
                // A pooled value is the one input that its gradient reaches, unless it is a mean of several.
                Binary::Gate if pooling.method != PoolMethod::Average || pooling.taps() == 1 => {
                    pooled.get(&(second, *pooling))
                }
                _ => None,
            };
            if let Some(counterpart) = counterpart.filter(|counterpart| counterpart[1..] == inputs[1..]) {
                let small = graph.add_value(Tensor::row_major(pooling.output_shape()));
                graph.nodes.push(node.sibling(node.op.clone(), vec![inputs[0], counterpart[0]], small));
                node = Node { op: Op::PoolGradient(*pooling), inputs: [&[small], &inputs[1..]].concat(), ..node };
            }
        }
        match node.op {
            Op::Pool(pooling) => drop(pooled.insert((node.inputs[0], pooling), node.outputs.clone())),
            Op::PoolGradient(pooling) if readers[node.outputs[0]].len() == 1 && !kept[node.outputs[0]] => {
                gradients.insert(node.outputs[0], (pooling, node.inputs.clone()));
            }
            _ => {}
        }
        graph.nodes.push(node);
    }
}

/// Takes a bias's gradient before maximum pooling spreads it, which only moves each number within its channel.
pub(super) fn sum_before_gradients(graph: &mut Graph) {
    let producers = graph.producers();
    for index in 0..graph.nodes.len() {
        let node = &graph.nodes[index];
        let sums_channels = node.sums_channels(|value| graph.values[value].shape.clone());
        let Some(spreading) = sums_channels.then(|| producers[node.inputs[0]]).flatten() else { continue };
        let Node { op: Op::PoolGradient(pooling), inputs, .. } = &graph.nodes[spreading] else { continue };
        // Argmax that the user may have written, and empty windows, can drop a number.
        let is_own = |&argmax: &ValueId| producers[argmax].is_some_and(|at| graph.nodes[at].op == Op::Pool(*pooling));
        let is_covered = |axis: &Axis| [0, axis.output - 1].iter().all(|&output| !axis.covered(output).is_empty());
        if pooling.method == PoolMethod::Max
            && inputs.get(1).is_some_and(is_own)
            && [pooling.rows, pooling.columns].iter().all(is_covered)
        {
            let (formula, domain) = (Formula::identity(), pooling.output_shape());
            let op = Op::Reduce { reduction: Reduction::Sum, formula, domain };
            graph.nodes[index] = node.sibling(op, vec![inputs[0]], node.outputs[0]);
        }
    }
}
