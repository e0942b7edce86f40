//! Solvers, and groups of them in several processes.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use ferrocaffe_engine::provider::ProcessGroup;
use ferrocaffe_engine::solver::{self, Action, AllReduce, Barrier, Observer, Shard};
use ferrocaffe_engine::{Net, NetOptions, Result, Solver, context, error};
use ferrocaffe_proto::files;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::boundary::{Outcome, call_python};
use crate::handle::Handle;

/// How often a running solver takes the GIL to look for Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// How long a rank waits for the others. Rank 0 alone tests and writes snapshots.
const GROUP_TIMEOUT: Duration = Duration::from_secs(1800);

pub fn export(module: &Bound<'_, PyModule>) -> Outcome<()> {
    export!(module:
        solver_load(path, algorithm, rank, count), solver_algorithm(solver), solver_nets(solver),
        solver_iteration(solver), solver_learning_rate(solver), solver_param(solver), solver_set_param(solver, wire),
        solver_run(solver, iterations, on_start, on_gradients_ready), solver_apply_update(solver),
        solver_snapshot(solver), solver_restore(solver, path),
        group_new_id(), group_join(solver, id, rank, size), group_broadcast(member), group_average(member),
    );
    Ok(())
}

/// `algorithm` wins over the file's.
fn solver_load(
    py: Python<'_>,
    path: PathBuf,
    algorithm: Option<String>,
    rank: usize,
    count: usize,
) -> Outcome<Handle<Solver>> {
    py.detach(|| {
        let mut param = files::read_solver(&path)?;
        param.r#type = algorithm.or(param.r#type);
        let solver =
            Solver::sharded(&solver::for_rank(&param, rank), NetOptions::default(), Shard::of_rank(rank, count)?);
        Ok(Handle::new(solver.map_err(|error| error.within(path.display()))?))
    })
}

fn solver_algorithm(_: Python<'_>, solver: Handle<Solver>) -> Outcome<String> {
    Ok(solver.algorithm().to_string())
}

/// The training net, and then the test nets.
fn solver_nets(_: Python<'_>, solver: Handle<Solver>) -> Outcome<Vec<Handle<Net>>> {
    Ok([solver.net()].into_iter().chain(solver.test_nets()).map(|net| solver.dependent(net.clone())).collect())
}

fn solver_iteration(_: Python<'_>, solver: Handle<Solver>) -> Outcome<usize> {
    Ok(solver.iteration())
}

fn solver_learning_rate(_: Python<'_>, solver: Handle<Solver>) -> Outcome<f32> {
    Ok(solver.learning_rate()?)
}

fn solver_param(_: Python<'_>, solver: Handle<Solver>) -> Outcome<Vec<u8>> {
    Ok(ferrocaffe_proto::encode(&*solver.param())?)
}

fn solver_set_param(_: Python<'_>, solver: Handle<Solver>, wire: Vec<u8>) -> Outcome<()> {
    Ok(solver.set_param(ferrocaffe_proto::decode(&wire, "the solver's settings")?)?)
}

struct Supervisor {
    on_start: Option<Py<PyAny>>,
    on_gradients_ready: Option<Py<PyAny>>,
    signals_checked: Instant,
    /// What a signal's handler raised. It is raised again once the solver has stopped in good order.
    interruption: Option<PyErr>,
}

fn notify(callback: Option<&Py<PyAny>>) -> Result<()> {
    callback.map_or(Ok(()), |callback| call_python(|py| callback.call0(py).map(drop)))
}

impl Observer for Supervisor {
    fn on_start(&mut self) -> Result<()> {
        notify(self.on_start.as_ref())
    }

    fn intercepts_update(&self) -> bool {
        self.on_gradients_ready.is_some()
    }

    fn on_gradients_ready(&mut self, solver: &Solver) -> Result<()> {
        notify(self.on_gradients_ready.as_ref()).and_then(|()| solver.apply_update())
    }

    fn requested_action(&mut self) -> Action {
        if self.interruption.is_none() && self.signals_checked.elapsed() >= SIGNAL_INTERVAL {
            self.interruption = Python::try_attach(|py| py.check_signals().err()).flatten();
            self.signals_checked = Instant::now();
        }
        if self.interruption.is_some() { Action::Stop } else { Action::Continue }
    }
}

/// Takes so many steps and returns the last one's loss; or, without a number, solves.
fn solver_run(
    py: Python<'_>,
    solver: Handle<Solver>,
    iterations: Option<usize>,
    on_start: Option<Bound<'_, PyAny>>,
    on_gradients_ready: Option<Bound<'_, PyAny>>,
) -> Outcome<Option<f32>> {
    let [on_start, on_gradients_ready] = [on_start, on_gradients_ready].map(|callback| callback.map(Bound::unbind));
    let mut supervisor =
        Supervisor { on_start, on_gradients_ready, signals_checked: Instant::now(), interruption: None };
    let loss = solver.run(py, |solver| match iterations {
        Some(iterations) => solver.step_with(iterations, &mut supervisor).map(|stepped| Some(stepped.loss)),
        None => solver.solve(&mut supervisor).map(|()| None),
    })?;
    supervisor.interruption.map_or(Ok(loss), |raised| Err(raised.into()))
}

fn solver_apply_update(py: Python<'_>, solver: Handle<Solver>) -> Outcome<()> {
    solver.run(py, Solver::apply_update)
}

fn solver_snapshot(py: Python<'_>, solver: Handle<Solver>) -> Outcome<()> {
    solver.run(py, |solver| solver.snapshot().map(drop))
}

fn solver_restore(py: Python<'_>, solver: Handle<Solver>, path: PathBuf) -> Outcome<()> {
    solver.run(py, |solver| solver.restore(&path))
}

/// One rank of a group.
struct Member {
    solver: Solver,
    rank: usize,
    size: usize,
    /// It moves to the solver when that begins to average.
    all_reduce: Mutex<Option<Box<dyn AllReduce>>>,
}

fn group_new_id(py: Python<'_>) -> Outcome<Vec<u8>> {
    Ok(py.detach(|| context::gpu_count().and_then(|_| context::gpu_provider()?.new_group_id()))?)
}

fn group_join(
    py: Python<'_>,
    solver: Handle<Solver>,
    id: Vec<u8>,
    rank: usize,
    size: usize,
) -> Outcome<Handle<Member>> {
    let member = solver.run(py, |solver| {
        let group = ProcessGroup { id: &id, size, timeout: GROUP_TIMEOUT };
        let all_reduce = context::gpu_provider()?.join(group, rank, &*solver.net().backend()?, Barrier::new(1))?;
        Ok(Member { solver: solver.clone(), rank, size, all_reduce: Mutex::new(Some(all_reduce)) })
    })?;
    Ok(solver.dependent(member))
}

fn group_broadcast(py: Python<'_>, member: Handle<Member>) -> Outcome<()> {
    member.run(py, |Member { solver, rank, size, all_reduce }| match &mut *all_reduce.lock() {
        Some(all_reduce) => solver.broadcast_weights(&mut **all_reduce, *rank, *size),
        None => Err(error!(State, "call bcast before the solver is given this NCCL")),
    })
}

/// From now on the solver averages its gradients with the group's. Later calls change nothing.
fn group_average(py: Python<'_>, member: Handle<Member>) -> Outcome<()> {
    member.run(py, |member| {
        if let Some(all_reduce) = member.all_reduce.lock().take() {
            member.solver.set_all_reduce(Some(all_reduce));
        }
        Ok(())
    })
}
