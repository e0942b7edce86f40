//! Moves a stride into the convolutions before it. Where only strided 1x1 convolutions read an image, as between the
//! stages of Caffe's ResNets, the pixels that they skip need not be computed.

use crate::ir::{Axis, Convolution, Graph, Node, Op, PoolMethod, Pooling, Tensor, ValueId};
use crate::plan::Target;

/// The distance between the rows of an image that are needed, and between the columns.
type Strides = [usize; 2];

const DENSE: Strides = [1, 1];

pub fn run(graph: &mut Graph, _: &Target) {
    let strides = strides(graph);
    for mut node in std::mem::take(&mut graph.nodes) {
        if let Some(before) = geometry(&node).cloned() {
            let (own, is_input_strided) = (strides[node.outputs[0]], strides[node.inputs[0]] != DENSE);
            let mut after = before.clone();
            for (axis, own) in after.axes.iter_mut().zip(own) {
                (axis.output, axis.stride) = (axis.output.div_ceil(own), axis.stride * own);
                if is_input_strided {
                    (axis.input, axis.stride) = (axis.output, 1);
                }
            }
            if let Some(addend) = node.epilogue.addend.filter(|&addend| strides[addend] != own) {
                node.epilogue.addend = Some(select(graph, &node, addend, &before, own));
            }
            graph.values[node.outputs[0]].shape = after.output_shape();
            node.op = Op::Convolve(after);
        }
        graph.nodes.push(node);
    }
}

/// That of a node which could skip pixels.
fn geometry(node: &Node) -> Option<&Convolution> {
    let Op::Convolve(geometry) = &node.op else { return None };
    (geometry.axes.len() == 2 && node.outputs.len() == 1 && node.epilogue.gate.is_none()).then_some(geometry)
}

/// For each value, the strides with which it is to be computed.
fn strides(graph: &Graph) -> Vec<Strides> {
    let mut needs: Vec<Option<Strides>> = graph.kept().into_iter().map(|kept| kept.then_some(DENSE)).collect();
    let mut strides = vec![DENSE; needs.len()];
    for node in graph.nodes.iter().rev() {
        let (mut of_input, mut of_addend) = (DENSE, DENSE);
        if let Some(Convolution { axes, .. }) = geometry(node) {
            // A stride beyond the image would select no other pixels, and could overflow.
            let fits = |own: &Strides| axes.iter().zip(own).all(|(axis, own)| axis.stride <= axis.input / own);
            of_addend = needs[node.outputs[0]].filter(fits).unwrap_or(DENSE);
            strides[node.outputs[0]] = of_addend;
            if axes.iter().all(|axis| axis.kernel == 1 && axis.pad == 0) {
                of_input = [0, 1].map(|index| axes[index].stride * of_addend[index]);
            }
        }
        for (position, value) in node.operands().enumerate() {
            let is_addend = position >= node.inputs.len() && node.epilogue.addend == Some(value);
            let need = if position == 0 { of_input } else { Some(of_addend).filter(|_| is_addend).unwrap_or(DENSE) };
            needs[value] = Some(if needs[value].is_none_or(|other| other == need) { need } else { DENSE });
        }
    }
    strides
}

/// Some pixels of an image that has the shape of this convolution's output.
fn select(graph: &mut Graph, reader: &Node, image: ValueId, of: &Convolution, strides: Strides) -> ValueId {
    let [rows, columns] = [0, 1].map(|index| {
        let (input, stride) = (of.axes[index].output, strides[index]);
        Axis { input, output: input.div_ceil(stride), stride, ..Axis::UNIT }
    });
    let pooling = Pooling { method: PoolMethod::Average, batch: of.batch, channels: of.filters, rows, columns };
    graph.emit(reader, Op::Pool(pooling), vec![image], Tensor::row_major(pooling.output_shape()))
}
