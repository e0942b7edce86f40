//! Layers that work element by element, and Reduction.

use ferrocaffe_proto::schema::eltwise_parameter::EltwiseOp;
use ferrocaffe_proto::schema::reduction_parameter::ReductionOp;

use super::Tops;
use crate::io::Io;
use crate::schema::{Attribute, FLOAT};

pub fn relu<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    Ok(vec![match io.definition().relu_param.unwrap_or_default().negative_slope() {
        0.0 => io.x().apply("Relu"),
        slope => io.x().then("LeakyRelu", &[], &[Attribute::float("alpha", slope)]),
    }])
}

pub fn elu<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let alpha = io.definition().elu_param.unwrap_or_default().alpha();
    Ok(vec![io.x().then("Elu", &[], &[Attribute::float("alpha", alpha)])])
}

/// Where the bounds cross, Caffe gives the lower one.
pub fn clip<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().clip_param.unwrap_or_default();
    Ok(vec![io.x().clip(param.min, param.max.max(param.min))])
}

pub fn dropout<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().dropout_param.unwrap_or_default();
    Ok(vec![io.x() * if param.scale_train() { 1.0 } else { 1.0 - param.dropout_ratio() }])
}

pub fn swish<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let beta = io.definition().swish_param.unwrap_or_default().beta();
    Ok(vec![io.x() * (io.x() * beta).apply("Sigmoid")])
}

pub fn threshold<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let threshold = io.definition().threshold_param.unwrap_or_default().threshold();
    Ok(vec![io.x().with("Greater", io.graph.scalar(threshold)).cast(FLOAT)])
}

/// A base of -1 stands for e.
fn ln_of_base(base: f32) -> f32 {
    if base == -1.0 { 1.0 } else { base.ln() }
}

pub fn exp<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().exp_param.unwrap_or_default();
    let ln_base = ln_of_base(param.base());
    Ok(vec![(io.x() * (ln_base * param.scale()) + ln_base * param.shift()).apply("Exp")])
}

pub fn log<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().log_param.unwrap_or_default();
    Ok(vec![(io.x() * param.scale() + param.shift()).apply("Log") / ln_of_base(param.base())])
}

pub fn power<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().power_param.unwrap_or_default();
    Ok(vec![(io.x() * param.scale() + param.shift()).power(param.power())])
}

pub fn eltwise<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().eltwise_param.clone().unwrap_or_default();
    let operator = match param.operation() {
        EltwiseOp::Sum => "Add",
        EltwiseOp::Prod => "Mul",
        EltwiseOp::Max => "Max",
    };
    let coefficient = |index| param.coeff.get(index).copied().filter(|_| operator == "Add").unwrap_or(1.0);
    let term = |index: usize| io.bottoms[index] * coefficient(index);
    Ok(vec![(1..io.bottoms.len()).fold(term(0), |result, index| result.with(operator, term(index)))])
}

pub fn bias<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let axis = io.definition().bias_param.clone().unwrap_or_default().axis();
    let addend = if io.bottoms.len() > 1 { io.aligned_bottom(1, axis) } else { io.aligned_param(0, "bias", axis) };
    Ok(vec![io.x() + addend?])
}

pub fn scale<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().scale_param.clone().unwrap_or_default();
    let axis = param.axis();
    let factors = if io.bottoms.len() > 1 { io.aligned_bottom(1, axis) } else { io.aligned_param(0, "scale", axis) };
    let scaled = io.x() * factors?;
    if !param.bias_term() {
        return Ok(vec![scaled]);
    }
    Ok(vec![scaled + io.aligned_param(io.layer.params().len() - 1, "bias", axis)?])
}

pub fn reduction<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().reduction_param.unwrap_or_default();
    let operator = match param.operation() {
        ReductionOp::Sum => "ReduceSum",
        ReductionOp::Mean => "ReduceMean",
        ReductionOp::Asum => "ReduceL1",
        ReductionOp::Sumsq => "ReduceSumSquare",
    };
    Ok(vec![io.x().reduce(operator, io.axis(param.axis())?..io.shape().len(), false) * param.coeff()])
}
