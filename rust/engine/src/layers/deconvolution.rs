//! Deconvolution: the transpose of a convolution from its top to its bottom.

use super::convolution::Filters;
use super::{Layer, LayerIo, Logic, Setup};
use crate::ir::Convolution;
use crate::shape::{self, Shape, describe};
use crate::{Result, ensure};

struct Deconvolution(Filters);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    Logic::lowered(Deconvolution(Filters::new(setup, true)?))
}

impl Deconvolution {
    /// The convolution that this layer undoes, and the top's shape.
    fn geometry(&self, bottom: &[usize]) -> Result<(Convolution, Shape)> {
        let Filters { window, inputs, outputs, groups } = &self.0;
        let (leading, sizes) = self.0.split(bottom)?;
        let mut top_shape = [leading, &[*outputs]].concat();
        for (axis, &size) in window.axes.iter().zip(sizes) {
            let span = axis.dilation * (axis.kernel - 1) + 1;
            let reach = span.saturating_add(axis.stride * size.saturating_sub(1));
            let pad = axis.pad;
            ensure!(
                size > 0 && reach > 2 * pad,
                Shape,
                "input {} with padding {pad} leaves no output",
                describe(bottom)
            );
            top_shape.push(reach - 2 * pad);
        }
        shape::check(&top_shape)?;
        Ok((window.over(&top_shape, *inputs, *groups)?.0, top_shape))
    }
}

impl Layer for Deconvolution {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        for (index, x) in io.bottoms().into_iter().enumerate() {
            let (geometry, top_shape) = self.geometry(&x.shape())?;
            let (x, filter) = (x.reshape(&geometry.output_shape()), io.param(0).reshape(&geometry.filter_shape()));
            io.set_top(index, x.convolve_input_gradient(filter, io.optional_param(1), &geometry).reshape(&top_shape));
        }
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        for (index, x) in io.bottoms().into_iter().enumerate() {
            let (geometry, _) = self.geometry(&x.shape())?;
            let dy = io.top_diff(index).reshape(&geometry.input_shape());
            io.set_bottom_diff(index, || dy.convolve(io.param(0).reshape(&geometry.filter_shape()), None, &geometry));
            io.add_param_diff(0, || dy.convolve_filter_gradient(x.reshape(&geometry.output_shape()), &geometry));
            io.add_param_diff(1, || dy.sum_per_channel());
        }
        Ok(())
    }
}
