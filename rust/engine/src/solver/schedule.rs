//! Learning-rate policies.

use ferrocaffe_proto::schema::SolverParameter;

use crate::{Result, ensure, error};

/// The learning rate at an iteration. `current_step` counts the drops of `step`, `multistep` and `plateau`;
/// snapshots store it.
pub(super) fn learning_rate(param: &SolverParameter, iteration: usize, current_step: &mut usize) -> Result<f32> {
    let (gamma, power) = (f64::from(param.gamma()), f64::from(param.power()));
    let at = iteration as f64;
    let stepsize = param.stepsize();
    let factor = match param.lr_policy() {
        "fixed" => 1.0,
        "step" => {
            ensure!(stepsize > 0, Definition, "lr_policy 'step' needs a positive stepsize, not {stepsize}");
            *current_step = iteration / stepsize as usize;
            gamma.powf(*current_step as f64)
        }
        "multistep" => {
            if param.stepvalue.get(*current_step).is_some_and(|&next| at >= f64::from(next)) {
                *current_step += 1;
            }
            gamma.powf(*current_step as f64)
        }
        "plateau" => gamma.powf(*current_step as f64),
        "exp" => gamma.powf(at),
        "inv" => (1.0 + gamma * at).powf(-power),
        "poly" => {
            let end = param.max_iter();
            ensure!(end > 0, Definition, "lr_policy 'poly' needs a positive max_iter, not {end}");
            // Past the end Caffe's power is NaN, which would destroy the weights.
            (1.0 - at / f64::from(end)).max(0.0).powf(power)
        }
        "sigmoid" => 1.0 / (1.0 + (-gamma * (at - f64::from(stepsize))).exp()),
        other => {
            return Err(error!(
                Definition,
                "unknown lr_policy '{other}'; there are fixed, step, multistep, plateau, exp, inv, poly and sigmoid"
            ));
        }
    };
    Ok(warming_up(param, at).unwrap_or(f64::from(param.base_lr()) * factor) as f32)
}

/// Where the policy `plateau` stands. It drops the rate once the smoothed loss has had no new low for a while.
#[derive(Clone, Copy)]
pub(super) struct Plateau {
    pub least_loss: f32,
    /// The iteration of that loss, or of the latest drop if that is later.
    pub last_event: usize,
}

impl Plateau {
    pub const START: Self = Self { least_loss: f32::MAX, last_event: 0 };
    pub const NEEDS_ONE_SOLVER: &str = "lr_policy 'plateau' follows one solver's losses, so several cannot share it";

    pub fn is_policy_of(param: &SolverParameter) -> bool {
        param.lr_policy() == "plateau"
    }

    /// Whether the rate drops at this iteration, unless its loss is a new low.
    pub fn is_due(&self, param: &SolverParameter, iteration: usize, current_step: usize) -> bool {
        let window = param.plateau_winsize.get(current_step).filter(|_| Self::is_policy_of(param));
        window.is_some_and(|&window| iteration as i64 >= self.last_event as i64 + i64::from(window))
    }

    /// Takes in an iteration's smoothed loss, before its update.
    pub fn observe(&mut self, param: &SolverParameter, iteration: usize, loss: f32, current_step: &mut usize) {
        if loss < self.least_loss {
            *self = Self { least_loss: loss, last_event: iteration };
        }
        if self.is_due(param, iteration, *current_step) {
            (*current_step, self.last_event) = (*current_step + 1, iteration);
            log::info!("Plateau Status: Iteration {iteration}, step = {current_step}");
        }
    }
}

/// The rate while it still rises to `base_lr`: along a line in Intel's fork, and a parabola in NVIDIA's.
fn warming_up(param: &SolverParameter, at: f64) -> Option<f64> {
    let ramps = [(param.warmup_iter(), param.warmup_start_lr(), 1), (param.rampup_interval(), param.rampup_lr(), 2)];
    let (length, start, power) = ramps.into_iter().find(|&(length, ..)| at < f64::from(length))?;
    Some(f64::from(start) + f64::from(param.base_lr() - start) * (at / f64::from(length)).powi(power))
}

/// What `current_step` is after so many iterations. It fails if the policy is unusable.
pub(super) fn drops_before(param: &SolverParameter, iteration: usize) -> Result<usize> {
    ensure!(!Plateau::is_policy_of(param), Definition, "{}", Plateau::NEEDS_ONE_SOLVER);
    if param.lr_policy() == "multistep" {
        // An iteration takes at most one drop.
        let drops = param.stepvalue.iter().scan(-1, |at, &due| {
            *at = i64::from(due).max(*at + 1);
            Some(*at)
        });
        return Ok(drops.take_while(|&at| at < iteration as i64).count());
    }
    let mut current_step = 0;
    learning_rate(param, iteration.saturating_sub(1), &mut current_step).map(|_| current_step)
}

/// Adam's correction for averages that start at zero.
pub(super) fn adam_correction(param: &SolverParameter, iteration: usize) -> f32 {
    let unbiased = |memory: f32| 1.0 - f64::from(memory).powf(iteration as f64 + 1.0);
    (unbiased(param.momentum2()).sqrt() / unbiased(param.momentum())) as f32
}
