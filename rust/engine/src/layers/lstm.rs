//! LSTM: long short-term memory over a sequence.

use super::lstm_unit::Cell;
use super::recurrent::{Recurrent, Timeline};
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;

const HIDDEN: usize = 0;
const CELL: usize = 1;

struct Lstm(Recurrent);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    Logic::lowered(Lstm(Recurrent::new(setup, 4, &["last hidden", "last cell"])?))
}

impl Layer for Lstm {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (Self(base), time) = (self, Timeline::of(io)?);
        let projected = base.project_inputs(io, time)?;
        let indicators = time.rows(io.bottom(1));
        let (mut hidden, mut state) = (base.initial_state(io, time, HIDDEN)?, base.initial_state(io, time, CELL)?);
        let mut history: [Vec<_>; 4] = Default::default();
        for step in 0..time.steps {
            let continues = time.at(indicators, step);
            let input = time.at(projected, step);
            let previous = hidden * continues;
            let gates = previous.matmul(false, io.param(base.hidden_weights()), true, None) + input;
            let cell = Cell::new(state, gates, continues);
            hidden = cell.hidden();
            history.iter_mut().zip([hidden, previous, gates, state]).for_each(|(all, value)| all.push(value));
            state = cell.state;
        }
        let [outputs, previous, gates, states] = history.map(|steps| io.builder().concat(&steps, 0));
        io.save("previous", previous);
        io.save("gates", gates);
        io.save("previous cells", states);
        Ok(base.tops(io, time.blob(outputs), &[hidden, state]))
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (Self(base), time) = (self, Timeline::of(io)?);
        let (dy, indicators) = (time.rows(io.top_diff(0)), time.rows(io.bottom(1)));
        let slopes = Cell::new(io.saved("previous cells"), io.saved("gates"), indicators).slopes();
        let zeros = io.builder().filled(&[time.streams, base.width], 0.0);
        let (mut hidden_diff, mut state_diff, mut gates_diffs) = (zeros, zeros, Vec::new());
        for step in (0..time.steps).rev() {
            let now = |sequence| time.at(sequence, step);
            let gates_diff;
            (state_diff, gates_diff) = slopes.map(now).backward(state_diff, hidden_diff + now(dy));
            hidden_diff = gates_diff.matmul(false, io.param(base.hidden_weights()), false, None) * now(indicators);
            gates_diffs.push(gates_diff);
        }
        base.backward(io, time, gates_diffs)
    }
}
