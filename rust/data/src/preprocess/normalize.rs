//! From a sample's planes to a net's floats: crop, order the channels, subtract the mean, scale, mirror.

use std::sync::Arc;

use ferrocaffe_engine::images::{Batch, Crop, Item, Source};
use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::{Backend, Blob, ErrorKind, Result, error};

use crate::pipeline::write_batch;

/// The host writes a smaller batch in less time than a device's kernel takes to start and end.
const LEAST_DEVICE_VALUES: usize = 1 << 17;

/// What is subtracted from each sample, in the order of the result's channels.
pub enum Mean {
    /// One value for all channels, or one for each.
    Values(Vec<f32>),
    /// Of the size of a sample before it is cropped.
    Image { shape: [usize; 3], values: Vec<f32> },
}

impl Mean {
    /// The mean in an array of the shape C, CxHxW or 1xCxHxW, which `source` names in errors.
    pub fn from_array(shape: &[usize], values: Vec<f32>, channels: usize, source: &str) -> Result<Mean> {
        match *shape {
            [own] if own == channels => Ok(Mean::Values(values)),
            [own, height, width] | [1, own, height, width] if own == channels && !values.is_empty() => {
                Ok(Mean::Image { shape: [own, height, width], values })
            }
            _ => Err(error!(
                Shape,
                "{source} has shape {}, not that of an image of {channels} channels",
                describe(shape)
            )),
        }
    }

    /// Whether it can be subtracted from samples of this shape.
    pub(crate) fn fits(&self, sample: [usize; 3]) -> bool {
        !matches!(self, Mean::Image { shape, .. } if *shape != sample)
    }

    /// The mean of each channel, which fits samples of any size.
    pub(crate) fn per_channel(&self) -> Mean {
        Mean::Values(self.channel_means())
    }

    /// One value for all channels, or one for each.
    pub(crate) fn channel_means(&self) -> Vec<f32> {
        let average = |plane: &[f32]| plane.iter().map(|&value| f64::from(value)).sum::<f64>() / plane.len() as f64;
        match self {
            Mean::Values(values) => values.clone(),
            Mean::Image { shape: [_, height, width], values } => {
                values.chunks(height * width).map(|plane| average(plane) as f32).collect()
            }
        }
    }

    /// Subtracts the mean of the values from `row` and `column` on, and scales what is left.
    pub(crate) fn normalize(&self, values: &mut [f32], [channel, row, column]: [usize; 3], scale: f32) {
        match self {
            Mean::Values(means) => {
                let mean = means[channel % means.len()];
                values.iter_mut().for_each(|value| *value = (*value - mean) * scale);
            }
            Mean::Image { shape: [_, height, width], values: means } => {
                let means = &means[(channel * height + row) * width + column..];
                values.iter_mut().zip(means).for_each(|(value, mean)| *value = (*value - mean) * scale);
            }
        }
    }
}

#[derive(Clone)]
pub(crate) struct Normalizer {
    pub mean: Arc<Mean>,
    /// One factor for all channels, or one for each.
    pub scale: Vec<f32>,
    pub reverses_channels: bool,
}

impl Normalizer {
    /// Fills `out`, of the shape `output`, from `values`, of the shape `input`. Both have one channel after another.
    /// The crop and the mean must fit.
    pub fn apply<T>(&self, values: &[T], input: [usize; 3], crop: Crop, out: &mut [f32], output: [usize; 3])
    where
        T: Copy + Into<f32>,
    {
        self.apply_from(&values[crop.top * input[2] + crop.left..], input, crop, out, output);
    }

    /// As [`Normalizer::apply`], for planes of bytes. Only a device takes a file.
    pub fn apply_to_planes(&self, item: &Item<'_>, out: &mut [f32], output: [usize; 3]) -> Result<()> {
        let Source::Planes { bytes, size: [height, width] } = item.source else {
            return Err(error!(File, "a file was left to a GPU's decoder, but the net does not run there"));
        };
        self.apply_from(bytes, [output[0], height, width], item.crop, out, output);
        Ok(())
    }

    /// Gives `blob` this shape, and fills its first items: on the backend's device if that pays, or else on so many
    /// threads. The rest are zeros. After an error of the kind `File` or `OutOfMemory`, the host may still decode any files.
    pub fn write_batch(
        &self,
        blob: &Blob,
        shape @ [_, channels, height, width]: [usize; 4],
        items: &[Item<'_>],
        backend: &dyn Backend,
        threads: usize,
    ) -> Result<()> {
        let has_files = items.iter().any(|item| matches!(item.source, Source::Jpeg(_)));
        let pays = has_files || count(&shape) >= LEAST_DEVICE_VALUES;
        if pays && backend.image_writer().is_some() {
            let (means, mean_strides) = match &*self.mean {
                Mean::Values(values) => (values, [usize::from(values.len() > 1), 0, 0]),
                Mean::Image { shape: [_, height, width], values } => (values, [height * width, *width, 1]),
            };
            let scales = &Vec::from_iter(self.scale.iter().copied().cycle().take(channels));
            let batch = Batch { shape, items, means, mean_strides, scales, reverses_channels: self.reverses_channels };
            blob.reshape(&shape)?;
            match blob.data().write_images(backend, &batch) {
                // The floats then travel when they are needed.
                Err(cause) if cause.kind() == ErrorKind::OutOfMemory && !has_files => {}
                written => return written,
            }
        }
        write_batch(blob, shape, items, threads, |item, out| self.apply_to_planes(item, out, [channels, height, width]))
    }

    /// `values` start at the corner of the crop.
    fn apply_from<T>(&self, values: &[T], input: [usize; 3], crop: Crop, out: &mut [f32], output: [usize; 3])
    where
        T: Copy + Into<f32>,
    {
        let [channels, height, width] = input;
        let [_, out_height, out_width] = output;
        // A small image's rows are too short to vectorise, so a plane that is taken as it is counts as one row.
        let is_whole = output == input && !crop.mirror && self.mean.fits(output);
        let row_length = if is_whole { height * width } else { out_width };
        for (channel, plane) in out.chunks_exact_mut(out_height * out_width).enumerate() {
            let source_channel = if self.reverses_channels { channels - 1 - channel } else { channel };
            let scale = self.scale[channel % self.scale.len()];
            for (row, target) in plane.chunks_exact_mut(row_length).enumerate() {
                let source = &values[(source_channel * height + row) * width..];
                target.iter_mut().zip(source).for_each(|(target, &value)| *target = value.into());
                self.mean.normalize(target, [channel, crop.top + row, crop.left], scale);
                if crop.mirror {
                    target.reverse();
                }
            }
        }
    }
}
