//! Spells a channel's mean and variance out as sums.

use crate::Result;
use crate::ir::{Builder, Graph, Op, Var};
use crate::plan::Target;
use crate::shape;

/// From this size on a blob does not stay in a cache, and reading it once instead of twice is worth more small steps.
const ONE_PASS_COUNT: usize = 1 << 22;
const ONE_PASS_ITEMS: usize = 8;

/// Replaces each [`Op::Moments`] that the target does not take.
pub fn run(graph: &mut Graph, target: &Target) -> Result<()> {
    let nodes = std::mem::take(&mut graph.nodes);
    let mut names = Vec::from_iter(0..graph.values.len());
    let builder = Builder::continuing(std::mem::take(graph));
    for mut node in nodes {
        node.operands_mut().for_each(|value| *value = names[*value]);
        let input = (node.op == Op::Moments).then(|| builder.var(node.inputs[0]));
        match input.filter(|input| !(target.takes_moments && matches!(input.shape().len(), 2 | 4))) {
            Some(input) => {
                builder.enter(node.layer, node.stage);
                node.outputs.iter().zip(by_sums(input)).for_each(|(&value, sum)| names[value] = sum.id());
            }
            None => builder.append(node),
        }
    }
    *graph = builder.finish()?;
    graph.outputs.iter_mut().for_each(|output| output.value = names[output.value]);
    Ok(())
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
