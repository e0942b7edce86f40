//! RNN: `h = tanh(W_hh h + W_xh x + b_h)` over a sequence, with the output `tanh(W_ho h + b_o)`.

use super::recurrent::{Recurrent, Timeline};
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;

struct Rnn(Recurrent);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let base = Recurrent::new(setup, 1, &["last hidden"])?;
    let param = setup.definition.recurrent_param.clone().unwrap_or_default();
    setup.add_param(vec![base.width; 2], param.weight_filler.as_ref());
    setup.add_param(vec![base.width], param.bias_filler.as_ref());
    Logic::lowered(Rnn(base))
}

impl Rnn {
    /// The indices of the hidden state's weights, and of the output's weights and bias.
    fn params(&self) -> [usize; 3] {
        [0, 1, 2].map(|offset| self.0.hidden_weights() + offset)
    }
}

impl Layer for Rnn {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (Self(base), time) = (self, Timeline::of(io)?);
        let [hidden_weights, output_weights, output_bias] = self.params().map(|index| io.param(index));
        let projected = base.project_inputs(io, time)?;
        let indicators = time.rows(io.bottom(1));
        let mut hidden = base.initial_state(io, time, 0)?;
        let (mut all_previous, mut all_hidden) = (Vec::new(), Vec::new());
        for step in 0..time.steps {
            let input = time.at(projected, step);
            let previous = hidden * time.at(indicators, step);
            hidden = (previous.matmul(false, hidden_weights, true, None) + input).tanh();
            all_previous.push(previous);
            all_hidden.push(hidden);
        }
        io.save("previous", io.builder().concat(&all_previous, 0));
        let states = io.save("hidden", io.builder().concat(&all_hidden, 0));
        let outputs = io.save("outputs", states.matmul(false, output_weights, true, Some(output_bias)).tanh());
        Ok(base.tops(io, time.blob(outputs), &[hidden]))
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (Self(base), time) = (self, Timeline::of(io)?);
        let [hidden_weights, output_weights, output_bias] = self.params();
        let states = io.saved("hidden");
        let indicators = time.rows(io.bottom(1));
        let output_diff = time.rows(io.top_diff(0)) * (1.0 - io.saved("outputs").square());
        io.add_param_diff(output_weights, || output_diff.matmul(true, states, false, None));
        io.add_param_diff(output_bias, || output_diff.sum_per_channel());
        let from_outputs = output_diff.matmul(false, io.param(output_weights), false, None);
        let mut hidden_diff = io.builder().filled(&[time.streams, base.width], 0.0);
        let mut gates_diffs = Vec::new();
        for step in (0..time.steps).rev() {
            let now = |sequence| time.at(sequence, step);
            let gates_diff = (hidden_diff + now(from_outputs)) * (1.0 - now(states).square());
            hidden_diff = gates_diff.matmul(false, io.param(hidden_weights), false, None) * now(indicators);
            gates_diffs.push(gates_diff);
        }
        base.backward(io, time, gates_diffs)
    }
}
