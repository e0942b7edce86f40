//! Caffe's `DataTransformer`: crop, mirror, subtract the mean, scale.

use std::borrow::Cow;
use std::path::Path;

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::{Result, ensure, error};
use ferrocaffe_proto::schema::{Datum, Phase, TransformationParameter};
use ferrocaffe_proto::weights;

use crate::datum;
use crate::image::ColorMode;

/// Turns samples into a net's input. It holds no random state, so threads can share it: each call takes a generator,
/// which `ferrocaffe_engine::context::fork_rng` can make.
pub struct Transformer {
    mean: Mean,
    scale: f32,
    crop_size: usize,
    random_crop: bool,
    mirror: bool,
    color_mode: ColorMode,
}

/// What is subtracted from each sample.
pub(crate) enum Mean {
    /// One value for all channels, or one for each.
    Values(Vec<f32>),
    Image {
        path: String,
        shape: [usize; 3],
        values: Vec<f32>,
    },
}

impl Mean {
    pub fn new(parameter: &TransformationParameter) -> Result<Mean> {
        let Some(path) = parameter.mean_file.clone() else {
            let values = if parameter.mean_value.is_empty() { vec![0.0] } else { parameter.mean_value.clone() };
            return Ok(Mean::Values(values));
        };
        ensure!(parameter.mean_value.is_empty(), Definition, "give mean_file or mean_value, not both");
        log::info!("Loading mean file from: {path}");
        let blob = weights::read_blob(Path::new(&path))?;
        let shape = match blob.shape[..] {
            [(1..), channels, height, width] | [channels, height, width] => [channels, height, width],
            _ => return Err(error!(Shape, "the mean file {path} has shape {}, not 1xCxHxW", describe(&blob.shape))),
        };
        Ok(Mean::Image { path, shape, values: blob.data })
    }

    /// Fails unless there is a mean for each value of a sample of this shape.
    pub fn check_fits(&self, sample: [usize; 3]) -> Result<()> {
        match self {
            Mean::Values(values) => {
                let (given, channels) = (values.len(), sample[0]);
                ensure!(given == 1 || given == channels, Shape, "{given} mean_value fields for {channels} channels");
            }
            Mean::Image { path, shape, .. } => {
                let fits = *shape == sample;
                ensure!(
                    fits,
                    Shape,
                    "the mean file {path} is {}, but the sample is {}",
                    describe(shape),
                    describe(&sample)
                );
            }
        }
        Ok(())
    }

    /// The channels that a sample must have, unless one value serves for all.
    fn channels(&self) -> Option<usize> {
        match self {
            Mean::Values(values) => Some(values.len()).filter(|&count| count > 1),
            Mean::Image { shape, .. } => Some(shape[0]),
        }
    }

    /// Subtracts the mean of the values from `row` and `column` on, and scales what is left.
    pub fn normalize(&self, values: &mut [f32], [channel, row, column]: [usize; 3], scale: f32) {
        match self {
            Mean::Values(means) => {
                let mean = means[channel % means.len()];
                values.iter_mut().for_each(|value| *value = (*value - mean) * scale);
            }
            Mean::Image { shape: [_, height, width], values: means, .. } => {
                let means = &means[(channel * height + row) * width + column..];
                values.iter_mut().zip(means).for_each(|(value, mean)| *value = (*value - mean) * scale);
            }
        }
    }
}

impl Transformer {
    /// Reads the mean file, if there is one. Crops are random in the TRAIN phase and central in TEST.
    pub fn new(parameter: &TransformationParameter, phase: Phase) -> Result<Transformer> {
        let color_mode = match (parameter.force_color(), parameter.force_gray()) {
            (true, true) => return Err(error!(Definition, "give force_color or force_gray, not both")),
            (false, false) => ColorMode::Native,
            (is_color, _) => ColorMode::color_if(is_color),
        };
        Ok(Transformer {
            mean: Mean::new(parameter)?,
            scale: parameter.scale(),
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
        self.mean.channels().is_none_or(|own| own == channels)
    }

    /// The channels, height and width that a sample of this shape has once it is transformed.
    pub fn output_shape(&self, sample: [usize; 3]) -> Result<[usize; 3]> {
        let ([channels, height, width], crop) = (sample, self.crop_size);
        ensure!(!sample.contains(&0), Shape, "the sample of shape {} is empty", describe(&sample));
        ensure!(crop <= height.min(width), Shape, "crop_size {crop} is larger than the {height}x{width} sample");
        self.mean.check_fits(sample)?;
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
        let ([_, height, width], [_, out_height, out_width]) = (shape, output);
        let mirror = self.mirror && rng.below(2) == 1;
        let [top, left] = [height - out_height, width - out_width]
            .map(|slack| if self.random_crop { rng.below(slack + 1) } else { slack / 2 });
        // A small image's rows are too short to vectorise, so a plane that is taken as it is counts as one row.
        let (rows, length) = if output == shape && !mirror { (1, height * width) } else { (out_height, out_width) };
        for (index, target) in out.chunks_exact_mut(length).enumerate() {
            let (channel, row) = (index / rows, top + index % rows);
            let source = &values[(channel * height + row) * width + left..];
            target.iter_mut().zip(source).for_each(|(target, &value)| *target = value.into());
            self.mean.normalize(target, [channel, row, left], self.scale);
            if mirror {
                target.reverse();
            }
        }
        Ok(())
    }
}
