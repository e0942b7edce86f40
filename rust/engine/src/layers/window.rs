//! The window of `convolution_param`, which Convolution, Deconvolution and Im2col share.

use ferrocaffe_proto::schema::ConvolutionParameter;

use crate::ir::{Axis, Convolution};
use crate::shape::{self, Shape, describe};
use crate::{Result, ensure, error};

/// Kernel, stride, padding and dilation along each spatial axis.
pub struct Window {
    pub channel_axis: usize,
    /// Their `input` and `output` are not set.
    pub axes: Vec<Axis>,
}

impl Window {
    pub fn new(param: &ConvolutionParameter, bottom: &[usize]) -> Result<Self> {
        let temporal = param.kernel_depth.or(param.temporal_stride).or(param.temporal_pad);
        ensure!(temporal.is_none(), Definition, "only Convolution3D takes kernel_depth and the temporal settings");
        let channel_axis = shape::axis_index(bottom, param.axis())?;
        let count = bottom.len() - channel_axis - 1;
        let kernels = per_axis("kernel_size", &param.kernel_size, [param.kernel_h, param.kernel_w], None, count)?;
        let strides = per_axis("stride", &param.stride, [param.stride_h, param.stride_w], Some(1), count)?;
        let pads = per_axis("pad", &param.pad, [param.pad_h, param.pad_w], Some(0), count)?;
        let dilations = per_axis("dilation", &param.dilation, [None; 2], Some(1), count)?;
        for (name, values) in [("kernel size", &kernels), ("stride", &strides), ("dilation", &dilations)] {
            ensure!(!values.contains(&0), Definition, "the {name} is {}, but must be at least 1", describe(values));
        }
        let axis = |i: usize| Axis {
            kernel: kernels[i],
            stride: strides[i],
            pad: pads[i],
            dilation: dilations[i],
            ..Axis::UNIT
        };
        Ok(Self { channel_axis, axes: (0..count).map(axis).collect() })
    }

    pub fn kernel(&self) -> impl Iterator<Item = usize> {
        self.axes.iter().map(|axis| axis.kernel)
    }

    /// The axes before the channels, the channels, and the spatial sizes.
    pub fn split<'s>(&self, bottom: &'s [usize]) -> Result<(&'s [usize], usize, &'s [usize])> {
        let needed = self.channel_axis + 1 + self.axes.len();
        ensure!(bottom.len() == needed, Shape, "a bottom of shape {} does not have {needed} axes", describe(bottom));
        Ok((&bottom[..self.channel_axis], bottom[self.channel_axis], &bottom[self.channel_axis + 1..]))
    }

    /// The convolution of an input of this shape, and the shape of its output as the net sees it.
    pub fn over(&self, input: &[usize], filters: usize, groups: usize) -> Result<(Convolution, Shape)> {
        let (leading, channels, sizes) = self.split(input)?;
        let mut axes = vec![Axis::UNIT; 2_usize.saturating_sub(sizes.len())];
        let mut output_shape = [leading, &[filters]].concat();
        for (axis, &size) in self.axes.iter().zip(sizes) {
            let (span, padded) = (axis.dilation * (axis.kernel - 1) + 1, size + 2 * axis.pad);
            ensure!(padded <= shape::MAX_COUNT, Shape, "the padding {} is too large", axis.pad);
            ensure!(
                span <= padded,
                Shape,
                "the kernel spans {span}, more than the {padded} of the padded input {}",
                describe(input)
            );
            let output = (padded - span) / axis.stride + 1;
            // What a lone window or tap never uses is normalised, so that backends see no absurd values.
            let stride = if output == 1 { axis.stride.min(padded) } else { axis.stride };
            let dilation = if axis.kernel == 1 { 1 } else { axis.dilation };
            axes.push(Axis { input: size, output, stride, dilation, ..*axis });
            output_shape.push(output);
        }
        Ok((Convolution { batch: shape::count(leading), channels, filters, groups, axes }, output_shape))
    }
}

/// A setting that is given once, once for each axis, or as `_h` and `_w`.
fn per_axis(name: &str, list: &[u32], pair: [Option<u32>; 2], default: Option<u32>, axes: usize) -> Result<Shape> {
    let stem = name.trim_end_matches("_size");
    let values = if pair != [None; 2] {
        ensure!(axes == 2, Definition, "{stem}_h and {stem}_w need two spatial axes, but there are {axes}");
        ensure!(list.is_empty(), Definition, "give either {name} or {stem}_h and {stem}_w, not both");
        pair.map(Option::unwrap_or_default).to_vec()
    } else if list.len() == axes {
        list.to_vec()
    } else {
        ensure!(list.len() <= 1, Definition, "{name} is given {} times for {axes} spatial axes", list.len());
        vec![list.first().copied().or(default).ok_or_else(|| error!(Definition, "{name} is missing"))?; axes]
    };
    Ok(values.into_iter().map(|value| value as usize).collect())
}
