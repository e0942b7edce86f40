//! BatchNorm: gives each channel mean 0 and variance 1, by the batch's statistics or by stored ones.
//!
//! Its parameters are decaying sums of means, of unbiased variances, and of ones, by which the others are divided.
//! In NVIDIA's fork the first two are the averages themselves, and a scale and a bias follow the third.

use ferrocaffe_proto::schema::LayerParameter;
use ferrocaffe_proto::weights::StoredBlob;

use super::{Layer, LayerIo, Logic, Setup, Tops, Unfilled};
use crate::ir::Var;
use crate::shape::{self, Shape};
use crate::{Phase, Result, ensure};

const SCALE: usize = 3;
const BIAS: usize = 4;

struct BatchNorm {
    channels: usize,
    is_nvidias: bool,
    uses_stored: bool,
    memory: f32,
    eps: f32,
}

/// Whether the layer normalises by its stored statistics, and not by the batch's.
pub fn uses_global_stats(layer: &LayerParameter) -> bool {
    let stated = layer.batch_norm_param.as_ref().and_then(|param| param.use_global_stats);
    stated.unwrap_or(layer.phase() == Phase::Test)
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    setup.backward_ignores_bottoms();
    let param = setup.definition.batch_norm_param.clone().unwrap_or_default();
    let (channels, is_nvidias) = (channels_of(&setup.bottoms[0]), param.has_scale_and_bias());
    let uses_stored = uses_global_stats(setup.definition);
    for size in [channels, channels, 1] {
        setup.add_statistic(vec![size], uses_stored);
    }
    if is_nvidias {
        setup.add_param_or(vec![channels], param.scale_filler.as_ref(), Unfilled::starts_as(1.0));
        setup.add_param(vec![channels], param.bias_filler.as_ref());
    }
    let (memory, eps) = (param.moving_average_fraction(), param.eps());
    Logic::lowered(BatchNorm { channels, is_nvidias, uses_stored, memory, eps })
}

/// Early versions of NVIDIA's fork stored the scale and the bias first, and gave each blob four axes.
pub(crate) fn upgrade_stored(blobs: &mut [Option<StoredBlob>]) {
    if blobs.len() != BIAS + 1 {
        return;
    }
    let is_single = |index: usize| blobs[index].as_ref().is_some_and(|blob| blob.data.len() == 1);
    if is_single(BIAS) && !is_single(2) {
        blobs.rotate_left(2);
    }
    for blob in blobs.iter_mut().flatten() {
        if let [1, channels, 1, 1] = blob.shape[..] {
            (blob.shape, blob.legacy_shape) = (vec![channels], false);
        }
    }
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
    fn stored_statistics<'g>(&self, io: &LayerIo<'_, 'g>, statistic: &[usize]) -> [Var<'g>; 2] {
        if self.is_nvidias {
            return [0, 1].map(|index| io.param(index).reshape(statistic));
        }
        let weight = io.param(2).reshape(&[]);
        [0, 1].map(|index| io.param(index).reshape(statistic) * weight.select(1.0 / weight, 0.0))
    }

    /// Also adds them to the stored ones.
    fn batch_statistics<'g>(&self, io: &LayerIo<'_, 'g>, x: Var<'g>) -> [Var<'g>; 2] {
        let (statistic, count) = per_channel(&x.shape());
        let [center, variance] = x.moments();
        if count > 0 {
            let unbiased = variance * (count as f32 * share(count - 1));
            // NVIDIA's fork never reads the third parameter, so its files may hold anything there.
            let weight = if self.is_nvidias { io.param(2).greater(0.0).select(io.param(2), 0.0) } else { io.param(2) };
            let weight = weight * self.memory + 1.0;
            for (index, latest) in [center, unbiased].into_iter().enumerate() {
                let stored = io.param(index).reshape(&statistic);
                let updated = match self.is_nvidias {
                    true => stored + (latest - stored) / weight.reshape(&[]),
                    false => stored * self.memory + latest,
                };
                io.set_param(index, updated);
            }
            io.set_param(2, weight);
        }
        [center, variance]
    }
}

impl Layer for BatchNorm {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (x, needed) = (io.bottom(0), self.channels);
        let shape = x.shape();
        ensure!(channels_of(&shape) == needed, Shape, "shape {x} does not have {needed} channels");
        let [center, variance] = match self.uses_stored {
            true => self.stored_statistics(io, &per_channel(&shape).0),
            false => self.batch_statistics(io, x),
        };
        let y = (x - center) * io.save("inverse deviation", 1.0 / (variance + self.eps).sqrt());
        if !self.uses_stored || self.is_nvidias {
            io.save("normalised", y);
        }
        let learned = |index| io.param(index).reshape(&per_channel(&shape).0);
        Ok(vec![if self.is_nvidias { y * learned(SCALE) + learned(BIAS) } else { y }])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let mut dy = io.top_diff(0);
        let (statistic, count) = per_channel(&dy.shape());
        if self.is_nvidias {
            io.add_param_diff(BIAS, || dy.shared_sum(None, &statistic));
            io.add_param_diff(SCALE, || dy.shared_sum(Some(io.saved("normalised")), &statistic));
            dy = dy * io.param(SCALE).reshape(&statistic);
        }
        io.set_bottom_diff(0, || {
            let inverse_deviation = io.saved("inverse deviation");
            if self.uses_stored {
                return dy * inverse_deviation;
            }
            // A Scale that follows has multiplied the gradient by a factor, and has taken both sums without it.
            let (y, (dy, factor)) = (io.saved("normalised"), dy.factored(&statistic));
            let [shift, slope] = [None, Some(y)].map(|weights| dy.shared_sum(weights, &statistic) * share(count));
            (dy - shift - y.recomputed() * slope)
                * factor.map_or(inverse_deviation, |factor| factor * inverse_deviation)
        });
        Ok(())
    }
}
