//! Caffe's `DataTransformer`: crop, mirror, subtract the mean, scale.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::{Result, ensure, error};
use ferrocaffe_proto::schema::{Datum, Phase, TransformationParameter};

use crate::datum;
use crate::image::ColorMode;
use crate::preprocess::{Crop, Mean, Normalizer};

/// Turns samples into a net's input. It holds no random state, so threads can share it: each call takes a generator,
/// which `ferrocaffe_engine::context::fork_rng` can make.
pub struct Transformer {
    pub(crate) normalizer: Normalizer,
    mean_file: String,
    crop_size: usize,
    random_crop: bool,
    mirror: bool,
    pub(crate) color_mode: ColorMode,
}

/// The mean that a definition gives, as values or as a file.
pub fn read_mean(parameter: &TransformationParameter) -> Result<Mean> {
    let Some(path) = &parameter.mean_file else {
        let values = if parameter.mean_value.is_empty() { vec![0.0] } else { parameter.mean_value.clone() };
        return Ok(Mean::Values(values));
    };
    ensure!(parameter.mean_value.is_empty(), Definition, "give mean_file or mean_value, not both");
    log::info!("Loading mean file from: {path}");
    let blob = crate::mean::read(Path::new(path))?;
    let shape = match blob.shape[..] {
        [(1..), channels, height, width] | [channels, height, width] => [channels, height, width],
        _ => return Err(error!(Shape, "the mean file {path} has shape {}, not 1xCxHxW", describe(&blob.shape))),
    };
    Ok(Mean::Image { shape, values: blob.data })
}

pub(crate) fn check_mean_values(values: &[f32], channels: usize) -> Result<()> {
    let given = values.len();
    ensure!(given == 1 || given == channels, Shape, "{given} mean_value fields for {channels} channels");
    Ok(())
}

impl Transformer {
    /// Reads the mean file, if there is one. Crops are random in the TRAIN phase and central in TEST.
    pub fn new(parameter: &TransformationParameter, phase: Phase) -> Result<Transformer> {
        let TransformationParameter { resize_param, distort_param, expand_param, .. } = parameter;
        let is_plain = resize_param.is_none() && distort_param.is_none() && expand_param.is_none();
        ensure!(is_plain, Definition, "only AnnotatedData takes resize_param, distort_param and expand_param");
        let color_mode = match (parameter.force_color(), parameter.force_gray()) {
            (true, true) => return Err(error!(Definition, "give force_color or force_gray, not both")),
            (false, false) => ColorMode::Native,
            (is_color, _) => ColorMode::color_if(is_color),
        };
        let mean = Arc::new(read_mean(parameter)?);
        Ok(Transformer {
            normalizer: Normalizer { mean, scale: vec![parameter.scale()], reverses_channels: false },
            mean_file: parameter.mean_file().to_owned(),
            crop_size: parameter.crop_size() as usize,
            random_crop: phase == Phase::Train,
            mirror: parameter.mirror(),
            color_mode,
        })
    }

    /// `datum` with raw values, an image file being decoded as `force_color` and `force_gray` say.
    pub fn decoded<'a>(&self, datum: &'a Datum) -> Result<Cow<'a, Datum>> {
        Ok(datum::decoded(datum, self.color_mode, "the encoded Datum")?)
    }

    /// Whether the mean is for this many channels.
    pub(crate) fn takes_channels(&self, channels: usize) -> bool {
        match &*self.normalizer.mean {
            Mean::Values(values) => check_mean_values(values, channels).is_ok(),
            Mean::Image { shape, .. } => shape[0] == channels,
        }
    }

    /// The channels, height and width that a sample of this shape has once it is transformed.
    pub fn output_shape(&self, sample: [usize; 3]) -> Result<[usize; 3]> {
        let ([channels, height, width], crop) = (sample, self.crop_size);
        ensure!(!sample.contains(&0), Shape, "the sample of shape {} is empty", describe(&sample));
        ensure!(crop <= height.min(width), Shape, "crop_size {crop} is larger than the {height}x{width} sample");
        match &*self.normalizer.mean {
            Mean::Values(values) => check_mean_values(values, channels)?,
            Mean::Image { shape, .. } => {
                ensure!(
                    *shape == sample,
                    Shape,
                    "the mean file {} is {}, but the sample is {}",
                    self.mean_file,
                    describe(shape),
                    describe(&sample)
                );
            }
        }
        Ok(if crop == 0 { sample } else { [channels, crop, crop] })
    }

    /// Transforms a raw or encoded Datum into `out`, which must have the size of the output shape.
    pub fn transform(&self, datum: &Datum, rng: &mut Rng, out: &mut [f32]) -> Result<()> {
        let datum = self.decoded(datum)?;
        let shape = datum::shape(&datum)?;
        match datum.data() {
            [] => self.transform_values(shape, &datum.float_data, rng, out),
            bytes => self.transform_values(shape, bytes, rng, out),
        }
    }

    /// Transforms one sample, whose `values` lie channel after channel.
    pub fn transform_values<T>(&self, shape: [usize; 3], values: &[T], rng: &mut Rng, out: &mut [f32]) -> Result<()>
    where
        T: Copy + Into<f32>,
    {
        let output = self.output_shape(shape)?;
        ensure!(values.len() >= count(&shape), Shape, "{} values cannot fill {}", values.len(), describe(&shape));
        ensure!(out.len() == count(&output), Shape, "{} values cannot hold {}", out.len(), describe(&output));
        self.normalizer.apply(values, shape, self.draw_crop(shape, output, rng), out, output);
        Ok(())
    }

    /// For a sample of the shape `whole`, whose output shape is `part`.
    pub(crate) fn draw_crop(&self, whole: [usize; 3], part: [usize; 3], rng: &mut Rng) -> Crop {
        let mirror = self.mirror && rng.below(2) == 1;
        if self.random_crop {
            Crop { top: rng.below(whole[1] - part[1] + 1), left: rng.below(whole[2] - part[2] + 1), mirror }
        } else {
            Crop { mirror, ..Crop::centre(whole, part) }
        }
    }
}
