//! Pads the channels of convolutions with zeros, because tensor cores read them in aligned groups.
//!
//! For a first layer the padding is free: it happens in the copy that changes the input's layout.

use std::collections::HashMap;

use crate::ir::{Convolution, Graph, Node, Op, Tensor, ValueId};
use crate::shape::{self, Shape};

pub(super) fn pad_channels(graph: &mut Graph, multiple: usize) {
    let mut padder = Padder { padded: HashMap::new(), graph };
    for node in std::mem::take(&mut padder.graph.nodes) {
        match node.op.convolution().and_then(|geometry| widened(geometry, multiple)) {
            Some(geometry) => padder.widen(node, geometry),
            None => padder.graph.nodes.push(node),
        }
    }
}

fn widened(geometry: &Convolution, multiple: usize) -> Option<Convolution> {
    let (channels, filters) =
        (geometry.channels.next_multiple_of(multiple), geometry.filters.next_multiple_of(multiple));
    let wide = Convolution { channels, filters, ..geometry.clone() };
    let fits = [wide.input_shape(), wide.output_shape(), wide.filter_shape()].iter().all(|s| shape::check(s).is_ok());
    (geometry.groups == 1 && geometry.axes.len() == 2 && wide != *geometry && fits).then_some(wide)
}

struct Padder<'a> {
    graph: &'a mut Graph,
    /// A convolution and its gradients share their padded operands.
    padded: HashMap<(ValueId, Shape), ValueId>,
}

impl Padder<'_> {
    fn widen(&mut self, mut node: Node, wide: Convolution) {
        let (image, filter, features) = (wide.input_shape(), wide.filter_shape(), wide.output_shape());
        let (op, operands, result) = match node.op {
            Op::Convolve(_) => (Op::Convolve(wide), [image, filter], features),
            Op::ConvolveInputGradient(_) => (Op::ConvolveInputGradient(wide), [features, filter], image),
            _ => (Op::ConvolveFilterGradient(wide), [image, features], filter),
        };
        node.op = op;
        for (index, shape) in operands.into_iter().enumerate() {
            node.inputs[index] = self.pad(&node, node.inputs[index], shape);
        }
        node.epilogue.bias = node.epilogue.bias.map(|bias| self.pad(&node, bias, vec![result[1]]));
        let narrow = node.outputs[0];
        let mut crop = None;
        if self.graph.values[narrow].shape != result {
            node.outputs[0] = self.graph.add_value(Tensor::plain(result));
            crop = Some(node.sibling(Op::Copy { offsets: vec![0; 4] }, node.outputs.clone(), narrow));
        }
        self.graph.nodes.extend([node].into_iter().chain(crop));
    }

    fn pad(&mut self, reader: &Node, value: ValueId, shape: Shape) -> ValueId {
        if self.graph.values[value].shape == shape {
            return value;
        }
        *self.padded.entry((value, shape.clone())).or_insert_with(|| {
            let copy = Op::Copy { offsets: vec![0; shape.len()] };
            let wide = self.graph.add_value(Tensor::plain(shape));
            self.graph.nodes.push(reader.sibling(copy, vec![value], wide));
            wide
        })
    }
}
