//! Convolution over any number of spatial axes, with one set of filters for all its bottoms.

use super::window::Window;
use super::{Layer, LayerIo, Logic, Setup};
use crate::shape::{Shape, describe};
use crate::{Result, ensure, ir};

struct Convolution {
    window: Window,
    channels: usize,
    filters: usize,
    groups: usize,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let bottoms = setup.bottoms.len();
    setup.expect(1.., bottoms..=bottoms)?;
    let param = setup.definition.convolution_param.clone().unwrap_or_default();
    let window = Window::new(&param, &setup.bottoms[0])?;
    let channels = setup.bottoms[0][window.channel_axis];
    let (filters, groups) = (param.num_output() as usize, param.group() as usize);
    ensure!(filters > 0, Definition, "num_output must be at least 1");
    ensure!(
        groups > 0 && channels.is_multiple_of(groups) && filters.is_multiple_of(groups),
        Definition,
        "group {groups} must divide both the {channels} input channels and num_output {filters}"
    );
    let layer = Convolution { window, channels, filters, groups };
    // An absurd kernel is refused before its filters are allocated.
    layer.geometry(&setup.bottoms[0])?;
    let filter_shape = [filters, channels / groups].into_iter().chain(layer.window.kernel()).collect();
    setup.add_param(filter_shape, param.weight_filler.as_ref());
    if param.bias_term() {
        setup.add_param(vec![filters], param.bias_filler.as_ref());
    }
    Logic::lowered(layer)
}

impl Convolution {
    fn geometry(&self, bottom: &[usize]) -> Result<(ir::Convolution, Shape)> {
        let (geometry, top_shape) = self.window.over(bottom, self.filters, self.groups)?;
        let (given, needed) = (geometry.channels, self.channels);
        ensure!(
            given == needed,
            Shape,
            "a bottom of shape {} has {given} channels, but the filters take {needed}",
            describe(bottom)
        );
        Ok((geometry, top_shape))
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
