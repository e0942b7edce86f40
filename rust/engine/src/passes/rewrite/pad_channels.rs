//! Pads the channels of convolutions with zeros, because tensor cores read them in aligned groups.
//!
//! For a first layer the padding is free: it happens in the copy that changes the input's layout. Pooling keeps
//! the padding, so that a smaller image is cropped, often by a copy that is there anyway.

use std::collections::HashMap;

use crate::ir::{Convolution, Graph, Node, Op, Pooling, Tensor, ValueId};
use crate::plan::Target;
use crate::shape::{self, Shape};

/// The crops that it leaves may be dead.
pub fn run(graph: &mut Graph, target: &Target) {
    let mut padder = Padder { padded: HashMap::new(), uncropped: HashMap::new(), graph };
    for node in std::mem::take(&mut padder.graph.nodes) {
        let is_cropped =
            |index: usize| node.inputs.get(index).is_some_and(|value| padder.uncropped.contains_key(value));
        match (&node.op, node.op.convolution().and_then(|geometry| widened(geometry, target.channel_multiple))) {
            (_, Some(geometry)) => padder.widen(node, geometry),
            (&Op::Pool(pooling), _) if node.inputs.len() == 1 && is_cropped(0) => padder.pool(node, pooling),
            (&Op::PoolGradient(pooling), _) if is_cropped(1) => padder.spread(node, pooling),
            _ => padder.graph.nodes.push(node),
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
    /// The padded result behind each cropped one. Its padding is zeros wherever the real channels are finite.
    uncropped: HashMap<ValueId, ValueId>,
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
        self.add_cropped(node, result);
    }

    fn pool(&mut self, node: Node, pooling: Pooling) {
        let image = self.uncropped[&node.inputs[0]];
        let wide = Pooling { channels: self.graph.values[image].shape[1], ..pooling };
        match self.graph.values[image].shape == wide.input_shape() && shape::check(&wide.output_shape()).is_ok() {
            true => self.add_cropped(Node { op: Op::Pool(wide), inputs: vec![image], ..node }, wide.output_shape()),
            false => self.graph.nodes.push(node),
        }
    }

    /// The gradient of such pooling comes out padded with zeros, as the convolution's gradients need it.
    fn spread(&mut self, node: Node, pooling: Pooling) {
        let argmax = self.uncropped[&node.inputs[1]];
        let wide = Pooling { channels: self.graph.values[argmax].shape[1], ..pooling };
        if self.graph.values[argmax].shape != wide.output_shape() || shape::check(&wide.input_shape()).is_err() {
            return self.graph.nodes.push(node);
        }
        let inputs = vec![self.pad(&node, node.inputs[0], wide.output_shape()), argmax];
        self.add_cropped(Node { op: Op::PoolGradient(wide), inputs, ..node }, wide.input_shape());
    }

    /// Adds a node whose results now have this shape, and the copies that give the old ones.
    fn add_cropped(&mut self, mut node: Node, shape: Shape) {
        let mut crops = Vec::new();
        for (index, narrow) in node.outputs.clone().into_iter().enumerate() {
            if self.graph.values[narrow].shape != shape {
                let wide = self.graph.add_value(Tensor::row_major(shape.clone()));
                crops.push(node.sibling(Op::Copy { offsets: vec![0; 4] }, vec![wide], narrow));
                self.uncropped.insert(narrow, wide);
                node.outputs[index] = wide;
            }
        }
        self.graph.nodes.extend([node].into_iter().chain(crops));
    }

    fn pad(&mut self, reader: &Node, value: ValueId, shape: Shape) -> ValueId {
        let mut known = [value].into_iter().chain(self.uncropped.get(&value).copied());
        if let Some(fitting) = known.find(|&known| self.graph.values[known].shape == shape) {
            return fitting;
        }
        let (copy, wide) = (Op::Copy { offsets: vec![0; shape.len()] }, Tensor::row_major(shape.clone()));
        *self.padded.entry((value, shape)).or_insert_with(|| self.graph.emit(reader, copy, vec![value], wide))
    }
}
