//! DenseBlock: a whole block of DenseNet, for inference. Each transition normalises all channels so far, applies
//! ReLU and a 3x3 convolution, and appends the result.

use ferrocaffe_proto::schema::ConvolutionParameter;

use crate::ir::{Convolution, Var};
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, Unfilled, Window, axes};
use crate::{Phase, Result, ensure};

const MAX_TRANSITIONS: usize = 256;
pub const EPS: f32 = 1e-5;

/// The parameters come in this order, one of a kind for each transition. The last is the statistics' divisor.
#[derive(Clone, Copy)]
pub enum Kind {
    Filter,
    Scale,
    Shift,
    Mean,
    Variance,
    Divisor,
}

struct DenseBlock {
    channels: usize,
    transitions: usize,
    growth: usize,
    window: Window,
}

/// One transition, up to its convolution.
struct Transition<'g> {
    normalised: Var<'g>,
    /// From the input to what ReLU is given.
    slope: Var<'g>,
    active: Var<'g>,
    filter: Var<'g>,
    geometry: Convolution,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    setup.backward_needs_tops();
    ensure!(setup.phase() == Phase::Test, Definition, "it runs only with stored statistics, in the phase TEST");
    let param = setup.definition.denseblock_param.clone().unwrap_or_default();
    ensure!(!param.use_bc(), Definition, "the bottlenecks of use_BC are not supported");
    let (transitions, growth) = (param.num_transition() as usize, param.growth_rate() as usize);
    let is_few = (1..=MAX_TRANSITIONS).contains(&transitions);
    ensure!(is_few, Definition, "numTransition is {transitions}, but must be 1 to {MAX_TRANSITIONS}");
    ensure!(growth > 0, Definition, "growthRate must be at least 1");
    let [_, channels, _, _] = axes::as_images(&setup.bottoms[0])?;
    let widths = || (0..transitions).map(|index| channels + index * growth);
    widths().for_each(|width| setup.add_param(vec![growth, width, 3, 3], param.filter_filler.as_ref()));
    for (filler, value) in [(&param.bn_scaler_filler, 1.0), (&param.bn_bias_filler, 0.0), (&None, 0.0), (&None, 1.0)] {
        widths()
            .for_each(|width| setup.add_param_or(vec![1, width, 1, 1], filler.as_ref(), Unfilled::starts_as(value)));
    }
    setup.add_statistic(vec![1], true);
    setup.freeze_params(Kind::Mean as usize * transitions);
    let padded = ConvolutionParameter { kernel_size: vec![3], pad: vec![1], ..Default::default() };
    Logic::lowered(DenseBlock { channels, transitions, growth, window: Window::new(&padded, &setup.bottoms[0])? })
}

impl DenseBlock {
    fn index(&self, kind: Kind, transition: usize) -> usize {
        kind as usize * self.transitions + transition
    }

    fn transition<'g>(&self, io: &LayerIo<'_, 'g>, index: usize, x: Var<'g>) -> Result<Transition<'g>> {
        let param = |kind| io.param(self.index(kind, index));
        let divisor = io.param(self.index(Kind::Divisor, 0)).reshape(&[]);
        let [mean, variance] =
            [Kind::Mean, Kind::Variance].map(|kind| param(kind) * divisor.select(1.0 / divisor, 0.0));
        let inverse_deviation = 1.0 / (variance + EPS).sqrt();
        let slope = inverse_deviation * param(Kind::Scale);
        Ok(Transition {
            normalised: (x - mean) * inverse_deviation,
            slope,
            active: ((x - mean) * slope + param(Kind::Shift)).relu(),
            filter: param(Kind::Filter),
            geometry: self.window.over(&x.shape(), self.growth, 1)?.0,
        })
    }
}

impl Layer for DenseBlock {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (mut all, needed) = (io.bottom(0), self.channels);
        ensure!(axes::as_images(&all.shape())?[1] == needed, Shape, "shape {all} does not have {needed} channels");
        for index in 0..self.transitions {
            let Transition { active, filter, geometry, .. } = self.transition(io, index, all)?;
            all = io.builder().concat(&[all, active.convolve(filter, None, &geometry)], 1);
        }
        Ok(vec![all])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let mut diff = io.top_diff(0);
        for index in (0..self.transitions).rev() {
            let width = self.channels + index * self.growth;
            let Transition { normalised, slope, active, filter, geometry } =
                self.transition(io, index, io.top(0).slice(1, 0, width))?;
            let grown = diff.slice(1, width, self.growth);
            let gated = grown.convolve_input_gradient(filter, None, &geometry).gate(active);
            io.add_param_diff(self.index(Kind::Filter, index), || active.convolve_filter_gradient(grown, &geometry));
            io.add_param_diff(self.index(Kind::Scale, index), || (gated * normalised).sum_per_channel());
            io.add_param_diff(self.index(Kind::Shift, index), || gated.sum_per_channel());
            diff = diff.slice(1, 0, width) + gated * slope;
        }
        io.set_bottom_diff(0, || diff);
        Ok(())
    }
}
