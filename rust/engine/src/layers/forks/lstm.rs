//! Lstm, which CTPN and other readers of text use: LSTM without sequence indicators. Each pass starts from zeros.

use crate::layers::lstm_unit::Cell;
use crate::layers::recurrent::{MAX_STEPS, Timeline};
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops};
use crate::shape::describe;
use crate::{Result, ensure, error};

const INPUT_WEIGHTS: usize = 0;
const HIDDEN_WEIGHTS: usize = 1;
const BIAS: usize = 2;

struct Lstm {
    width: usize,
    /// The bound on the gradients of the gates, if positive.
    clipping: f32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let param = setup.definition.lstm_param.clone().unwrap_or_default();
    let width = param.num_output() as usize;
    ensure!(width > 0, Definition, "num_output must be at least 1");
    timeline(&setup.bottoms[0])?;
    for inputs in [setup.bottoms[0][2], width] {
        setup.add_param(vec![4 * width, inputs], param.weight_filler.as_ref());
    }
    setup.add_param(vec![4 * width], param.bias_filler.as_ref());
    Logic::lowered(Lstm { width, clipping: param.clipping_threshold() })
}

fn timeline(bottom: &[usize]) -> Result<Timeline> {
    match *bottom {
        [steps @ 1..=MAX_STEPS, streams, _] => Ok(Timeline { steps, streams }),
        _ => Err(error!(Shape, "shape {} is not 1 to {MAX_STEPS} time steps x items x inputs", describe(bottom))),
    }
}

impl Layer for Lstm {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (time, builder) = (timeline(&io.bottom(0).shape())?, io.builder());
        let projected = time.rows(io.bottom(0)).matmul(false, io.param(INPUT_WEIGHTS), true, Some(io.param(BIAS)));
        builder.check()?;
        let zeros = builder.filled(&[time.streams, self.width], 0.0);
        let (mut hidden, mut state, mut history) = (zeros, zeros, <[Vec<_>; 4]>::default());
        for step in 0..time.steps {
            let gates = hidden.matmul(false, io.param(HIDDEN_WEIGHTS), true, None) + time.at(projected, step);
            let cell = Cell::new(state, gates, builder.constant(1.0));
            let output = cell.hidden();
            history.iter_mut().zip([output, hidden, gates, state]).for_each(|(all, value)| all.push(value));
            (hidden, state) = (output, cell.state);
        }
        let [outputs, previous, gates, states] = history.map(|steps| builder.concat(&steps, 0));
        io.save("previous", previous);
        io.save("gates", gates);
        io.save("previous cells", states);
        Ok(vec![time.blob(outputs)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (time, builder) = (timeline(&io.bottom(0).shape())?, io.builder());
        let slopes = Cell::new(io.saved("previous cells"), io.saved("gates"), builder.constant(1.0)).slopes();
        let (dy, zeros) = (time.rows(io.top_diff(0)), builder.filled(&[time.streams, self.width], 0.0));
        let (mut hidden_diff, mut state_diff, mut gates_diffs) = (zeros, zeros, Vec::new());
        for step in (0..time.steps).rev() {
            let now = |sequence| time.at(sequence, step);
            let mut gates_diff;
            (state_diff, gates_diff) = slopes.map(now).backward(state_diff, hidden_diff + now(dy));
            if self.clipping > 0.0 {
                gates_diff = gates_diff.max(-self.clipping).min(self.clipping);
            }
            hidden_diff = gates_diff.matmul(false, io.param(HIDDEN_WEIGHTS), false, None);
            gates_diffs.push(gates_diff);
        }
        gates_diffs.reverse();
        let diff = builder.concat(&gates_diffs, 0);
        io.set_bottom_diff(0, || diff.matmul(false, io.param(INPUT_WEIGHTS), false, None));
        io.add_param_diff(INPUT_WEIGHTS, || diff.matmul(true, time.rows(io.bottom(0)), false, None));
        io.add_param_diff(HIDDEN_WEIGHTS, || diff.matmul(true, io.saved("previous"), false, None));
        io.add_param_diff(BIAS, || diff.sum_per_channel());
        Ok(())
    }
}
