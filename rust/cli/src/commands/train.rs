use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use ferrocaffe::definition::merge_state;
use ferrocaffe_engine::solver::{self, Action, DataParallel, Observer};
use ferrocaffe_engine::{Device, NetOptions, Result, Solver, ensure, error};
use ferrocaffe_inspect::report::Report;
use ferrocaffe_proto::files;
use ferrocaffe_proto::schema::SolverParameter;
use ferrocaffe_proto::schema::solver_parameter::SolverMode;

use super::options::{self, Gpus, LEVEL, STAGE};
use super::{Command, Work};
use crate::console::Progress;
use crate::flags::{Arguments, Flag, output_path};

const SOLVER: Flag = Flag::new("solver", "FILE", "", "The solver's definition (.prototxt), which names the net.");
const SNAPSHOT: Flag = Flag::new("snapshot", "FILE", "", "Resume from this .solverstate.");
const WEIGHTS: Flag =
    Flag { help: "Fine-tune: start from this .caffemodel; commas separate several.", ..options::WEIGHTS };
const GPU: Flag =
    Flag { help: "Train on this GPU, on several (0,1) or on all, whatever `solver_mode` says.", ..options::GPU };
const REPORT: Flag = Flag::new("report", "FILE", "", "Keep a page of curves (.html) up to date while training.");
const SIGINT_EFFECT: Flag = Flag::new("sigint_effect", "EFFECT", "stop", "On Ctrl-C: stop, snapshot or none.");
const SIGHUP_EFFECT: Flag = Flag::new("sighup_effect", "EFFECT", "snapshot", "On SIGHUP: stop, snapshot or none.");

pub const COMMAND: Command = Command {
    name: "train",
    synopsis: "-solver FILE [FLAGS]",
    summary: "Train or fine-tune a model.",
    details: "A snapshot is the weights, PREFIX_iter_N.caffemodel, and the state to resume from, PREFIX_iter_N.solverstate.\n\
              One is written every `snapshot` iterations, at the end, and when Ctrl-C stops the run.\n\
              Paths in the definitions are relative to the working directory.",
    flags: &[SOLVER, SNAPSHOT, WEIGHTS, GPU, REPORT, LEVEL, STAGE, SIGINT_EFFECT, SIGHUP_EFFECT],
    examples: &[
        ("Train on the first GPU", "-solver solver.prototxt -gpu 0"),
        ("Watch the loss and the accuracy in a browser", "-solver solver.prototxt -report report.html"),
        ("Train on every GPU; each reads batches of the net's size", "-solver solver.prototxt -gpu all"),
        ("Resume", "-solver solver.prototxt -snapshot lenet_iter_5000.solverstate"),
        ("Fine-tune; layers are matched by name", "-solver solver.prototxt -weights pretrained.caffemodel"),
    ],
    prepare,
};

/// The signals that have arrived and have not been acted on.
pub struct Signals {
    pub interrupt: AtomicBool,
    pub hangup: AtomicBool,
}

/// Starts recording signals.
pub type WatchSignals = fn() -> &'static Signals;

/// Shows the progress bar, and acts on signals.
pub(super) struct Supervisor {
    progress: Progress,
    /// Each signal's flag and effect.
    effects: Vec<(&'static AtomicBool, Action)>,
}

impl Supervisor {
    /// Until now a signal simply ends the process: there is nothing to save yet.
    pub fn new(solver: &Solver, watch_signals: Option<WatchSignals>, on_interrupt: Action, on_hangup: Action) -> Self {
        let signals = watch_signals.map(|watch| watch());
        let effects =
            signals.iter().flat_map(|signals| [(&signals.hangup, on_hangup), (&signals.interrupt, on_interrupt)]);
        let progress = Progress::new(solver.iteration() as u64, solver.param().max_iter().max(0) as u64);
        Self { progress, effects: effects.collect() }
    }
}

impl Observer for Supervisor {
    fn on_iteration(&mut self, progress: &solver::Progress) -> Result<()> {
        self.progress.update(progress.iteration as u64);
        Ok(())
    }

