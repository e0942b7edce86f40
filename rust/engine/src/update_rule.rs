//! The update rules, written as formulas so that each parameter's whole update fuses into one kernel.

use ferrocaffe_proto::schema::SolverParameter;
use strum::{Display, EnumString, VariantNames};

use crate::ir::{BlobId, Slot, Var};
use crate::{Param, Result, ensure, error};

/// Caffe's solver types, in the alphabetical order of their names in a solver's `type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
pub enum Algorithm {
    AdaDelta,
    AdaGrad,
    Adam,
    Nesterov,
    #[strum(to_string = "RMSProp")]
    RmsProp,
    #[strum(to_string = "SGD")]
    Sgd,
}

impl Algorithm {
    pub const NAMES: &[&str] = Self::VARIANTS;

    pub(crate) fn named(name: &str) -> Result<Self> {
        name.parse()
            .map_err(|_| error!(Definition, "unknown solver type '{name}'; there are {}", Self::NAMES.join(", ")))
    }

    /// How many blobs of history it keeps for each parameter.
    pub(crate) fn histories(self) -> usize {
        if matches!(self, Self::AdaDelta | Self::Adam) { 2 } else { 1 }
    }
}

/// The slots of a net, as an update sees them.
pub(crate) trait UpdateIo<'g> {
    /// The learning rate, which changes without a new plan.
    fn rate(&self) -> Var<'g>;
    fn get(&self, slot: Slot) -> Var<'g>;
    fn set(&self, slot: Slot, value: Var<'g>);
}

/// How diffs change the weights. Afterwards each diff holds what was subtracted.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Rule {
    Subtract,
    Descend(Descent),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Descent {
    algorithm: Algorithm,
    momentum: f32,
    momentum2: f32,
    rms_decay: f32,
    delta: f32,
    weight_decay: f32,
    l1_decay: bool,
    clip: Option<f32>,
    iter_size: f32,
    /// The first blob of history. All first histories follow it in order, then all second ones.
    history: BlobId,
}

impl Rule {
    pub fn new(algorithm: Algorithm, param: &SolverParameter, history: BlobId) -> Result<Self> {
        let momentum = param.momentum();
        let rms_decay = param.rms_decay();
        let takes_momentum = !matches!(algorithm, Algorithm::AdaGrad | Algorithm::RmsProp);
        ensure!(takes_momentum || momentum == 0.0, Definition, "{algorithm} takes no momentum, but it is {momentum}");
        let decay_is_valid = algorithm != Algorithm::RmsProp || (0.0..1.0).contains(&rms_decay);
        ensure!(decay_is_valid, Definition, "rms_decay is {rms_decay}, but must be at least 0 and less than 1");
        let regularizer = param.regularization_type();
        let known = matches!(regularizer, "L1" | "L2") || param.weight_decay() == 0.0;
        ensure!(known, Definition, "unknown regularization_type '{regularizer}'; there are L1 and L2");
        Ok(Self::Descend(Descent {
            algorithm,
            momentum,
            momentum2: param.momentum2(),
            rms_decay,
            delta: param.delta(),
            weight_decay: param.weight_decay(),
            l1_decay: regularizer == "L1",
            clip: Some(param.clip_gradients()).filter(|&clip| clip >= 0.0),
            iter_size: param.iter_size() as f32,
            history,
        }))
    }

    pub fn lower<'g>(&self, params: &[Param], io: &impl UpdateIo<'g>) {
        let Self::Descend(descent) = self else {
            return params.iter().for_each(|param| subtract(io, param, io.get(Slot::Diff(param.id))));
        };
        let clipping = descent.clipping_factor(params, io);
        // The last layer's gradient is ready first.
        for (index, param) in params.iter().enumerate().rev() {
            // Caffe's order: clip the accumulated gradient, average it, and only then add the decay.
            let mut gradient = io.get(Slot::Diff(param.id));
            gradient = clipping.map_or(gradient, |factor| gradient * factor) * (1.0 / descent.iter_size);
            let decay = descent.weight_decay * param.decay_mult;
            if decay != 0.0 {
                let weights = io.get(Slot::Data(param.id));
                gradient = gradient + decay * if descent.l1_decay { weights.sign() } else { weights };
            }
            let history = [0, 1].map(|which| Slot::Data(descent.history + which * params.len() + index));
            subtract(io, param, descent.update(io, gradient, io.rate() * param.lr_mult, history));
        }
    }
}

fn subtract<'g>(io: &impl UpdateIo<'g>, param: &Param, update: Var<'g>) {
    io.set(Slot::Diff(param.id), update);
    io.set(Slot::Data(param.id), io.get(Slot::Data(param.id)) - update);
}

impl Descent {
    fn clipping_factor<'g>(&self, params: &[Param], io: &impl UpdateIo<'g>) -> Option<Var<'g>> {
        let limit = self.clip?;
        let squares = params.iter().rev().map(|param| io.get(Slot::Diff(param.id)).square().sum());
        let norm = squares.reduce(|total, more| total + more)?.sqrt();
        Some(norm.greater(limit).select(limit / norm, 1.0))
    }

    /// What to subtract from the weights.
    fn update<'g>(&self, io: &impl UpdateIo<'g>, gradient: Var<'g>, rate: Var<'g>, history: [Slot; 2]) -> Var<'g> {
        let Self { momentum, delta, .. } = *self;
        let [first, second] = history;
        let remember = |slot: Slot, value: Var<'g>| {
            io.set(slot, value);
            value
        };
        let average =
            |slot: Slot, memory: f32, news: Var<'g>| remember(slot, memory * io.get(slot) + (1.0 - memory) * news);
        match self.algorithm {
            Algorithm::Sgd => remember(first, momentum * io.get(first) + rate * gradient),
            Algorithm::Nesterov => {
                let carried = momentum * io.get(first);
                (1.0 + momentum) * remember(first, carried + rate * gradient) - carried
            }
            Algorithm::AdaGrad => rate * gradient / (remember(first, io.get(first) + gradient.square()).sqrt() + delta),
            Algorithm::RmsProp => rate * gradient / (average(first, self.rms_decay, gradient.square()).sqrt() + delta),
            Algorithm::AdaDelta => {
                let gradients = average(first, momentum, gradient.square());
                let step = gradient * ((io.get(second) + delta) / (gradients + delta)).sqrt();
                average(second, momentum, step.square());
                rate * step
            }
            // The rate carries the correction for the averages' start at zero.
            Algorithm::Adam => {
                let mean = average(first, momentum, gradient);
                rate * mean / (average(second, self.momentum2, gradient.square()).sqrt() + delta)
            }
        }
    }
}
