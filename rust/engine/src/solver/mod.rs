//! Caffe's solver: the training loop around a net, its test nets and an update rule.

mod all_reduce;
mod data_parallel;
mod detections;
mod means;
mod nets;
mod report;
mod schedule;
mod snapshot;

use std::sync::Arc;

use all_reduce::Reducer;
pub use all_reduce::{AllReduce, Bucket, HostAllReduce, last_uses};
pub use data_parallel::{Barrier, Connect, DataParallel, Shard, connect_on_host, for_rank, silenced};
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::SolverParameter;
use ferrocaffe_proto::upgrade;
pub use means::Means;
use parking_lot::{Mutex, ReentrantMutex};
use report::Meter;
pub use report::{Action, Observer, Progress, Score, Stepped, TestResult, scores};
use schedule::Plateau;
pub use snapshot::SnapshotFiles;

use crate::boxes::AveragePrecision;
use crate::ir::BlobId;
use crate::net::Update;
use crate::random::Rng;
pub use crate::update_rule::Algorithm;
use crate::update_rule::Rule;
use crate::{Blob, Net, NetOptions, Result, context, ensure, error, six_digits};

/// A handle to a solver. Clones are the same solver; any thread may use them, and calls take turns.
///
/// As in Caffe, `solver_mode` and `device_id` are for the caller to apply.
#[derive(Clone)]
pub struct Solver(Arc<Inner>);

struct Inner {
    algorithm: Algorithm,
    net: Net,
    test_nets: Vec<Net>,
    history: Vec<Blob>,
    first_history: BlobId,
    /// Held for a whole call. It is reentrant, since an observer may call back in.
    call_lock: ReentrantMutex<()>,
    /// Held only for moments, so that other threads can ask how far training is.
    state: Mutex<State>,
    reducer: Mutex<Option<Reducer>>,
}

struct State {
    param: Arc<SolverParameter>,
    iteration: usize,
    current_step: usize,
    plateau: Plateau,
    learning_rate: f32,
    meter: Meter,
}

/// Whether something that happens every `interval` iterations, or never if that is not positive, is due.
fn is_due(iteration: usize, interval: i32) -> bool {
    interval > 0 && iteration.is_multiple_of(interval as usize)
}

fn check(algorithm: Algorithm, param: &SolverParameter) -> Result<()> {
    for (name, value) in [("iter_size", param.iter_size()), ("average_loss", param.average_loss())] {
        ensure!(value >= 1, Definition, "{name} is {value}, but must be at least 1");
    }
    if !param.test_iter.is_empty() {
        let scoring = param.eval_type();
        let is_known = matches!(scoring, "classification" | "detection");
        ensure!(is_known, Definition, "eval_type is '{scoring}', not 'classification' or 'detection'");
        average_precision(param)?;
    }
    Rule::new(algorithm, param, 0).map(drop)
}

fn average_precision(param: &SolverParameter) -> Result<AveragePrecision> {
    let name = param.ap_version();
    AveragePrecision::named(name).ok_or_else(|| {
        error!(Definition, "unknown ap_version '{name}'; there are Integral, MaxIntegral, 11point and 101point")
    })
}

impl Solver {
    pub fn new(param: &SolverParameter, options: NetOptions) -> Result<Self> {
        Self::sharded(param, options, Shard::ALL)
    }

