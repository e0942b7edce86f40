//! Builds the nets that a solver's definition names.

use std::path::Path;

use ferrocaffe_proto::files;
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::{NetParameter, NetState, Phase, SolverParameter};

use crate::{Net, NetOptions, Result, context, ensure, error};

/// A net's definition, in the solver's or in a file.
#[derive(Clone, Copy)]
enum Origin<'a> {
    Inline(&'a NetParameter),
    File(&'a String),
}

/// The definition that serves for both training and testing, if any.
fn generic(param: &SolverParameter) -> impl Iterator<Item = Origin<'_>> + Clone {
    param.net_param.iter().map(Origin::Inline).chain(param.net.iter().map(Origin::File))
}

pub(super) fn train_net(param: &SolverParameter, options: &NetOptions) -> Result<Net> {
    let specific = param.train_net_param.iter().map(Origin::Inline).chain(param.train_net.iter().map(Origin::File));
    match generic(param).chain(specific).collect::<Vec<_>>()[..] {
        [origin] => build(origin, Phase::Train, param.train_state.as_ref(), param, options),
        ref origins => Err(error!(
            Definition,
            "a solver needs exactly one of net, net_param, train_net and train_net_param, but has {}",
            origins.len()
        )),
    }
}

/// One net for each `test_iter`: the specific ones first, then the generic one as often as needed.
pub(super) fn test_nets(param: &SolverParameter, options: &NetOptions) -> Result<Vec<Net>> {
    let specific = param.test_net_param.iter().map(Origin::Inline).chain(param.test_net.iter().map(Origin::File));
    let named = specific.clone().count();
    let count = param.test_iter.len();
    let states = param.test_state.len();
    let origins: Vec<Origin<'_>> = specific.chain(generic(param).cycle()).take(count).collect();
    ensure!(
        named <= count && origins.len() == count,
        Definition,
        "test_iter is given {count} times for {named} test nets"
    );
    ensure!(states == 0 || states == count, Definition, "test_state is given {states} times for {count} test nets");
    ensure!(count == 0 || param.test_interval() > 0, Definition, "test nets need a positive test_interval");
    ensure!(param.test_iter.iter().all(|&passes| passes >= 0), Definition, "test_iter must not be negative");
    let test_net = |(index, origin)| build(origin, Phase::Test, param.test_state.get(index), param, options);
    origins.into_iter().enumerate().map(test_net).collect()
}

fn build(
    origin: Origin<'_>,
    phase: Phase,
    state: Option<&NetState>,
    param: &SolverParameter,
    options: &NetOptions,
) -> Result<Net> {
    let mut definition = match origin {
        Origin::Inline(definition) => headroom::claim_for_net(definition, 1).map(|_room| definition.clone())?,
        Origin::File(path) => files::read_net(Path::new(path))?,
    };
    // The solver's state wins over the net's own, which wins over the default phase.
    let mut merged = NetState { phase: Some(phase.into()), ..NetState::default() };
    for state in definition.state.iter().chain(state) {
        merged.phase = state.phase.or(merged.phase);
        merged.level = state.level.or(merged.level);
        merged.stage.extend_from_slice(&state.stage);
    }
    definition.state = Some(merged);
    let net = Net::new(&definition, options.clone()).map_err(|error| match origin {
        Origin::File(path) => error.within(path),
        Origin::Inline(_) => error,
    })?;
    net.own_random_state(context::fork_rng())?;
    for path in param.weights.iter().flat_map(|list| list.split(',')).map(str::trim) {
        log::info!("Finetuning from {path}");
        net.load_weights(Path::new(path))?;
    }
    Ok(net)
}
