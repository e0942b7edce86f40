//! Lets a convolution take the mean and variance of its result as it goes.

use crate::ir::{Graph, Op};
use crate::plan::Target;

/// Makes the moments of a convolution's result further outputs of that convolution.
pub fn run(graph: &mut Graph, _: &Target) {
    let producers = graph.producers();
    for index in 0..graph.nodes.len() {
        let node = &graph.nodes[index];
        let takes_them = |&at: &usize| {
            let producer = &graph.nodes[at];
            matches!((&producer.op, &producer.outputs[..]), (Op::Convolve(_), [_]))
                && producer.epilogue.is_at_most_a_bias()
                && producer.stage == node.stage
        };
        if let Some(at) = (node.op == Op::Moments).then(|| producers[node.inputs[0]]).flatten().filter(takes_them) {
            let moments = std::mem::take(&mut graph.nodes[index].outputs);
            graph.nodes[at].outputs.extend(moments);
        }
    }
    graph.nodes.retain(|node| node.op != Op::Moments || !node.outputs.is_empty());
}