    fn requested_action(&mut self) -> Action {
        let arrived = self.effects.iter().find(|(flag, _)| flag.swap(false, Ordering::Relaxed));
        arrived.map_or(Action::Continue, |&(_, action)| action)
    }
}

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let [] = arguments.exactly()?;
    let (path, snapshot) = (arguments.required(&SOLVER)?, arguments.optional(&SNAPSHOT));
    let has_both = snapshot.is_some() && arguments.is_on(&WEIGHTS);
    ensure!(!has_both, InvalidArgument, "give -snapshot to resume or -weights to fine-tune, but not both");
    let (on_interrupt, on_hangup) = (effect(arguments, &SIGINT_EFFECT)?, effect(arguments, &SIGHUP_EFFECT)?);
    let (state, gpus) = (options::state_from_flags(arguments, None)?, Gpus::from_flag(arguments)?);
    let page = arguments.optional(&REPORT).map(|name| output_path(name, "html")).transpose()?;
    Ok(Box::new(move |watch_signals| {
        let mut definition = files::read_solver(Path::new(path))?;
        merge_state(&mut definition.train_state, state);
        if snapshot.is_some() || arguments.is_on(&WEIGHTS) {
            definition.weights = arguments.list(&WEIGHTS);
        }
        let options = choose_devices(gpus, &definition, path)?;
        let replicas = options.len();
        let connect = ferrocaffe::choose_all_reduce(&options)?;
        let parallel = DataParallel::new(&definition, options).map_err(|error| error.within(path))?;
        let solver = parallel.leader();
        if let Some(snapshot) = snapshot {
            log::info!("Resuming from {snapshot}");
            solver.restore(Path::new(snapshot))?;
        }
        let report = page.map(|page| Report::start(page, solver, replicas)).transpose()?;
        let mut supervisor = Supervisor::new(solver, watch_signals, on_interrupt, on_hangup);
        log::info!("Starting Optimization");
        match report {
            Some(report) => {
                parallel.solve(&connect, &mut report.beside(&mut supervisor)).inspect_err(|e| report.finish(Some(e)))?
            }
            None => parallel.solve(&connect, &mut supervisor)?,
        }
        log::info!("Optimization Done.");
        Ok(())
    }))
}

fn effect(arguments: &Arguments, flag: &Flag) -> Result<Action> {
    match arguments.required(flag)? {
        "stop" => Ok(Action::Stop),
        "snapshot" => Ok(Action::Snapshot),
        "none" => Ok(Action::Continue),
        other => Err(error!(InvalidArgument, "-{} takes stop, snapshot or none, not \"{other}\"", flag.name)),
    }
}

/// As in Caffe, a solver without a `solver_mode` trains on the CPU, although the field's default is GPU.
fn choose_devices(gpus: Gpus, definition: &SolverParameter, path: &str) -> Result<Vec<NetOptions>> {
    let (mut ordinals, mut reason) = (gpus.ordinals(), None);
    if ordinals.is_empty() {
        if definition.solver_mode != Some(SolverMode::Gpu.into()) {
            return Ok(vec![Gpus::Listed(Vec::new()).first()?]);
        }
        let id = definition.device_id();
        ordinals.push(usize::try_from(id).map_err(|_| error!(Definition, "{path}: device_id is {id}"))?);
        reason = Some(format!("{path} says solver_mode: GPU (write CPU, or set FERROCAFFE_CPU_FALLBACK=1)"));
    }
    log::info!("Using GPUs {}", ordinals.iter().map(usize::to_string).collect::<Vec<_>>().join(", "));
    let open = |ordinal: usize| {
        let reason = reason.clone().unwrap_or_else(|| format!("-gpu {ordinal}"));
        options::usable(Device::Gpu(ordinal)).map_err(|error| error.within(reason))
    };
    ordinals.into_iter().map(open).collect()
}
