//! Splits a strided convolution with a 1x1 window into a selection of pixels, which is pooling, and a matrix product.

use std::collections::{HashMap, HashSet};

use crate::ir::{Axis, Convolution, Graph, Op, PoolMethod, Pooling, Tensor, ValueId};
use crate::plan::Target;

/// The selection of pixels and the convolution after it, if that is all a convolution's stride does.
fn selection(geometry: &Convolution) -> Option<(Pooling, Convolution)> {
    let &[rows, columns] = &geometry.axes[..] else { return None };
    let only_strides = geometry.axes.iter().all(|axis| axis.kernel == 1 && axis.pad == 0);
    let [rows, columns] = [rows, columns].map(|axis| Axis { dilation: 1, ..axis });
    let dense = |axis: Axis| Axis { input: axis.output, output: axis.output, ..Axis::UNIT };
    let Convolution { batch, channels, .. } = *geometry;
    (only_strides && (rows.output < rows.input || columns.output < columns.input)).then(|| {
        let pooling = Pooling { method: PoolMethod::Average, batch, channels, rows, columns };
        (pooling, Convolution { axes: vec![dense(rows), dense(columns)], ..geometry.clone() })
    })
}

/// Splits such convolutions where the gradient of their input is taken. Elsewhere the selection would only add a step.
pub fn run(graph: &mut Graph, _: &Target) {
    let differentiated = graph.nodes.iter().filter_map(|node| match &node.op {
        Op::ConvolveInputGradient(geometry) => Some(geometry.clone()),
        _ => None,
    });
    let differentiated: HashSet<Convolution> = differentiated.collect();
    let mut selected: HashMap<(ValueId, Pooling), ValueId> = HashMap::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        let split = node.op.convolution().filter(|geometry| differentiated.contains(geometry)).and_then(selection);
        let mut spreading = None;
        match (split, &mut node.op) {
            (Some((pooling, dense)), Op::Convolve(geometry) | Op::ConvolveFilterGradient(geometry)) => {
                *geometry = dense;
                let (image, pixels) = (node.inputs[0], Tensor::row_major(pooling.output_shape()));
                let select = || graph.emit(&node, Op::Pool(pooling), vec![image], pixels);
                node.inputs[0] = *selected.entry((image, pooling)).or_insert_with(select);
            }
            // A deconvolution's bias goes to the pixels between the selected ones too.
            (Some((pooling, dense)), Op::ConvolveInputGradient(geometry)) if node.epilogue.is_empty() => {
                *geometry = dense;
                let pixels = graph.add_value(Tensor::row_major(pooling.output_shape()));
                spreading = Some(node.sibling(Op::PoolGradient(pooling), vec![pixels], node.outputs[0]));
                node.outputs[0] = pixels;
            }
            _ => {}
        }
        graph.nodes.extend([node].into_iter().chain(spreading));
    }
}
