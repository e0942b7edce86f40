//! Learning rates for Adam that suit a net whatever the scales of its weights and features.
//!
//! Adam moves every weight by about the rate, so a sum of n inputs moves by up to the rate times their L1 norm.

use ferrocaffe_engine::{Blob, Net, Result, ensure, error};
use ferrocaffe_proto::schema::LayerParameter;

use super::nets::Head;
use crate::Predictor;
use crate::vision::{Photo, Preprocessor};

/// The most that one step moves a new score.
const HEAD_STEP: f32 = 1.0;
/// A head's features count as at least this share of the largest head's.
const LEAST_FEATURES: f32 = 0.02;
/// The most that one step changes the features by, relative to their size. The layers of the body share it.
const BODY_STEP: f32 = 3.0;
/// A bias or a scale has one input, but moves its whole channel at once.
const LEAST_FAN_IN: usize = 64;

/// Other layers' parameters may be statistics.
const TRAINED_TYPES: [&str; 8] = [
    "Bias",
    "Convolution",
    "ConvolutionDepthwise",
    "Deconvolution",
    "DepthwiseConvolution",
    "InnerProduct",
    "PReLU",
    "Scale",
];

/// The rate of each new head, from the size of the features of some photos.
pub fn of_heads(base: &Net, heads: &[Head], preprocessor: &Preprocessor, photos: &[Photo]) -> Result<Vec<f32>> {
    let (predictor, shape) = (Predictor::from(base.clone()), [[&[1], &preprocessor.shape()[..]].concat()]);
    let names: Vec<&str> = heads.iter().map(|head| &*head.features).collect();
    let mut sizes = vec![0.0; heads.len()];
    for photo in photos {
        for (size, features) in
            sizes.iter_mut().zip(predictor.predict(&[&preprocessor.apply(photo)?], &shape, &names)?)
        {
            let count = features.values.len() * photos.len();
            *size += features.values.iter().map(|value| value.abs()).sum::<f32>() / count as f32;
        }
    }
    // The coarsest maps of a detector may be silent for some kinds of photo.
    let greatest = sizes.iter().copied().fold(0.0, f32::max);
    let rate = |(Head { old, features, .. }, size): (&Head, f32)| {
        let size = if size < greatest * LEAST_FEATURES { greatest * LEAST_FEATURES } else { size };
        ensure!(
            size.is_normal(),
            InvalidArgument,
            "the features in '{features}' are {size}; check the mean and the scale"
        );
        let weights = base.layer(old).and_then(|layer| layer.params().first());
        let weights = weights.ok_or_else(|| error!(Definition, "layer '{old}' has no weights"))?;
        Ok(HEAD_STEP / (size * fan_in(weights) as f32))
    };
    heads.iter().zip(sizes).map(rate).collect()
}

/// The rate of each parameter of a layer of the body. What the definition freezes stays frozen.
pub fn of_body(base: &Net, layer: &LayerParameter) -> Result<Vec<f32>> {
    let depth = base.params().iter().filter(|param| param.blob.shape().len() > 1).count().max(1);
    let rate = |(position, param): (usize, &Blob)| {
        let is_frozen = layer.param.get(position).is_some_and(|spec| spec.lr_mult() == 0.0);
        if is_frozen || !TRAINED_TYPES.contains(&layer.r#type()) {
            return Ok(0.0);
        }
        let size = (param.sumsq(false)? / param.count().max(1) as f32).sqrt();
        Ok(BODY_STEP / depth as f32 * size / (fan_in(param).max(LEAST_FAN_IN) as f32).sqrt())
    };
    base.layer(layer.name()).map_or(&[][..], |layer| layer.params()).iter().enumerate().map(rate).collect()
}

fn fan_in(weights: &Blob) -> usize {
    weights.shape().iter().skip(1).product()
}