    /// A solver whose training net reads only one shard of the data.
    pub fn sharded(param: &SolverParameter, options: NetOptions, shard: Shard) -> Result<Self> {
        let inline = param.net_param.iter().chain(&param.train_net_param).chain(&param.test_net_param);
        let room: Result<Vec<_>, _> = inline.map(|net| headroom::claim_for_net(net, 1)).collect();
        let mut param = room.map(|_room| param.clone())?;
        upgrade::solver(&mut param).map_err(|cause| error!(Definition, "{cause}"))?;
        let algorithm = Algorithm::named(param.r#type())?;
        check(algorithm, &param)?;
        if let Ok(seed) = u64::try_from(param.random_seed()) {
            context::set_random_seed(seed);
        }
        let net = shard.applies_to(|| nets::train_net(&param, &options))?;
        let test_nets = nets::test_nets(&param, &options)?;
        test_nets.iter().try_for_each(|test_net| test_net.share_weights_with(&net))?;

        let _room = headroom::claim(net.params().len() * 2048, net.params().len() * 12)?;
        let shapes = (0..algorithm.histories()).flat_map(|_| net.params()).map(|param| param.blob.shape());
        let history = shapes.map(|shape| Blob::new(&shape)).collect::<Result<Vec<_>>>()?;
        let ids = history.iter().map(|blob| net.attach(blob.clone())).collect::<Result<Vec<_>>>()?;
        let first_history = ids.first().copied().unwrap_or_default();

        let writes_snapshots = param.snapshot() > 0;
        let state = State {
            param: Arc::new(param),
            iteration: 0,
            current_step: 0,
            plateau: Plateau::START,
            learning_rate: 0.0,
            meter: Meter::new(0),
        };
        let solver = Self(Arc::new(Inner {
            algorithm,
            net,
            test_nets,
            history,
            first_history,
            call_lock: ReentrantMutex::new(()),
            state: Mutex::new(state),
            reducer: Mutex::default(),
        }));
        if writes_snapshots {
            solver.check_snapshot_path()?;
        }
        Ok(solver)
    }

    pub fn algorithm(&self) -> Algorithm {
        self.0.algorithm
    }

    pub fn net(&self) -> &Net {
        &self.0.net
    }

    /// They share the training net's weights.
    pub fn test_nets(&self) -> &[Net] {
        &self.0.test_nets
    }

    /// One blob for each parameter, and for AdaDelta and Adam then a second for each.
    pub fn history(&self) -> &[Blob] {
        &self.0.history
    }

    /// The number of iterations done.
    pub fn iteration(&self) -> usize {
        self.0.state.lock().iteration
    }

    pub fn param(&self) -> Arc<SolverParameter> {
        self.0.state.lock().param.clone()
    }

    /// The learning rate of the next update.
    pub fn learning_rate(&self) -> Result<f32> {
        let state = self.0.state.lock();
        let mut current_step = state.current_step;
        schedule::learning_rate(&state.param, state.iteration, &mut current_step)
    }

    /// Changes the settings from the next iteration on. The nets and the algorithm stay.
    pub fn set_param(&self, param: SolverParameter) -> Result<()> {
        check(self.algorithm(), &param)?;
        self.0.state.lock().param = Arc::new(param);
        Ok(())
    }

    /// Goes to an iteration, with the learning rate that stepping there would give, and seeds the random layers. It
    /// is for a caller that sets the weights and the history itself.
    pub fn seek(&self, iteration: usize, seed: u64) -> Result<()> {
        let _guard = self.0.call_lock.lock();
        let current_step = schedule::drops_before(&self.param(), iteration)?;
        self.net().own_random_state(Rng::new(seed))?;
        let mut state = self.0.state.lock();
        state.iteration = iteration;
        state.current_step = current_step;
        state.meter = Meter::new(iteration);
        Ok(())
    }

    /// Runs iterations, with the tests and snapshots that fall due. Returns the last one's loss.
    pub fn step(&self, iterations: usize) -> Result<f32> {
        Ok(self.step_with(iterations, &mut ())?.loss)
    }

    /// [`Solver::step`] under an observer.
    pub fn step_with(&self, iterations: usize, observer: &mut dyn Observer) -> Result<Stepped> {
        let _guard = self.0.call_lock.lock();
        let mut loss = 0.0;
        for _ in 0..iterations {
            let (param, iteration) = (self.param(), self.iteration());
            let tests = is_due(iteration, param.test_interval()) && (iteration > 0 || param.test_initialization());
            if tests && self.test_all(observer)? == Action::Stop {
                return Ok(Stepped { loss, stopped: true });
            }
            loss = self.iterate(&param, iteration, observer)?;
            let action = observer.requested_action();
            if action == Action::Snapshot || is_due(iteration + 1, param.snapshot()) {
                self.snapshot()?;
            }
            if action == Action::Stop {
                return Ok(Stepped { loss, stopped: true });
            }
        }
        Ok(Stepped { loss, stopped: false })
    }

    fn iterate(&self, param: &SolverParameter, iteration: usize, observer: &mut dyn Observer) -> Result<f32> {
        let net = self.net();
        let intercepted = observer.intercepts_update();
        let is_alone = !Plateau::is_policy_of(param) || self.0.reducer.lock().is_none();
        ensure!(is_alone, Definition, "{}", Plateau::NEEDS_ONE_SOLVER);
        // The rate of such an iteration depends on its own loss.
        let awaits_loss = {
            let state = self.0.state.lock();
            state.plateau.is_due(param, iteration, state.current_step)
        };
        net.clear_param_diffs()?;
        observer.on_start()?;
        net.set_debug_info(param.debug_info() && is_due(iteration, param.display()));
        let mut total = 0.0;
        for _ in 1..param.iter_size() {
            total += net.forward_backward()?;
            observer.on_next_pass()?;
        }
        let loss = (total + self.last_pass(!intercepted && !awaits_loss)?) / param.iter_size() as f32;

        let smoothed_loss = {
            let state = &mut *self.0.state.lock();
            let smoothed_loss = state.meter.smooth(loss, param.average_loss() as usize);
            state.plateau.observe(param, iteration, smoothed_loss, &mut state.current_step);
            smoothed_loss
        };
        if is_due(iteration, param.display()) {
            let line = self.0.state.lock().meter.iteration_line(iteration, param.display() as usize, smoothed_loss);
            log::info!("{line}");
            report::log_scores("Train", &scores(net)?);
        }
        if intercepted {
            observer.on_gradients_ready(self)?;
        } else if awaits_loss {
            self.apply_update()?;
        } else {
            self.log_learning_rate();
        }
        let learning_rate = {
            let mut state = self.0.state.lock();
            state.iteration += 1;
            state.learning_rate
        };
        observer.on_iteration(&Progress { iteration: iteration + 1, loss, smoothed_loss, learning_rate })?;
        Ok(loss)
    }

    /// The pass that completes an iteration's gradients.
    fn last_pass(&self, updates: bool) -> Result<f32> {
        let net = self.net();
        // Taken out of its mutex for the pass, since a layer may call back in.
        let Some(mut reducer) = self.0.reducer.lock().take() else {
            return if updates { self.update_after(net.all_layers()) } else { net.gradients_for_update() };
        };
        let loss = reducer.pass(net);
        *self.0.reducer.lock() = Some(reducer);
        if loss.is_ok() && updates {
            self.update_after(0..0)?;
        }
        loss
    }

    /// Turns the diffs into an update, subtracts it and leaves it in the diffs. The iteration is not counted.
    pub fn apply_update(&self) -> Result<()> {
        let _guard = self.0.call_lock.lock();
        self.update_after(0..0)?;
        self.log_learning_rate();
        Ok(())
    }

    /// Runs these layers forward and backward, and updates, all in one plan.
    fn update_after(&self, layers: std::ops::Range<usize>) -> Result<f32> {
        let (param, iteration, mut current_step) = {
            let state = self.0.state.lock();
            (state.param.clone(), state.iteration, state.current_step)
        };
        let rate = schedule::learning_rate(&param, iteration, &mut current_step)?;
        let correction =
            if self.algorithm() == Algorithm::Adam { schedule::adam_correction(&param, iteration) } else { 1.0 };
        let rule = Rule::new(self.algorithm(), &param, self.0.first_history)?;
        let loss = self.net().run(layers.clone(), layers, Update::Fused { rule: &rule, rate: rate * correction })?;
        let mut state = self.0.state.lock();
        state.learning_rate = rate;
        state.current_step = current_step;
        Ok(loss)
    }

    fn log_learning_rate(&self) {
        let iteration = self.iteration();
        let rate = self.0.state.lock().learning_rate;
        if is_due(iteration, self.param().display()) {
            log::info!("Iteration {iteration}, lr = {}", six_digits(rate));
        }
    }

    /// Trains until `max_iter`, or until the observer stops it, and writes the final snapshot.
    pub fn solve(&self, observer: &mut dyn Observer) -> Result<()> {
        let _guard = self.0.call_lock.lock();
        let param = self.param();
        if param.snapshot_after_train() {
            self.check_snapshot_path()?;
        }
        log::info!("Solving {}", self.net().name());
        log::info!("Learning Rate Policy: {}", param.lr_policy());
        let end = usize::try_from(param.max_iter()).unwrap_or(0);
        let Stepped { stopped, .. } = self.step_with(end.saturating_sub(self.iteration()), observer)?;
        let iteration = self.iteration();
        if param.snapshot_after_train() && !is_due(iteration, param.snapshot()) {
            self.snapshot()?;
        }
        if stopped {
            log::info!("Optimization stopped early.");
            return Ok(());
        }
        if is_due(iteration, param.display()) {
            let loss = self.net().forward()?;
            let smoothed = self.0.state.lock().meter.smooth(loss, param.average_loss() as usize);
            log::info!("Iteration {iteration}, loss = {}", six_digits(smoothed));
        }
        if is_due(iteration, param.test_interval()) {
            self.test_all(observer)?;
        }
        log::info!("Optimization Done.");
        Ok(())
    }

    fn test_all(&self, observer: &mut dyn Observer) -> Result<Action> {
        for index in 0..self.test_nets().len() {
            match self.test(index, observer)? {
                Some(result) => observer.on_test(&result)?,
                None => return Ok(Action::Stop),
            }
        }
        Ok(Action::Continue)
    }

    /// Runs a test net `test_iter` times and logs its averaged outputs. `None` if the observer stopped it.
    pub fn test(&self, index: usize, observer: &mut dyn Observer) -> Result<Option<TestResult>> {
        let _guard = self.0.call_lock.lock();
        let param = self.param();
        let iteration = self.iteration();
        let count = self.test_nets().len();
        let (Some(net), Some(&passes)) = (self.test_nets().get(index), param.test_iter.get(index)) else {
            return Err(error!(InvalidArgument, "there is no test net {index}: the solver has {count}"));
        };
        log::info!("Iteration {iteration}, Testing net (#{index})");
        net.set_debug_info(param.debug_info());
        // The user may have given the training net other blobs to share since.
        net.share_weights_with(self.net())?;
        let mut means = Means::new(average_precision(&param)?);
        for _ in 0..passes {
            match observer.requested_action() {
                Action::Continue => {}
                Action::Snapshot => drop(self.snapshot()?),
                Action::Stop => {
                    log::info!("Test interrupted.");
                    return Ok(None);
                }
            }
            means.run_pass(net)?;
        }
        let result = TestResult { iteration, net: index, loss: means.loss(), scores: means.scores() };
        if param.test_compute_loss() {
            log::info!("Test loss: {}", six_digits(result.loss));
        }
        if param.show_per_class_result() {
            means.log_classes();
        }
        report::log_scores("Test", &result.scores);
        Ok(Some(result))
    }
}
