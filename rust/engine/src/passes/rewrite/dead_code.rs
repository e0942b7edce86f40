//! Dead code elimination: drops work that no output needs.

use crate::ir::{Graph, Node, Op};

/// Removes dead nodes, dead outputs of live nodes, and sources that nothing reads.
pub fn remove_dead_code(graph: &mut Graph) {
    graph.outputs.retain(|output| graph.values[output.value].count() > 0);
    let mut live = graph.kept();
    let mut nodes = Vec::with_capacity(graph.nodes.len());
    for mut node in graph.nodes.drain(..).rev() {
        let needed = match node.op {
            Op::CheckIndices(_) => graph.values[node.inputs[0]].count() > 0,
            _ => node.outputs.iter().any(|&value| live[value]),
        };
        if needed {
            drop_dead_outputs(&mut node, &live);
            node.operands().for_each(|value| live[value] = true);
            nodes.push(node);
        }
    }
    nodes.reverse();
    graph.nodes = nodes;
    graph.sources.retain(|source| live[source.value]);
}

fn drop_dead_outputs(node: &mut Node, live: &[bool]) {
    match &mut node.op {
        Op::Map(formula) | Op::Reduce { formula, .. } => {
            let pairs = node.outputs.iter().copied().zip(formula.results.iter().copied());
            (node.outputs, formula.results) = pairs.filter(|&(value, _)| live[value]).unzip();
        }
        Op::Pool(_) if node.outputs.get(1).is_some_and(|&argmax| !live[argmax]) => node.outputs.truncate(1),
        _ => {}
    }
}
