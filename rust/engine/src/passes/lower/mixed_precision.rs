//! Narrows the operands of products to bf16 or int8, for a target whose kernels mix dtypes.
//!
//! A value is narrow if its producer can write it so and all its readers can read it so. Between int8 layers it is
//! quantised as the reader was calibrated; one that no calibration covers, such as a shortcut, is bf16.

use std::collections::HashMap;

use crate::Precision;
use crate::ir::{
    Binary, Calibration, DType, Formula, Graph, Layout, Node, Op, PoolMethod, Quantization, Slot, Term, Unary,
};
use crate::plan::{Target, can_narrow};

/// What a value's readers ask of it.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Unread,
    /// bf16 will do.
    Rough,
    /// It is only moved or clamped on its way to this quantisation.
    Within(Quantization),
    /// A product reads it in this dtype.
    Operand(DType),
    Exact,
}

impl Need {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unread, need) | (need, Self::Unread) => need,
            (Self::Exact, _) | (_, Self::Exact) => Self::Exact,
            (need @ Self::Operand(_), _) | (_, need @ Self::Operand(_)) => need,
            (Self::Within(a), Self::Within(b)) if a == b => self,
            (Self::Within(a), Self::Within(b)) => {
                let [least, most] = [0, u8::MAX].map(|code| [a, b].map(|range| range.dequantize(code)));
                Self::Within(Quantization::covering(least[0].min(least[1]), most[0].max(most[1])))
            }
            _ => Self::Rough,
        }
    }

    fn quantization(self) -> Option<Quantization> {
        match self {
            Self::Within(quantization) | Self::Operand(DType::Quantized(quantization)) => Some(quantization),
            _ => None,
        }
    }
}

pub fn run(graph: &mut Graph, target: &Target) {
    let operand_dtypes = operand_dtypes(graph, target);
    let needs = needs(graph, &operand_dtypes, target);
    let mut converted = HashMap::new();
    for (mut node, operand_dtype) in std::mem::take(&mut graph.nodes).into_iter().zip(operand_dtypes) {
        for index in 0..narrow_inputs(&node) {
            let value = node.inputs[index];
            let Some(dtype) = operand_dtype.filter(|&dtype| graph.values[value].dtype != dtype) else { continue };
            node.inputs[index] = *converted.entry((value, dtype, node.stage)).or_insert_with(|| {
                let tensor = crate::ir::Tensor { dtype, ..graph.values[value].clone() };
                graph.emit(&node, Op::Map(Formula::identity()), vec![value], tensor)
            });
        }
        let first = node.inputs.first().map(|&value| graph.values[value].dtype);
        let reads_narrow = node.inputs.iter().any(|&value| graph.values[value].dtype.is_narrow());
        let writes_narrow = match node.op {
            Op::ConvolveFilterGradient(_) => false,
            Op::Copy { .. } => makes_channels_last(graph, &node),
            _ => operand_dtype.is_some() || mixes_dtypes(&node),
        };
        for &value in &node.outputs {
            graph.values[value].dtype = match needs[value] {
                _ if node.op == Op::Reshape => first.unwrap_or(DType::F32),
                Need::Operand(dtype) if writes_narrow => dtype,
                Need::Within(quantization) if writes_narrow => DType::Quantized(quantization),
                Need::Rough if writes_narrow && reads_narrow => DType::Bf16,
                _ => continue,
            };
        }
        // Saturation does the work of a ReLU6.
        if let Some(DType::Quantized(quantization)) = first
            && clamps_beyond(&node, quantization)
            && graph.values[node.inputs[0]] == graph.values[node.outputs[0]]
        {
            node.op = Op::Reshape;
        }
        graph.nodes.push(node);
    }
}

/// How many of a product's inputs are images. The filter stays f32, and its kernel rounds it.
fn narrow_inputs(node: &Node) -> usize {
    node.inputs.len().min(if matches!(node.op, Op::ConvolveFilterGradient(_)) { 2 } else { 1 })
}

