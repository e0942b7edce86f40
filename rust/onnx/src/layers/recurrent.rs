//! LSTM and RNN, as loops over time. ONNX's own operators for them cannot restart a sequence, as Caffe's indicators do.

use ferrocaffe_engine::{NetLayer, Result};

use super::Tops;
use crate::graph::Value;
use crate::io::Io;
use crate::schema::Attribute;

pub fn exposes_states(layer: &NetLayer) -> bool {
    layer.definition.recurrent_param.as_ref().is_some_and(|param| param.expose_hidden())
}

/// A parameter that Caffe multiplies with from the left, for `MatMul` to take from the right.
fn matrix<'g>(io: &Io<'_, 'g>, index: usize, role: &str) -> Result<Value<'g>> {
    Ok(io.param(index, role)?.transpose([1, 0]))
}

/// The next cell and hidden state. `gates` has them along `axis`.
fn cell<'g>(previous: Value<'g>, gates: Value<'g>, axis: usize, continues: Value<'g>) -> [Value<'g>; 2] {
    let gates = gates.split(axis, 4);
    let [input, forget, output] = [0, 1, 2].map(|gate| gates[gate].apply("Sigmoid"));
    let state = continues * forget * previous + input * gates[3].apply("Tanh");
    [state, output * state.apply("Tanh")]
}

/// Steps through time. `step` gets the gates' inputs, the indicators and the states, and gives the next states, the
/// hidden one first. The result is all the hidden states and then any exposed ones, and the next parameter's index.
fn scan<'g>(
    io: &Io<'_, 'g>,
    states: usize,
    step: impl FnOnce(Value<'g>, Value<'g>, &[Value<'g>]) -> Vec<Value<'g>>,
) -> Result<(Vec<Value<'g>>, usize)> {
    let (graph, exposed) = (io.graph, if exposes_states(io.layer) { states } else { 0 });
    let has_static_input = io.bottoms.len() > 2 + exposed;
    let inputs = io.x().reshape(&[0, 0, -1]);
    let mut drive = inputs.with("MatMul", matrix(io, 0, "input_weights")?) + io.param(1, "bias")?;
    if has_static_input {
        drive = drive + io.bottoms[2].flatten(1).with("MatMul", matrix(io, 2, "static_weights")?);
    }
    let next_param = 2 + usize::from(has_static_input);
    let weights = matrix(io, next_param, "hidden_weights")?;

    let mut operands: Vec<Value<'g>> = match exposed {
        0 => vec![graph.scalar(0.0).with("Expand", io.integers(&io.top_shapes[0][1..])); states],
        _ => io.bottoms[io.bottoms.len() - states..].iter().map(|state| state.squeeze(0)).collect(),
    };
    operands.extend([drive, io.bottoms[1].unsqueeze(2)]);
    let body = graph.body(operands.len(), |arguments| {
        let (driven, continues) = (arguments[states], arguments[states + 1]);
        let next = step((arguments[0] * continues).with("MatMul", weights) + driven, continues, &arguments[..states]);
        [&next[..], &next[..1]].concat()
    });
    let results = graph.node_with_outputs("Scan", &operands, &[body, Attribute::int("num_scan_inputs", 2)], states + 1);
    let last_states = results[..exposed].iter().map(|state| state.unsqueeze(0));
    Ok(([results[states]].into_iter().chain(last_states).collect(), next_param + 1))
}

pub fn lstm<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (tops, _) = scan(io, 2, |gates, continues, states| {
        let [state, hidden] = cell(states[1], gates, 1, continues);
        vec![hidden, state]
    })?;
    Ok(tops)
}

pub fn rnn<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let (mut tops, next) = scan(io, 1, |sum, _, _| vec![sum.apply("Tanh")])?;
    let product = tops[0].with("MatMul", matrix(io, next, "output_weights")?);
    tops[0] = (product + io.param(next + 1, "output_bias")?).apply("Tanh");
    Ok(tops)
}

pub fn lstm_unit<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    Ok(cell(io.x(), io.bottoms[1], 2, io.bottoms[2].unsqueeze(2)).into())
}

/// The forks' Lstm, which has no indicators and so is ONNX's own operator.
pub fn plain_lstm<'g>(io: &Io<'_, 'g>) -> Tops<'g> {
    let width = io.layer.params()[1].shape()[1];
    // ONNX has the output gate before the forget gate.
    let reordered = |index, role| {
        let gates = io.param(index, role)?.split(0, 4);
        Result::<_>::Ok(io.graph.concat(&[0, 2, 1, 3].map(|gate| gates[gate]), 0).unsqueeze(0))
    };
    let bias = reordered(2, "bias")?.pad(&[0, 0], &[0, 4 * width], 0.0);
    let operands = [reordered(0, "input_weights")?, reordered(1, "hidden_weights")?, bias];
    Ok(vec![io.x().then("LSTM", &operands, &[Attribute::int("hidden_size", width)]).squeeze(1)])
}
