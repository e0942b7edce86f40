//! Space to depth: rewrites a convolution over very few channels, such as a first layer, as one over more channels and
//! fewer taps.
//!
//! Tensor cores take a few dozen channels of one tap at a time, so three channels leave most of them idle. Here blocks
//! of neighbouring pixels become channels: as many rows as the stride, and as many columns as the stride or, if that
//! is still thin, as the kernel; in a small problem, the whole window. The copy that does it replaces the one that
//! would change the input's layout. Where no filter gradient needs that copy, a target may read the input as it is.
//! The whole window is also unfolded if that makes a 1x1 convolution which `fuse_pointwise` will join with the next.

use std::collections::{HashMap, HashSet};
use std::iter::successors;

use crate::ir::{Axis, Convolution, Graph, Node, Op, Tensor, ValueId};
use crate::plan::Target;
use crate::shape;

/// Inputs with up to so many channels are thin.
const THIN_CHANNELS: usize = 4;
const ENOUGH_CHANNELS: usize = 32;
const MAX_CHANNELS: usize = 128;
const CHANNEL_MULTIPLE: usize = 8;

/// An unfolded image up to this size stays in a large GPU's cache, so the whole window is unfolded.
const CACHED_COUNT: usize = 4 << 20;

/// A convolution in blocks, and the unfoldings that make its operands.
struct Blocked {
    convolution: Convolution,
    image: Convolution,
    filter: Convolution,
}

/// One axis in blocks of `block` pixels, which is the stride or the kernel: in the convolution, image and filter.
fn blocked_axis(axis: &Axis, block: usize) -> [Axis; 3] {
    let taps = axis.kernel.div_ceil(block);
    let blocks = axis.output + taps - 1;
    [
        Axis { input: blocks, output: axis.output, kernel: taps, ..Axis::UNIT },
        Axis { output: blocks, kernel: block, ..*axis },
        Axis { input: axis.kernel, output: taps, kernel: block, stride: block, ..Axis::UNIT },
    ]
}

fn blocked(geometry: &Convolution, is_whole: bool) -> Option<Blocked> {
    let &Convolution { channels, filters, groups: 1, .. } = geometry else { return None };
    let [rows @ Axis { dilation: 1, .. }, columns @ Axis { dilation: 1, .. }] = &geometry.axes[..] else { return None };
    let whole = shape::count(&[channels, geometry.taps()]);
    let strided = [rows, columns].map(|axis| axis.stride.min(axis.kernel));
    let [height, width] =
        if is_whole || whole <= MAX_CHANNELS && shape::count(&geometry.columns_shape()) <= CACHED_COUNT {
            [rows.kernel, columns.kernel]
        } else if shape::count(&[channels, strided[0], strided[1]]) < ENOUGH_CHANNELS {
            [strided[0], columns.kernel]
        } else {
            strided
        };
    let unfolded = shape::count(&[channels, height, width]);
    if channels > THIN_CHANNELS || unfolded == channels || unfolded > MAX_CHANNELS {
        return None;
    }
    let (rows, columns) = (blocked_axis(rows, height), blocked_axis(columns, width));
    let axes = |which: usize| vec![rows[which], columns[which]];
    let wide = unfolded.next_multiple_of(CHANNEL_MULTIPLE);
    let convolution = Convolution { channels: wide, axes: axes(0), ..geometry.clone() };
    shape::check(&convolution.input_shape()).ok()?;
    Some(Blocked {
        image: Convolution { filters: wide, axes: axes(1), ..geometry.clone() },
        filter: Convolution { batch: filters, channels, filters: wide, groups: 1, axes: axes(2) },
        convolution,
    })
}

/// The results of the convolutions that, with their whole window unfolded, can be joined with a depthwise one.
fn joinable(graph: &Graph, target: &Target) -> HashSet<ValueId> {
    let readers = graph.readers();
    let only_reader = |node: &Node| match readers[*node.outputs.first()?][..] {
        [reader] => Some(&graph.nodes[reader]),
        _ => None,
    };
    let can_join = |first: &Node| {
        let Op::Convolve(geometry) = &first.op else { return None };
        let pointwise =
            blocked(geometry, true).filter(|whole| whole.convolution.channels <= ENOUGH_CHANNELS)?.convolution;
        let next =
            successors(only_reader(first), |node| only_reader(node)).find(|node| !matches!(node.op, Op::Map(_)))?;
        let Op::Convolve(depthwise) = &next.op else { return None };
        (target.takes_pointwise_depthwise)(&pointwise, depthwise, target.image_dtype).then(|| first.outputs[0])
    };
    graph.nodes.iter().filter_map(can_join).collect()
}

pub fn run(graph: &mut Graph, target: &Target) {
    let joinable = joinable(graph, target);
    let gradients = graph.nodes.iter().filter(|node| matches!(node.op, Op::ConvolveFilterGradient(_)));
    let trained_on: HashSet<ValueId> = gradients.map(|node| node.inputs[0]).collect();
    // A convolution and its filter gradient share the repacked image.
    let mut repacked: HashMap<(ValueId, Convolution), ValueId> = HashMap::new();
    let mut repack = |graph: &mut Graph, reader: &Node, value: ValueId, unfolding: Convolution| {
        let (repack, wide) = (Op::Repack(unfolding.clone()), Tensor::row_major(unfolding.output_shape()));
        *repacked.entry((value, unfolding)).or_insert_with(|| graph.emit(reader, repack, vec![value], wide))
    };
    for mut node in std::mem::take(&mut graph.nodes) {
        let rewritable = matches!(node.op, Op::Convolve(_) | Op::ConvolveFilterGradient(_));
        let is_joined = rewritable && joinable.contains(&node.outputs[0]) && !trained_on.contains(&node.inputs[0]);
        let blocked = node.op.convolution().filter(|_| rewritable).and_then(|geometry| blocked(geometry, is_joined));
        let Some(Blocked { convolution, image, filter }) = blocked else {
            graph.nodes.push(node);
            continue;
        };
        if let Op::Convolve(geometry) = &node.op
            && !is_joined
            && !trained_on.contains(&node.inputs[0])
            && (target.takes_convolve_planes)(geometry)
        {
            graph.nodes.push(Node { op: Op::ConvolvePlanes(geometry.clone()), ..node });
            continue;
        }
        node.inputs[0] = repack(graph, &node, node.inputs[0], image);
        if let Op::Convolve(_) = node.op {
            node.inputs[1] = repack(graph, &node, node.inputs[1], filter);
            graph.nodes.push(Node { op: Op::Convolve(convolution), ..node });
        } else {
            let tensor = Tensor::row_major(convolution.filter_shape());
            let wide = graph.emit(&node, Op::ConvolveFilterGradient(convolution), node.inputs.clone(), tensor);
            graph.nodes.push(node.sibling(Op::RepackGradient(filter), vec![wide], node.outputs[0]));
        }
    }
}
