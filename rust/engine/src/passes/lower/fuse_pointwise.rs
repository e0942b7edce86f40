//! Joins a 1x1 convolution with the depthwise one after it, and each with its activation. The wide image between them
//! then never reaches memory. In training wgrad reads that image, so this is for inference.

use super::fuse_formulas::is_image_map;
use crate::ir::{Epilogue, Graph, Node, Op};
use crate::plan::Target;

pub fn run(graph: &mut Graph, target: &Target) {
    let (readers, kept) = (graph.readers(), graph.kept());
    let mut nodes = Vec::from_iter(std::mem::take(&mut graph.nodes).into_iter().map(Some));
    for first in 0..nodes.len() {
        let node = |at: usize| nodes[at].as_ref();
        let only_reader = |at: usize| {
            let (&[value], stage) = (&node(at)?.outputs[..], node(at)?.stage) else { return None };
            let &[reader] = &readers[value][..] else { return None };
            let is_private = !kept[value] && graph.values[value].gap == 0;
            (is_private && node(reader)?.stage == stage).then_some(reader)
        };
        let activation = |at: usize| {
            let (reader, image) = (only_reader(at)?, node(at)?.outputs[0]);
            let is_dense = |map: &Node| graph.values[map.outputs[0]].gap == 0;
            node(reader).filter(|map| is_image_map(&graph.values, map, image, 1) && is_dense(map)).map(|_| reader)
        };
        let convolution = |at: usize| match node(at)? {
            Node {
                op: Op::Convolve(geometry), epilogue: Epilogue { addend: None, gate: None, .. }, outputs, ..
            } => (outputs.len() == 1).then_some(geometry),
            _ => None,
        };
        let chain = || {
            let (pointwise, prologue) = (convolution(first)?, activation(first));
            let last = prologue.unwrap_or(first);
            let second = only_reader(last)?;
            let (depthwise, image) = (convolution(second)?, node(second)?.inputs[0]);
            let is_taken = image == node(last)?.outputs[0]
                && (target.takes_pointwise_depthwise)(pointwise, depthwise, graph.values[image].dtype);
            is_taken.then(|| [Some(first), prologue, Some(second), activation(second)])
        };
        let Some(chain) = chain() else { continue };
        let places = Vec::from_iter(chain.into_iter().flatten());
        let parts = Vec::from_iter(places.iter().filter_map(|&at| nodes[at].take()));
        let hidden = Vec::from_iter(parts[..parts.len() - 1].iter().map(|part| part.outputs[0]));
        // Only at the last part's place are all operands sure to exist.
        nodes[places[places.len() - 1]] = Some(Node::fusion(parts, &hidden));
    }
    graph.nodes = nodes.into_iter().flatten().collect();
}
