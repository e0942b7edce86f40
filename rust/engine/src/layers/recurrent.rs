//! What LSTM and RNN share: their bottoms, the product of all inputs, and the state between passes.
//!
//! The time steps are unrolled into the graph. A sequence is a matrix with the rows of the first step first.

use super::{LayerIo, Setup, axes};
use crate::ir::Var;
use crate::shape::{self, describe};
use crate::{Result, ensure};

/// Each step adds to the plan, so their number is limited.
pub(super) const MAX_STEPS: usize = 10_000;

const INPUT_WEIGHTS: usize = 0;
const BIAS: usize = 1;
const STATIC_WEIGHTS: usize = 2;
const STATIC_BOTTOM: usize = 2;

pub(super) struct Recurrent {
    pub width: usize,
    /// The names of the states that pass from step to step.
    states: &'static [&'static str],
    exposes_states: bool,
    has_static_input: bool,
}

/// The sizes of one pass.
#[derive(Clone, Copy)]
pub(super) struct Timeline {
    pub steps: usize,
    pub streams: usize,
}

impl Timeline {
    pub fn of(io: &LayerIo<'_, '_>) -> Result<Self> {
        let (x, indicators) = (io.bottom(0), io.bottom(1));
        let sizes = indicators.shape();
        ensure!(
            sizes.len() == 2 && x.shape().starts_with(&sizes),
            Shape,
            "an input of shape {x} needs indicators with its first two axes, but they have shape {indicators}"
        );
        let (steps, streams) = (sizes[0], sizes[1]);
        ensure!(
            (1..=MAX_STEPS).contains(&steps),
            Shape,
            "there are {steps} time steps; the limits are 1 and {MAX_STEPS}"
        );
        Ok(Self { steps, streams })
    }

    /// A blob whose first axes are time and stream, as a sequence.
    pub fn rows<'g>(&self, blob: Var<'g>) -> Var<'g> {
        blob.reshape(&[self.steps * self.streams, shape::count(&blob.shape()[2..])])
    }

    /// The inverse of [`Timeline::rows`].
    pub fn blob<'g>(&self, sequence: Var<'g>) -> Var<'g> {
        sequence.reshape(&[self.steps, self.streams, sequence.shape()[1]])
    }

    pub fn at<'g>(&self, sequence: Var<'g>, step: usize) -> Var<'g> {
        sequence.slice(0, step * self.streams, self.streams)
    }
}

