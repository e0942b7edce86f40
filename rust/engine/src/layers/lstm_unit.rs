//! LSTMUnit: one step of an LSTM, from the previous cell, the gates' inputs and the sequence indicators.

use super::neuron::logistic;
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::ir::Var;
use crate::shape::describe;
use crate::{Result, ensure, error};

/// The position of the output gate among the input, forget and output gates and the candidate.
const OUTPUT_GATE: f32 = 2.0;

/// LSTM cells, one row for each sequence.
pub(super) struct Cell<'g> {
    input: Var<'g>,
    forget: Var<'g>,
    output: Var<'g>,
    candidate: Var<'g>,
    previous: Var<'g>,
    pub state: Var<'g>,
}

/// The derivatives of cells. They do not depend on the gradient, so those of a whole sequence are found at once.
pub(super) struct Slopes<'g> {
    hidden_by_state: Var<'g>,
    state_by_previous: Var<'g>,
    /// Of the hidden value for the output gate, and of the state for the others.
    by_gates: Var<'g>,
}

impl<'g> Cell<'g> {
    /// `continues` is a column, which is 0 where a sequence starts.
    pub fn new(previous: Var<'g>, gates: Var<'g>, continues: Var<'g>) -> Self {
        let width = previous.shape()[1];
        let [input, forget, output, candidate] = [0, 1, 2, 3].map(|gate| gates.slice(1, gate * width, width));
        let (input, output, candidate) = (logistic(input), logistic(output), candidate.tanh());
        let forget = continues * logistic(forget);
        Self { input, forget, output, candidate, previous, state: forget * previous + input * candidate }
    }

    pub fn hidden(&self) -> Var<'g> {
        self.output * self.state.tanh()
    }

    pub fn slopes(&self) -> Slopes<'g> {
        let Self { input, forget, output, candidate, previous, state } = *self;
        let (squashed, of_logistic) = (state.tanh(), |gate: Var<'g>| gate * (1.0 - gate));
        let by_gates = [
            candidate * of_logistic(input),
            previous * of_logistic(forget),
            squashed * of_logistic(output),
            input * (1.0 - candidate.square()),
        ];
        let by_gates = state.builder().concat(&by_gates, 1);
        Slopes { hidden_by_state: output * (1.0 - squashed.square()), state_by_previous: forget, by_gates }
    }
}

impl<'g> Slopes<'g> {
    /// The slopes of some of the rows.
    pub fn map(&self, rows: impl Fn(Var<'g>) -> Var<'g>) -> Self {
        let (hidden_by_state, state_by_previous) = (rows(self.hidden_by_state), rows(self.state_by_previous));
        Self { hidden_by_state, state_by_previous, by_gates: rows(self.by_gates) }
    }

    /// The gradients of the previous state and of the gates' inputs.
    pub fn backward(&self, state_diff: Var<'g>, hidden_diff: Var<'g>) -> (Var<'g>, Var<'g>) {
        let state_diff = state_diff + hidden_diff * self.hidden_by_state;
        let (rows, width) = (state_diff.shape()[0], state_diff.shape()[1]);
        let (one_gate, all_gates) = ([rows, 1, width], [rows, 4, width]);
        let is_output = state_diff.builder().coordinate(&all_gates, 1).equal(OUTPUT_GATE);
        let incoming = is_output.select(hidden_diff.reshape(&one_gate), state_diff.reshape(&one_gate));
        let gates_diff = incoming * self.by_gates.reshape(&all_gates);
        (state_diff * self.state_by_previous, gates_diff.reshape(&[rows, 4 * width]))
    }
}

struct LstmUnit;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(3..=3, 2..=2)?;
    setup.set_forced_backward(2, false);
    Logic::lowered(LstmUnit)
}

fn cell<'g>(io: &LayerIo<'_, 'g>, previous: Var<'g>) -> Result<Cell<'g>> {
    let &[1, rows, width] = &previous.shape()[..] else {
        return Err(error!(Shape, "the previous cell has shape {previous}, not 1xNxD"));
    };
    for (index, needed) in [(1, &[1, rows, 4 * width][..]), (2, &[1, rows])] {
        let given = io.bottom(index).shape();
        ensure!(given == needed, Shape, "bottom {index} has shape {}, not {}", describe(&given), describe(needed));
    }
    let (gates, continues) = (io.bottom(1).reshape(&[rows, 4 * width]), io.bottom(2).reshape(&[rows, 1]));
    Ok(Cell::new(previous.reshape(&[rows, width]), gates, continues))
}

impl Layer for LstmUnit {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (cell, shape) = (cell(io, io.bottom(0))?, io.bottom(0).shape());
        Ok(vec![cell.state.reshape(&shape), cell.hidden().reshape(&shape)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.refuse_bottom_diff(2, "sequence indicators")?;
        let cell = cell(io, io.bottom(0))?;
        let [state_diff, hidden_diff] = [0, 1].map(|top| io.top_diff(top).reshape(&cell.state.shape()));
        let (previous_diff, gates_diff) = cell.slopes().backward(state_diff, hidden_diff);
        io.set_bottom_diff(0, || previous_diff);
        io.set_bottom_diff(1, || gates_diff);
        Ok(())
    }
}
