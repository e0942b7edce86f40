//! Layers that normalise.

use ferrocaffe_engine::NetLayer;
use ferrocaffe_engine::layers::uses_global_stats;
use ferrocaffe_proto::schema::lrn_parameter::NormRegion;

use super::Tops;
use crate::graph::Value;
use crate::io::Io;
use crate::schema::Attribute;

pub fn softmax<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let axis = io.axis(io.definition().softmax_param.unwrap_or_default().axis())?;
    Ok(vec![io.x().then("Softmax", &[], &[Attribute::int("axis", axis)])])
}

fn has_scale_and_bias(layer: &NetLayer) -> bool {
    layer.definition.batch_norm_param.as_ref().is_some_and(|param| param.has_scale_and_bias())
}

/// Whether a BatchNorm and the Scale after it are together one BatchNormalization.
pub fn absorbs(layer: &NetLayer, next: &NetLayer) -> bool {
    let is_pair = layer.type_name() == "BatchNorm" && next.type_name() == "Scale" && next.bottoms == layer.tops;
    let scale = next.definition.scale_param.clone().unwrap_or_default();
    is_pair
        && uses_global_stats(&layer.definition)
        && !has_scale_and_bias(layer)
        && scale.axis() == 1
        && scale.num_axes() == 1
}

/// Caffe stores sums of means and of variances, and the number by which to divide them. NVIDIA's fork stores the
/// quotients, and then a scale and a bias.
pub fn batch_norm<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (axes, eps) = (io.shape().len(), io.definition().batch_norm_param.clone().unwrap_or_default().eps());
    let is_nvidias = has_scale_and_bias(io.layer);
    if !uses_global_stats(io.definition()) {
        let mean = |values: Value<'g>| values.reduce("ReduceMean", (0..axes).filter(|&axis| axis != 1), true);
        let deviation = io.x() - mean(io.x());
        let y = deviation / (mean(deviation * deviation) + eps).apply("Sqrt");
        let learned = |index, role| io.aligned_param(index, role, i32::from(axes > 1));
        return Ok(vec![if is_nvidias { y * learned(3, "scale")? + learned(4, "bias")? } else { y }]);
    }
    let (weight, channels) = (if is_nvidias { 1.0 } else { io.param_values(2)?[0] }, io.layer.params()[0].count());
    let factor = if weight == 0.0 { 0.0 } else { weight.recip() };
    let mut operands = Vec::new();
    for (index, (role, neutral)) in [("scale", 1.0), ("bias", 0.0)].into_iter().enumerate() {
        let learned = io.absorbed.map_or(&io.layer.params()[3..], NetLayer::params).get(index);
        let values = learned.map_or_else(|| Ok(vec![neutral; channels]), |blob| blob.data().to_vec())?;
        operands.push(io.graph.floats(role, &[channels], &values));
    }
    for (index, role) in ["mean", "variance"].into_iter().enumerate() {
        let values: Vec<f32> = io.param_values(index)?.iter().map(|sum| sum * factor).collect();
        operands.push(io.graph.floats(role, &[channels], &values));
    }
    let shape = if axes < 2 { vec![io.product(io.shape()), io.size(1)] } else { io.shape().to_vec() };
    let x = io.reshape(io.x(), io.shape(), &shape);
    Ok(vec![io.as_top(x.then("BatchNormalization", &operands, &[Attribute::float("epsilon", eps)]), &shape)])
}

pub fn lrn<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (x, param) = (io.x(), io.definition().lrn_param.unwrap_or_default());
    let (size, alpha, beta) = (param.local_size() as usize, param.alpha(), param.beta());
    let is_across = param.norm_region() == NormRegion::AcrossChannels;
    // Runtimes refuse other values.
    if is_across && alpha > 0.0 && beta > 0.0 {
        let [alpha, beta, bias] =
            [("alpha", alpha), ("beta", beta), ("bias", param.k())].map(|(name, value)| Attribute::float(name, value));
        return Ok(vec![x.then("LRN", &[], &[Attribute::int("size", size), alpha, beta, bias])]);
    }
    let average = |values: Value<'g>, kernel: &[usize]| {
        let pads = Attribute::ints("pads", kernel.iter().chain(kernel).map(|size| size / 2));
        let window = Attribute::ints("kernel_shape", kernel.iter().copied());
        values.then("AveragePool", &[], &[window, pads, Attribute::int("count_include_pad", 1)])
    };
    // Within a channel, Caffe takes `k` to be 1.
    let divisor = match is_across {
        true => average((x * x).unsqueeze(1), &[size, 1, 1]).squeeze(1) * alpha + param.k(),
        false => average(x * x, &[size, size]) * alpha + 1.0,
    };
    Ok(vec![x * divisor.power(-beta)])
}

pub fn mvn<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (x, param) = (io.as_top(io.x(), io.shape()), io.definition().mvn_param.unwrap_or_default());
    let mean = |values: Value<'g>| values.reduce("ReduceMean", if param.across_channels() { 1..4 } else { 2..4 }, true);
    let centred = x - mean(x);
    Ok(vec![match param.normalize_variance() {
        true => centred / (mean(centred * centred).apply("Sqrt") + param.eps()),
        false => centred,
    }])
}