/// For each node that is to be a narrow product, the dtype of its images.
fn operand_dtypes(graph: &Graph, target: &Target) -> Vec<Option<DType>> {
    let (owners, stable) = (graph.owners(), graph.stable_sources());
    let trains = graph.outputs.iter().any(|output| matches!(output.slot, Slot::Diff(_)));
    let pays_in_bf16 = |node: &Node| match (&node.op, node.op.convolution()) {
        (Op::ConvolveFilterGradient(_), Some(geometry)) => {
            geometry.channels.min(geometry.filters) / geometry.groups >= 16
        }
        (_, Some(geometry)) => {
            geometry.groups == 1 || geometry.groups < geometry.channels || !trains && matches!(node.op, Op::Convolve(_))
        }
        // A matrix that is packed anew in each pass costs more than it saves.
        _ => !trains && stable[owners[node.inputs[1]]],
    };
    let calibration: &Calibration = &graph.calibration;
    let dtype = |node: &Node| {
        let dtype = match target.mixed_precision? {
            Precision::Int8 => DType::Quantized(*calibration.get(&*node.layer)?),
            _ => DType::Bf16,
        };
        (can_narrow(&node.op, dtype) && (dtype != DType::Bf16 || pays_in_bf16(node))).then_some(dtype)
    };
    graph.nodes.iter().map(dtype).collect()
}

fn needs(graph: &Graph, operand_dtypes: &[Option<DType>], target: &Target) -> Vec<Need> {
    let mut needs: Vec<Need> =
        graph.kept().into_iter().map(|kept| if kept { Need::Exact } else { Need::Unread }).collect();
    for (node, &operand_dtype) in graph.nodes.iter().zip(operand_dtypes).rev() {
        let of_results = node.outputs.iter().fold(Need::Unread, |need, &value| need.and(needs[value]));
        let quantization = of_results.quantization();
        let is_whole = |value: usize, shape: &[usize]| graph.values[value].shape == shape;
        for (position, value) in node.operands().enumerate() {
            let need = match (&node.op, operand_dtype) {
                (_, Some(dtype)) if position < narrow_inputs(node) => Need::Operand(dtype),
                (Op::ConvolveFilterGradient(_), _) => Need::Exact,
                (_, Some(_)) if position == 1 || node.epilogue.bias == Some(value) => Need::Exact,
                (_, Some(_)) => Need::Rough,
                (Op::Reshape, _) => of_results,
                // BatchNorm's sums.
                (Op::Reduce { domain, .. }, _) => {
                    let is_image = position < node.inputs.len() && is_whole(value, domain);
                    if is_image && target.mixed_precision == Some(Precision::Bf16) { Need::Rough } else { Need::Exact }
                }
                _ if of_results == Need::Exact || !mixes_dtypes(node) => Need::Exact,
                (Op::Map(_), _) if !is_whole(value, &graph.values[node.outputs[0]].shape) => Need::Exact,
                (Op::Map(_), _) => {
                    quantization.filter(|&range| clamps_beyond(node, range)).map_or(Need::Rough, Need::Within)
                }
                (Op::Pool(pooling), _) if pooling.method == PoolMethod::Average => Need::Rough,
                _ => quantization.map_or(Need::Rough, Need::Within),
            };
            needs[value] = needs[value].and(need);
        }
    }
    needs
}

/// Whether a node other than a product reads and writes any dtypes.
fn mixes_dtypes(node: &Node) -> bool {
    match node.op {
        Op::Map(_) | Op::Concat { .. } => true,
        Op::Pool(_) => node.values().count() == 2,
        _ => false,
    }
}

fn makes_channels_last(graph: &Graph, copy: &Node) -> bool {
    let (from, to) = (&graph.values[copy.inputs[0]], &graph.values[copy.outputs[0]]);
    copy.epilogue.is_empty()
        && matches!(&copy.op, Op::Copy { offsets } if offsets.iter().all(|&offset| offset == 0))
        && from.shape == to.shape
        && [from.layout, to.layout] == [Layout::RowMajor, Layout::ChannelsLast]
}

/// Whether a node does nothing but clamp its input, and only where this quantisation saturates anyway.
fn clamps_beyond(node: &Node, quantization: Quantization) -> bool {
    let (Op::Map(Formula { terms, results }), [_], [_]) = (&node.op, &node.inputs[..], &node.outputs[..]) else {
        return false;
    };
    let is_code =
        |term: usize, code| matches!(terms[term], Term::Constant(bound) if quantization.quantize(bound) == code);
    let mut term = results[0];
    loop {
        term = match terms[term] {
            Term::Input(_) => return true,
            Term::Unary(Unary::Relu, x) if quantization.zero_point() == 0 => x,
            Term::Binary(Binary::Max, x, bound) if is_code(bound, 0) => x,
            Term::Binary(Binary::Min, x, bound) if is_code(bound, u8::MAX) => x,
            _ => return false,
        }
    }
}
