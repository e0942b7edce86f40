//! Spells a channel's mean and variance out as sums, or lets the convolution before them take them as it goes.

use crate::Result;
use crate::ir::{Builder, Epilogue, Graph, Op, Var};
use crate::shape;

/// From this size on a blob does not stay in a cache, and reading it once instead of twice is worth more small steps.
const ONE_PASS_COUNT: usize = 1 << 22;
const ONE_PASS_ITEMS: usize = 8;

/// Replaces each [`Op::Moments`] that the target does not take.
pub(super) fn expand(mut graph: Graph, has_moments: bool) -> Result<Graph> {
    let (nodes, mut names) = (std::mem::take(&mut graph.nodes), Vec::from_iter(0..graph.values.len()));
    let builder = Builder::continuing(graph);
    for mut node in nodes {
        node.operands_mut().for_each(|value| *value = names[*value]);
        let input = (node.op == Op::Moments).then(|| builder.var(node.inputs[0]));
        match input.filter(|input| !(has_moments && matches!(input.shape().len(), 2 | 4))) {
            Some(input) => {
                builder.enter(node.layer, node.stage);
                node.outputs.iter().zip(by_sums(input)).for_each(|(&value, sum)| names[value] = sum.id());
            }
            None => builder.append(node),
        }
    }
    let mut graph = builder.finish()?;
    graph.outputs.iter_mut().for_each(|output| output.value = names[output.value]);
    Ok(graph)
}

fn mean(values: Var<'_>) -> Var<'_> {
    let sums = values.sum_to(&shape::per_channel(&values.shape()));
    sums * ((values.count() / sums.count()) as f32).recip()
}

/// The mean of the squares less the square of the mean would cancel for data far from zero, so deviations are squared.
fn by_sums(x: Var<'_>) -> [Var<'_>; 2] {
    if x.count() < ONE_PASS_COUNT || x.shape()[0] < ONE_PASS_ITEMS {
        let center = mean(x);
        return [center, mean((x - center).square())];
    }
    // Deviations from the first item's mean need no pass before them. That mean is within sqrt(items) standard
    // deviations of the true one, and usually far nearer, so little cancels.
    let estimate = mean(x.slice(0, 0, 1));
    let deviation = x - estimate;
    let (error, squares) = (mean(deviation), mean(deviation.square()));
    [estimate + error, (squares - error.square()).max(0.0)]
}

/// Makes the moments of a convolution's result further outputs of that convolution.
pub(super) fn fuse(graph: &mut Graph) {
    let producers = graph.producers();
    for index in 0..graph.nodes.len() {
        let node = &graph.nodes[index];
        let takes_them = |&at: &usize| {
            let producer = &graph.nodes[at];
            let only_biased = Epilogue { bias: None, ..producer.epilogue }.is_empty();
            matches!((&producer.op, &producer.outputs[..]), (Op::Convolve(_), [_]))
                && only_biased
                && producer.stage == node.stage
        };
        if let Some(at) = (node.op == Op::Moments).then(|| producers[node.inputs[0]]).flatten().filter(takes_them) {
            let moments = std::mem::take(&mut graph.nodes[index].outputs);
            graph.nodes[at].outputs.extend(moments);
        }
    }
    graph.nodes.retain(|node| node.op != Op::Moments || !node.outputs.is_empty());
}