impl Recurrent {
    /// Declares the weights of the input, the bias, those of any static input, and those of the hidden state.
    pub fn new(setup: &mut Setup<'_>, gates: usize, states: &'static [&'static str]) -> Result<Self> {
        let param = setup.definition.recurrent_param.clone().unwrap_or_default();
        let exposed = if param.expose_hidden() { states.len() } else { 0 };
        setup.expect(2 + exposed..=3 + exposed, 1 + exposed..=1 + exposed)?;
        setup.set_forced_backward(1, false);
        let (width, has_static_input) = (param.num_output() as usize, setup.bottoms.len() > 2 + exposed);
        ensure!(width > 0, Definition, "num_output must be at least 1");
        let inputs = shape::count(setup.bottoms[0].get(2..).unwrap_or_default());
        setup.add_param(vec![gates * width, inputs], param.weight_filler.as_ref());
        setup.add_param(vec![gates * width], param.bias_filler.as_ref());
        if has_static_input {
            let [_, inputs] = axes::as_rows(&setup.bottoms[STATIC_BOTTOM])?;
            setup.add_param(vec![gates * width, inputs], param.weight_filler.as_ref());
        }
        setup.add_param(vec![gates * width, width], param.weight_filler.as_ref());
        Ok(Self { width, states, exposes_states: param.expose_hidden(), has_static_input })
    }

    /// The index of the hidden state's weights.
    pub fn hidden_weights(&self) -> usize {
        STATIC_WEIGHTS + usize::from(self.has_static_input)
    }

    fn static_input<'g>(&self, io: &LayerIo<'_, 'g>, time: Timeline) -> Result<Option<Var<'g>>> {
        if !self.has_static_input {
            return Ok(None);
        }
        let (input, needed) = (io.bottom(STATIC_BOTTOM), time.streams);
        let matrix @ [given, _] = axes::as_rows(&input.shape())?;
        ensure!(given == needed, Shape, "the static input has {given} items, but there are {needed} streams");
        Ok(Some(input.reshape(&matrix)))
    }

    /// The input projection: what the inputs add to the gates, for all steps in one product.
    pub fn project_inputs<'g>(&self, io: &LayerIo<'_, 'g>, time: Timeline) -> Result<Var<'g>> {
        let projected = time.rows(io.bottom(0)).matmul(false, io.param(INPUT_WEIGHTS), true, Some(io.param(BIAS)));
        let with_static = self.static_input(io, time)?.map(|input| {
            let constant = input.matmul(false, io.param(STATIC_WEIGHTS), true, None);
            time.rows(time.blob(projected) + constant.reshape(&[&[1], &constant.shape()[..]].concat()))
        });
        io.builder().check()?;
        Ok(with_static.unwrap_or(projected))
    }

    /// The state before the first step: a bottom, or what the previous pass ended with.
    pub fn initial_state<'g>(&self, io: &LayerIo<'_, 'g>, time: Timeline, state: usize) -> Result<Var<'g>> {
        let matrix = [time.streams, self.width];
        if !self.exposes_states {
            return Ok(io.carried(self.states[state], &matrix));
        }
        let bottom = io.bottom(io.bottom_count() - self.states.len() + state);
        let needed = [1, time.streams, self.width];
        ensure!(bottom.shape() == needed, Shape, "an initial state has shape {bottom}, not {}", describe(&needed));
        Ok(bottom.reshape(&matrix))
    }

    /// The outputs, and then the final states if they are exposed. Otherwise the next pass starts from those.
    pub fn tops<'g>(&self, io: &LayerIo<'_, 'g>, outputs: Var<'g>, states: &[Var<'g>]) -> Vec<Var<'g>> {
        if !self.exposes_states {
            self.states.iter().zip(states).for_each(|(name, &state)| io.carry(name, state));
            return vec![outputs];
        }
        let exposed = states.iter().map(|state| state.reshape(&[&[1], &state.shape()[..]].concat()));
        [outputs].into_iter().chain(exposed).collect()
    }

    /// Passes on the gradients of the gates, given from the last step to the first.
    ///
    /// The forward pass must have saved the hidden states that the steps read, as `previous`.
    pub fn backward<'g>(&self, io: &LayerIo<'_, 'g>, time: Timeline, mut gates_diffs: Vec<Var<'g>>) -> Result<()> {
        io.refuse_bottom_diff(1, "sequence indicators")?;
        gates_diffs.reverse();
        let diff = io.builder().concat(&gates_diffs, 0);
        io.set_bottom_diff(0, || diff.matmul(false, io.param(INPUT_WEIGHTS), false, None));
        io.add_param_diff(INPUT_WEIGHTS, || diff.matmul(true, time.rows(io.bottom(0)), false, None));
        io.add_param_diff(BIAS, || diff.sum_per_channel());
        io.add_param_diff(self.hidden_weights(), || diff.matmul(true, io.saved("previous"), false, None));
        if let Some(input) = self.static_input(io, time)? {
            let total = time.blob(diff).sum_along(&[0]).reshape(&[time.streams, diff.shape()[1]]);
            io.set_bottom_diff(STATIC_BOTTOM, || total.matmul(false, io.param(STATIC_WEIGHTS), false, None));
            io.add_param_diff(STATIC_WEIGHTS, || total.matmul(true, input, false, None));
        }
        // As in Caffe, no gradient passes through exposed states.
        for index in STATIC_BOTTOM + usize::from(self.has_static_input)..io.bottom_count() {
            io.set_bottom_diff(index, || io.bottom(index).zeros_like());
        }
        Ok(())
    }
}
