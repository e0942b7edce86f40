//! BatchNorm: gives each channel mean 0 and variance 1, by the batch's statistics or by stored ones.
//!
//! Its parameters are decaying sums of means, of unbiased variances, and of ones, by which the others are divided.

use super::{Layer, LayerIo, Logic, Setup};
use crate::ir::Var;
use crate::shape::{self, Shape, describe};
use crate::{Phase, Result, ensure};

struct BatchNorm {
    channels: usize,
    uses_stored: bool,
    memory: f32,
    eps: f32,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let param = setup.definition.batch_norm_param.unwrap_or_default();
    let channels = channels_of(&setup.bottoms[0]);
    for size in [channels, channels, 1] {
        setup.add_param(vec![size], None);
    }
    setup.mark_params_as_statistics();
    let uses_stored = param.use_global_stats.unwrap_or(setup.phase() == Phase::Test);
    Logic::lowered(BatchNorm { channels, uses_stored, memory: param.moving_average_fraction(), eps: param.eps() })
}

fn channels_of(shape: &[usize]) -> usize {
    shape.get(1).copied().unwrap_or(1)
}

/// The shape of one number for each channel, and how many elements each stands for.
fn per_channel(shape: &[usize]) -> (Shape, usize) {
    (shape::per_channel(shape), shape::count(shape) / channels_of(shape).max(1))
}

/// What turns a sum of this many elements into their mean, or into 0 if there are none.
fn share(count: usize) -> f32 {
    (count.max(1) as f32).recip()
}

impl BatchNorm {
    fn stored_statistics<'g>(io: &LayerIo<'_, 'g>, statistic: &[usize]) -> [Var<'g>; 2] {
        let weight = io.param(2).reshape(&[]);
        [0, 1].map(|index| io.param(index).reshape(statistic) * weight.select(1.0 / weight, 0.0))
    }

    /// Also adds them to the stored sums.
    fn batch_statistics<'g>(&self, io: &LayerIo<'_, 'g>, x: Var<'g>) -> [Var<'g>; 2] {
        let (statistic, count) = per_channel(&x.shape());
        let [center, variance] = x.moments();
        if count > 0 {
            io.set_param(0, io.param(0).reshape(&statistic) * self.memory + center);
            let unbiased = variance * (count as f32 * share(count - 1));
            io.set_param(1, io.param(1).reshape(&statistic) * self.memory + unbiased);
            io.set_param(2, io.param(2) * self.memory + 1.0);
        }
        [center, variance]
    }
}

impl Layer for BatchNorm {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (x, needed) = (io.bottom(0), self.channels);
        let shape = x.shape();
        ensure!(channels_of(&shape) == needed, Shape, "shape {} does not have {needed} channels", describe(&shape));
        let [center, variance] = match self.uses_stored {
            true => Self::stored_statistics(io, &per_channel(&shape).0),
            false => self.batch_statistics(io, x),
        };
        let y = (x - center) * io.save("inverse deviation", 1.0 / (variance + self.eps).sqrt());
        if !self.uses_stored {
            io.save("normalised", y);
        }
        io.set_top(0, y);
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_bottom_diff(0, || {
            let (dy, inverse_deviation) = (io.top_diff(0), io.saved("inverse deviation"));
            if self.uses_stored {
                return dy * inverse_deviation;
            }
            // A Scale that follows has multiplied the gradient by a factor, and has taken both sums without it.
            let (y, (statistic, count)) = (io.saved("normalised"), per_channel(&dy.shape()));
            let (dy, factor) = dy.factored(&statistic);
            let [shift, slope] = [None, Some(y)].map(|weights| dy.shared_sum(weights, &statistic) * share(count));
            (dy - shift - y.recomputed() * slope)
                * factor.map_or(inverse_deviation, |factor| factor * inverse_deviation)
        });
        Ok(())
    }
}
