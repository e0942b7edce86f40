//! Convolutions, matrix products and look-ups.

use ferrocaffe_engine::ir::Axis;
use ferrocaffe_engine::layers::forks::convolution::with_time_axis;
use ferrocaffe_engine::{Result, layers, shape};
use ferrocaffe_proto::headroom;

use super::Tops;
use crate::graph::Value;
use crate::io::Io;
use crate::schema::{Attribute, INT64};
use crate::sizes::Size;

/// The window of `convolution_param`, over bottoms with any number of axes before and after their channels.
struct Window {
    channel_axis: usize,
    kernel: Vec<usize>,
    attributes: Vec<Attribute>,
}

impl Window {
    fn new(io: &Io<'_, '_>) -> Result<Window> {
        let param = io.definition().convolution_param.clone().unwrap_or_default();
        let param = if io.layer.type_name() == "Convolution3D" { with_time_axis(param)? } else { param };
        let layers::Window { channel_axis, mut axes } = layers::Window::new(&param, &io.layer.io.bottoms[0].shape())?;
        if axes.is_empty() {
            // ONNX needs a spatial axis.
            axes.push(Axis::UNIT);
        }
        let per_axis = |setting: fn(&Axis) -> usize| axes.iter().map(setting).collect::<Vec<_>>();
        let kernel = per_axis(|axis| axis.kernel);
        let attributes = vec![
            Attribute::ints("kernel_shape", kernel.clone()),
            Attribute::ints("strides", per_axis(|axis| axis.stride)),
            Attribute::ints("pads", per_axis(|axis| axis.pad).repeat(2)),
            Attribute::ints("dilations", per_axis(|axis| axis.dilation)),
        ];
        Ok(Window { channel_axis, kernel, attributes })
    }

    /// Applies the operator to each bottom.
    fn apply<'g>(&self, io: &Io<'_, 'g>, operator: &str, operands: &[Value<'g>], groups: usize) -> Vec<Value<'g>> {
        let attributes = [&self.attributes[..], &[Attribute::int("group", groups)]].concat();
        let batched = |shape: &[Size]| {
            let mut batched = [&[io.product(&shape[..self.channel_axis])], &shape[self.channel_axis..]].concat();
            batched.resize(2 + self.kernel.len(), io.size(1));
            batched
        };
        let top = |index: usize| {
            let (bottom, top) = (&io.bottom_shapes[index], &io.top_shapes[index]);
            let x = io.reshape(io.bottoms[index], bottom, &batched(bottom));
            io.reshape(x.then(operator, operands, &attributes), &batched(top), top)
        };
        (0..io.bottoms.len()).map(top).collect()
    }
}

/// Caffe and ONNX order the filters of both `Conv` and `ConvTranspose` alike.
pub fn convolution<'g>(io: &Io<'_, 'g>, operator: &str) -> Tops<'g> {
    let (window, filters) = (Window::new(io)?, io.layer.params()[0].shape());
    let grouped = if operator == "Conv" { io.shape() } else { &io.top_shapes[0] };
    let groups = io.pin(&grouped[window.channel_axis]) / filters[1].max(1);
    Ok(window.apply(io, operator, &io.weights_and_bias(&[&filters[..2], &window.kernel].concat())?, groups))
}

/// A convolution of each channel with filters that each pick one tap.
pub fn im2col<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let window = Window::new(io)?;
    let (channels, taps) = (io.pin(&io.shape()[window.channel_axis]), shape::count(&window.kernel));
    let shape = [&[channels * taps, 1], &window.kernel[..]].concat();
    shape::check(&shape)?;
    let _room = headroom::claim(3 * shape::count(&shape) * size_of::<f32>(), 3)?;
    let identity: Vec<f32> = (0..taps * taps).map(|index| u8::from(index / taps == index % taps).into()).collect();
    Ok(window.apply(io, "Conv", &[io.graph.floats("taps", &shape, &identity.repeat(channels))], channels))
}

pub fn inner_product<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().inner_product_param.clone().unwrap_or_default();
    let axis = io.axis(param.axis())?;
    let x = if axis == 1 && io.shape().len() == 2 { io.x() } else { io.x().flatten(axis) };
    let mut operands = io.weights_and_bias(&io.layer.params()[0].shape())?;
    if param.normalize() {
        let along = [Attribute::int("axis", (!param.transpose()).into())];
        operands[0] = operands[0].then("LpNormalization", &[], &along);
    }
    let product = x.then("Gemm", &operands, &[Attribute::int("transB", (!param.transpose()).into())]);
    Ok(vec![io.as_top(product, &[io.product(&io.shape()[..axis]), io.size(param.num_output() as usize)])])
}

pub fn embed<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let operands = io.weights_and_bias(&io.layer.params()[0].shape())?;
    let rows = operands[0].gather(0, io.x().cast(INT64));
    Ok(vec![operands.get(1).map_or(rows, |&bias| rows + bias)])
}
