//! Writes the inputs of Concat straight into its result, and reads ranges of channels where they lie.

use crate::ir::{Graph, Layout, Node, Op, Tensor, ValueId};
use crate::plan::{Target, VIEW_CHANNELS};
use crate::shape;

/// The most views of one value that are written, which keeps planning linear.
const MAX_PARTS: usize = 128;

pub fn run(graph: &mut Graph, target: &Target) {
    let Some(takes_view) = target.takes_view else { return };
    let (producers, readers) = (graph.producers(), graph.readers());
    // Slots are dense, and the set-up stage has memory of its own.
    let (owners, stable) = (graph.owners(), graph.stable_values(|_| true));
    let mut is_placed: Vec<bool> = (0..graph.values.len()).map(|at| stable[at] || producers[at].is_none()).collect();
    graph.outputs.iter().for_each(|output| is_placed[owners[output.value]] = true);
    let can_be_whole: Vec<bool> = (0..owners.len()).map(|at| owners[at] == at && !is_placed[at]).collect();

    let mut parts = vec![0_usize; graph.values.len()];
    let mut copies = vec![Vec::new(); graph.nodes.len()];
    for (index, copies) in copies.iter_mut().enumerate() {
        let Node { op: Op::Concat { axis: 1 }, inputs, outputs, .. } = &graph.nodes[index] else { continue };
        let (whole, inputs) = (outputs[0], inputs.clone());
        let fits = |&input: &ValueId| is_part_of(&graph.values[input], &graph.values[whole]);
        let count = inputs.iter().map(|&input| parts[input].max(1)).sum();
        if !can_be_whole[whole] || !inputs.iter().all(fits) || count > MAX_PARTS {
            continue;
        }
        let takes = |at: usize, value| graph.nodes[at].op == Op::Join || takes_view(&graph.nodes[at], value);
        let can_stay = |&input: &ValueId| {
            let mut users = readers[input].iter().copied().filter(|&at| at != index).chain(producers[input]);
            !is_placed[input]
                && readers[input].iter().filter(|&&at| at == index).count() == 1
                && users.all(|at| takes(at, input))
        };
        let stays: Vec<bool> = inputs.iter().map(can_stay).collect();
        let is_copied_once = |(&input, &stays): (&ValueId, &bool)| stays || !stable[input];
        if !stays.contains(&true) || !inputs.iter().zip(&stays).all(is_copied_once) {
            continue;
        }
        for (position, input) in inputs.into_iter().enumerate() {
            if stays[position] {
                is_placed[input] = true;
            } else {
                let part = graph.add_value(graph.values[input].clone());
                copies.push(graph.nodes[index].sibling(Op::Copy { offsets: vec![0; 4] }, vec![input], part));
                graph.nodes[index].inputs[position] = part;
            }
        }
        (graph.nodes[index].op, parts[whole]) = (Op::Join, count);
    }

    for index in 0..graph.nodes.len() {
        let node = &graph.nodes[index];
        let Some(first) = node.first_channel(|value| &graph.values[value]) else { continue };
        let (whole, part) = (node.inputs[0], node.outputs[0]);
        let is_copied = |&at: &usize| graph.nodes[at].op == Op::Join;
        if can_be_whole[whole]
            && !is_placed[part]
            && first.is_multiple_of(VIEW_CHANNELS)
            && is_part_of(&graph.values[part], &graph.values[whole])
            && readers[part].iter().all(|at| is_copied(at) || takes_view(&graph.nodes[*at], part))
        {
            graph.nodes[index].op = Op::Slice { first };
        }
    }

    let nodes = std::mem::take(&mut graph.nodes).into_iter().zip(copies);
    graph.nodes = nodes.flat_map(|(node, copies)| copies.into_iter().chain([node])).collect();
    for (value, home) in graph.homes().into_iter().enumerate() {
        if home.first_channel.is_some() && graph.values[value].layout == Layout::ChannelsLast {
            graph.values[value].gap = graph.values[home.owner].shape[1] - graph.values[value].shape[1];
        }
    }
}

/// Whether one tensor can be a view of the other.
fn is_part_of(part: &Tensor, whole: &Tensor) -> bool {
    let has_channels_last = |tensor: &Tensor| {
        tensor.layout == Layout::ChannelsLast
            || (tensor.shape.len() == 4 && tensor.shape == shape::per_channel(&tensor.shape))
    };
    part.dtype == whole.dtype
        && [part, whole].iter().all(|tensor| has_channels_last(tensor) && tensor.shape[1].is_multiple_of(VIEW_CHANNELS))
}
