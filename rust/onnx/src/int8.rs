//! An int8 layer as ONNX has it: a float operator whose input and weights pass through `DequantizeLinear`.

use ferrocaffe_engine::Result;
use ferrocaffe_engine::ir::Quantization;
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::weights::QuantizedWeights;

use crate::graph::Value;
use crate::io::Io;
use crate::schema::{Attribute, INT8, UINT8};

/// The value, rounded to the numbers that its codes stand for.
pub fn rounded(value: Value<'_>, quantization: Quantization) -> Value<'_> {
    let scale = value.graph.floats("input_scale", &[], &[quantization.scale()]);
    let zero_point = value.graph.constant("input_zero_point", &[], UINT8, vec![quantization.zero_point()]);
    value.then("QuantizeLinear", &[scale, zero_point], &[]).then("DequantizeLinear", &[scale, zero_point], &[])
}

/// The layer's first parameter, stored as codes with a scale for each position along an axis.
pub fn weights<'g>(io: &Io<'_, 'g>, shape: &[usize], axis: usize) -> Result<Value<'g>> {
    let QuantizedWeights { scales, codes, .. } =
        io.layer.params()[0].data().read(|values| QuantizedWeights::new(shape, values, axis))??;
    let _room = headroom::claim(5 * scales.len(), 2)?;
    let zero_points = io.graph.constant("weights_zero_points", &[scales.len()], INT8, vec![0; scales.len()]);
    let operands = [io.graph.floats("weights_scales", &[scales.len()], &scales), zero_points];
    Ok(io.graph.constant("weights", shape, INT8, codes).then(
        "DequantizeLinear",
        &operands,
        &[Attribute::int("axis", axis)],
    ))
}
