//! Assembles labelled samples into batches, through a pipeline.

use std::sync::Arc;

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Blob, Result, Shape, context, ensure, error, settings};
use ferrocaffe_proto::schema::{Datum, LayerParameter};

use crate::image::{ColorMode, Image, Scaling};
use crate::pipeline::{Gate, Pipeline, Weight, write_batch};
use crate::preprocess::Crop;
use crate::{Transformer, datum};

const FORCE_CHANNELS: &str = "set force_color or force_gray in transform_param to give all images the same channels";

/// A sample that has its place in a batch, but has not been read.
pub trait Sample: Weight + Send + 'static {
    /// `mode` is what `transform_param` asks for.
    fn read(&self, mode: ColorMode) -> Result<Content>;

    /// The file or record, for errors.
    fn name(&self) -> String;
}

pub enum Content {
    Raw(Datum),
    Image {
        image: Image,
        /// The height and width to resize to.
        new_size: Option<[usize; 2]>,
        label: i32,
        /// Whether `force_color` and `force_gray` apply to it.
        can_be_forced: bool,
    },
}

impl Content {
    pub fn of(datum: Datum, mode: ColorMode) -> Result<Content> {
        if !datum.encoded() {
            return Ok(Content::Raw(datum));
        }
        let image = Image::decode_for_training(datum.data(), mode, "the encoded Datum")?;
        Ok(Content::Image { image, new_size: None, label: datum.label(), can_be_forced: true })
    }
}

struct Job<S> {
    /// A source that fails does so in the sample's turn.
    sample: Result<S>,
    /// Each sample has its own, so that the result does not depend on the number of threads.
    seed: u64,
}

impl<S: Weight> Weight for Job<S> {
    fn bytes(&self) -> usize {
        self.sample.as_ref().map_or(0, S::bytes)
    }
}

/// A sample that lacks only the last stage.
struct Loaded {
    values: Values,
    crop: Crop,
    /// Once it is transformed.
    shape: [usize; 3],
    label: i32,
    can_be_forced: bool,
}

enum Values {
    /// Raw values are cropped as they become floats.
    Whole {
        datum: Datum,
        shape: [usize; 3],
    },
    Cropped(Vec<u8>),
}

impl Weight for Loaded {
    fn bytes(&self) -> usize {
        match &self.values {
            Values::Whole { datum, .. } => datum.data().len() + size_of_val(&datum.float_data[..]),
            Values::Cropped(planes) => planes.len(),
        }
    }
}

pub struct Assembler<S> {
    batch_size: usize,
    transformer: Arc<Transformer>,
    rng: Rng,
    /// The place in its batch of the next sample to ask for, and that batch's seed.
    next: usize,
    seed: u64,
    pipeline: Pipeline<Job<S>, Loaded>,
}

impl<S: Sample> Assembler<S> {
    pub fn new(layer: &LayerParameter, batch_size: u32) -> Result<Self> {
        let batch_size = checked_batch_size(batch_size)?;
        let transformer =
            Arc::new(Transformer::new(&layer.transform_param.clone().unwrap_or_default(), layer.phase())?);
        let shared = transformer.clone();
        let work = move |job: &Job<S>| load(&shared, job.sample.as_ref().map_err(Clone::clone)?, job.seed);
        let pipeline = Pipeline::new(decoding_threads()?, batch_size, work);
        Ok(Self { batch_size, transformer, rng: context::fork_rng(), next: 0, seed: 0, pipeline })
    }

    pub fn gate(&self) -> Gate {
        self.pipeline.gate()
    }

    /// The shapes of the data and the labels of a batch that starts with `first`.
    pub fn shapes(&mut self, first: S) -> Result<Vec<Shape>> {
        let Loaded { values, shape, .. } = load(&self.transformer, &first, 0)?;
        if matches!(values, Values::Whole { .. }) {
            self.pipeline.stay_alone();
        }
        Ok(vec![[&[self.batch_size], &shape[..]].concat(), vec![self.batch_size]])
    }

