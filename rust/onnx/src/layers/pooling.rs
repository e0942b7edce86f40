//! Pooling. Caffe rounds the output's size up, and its averages count the padding but not what overhangs it.
//!
//! Runtimes disagree about `ceil_mode`, so the overhang is written as more padding at the end, and ONNX rounds down.

use ferrocaffe_engine::layers::Pooling;
use ferrocaffe_proto::schema::pooling_parameter::PoolMethod;

use super::Tops;
use crate::graph::Value;
use crate::io::Io;
use crate::schema::{Attribute, FLOAT};
use crate::sizes::Size;

/// How a window moves along one axis.
#[derive(Clone, Copy)]
struct Axis {
    kernel: usize,
    stride: usize,
    pad: usize,
    /// Beyond the padding at the end.
    overhang: usize,
    /// Whether Caffe has a last window that lies wholly outside the image.
    ends_empty: bool,
}

impl Axis {
    fn fitted(kernel: usize, stride: usize, pad: usize, [input, output]: [usize; 2]) -> Axis {
        let ends_empty = (output - 1) * stride >= input + pad;
        let reach = (output - 1 - usize::from(ends_empty)) * stride + kernel;
        Axis { kernel, stride, pad, overhang: reach.saturating_sub(input + 2 * pad), ends_empty }
    }

    /// Rounds up for an input of any size, short of a window that starts in the padding.
    fn rounding_up(kernel: usize, stride: usize, pad: usize) -> Axis {
        Axis { kernel, stride, pad, overhang: (stride - 1).min(kernel - 1 - pad), ends_empty: false }
    }
}

struct Window([Axis; 2]);

impl Window {
    fn attributes(&self, pad: fn(&Axis) -> usize) -> Vec<Attribute> {
        let Self(axes) = self;
        let pads = axes.iter().map(pad).chain(axes.iter().map(|axis| pad(axis) + axis.overhang));
        let kernel = Attribute::ints("kernel_shape", axes.map(|axis| axis.kernel));
        vec![kernel, Attribute::ints("strides", axes.map(|axis| axis.stride)), Attribute::ints("pads", pads)]
    }

    fn with_empty_windows<'g>(&self, pooled: Value<'g>, value: f32) -> Value<'g> {
        let [rows, columns] = self.0.map(|axis| usize::from(axis.ends_empty));
        pooled.pad(&[0; 4], &[0, 0, rows, columns], value)
    }

    fn average<'g>(&self, x: Value<'g>) -> Value<'g> {
        let (x, mut attributes, counts_pads) = if self.0.iter().all(|axis| axis.overhang == 0) {
            (x, self.attributes(|axis| axis.pad), true)
        } else {
            // ONNX counts all padding or none, so the part that counts is added first.
            let pads = [0, 0, self.0[0].pad, self.0[1].pad];
            (x.pad(&pads, &pads, 0.0), self.attributes(|_| 0), false)
        };
        attributes.push(Attribute::int("count_include_pad", counts_pads.into()));
        self.with_empty_windows(x.then("AveragePool", &[], &attributes), 0.0)
    }

    fn apply<'g>(&self, x: Value<'g>, method: PoolMethod) -> Value<'g> {
        match method {
            PoolMethod::Max => {
                self.with_empty_windows(x.then("MaxPool", &[], &self.attributes(|axis| axis.pad)), f32::MIN)
            }
            PoolMethod::Ave => self.average(x),
            PoolMethod::Stochastic => expected_draw(x, |values| self.average(values)),
        }
    }

    /// The maxima, and their positions within each plane. ONNX counts positions through the whole blob.
    fn maxima_and_positions<'g>(&self, x: Value<'g>) -> Vec<Value<'g>> {
        let pooled = x.graph.node_with_outputs("MaxPool", &[x], &self.attributes(|axis| axis.pad), 2);
        let positions = pooled[1].with("Mod", x.sizes([2]) * x.sizes([3])).cast(FLOAT);
        vec![self.with_empty_windows(pooled[0], f32::MIN), self.with_empty_windows(positions, -1.0)]
    }
}

/// What stochastic pooling gives outside training.
fn expected_draw<'g>(x: Value<'g>, average: impl Fn(Value<'g>) -> Value<'g>) -> Value<'g> {
    average(x * x) / (average(x) + f32::MIN_POSITIVE)
}

fn global(x: Value<'_>, method: PoolMethod) -> Value<'_> {
    match method {
        PoolMethod::Max => x.apply("GlobalMaxPool"),
        PoolMethod::Ave => x.apply("GlobalAveragePool"),
        PoolMethod::Stochastic => expected_draw(x, |values| values.apply("GlobalAveragePool")),
    }
}

pub fn pooling<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (param, has_positions) = (io.definition().pooling_param.unwrap_or_default(), io.top_shapes.len() > 1);
    if param.global_pooling() && !has_positions {
        return Ok(vec![global(io.x(), param.pool())]);
    }
    let settings = Pooling::new(&param, io.definition().phase())?;
    let window = Window([0, 1].map(|index| {
        let sizes = [&io.shape()[2 + index], &io.top_shapes[0][2 + index]];
        let kernel = settings.kernel.map_or_else(|| io.pin(sizes[0]), |kernel| kernel[index]);
        let (stride, pad) = (settings.stride[index], settings.pad[index]);
        let rounding_up = Axis::rounding_up(kernel, stride, pad);
        if !settings.rounds_up {
            Axis { overhang: 0, ..rounding_up }
        } else if sizes[0].fixed().is_some() || (stride > kernel && settings.pad == [0; 2]) {
            Axis::fitted(kernel, stride, pad, sizes.map(|size| io.pin(size)))
        } else {
            rounding_up
        }
    }));
    Ok(if has_positions { window.maxima_and_positions(io.x()) } else { vec![window.apply(io.x(), param.pool())] })
}

/// SPP. Its kernels follow the image's size, but in ONNX they are constants.
pub fn pyramid<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let param = io.definition().spp_param.unwrap_or_default();
    let method = PoolMethod::try_from(i32::from(param.pool())).unwrap_or_default();
    let whole = global(io.x(), method);
    if param.pyramid_height() == 1 {
        return Ok(vec![whole]);
    }
    let level = |level: u32| {
        let axis = |size: &Size| {
            let (size, bins) = (io.pin(size), 1 << level);
            let kernel = size.div_ceil(bins);
            Axis::rounding_up(kernel, kernel, (kernel * bins - size).div_ceil(2))
        };
        Window([axis(&io.shape()[2]), axis(&io.shape()[3])]).apply(io.x(), method)
    };
    let levels = [whole].into_iter().chain((1..param.pyramid_height()).map(level));
    Ok(vec![io.graph.concat(&levels.map(|bins| bins.flatten(1)).collect::<Vec<_>>(), 1)])
}
