//! The pipeline of passes that makes a plan of a graph. `pipeline.rs` lists them, and each folder is one stage.
//!
//! Two environment variables help to find the pass behind a wrong result. `FERROCAFFE_STOP_AFTER_PASSES=N` runs only
//! the first N optional passes, and `FERROCAFFE_DUMP_AFTER_PASS=NAME` logs the graph after that pass.

mod fuse;
mod liveness;
mod lower;
mod pipeline;
mod rewrite;
mod schedule;
#[cfg(test)]
mod tests;

use std::fmt::Display;

use itertools::Itertools;

use crate::ir::{Graph, ValueId};
use crate::plan::{Legality, PlanData, Target};
use crate::{Result, ensure, error};
pub(crate) use pipeline::PASSES;
use pipeline::{Pass, Run};
pub(crate) use rewrite::dead_code::remove_dead_code;

/// What a developer asks of the pipeline.
#[derive(Default)]
pub(crate) struct Options {
    stop_after: Option<usize>,
    dump_after: Option<String>,
}

impl Options {
    pub fn from_environment() -> Result<Self> {
        const STOP: &str = "FERROCAFFE_STOP_AFTER_PASSES";
        const DUMP: &str = "FERROCAFFE_DUMP_AFTER_PASS";
        let get = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let number = |value: String| {
            value.parse().map_err(|_| error!(InvalidArgument, "{STOP} is '{value}'; expected a whole number"))
        };
        let options = Self { stop_after: get(STOP).map(number).transpose()?, dump_after: get(DUMP) };
        if let Some(name) = &options.dump_after {
            let names = || PASSES.iter().map(|pass| pass.name);
            let is_known = names().any(|known| known == name);
            ensure!(is_known, InvalidArgument, "{DUMP} is '{name}'; the passes are {}", names().join(", "));
        }
        Ok(options)
    }

    fn verifies_each_pass(&self) -> bool {
        cfg!(debug_assertions) || self.stop_after.is_some() || self.dump_after.is_some()
    }
}

/// Returns a plan that is yet to be verified, and the owner of each value's memory.
pub(crate) fn run(
    passes: &[Pass],
    mut graph: Graph,
    target: &Target,
    options: &Options,
) -> Result<(PlanData, Vec<ValueId>)> {
    let verify = |graph: &Graph, legality, when: &dyn Display| {
        let checked = graph.verify(|node| target.verify(node, |value| &graph.values[value], legality));
        checked.map_err(|error| error.within(format_args!("the graph is invalid {when}")))
    };
    let mut legality = Legality::Unchecked;
    if options.verifies_each_pass() {
        verify(&graph, legality, &"before any pass")?;
    }
    let (mut plan, mut owners) = (PlanData::default(), Vec::new());
    let mut optional_passes = 0;
    for pass in passes.iter().filter(|pass| (pass.applies)(target)) {
        optional_passes += usize::from(pass.is_optional);
        if pass.is_optional && options.stop_after.is_some_and(|last| optional_passes > last) {
            log::info!("Skipping optional pass {optional_passes}, {}", pass.name);
            continue;
        }
        match pass.run {
            Run::Rewrite(run) => run(&mut graph, target),
            Run::TryRewrite(run) => run(&mut graph, target)?,
            Run::BindSlots => {
                verify(&graph, Legality::DTypes, &"after the last pass")?;
                (plan, owners) = schedule::slots::bind(std::mem::take(&mut graph));
            }
            Run::Schedule(run) => run(&mut plan, &owners, target),
        }
        let is_on_graph = matches!(pass.run, Run::Rewrite(_) | Run::TryRewrite(_));
        if options.dump_after.as_deref() == Some(pass.name) {
            log::info!("After pass {}: {}", pass.name, if is_on_graph { &graph as &dyn Display } else { &plan });
        }
        legality = legality.max(pass.establishes);
        if is_on_graph && options.verifies_each_pass() {
            verify(&graph, legality, &format_args!("after pass {}", pass.name))?;
        }
    }
    Ok((plan, owners))
}
