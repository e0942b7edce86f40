//! What a solver tells its caller and its log. Caffe's log parsers read these lines, so their form is fixed.

use std::collections::VecDeque;
use std::time::Instant;

use super::Solver;
use crate::{Net, Result, six_digits};

/// What the caller wants a running solver to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Continue,
    Snapshot,
    Stop,
}

/// One finished iteration.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The number of iterations done.
    pub iteration: usize,
    pub loss: f32,
    /// The mean of the last `average_loss` losses.
    pub smoothed_loss: f32,
    pub learning_rate: f32,
}

/// How [`Solver::step_with`] ended.
#[derive(Clone, Copy, Debug)]
pub struct Stepped {
    /// Of the last iteration.
    pub loss: f32,
    /// Whether the observer stopped it.
    pub stopped: bool,
}

/// One output of a net.
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    pub name: String,
    pub loss_weight: f32,
    pub values: Vec<f32>,
}

/// The outputs of a test net, averaged over its passes as by [`super::Means`].
#[derive(Clone, Debug, PartialEq)]
pub struct TestResult {
    pub iteration: usize,
    /// The index of the test net.
    pub net: usize,
    pub loss: f32,
    pub scores: Vec<Score>,
}

/// Watches and steers a solver. Its methods run on the solver's thread and may call the solver; an error ends the run.
pub trait Observer {
    /// Before each iteration's passes.
    fn on_start(&mut self) -> Result<()> {
        Ok(())
    }

    /// Between two passes of one iteration, so that each can have inputs of its own.
    fn on_next_pass(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether to call [`Observer::on_gradients_ready`]. That keeps the update out of the passes' plan.
    fn intercepts_update(&self) -> bool {
        false
    }

    /// After the passes, to apply the update.
    fn on_gradients_ready(&mut self, solver: &Solver) -> Result<()> {
        solver.apply_update()
    }

    fn on_iteration(&mut self, _progress: &Progress) -> Result<()> {
        Ok(())
    }

    fn on_test(&mut self, _result: &TestResult) -> Result<()> {
        Ok(())
    }

    /// Asked after each iteration and before each test pass.
    fn requested_action(&mut self) -> Action {
        Action::Continue
    }
}

/// The observer that does nothing.
impl Observer for () {}

/// The present values of a net's outputs.
pub fn scores(net: &Net) -> Result<Vec<Score>> {
    let score = |output: &crate::NetBlob| {
        Ok(Score { name: output.name.clone(), loss_weight: output.loss_weight, values: output.blob.data().to_vec()? })
    };
    net.outputs().map(score).collect()
}

impl Score {
    /// One value as Caffe logs it: `loss = 0.5 (* 1 = 0.5 loss)`.
    pub fn describe(&self, value: f32) -> String {
        let plain = format!("{} = {}", self.name, six_digits(value));
        match self.loss_weight {
            0.0 => plain,
            weight => format!("{plain} (* {} = {} loss)", six_digits(weight), six_digits(weight * value)),
        }
    }
}

pub(super) fn log_scores(phase: &str, scores: &[Score]) {
    let lines = scores.iter().flat_map(|score| score.values.iter().map(|&value| score.describe(value)));
    lines.enumerate().for_each(|(index, line)| log::info!("    {phase} net output #{index}: {line}"));
}

/// The recent losses and the pace of training.
pub(super) struct Meter {
    losses: VecDeque<f32>,
    displayed_iteration: usize,
    displayed_at: Instant,
}

impl Meter {
    pub fn new(iteration: usize) -> Self {
        Self { losses: VecDeque::new(), displayed_iteration: iteration, displayed_at: Instant::now() }
    }

    /// Adds a loss, and returns the mean of the last `window`.
    pub fn smooth(&mut self, loss: f32, window: usize) -> f32 {
        self.losses.push_back(loss);
        self.losses.drain(..self.losses.len().saturating_sub(window));
        self.losses.iter().sum::<f32>() / self.losses.len() as f32
    }

    pub fn iteration_line(&mut self, iteration: usize, interval: usize, loss: f32) -> String {
        let before = std::mem::replace(&mut self.displayed_iteration, iteration);
        let seconds = std::mem::replace(&mut self.displayed_at, Instant::now()).elapsed().as_secs_f32();
        let pace = iteration.saturating_sub(before) as f32 / seconds.max(f32::MIN_POSITIVE);
        let [pace, seconds, loss] = [pace, seconds, loss].map(six_digits);
        format!("Iteration {iteration} ({pace} iter/s, {seconds}s/{interval} iters), loss = {loss}")
    }
}
