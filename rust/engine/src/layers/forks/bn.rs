//! The two layers that are called BN. Both normalise each channel, and then scale and shift it.
//!
//! SegNet's has only the scale and the shift; a script folds the statistics into them for inference. That of PSPNet
//! and TSN also has a running mean and variance.

use ferrocaffe_proto::schema::bn_parameter::BnMode;
use ferrocaffe_proto::schema::{BnParameter, LayerParameter};
use ferrocaffe_proto::weights::StoredBlob;

use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, Unfilled};
use crate::{Phase, Result, ensure, shape};

const SCALE: usize = 0;
const SHIFT: usize = 1;
const MEAN: usize = 2;
const VARIANCE: usize = 3;

const SEGNET_EPS: f32 = 1e-9;

/// What normalises the channels.
#[derive(Clone, Copy, PartialEq)]
pub enum Statistics {
    None,
    Stored,
    /// With a momentum, they also go into the stored ones.
    OfBatch {
        momentum: Option<f32>,
    },
}

pub struct Bn {
    pub statistics: Statistics,
    pub eps: f32,
}

fn is_segnets(param: &BnParameter) -> bool {
    param.bn_mode.is_some() || param.scale_filler.is_some() || param.shift_filler.is_some()
}

impl Bn {
    pub fn of(layer: &LayerParameter) -> Result<Self> {
        let param = layer.bn_param.clone().unwrap_or_default();
        if !is_segnets(&param) {
            let is_stored = param.frozen() || layer.phase() == Phase::Test;
            let running = Statistics::OfBatch { momentum: Some(param.momentum()) };
            return Ok(Self { statistics: if is_stored { Statistics::Stored } else { running }, eps: param.eps() });
        }
        let fillers = param.slope_filler.as_ref().or(param.bias_filler.as_ref());
        ensure!(
            fillers.is_none() && param.momentum.or(param.eps).is_none() && param.frozen.is_none(),
            Definition,
            "bn_mode, scale_filler and shift_filler belong to SegNet's BN, and its other settings to PSPNet's"
        );
        let statistics = match param.bn_mode() {
            BnMode::Learn => Statistics::OfBatch { momentum: None },
            BnMode::Inference => Statistics::None,
        };
        Ok(Self { statistics, eps: SEGNET_EPS })
    }
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let (layer, param) = (Bn::of(setup.definition)?, setup.definition.bn_param.clone().unwrap_or_default());
    // SegNet's script reads the batch's mean and variance from further tops.
    setup.expect(1..=1, 1..=if layer.statistics == (Statistics::OfBatch { momentum: None }) { 3 } else { 1 })?;
    setup.backward_ignores_bottoms();
    let shape = vec![1, setup.bottoms[0][shape::axis_index(&setup.bottoms[0], 1)?], 1, 1];
    let scale_filler = param.scale_filler.as_ref().or(param.slope_filler.as_ref());
    setup.add_param_or(shape.clone(), scale_filler, Unfilled::starts_as(1.0));
    setup.add_param(shape.clone(), param.shift_filler.as_ref().or(param.bias_filler.as_ref()));
    if !is_segnets(&param) {
        for value in [0.0, param.frozen().into()] {
            setup.add_param_or(shape.clone(), None, Unfilled { value, needs_weights: true });
        }
        setup.freeze_params(if param.frozen() { SCALE } else { MEAN });
    }
    Logic::lowered(layer)
}

/// TSN's fork stores each blob with two axes.
pub(crate) fn upgrade_stored(blobs: &mut [Option<StoredBlob>]) {
    for blob in blobs.iter_mut().flatten() {
        if let [1, channels] = blob.shape[..] {
            blob.shape = vec![1, channels, 1, 1];
        }
    }
}

impl Layer for Bn {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (x, channels) = (io.bottom(0), io.param(SCALE).count());
        ensure!(x.shape().get(1) == Some(&channels), Shape, "shape {x} does not have {channels} channels");
        let param = |index| io.param(index).reshape(&shape::per_channel(&x.shape()));
        let moments = match self.statistics {
            Statistics::None => None,
            Statistics::Stored => Some([MEAN, VARIANCE].map(param)),
            Statistics::OfBatch { .. } => Some(x.moments()),
        };
        if let (Statistics::OfBatch { momentum: Some(momentum) }, Some(latest)) = (self.statistics, moments) {
            for (index, latest) in [MEAN, VARIANCE].into_iter().zip(latest).filter(|_| x.count() > 0) {
                io.set_param(index, param(index) * momentum + latest * (1.0 - momentum));
            }
        }
        let normalised = moments.map_or(x, |[mean, variance]| {
            (x - mean) * io.save("inverse deviation", 1.0 / (variance + self.eps).sqrt())
        });
        let y = io.save("normalised", normalised) * param(SCALE) + param(SHIFT);
        let reported = moments.into_iter().flatten().map(|moment| moment.reshape(&[1, channels, 1, 1]));
        Ok([y].into_iter().chain(reported).take(io.top_count()).collect())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (dy, normalised) = (io.top_diff(0), io.saved("normalised"));
        let statistic = shape::per_channel(&dy.shape());
        let sum = |weights| dy.shared_sum(weights, &statistic);
        io.add_param_diff(SHIFT, || sum(None));
        io.add_param_diff(SCALE, || sum(Some(normalised)));
        io.set_bottom_diff(0, || {
            let scale = io.param(SCALE).reshape(&statistic);
            let share = scale.count() as f32 / dy.count().max(1) as f32;
            match self.statistics {
                Statistics::None => dy * scale,
                Statistics::Stored => dy * (scale * io.saved("inverse deviation")),
                Statistics::OfBatch { .. } => {
                    let centred = dy - sum(None) * share - normalised.recomputed() * (sum(Some(normalised)) * share);
                    centred * (scale * io.saved("inverse deviation"))
                }
            }
        });
        Ok(())
    }
}
