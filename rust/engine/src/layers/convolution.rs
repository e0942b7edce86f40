//! Convolution over any number of spatial axes, with one set of filters for all its bottoms.

use ferrocaffe_proto::schema::ConvolutionParameter;

use super::window::Window;
use super::{Layer, LayerIo, Logic, Setup};
use crate::shape::{self, Shape, describe};
use crate::{Result, ensure, ir};

/// The settings of a convolution or a deconvolution.
pub(super) struct Filters {
    pub window: Window,
    /// The channels of the bottoms, and of the tops.
    pub inputs: usize,
    pub outputs: usize,
    pub groups: usize,
}

impl Filters {
    /// Also declares the parameters. Transposed filters have the input channels first.
    pub fn new(setup: &mut Setup<'_>, transposed: bool) -> Result<Self> {
        Self::with(setup, &setup.definition.convolution_param.clone().unwrap_or_default(), transposed)
    }

    fn with(setup: &mut Setup<'_>, param: &ConvolutionParameter, transposed: bool) -> Result<Self> {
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
        Ok(Self { window, inputs, outputs, groups })
    }

    /// The axes before a bottom's channels, and its spatial sizes.
    pub fn split<'s>(&self, bottom: &'s [usize]) -> Result<(&'s [usize], &'s [usize])> {
        let ((leading, given, sizes), needed) = (self.window.split(bottom)?, self.inputs);
        ensure!(
            given == needed,
            Shape,
            "a bottom of shape {} has {given} channels, but the filters take {needed}",
            describe(bottom)
        );
        Ok((leading, sizes))
    }
}

struct Convolution(Filters);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    Logic::lowered(Convolution(Filters::new(setup, false)?))
}

/// The forks' depthwise types, in which each channel is a group whether or not the definition says so.
pub(super) fn create_depthwise(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1.., 1..)?;
    let mut param = setup.definition.convolution_param.clone().unwrap_or_default();
    let channels = setup.bottoms[0][shape::axis_index(&setup.bottoms[0], param.axis())?] as u32;
    param.group = param.group.filter(|&group| group != 1).or(Some(channels));
    param.num_output.get_or_insert(channels);
    Logic::lowered(Convolution(Filters::with(setup, &param, false)?))
}

impl Convolution {
    fn geometry(&self, bottom: &[usize]) -> Result<(ir::Convolution, Shape)> {
        self.0.split(bottom)?;
        self.0.window.over(bottom, self.0.outputs, self.0.groups)
    }
}

impl Layer for Convolution {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        for index in 0..io.bottom_count() {
            let (geometry, top_shape) = self.geometry(&io.bottom(index).shape())?;
            let x = io.bottom(index).reshape(&geometry.input_shape());
            let filter = io.param(0).reshape(&geometry.filter_shape());
            io.set_top(index, x.convolve(filter, io.optional_param(1), &geometry).reshape(&top_shape));
        }
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        for index in 0..io.bottom_count() {
            let (geometry, _) = self.geometry(&io.bottom(index).shape())?;
            let x = io.bottom(index).reshape(&geometry.input_shape());
            let filter = io.param(0).reshape(&geometry.filter_shape());
            let dy = io.top_diff(index).reshape(&geometry.output_shape());
            io.set_bottom_diff(index, || dy.convolve_input_gradient(filter, None, &geometry));
            io.add_param_diff(0, || x.convolve_filter_gradient(dy, &geometry));
            io.add_param_diff(1, || dy.sum_per_channel());
        }
        Ok(())
    }
}
