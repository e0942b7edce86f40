//! Sums and gates gradients on the small side of pooling, before they are spread over the larger image, which the
//! backward pass then need not keep.

use std::collections::HashMap;

use crate::ir::{Axis, Binary, Formula, Graph, Node, Op, PoolMethod, Pooling, Reduction, Tensor, Term, ValueId};
use crate::plan::Target;

pub fn run(graph: &mut Graph, _: &Target) {
    hoist_before_gradients(graph);
    sum_before_gradients(graph);
}

/// Moves sums and gates from after the gradient of pooling to before it. The nodes that they leave are dead.
fn hoist_before_gradients(graph: &mut Graph) {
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
                let tensor = Tensor::row_major(pooling.output_shape());
                let small = graph.emit(&node, node.op.clone(), vec![inputs[0], counterpart[0]], tensor);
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
fn sum_before_gradients(graph: &mut Graph) {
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