    /// Fills the data and the labels of `batch`. As in Caffe, its first sample decides its shape.
    /// Of several errors, that of the earliest sample is returned.
    pub fn assemble(&mut self, batch: &[Blob], mut next_sample: impl FnMut() -> Result<S>) -> Result<()> {
        let mut next_job = || {
            if self.next == 0 {
                self.seed = self.rng.next_u64();
            }
            let seed = self.seed ^ self.next as u64;
            self.next = (self.next + 1) % self.batch_size;
            Ok(Some(Job { sample: next_sample(), seed }))
        };
        let mut first = None;
        let samples = self.pipeline.take(self.batch_size, &mut next_job, |job, loaded| {
            let (loaded, sample) = (loaded?, job.sample?);
            let (shape, can_be_forced) = *first.get_or_insert((loaded.shape, loaded.can_be_forced));
            let remedy = match (loaded.shape[0] == shape[0], loaded.can_be_forced || can_be_forced) {
                (true, _) => "resize the images or set crop_size",
                (false, true) => FORCE_CHANNELS,
                (false, false) => "store all samples with the same number of channels",
            };
            ensure!(
                loaded.shape == shape,
                Shape,
                "{} has shape {}, but its batch has {}; {remedy}",
                sample.name(),
                describe(&loaded.shape),
                describe(&shape)
            );
            Ok(loaded)
        })?;
        let (normalizer, part @ [channels, height, width]) = (&self.transformer.normalizer, samples[0].shape);
        let write = |Loaded { values, crop, .. }: &Loaded, out: &mut [f32]| match values {
            Values::Whole { datum, shape } => match datum.data() {
                [] => normalizer.apply(&datum.float_data, *shape, *crop, out, part),
                bytes => normalizer.apply(bytes, *shape, *crop, out, part),
            },
            Values::Cropped(planes) => normalizer.apply_to_cropped(planes, *crop, out, part),
        };
        let shape = [self.batch_size, channels, height, width];
        write_batch(&batch[0], shape, &samples, self.pipeline.free_threads(), write)?;
        set_labels(&batch[1], samples.iter().map(|sample| sample.label as f32))
    }
}

fn load(transformer: &Transformer, sample: &impl Sample, seed: u64) -> Result<Loaded> {
    let content = sample.read(transformer.color_mode)?;
    cut(transformer, content, &mut Rng::new(seed)).map_err(|error| error.within(sample.name()))
}

/// Of an image, only what the crop shows is resized and kept.
fn cut(transformer: &Transformer, content: Content, rng: &mut Rng) -> Result<Loaded> {
    let (image, new_size, label, can_be_forced) = match content {
        Content::Image { image, new_size, label, can_be_forced } => (image, new_size, label, can_be_forced),
        Content::Raw(datum) => {
            let (whole, label) = (datum::shape(&datum)?, datum.label());
            let shape = transformer.output_shape(whole)?;
            let (crop, values) = (transformer.draw_crop(whole, shape, rng), Values::Whole { datum, shape: whole });
            return Ok(Loaded { values, crop, shape, label, can_be_forced: false });
        }
    };
    let (pixels, channels) = (image.view()?, image.shape()[0]);
    let [height, width] = new_size.unwrap_or(pixels.size());
    let shape = transformer.output_shape([channels, height, width]).map_err(|cause| {
        let needs_force = can_be_forced && !transformer.takes_channels(channels);
        if needs_force { error!(Shape, "{cause}; {FORCE_CHANNELS}") } else { cause }
    })?;
    let crop = transformer.draw_crop([channels, height, width], shape, rng);
    let scaling = Scaling::stretch(pixels.size(), [height, width]).shifted(crop.top, crop.left);
    Ok(Loaded { values: Values::Cropped(pixels.scaled_planes(scaling, shape)?), crop, shape, label, can_be_forced })
}

pub fn checked_batch_size(batch_size: u32) -> Result<usize> {
    ensure!(batch_size > 0, Definition, "batch_size must be given, and at least 1");
    Ok(batch_size as usize)
}

/// The threads that the process may use, shared among the solvers that train together.
pub fn decoding_threads() -> Result<usize> {
    Ok(settings::usable_threads()?.div_ceil(Shard::current().stride))
}

pub fn set_labels(blob: &Blob, labels: impl ExactSizeIterator<Item = f32>) -> Result<()> {
    blob.reshape(&[labels.len()])?;
    blob.data().overwrite(|values| values.iter_mut().zip(labels).for_each(|(value, label)| *value = label))
}
