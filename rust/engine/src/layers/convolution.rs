//! Convolution over any number of spatial axes, with one set of filters for all its bottoms, and Deconvolution.

use ferrocaffe_proto::schema::ConvolutionParameter;

use super::window::Window;
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::shape::{self, Shape, describe};
use crate::{Result, ensure, ir};

struct Convolution {
    window: Window,
    /// The channels of the bottoms, and of the tops.
    inputs: usize,
    outputs: usize,
    groups: usize,
    /// A Deconvolution is the transpose of a convolution from its top to its bottom.
    transposed: bool,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    create_with(setup, &setup.definition.convolution_param.clone().unwrap_or_default(), false)
}

pub(super) fn create_transposed(setup: &mut Setup<'_>) -> Result<Logic> {
    create_with(setup, &setup.definition.convolution_param.clone().unwrap_or_default(), true)
}

pub(super) fn create_with(setup: &mut Setup<'_>, param: &ConvolutionParameter, transposed: bool) -> Result<Logic> {
    let bottoms = setup.bottoms.len();
    setup.expect(1.., bottoms..=bottoms)?;
    let window = Window::new(param, &setup.bottoms[0])?;
    let inputs = setup.bottoms[0][window.channel_axis];
    let (outputs, groups) = (param.num_output() as usize, param.group() as usize);
    ensure!(outputs > 0, Definition, "num_output must be at least 1");
    ensure!(
        groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
        Definition,
        "group {groups} must divide both the {inputs} input channels and num_output {outputs}"
    );
    let channels = if transposed { [inputs, outputs / groups] } else { [outputs, inputs / groups] };
    setup.add_param(channels.into_iter().chain(window.kernel()).collect(), param.weight_filler.as_ref());
    if param.bias_term() {
        setup.add_param(vec![outputs], param.bias_filler.as_ref());
    }
    Logic::lowered(Convolution { window, inputs, outputs, groups, transposed })
}

impl Convolution {
    /// The convolution that this layer does or transposes, and the top's shape.
    fn geometry(&self, bottom: &[usize]) -> Result<(ir::Convolution, Shape)> {
        let Self { ref window, inputs, outputs, groups, transposed } = *self;
        let (leading, given, sizes) = window.split(bottom)?;
        ensure!(
            given == inputs,
            Shape,
            "a bottom of shape {} has {given} channels, but the filters take {inputs}",
            describe(bottom)
        );
        if !transposed {
            return window.over(bottom, outputs, groups);
        }
        let mut top_shape = [leading, &[outputs]].concat();
        for (&ir::Axis { kernel, stride, pad, dilation, .. }, &size) in window.axes.iter().zip(sizes) {
            let reach = (dilation * (kernel - 1) + 1).saturating_add(stride * size.saturating_sub(1));
            let has_output = size > 0 && reach > 2 * pad;
            ensure!(has_output, Shape, "input {} with padding {pad} leaves no output", describe(bottom));
            top_shape.push(reach - 2 * pad);
        }
        shape::check(&top_shape)?;
        Ok((window.over(&top_shape, inputs, groups)?.0, top_shape))
    }

    /// The shapes of a bottom and of its top, as the operations take them.
    fn operand_shapes(&self, geometry: &ir::Convolution) -> [Shape; 2] {
        let (input, output) = (geometry.input_shape(), geometry.output_shape());
        if self.transposed { [output, input] } else { [input, output] }
    }
}

impl Layer for Convolution {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let apply = if self.transposed { ir::Var::convolve_input_gradient } else { ir::Var::convolve };
        let top = |index| {
            let (geometry, top_shape) = self.geometry(&io.bottom(index).shape())?;
            let x = io.bottom(index).reshape(&self.operand_shapes(&geometry)[0]);
            let filter = io.param(0).reshape(&geometry.filter_shape());
            Ok(apply(x, filter, io.optional_param(1), &geometry).reshape(&top_shape))
        };
        (0..io.bottom_count()).map(top).collect()
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let transpose = if self.transposed { ir::Var::convolve } else { ir::Var::convolve_input_gradient };
        for index in 0..io.bottom_count() {
            let (geometry, _) = self.geometry(&io.bottom(index).shape())?;
            let [bottom, top] = self.operand_shapes(&geometry);
            let (x, filter) = (io.bottom(index).reshape(&bottom), io.param(0).reshape(&geometry.filter_shape()));
            let dy = io.top_diff(index).reshape(&top);
            io.set_bottom_diff(index, || transpose(dy, filter, None, &geometry));
            let (image, features) = if self.transposed { (dy, x) } else { (x, dy) };
            io.add_param_diff(0, || image.convolve_filter_gradient(features, &geometry));
            io.add_param_diff(1, || dy.sum_per_channel());
        }
        Ok(())
    }
}
