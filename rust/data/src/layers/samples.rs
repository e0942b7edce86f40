//! Assembles labelled samples into batches, through a pipeline.

use std::sync::Arc;

use ferrocaffe_engine::images::{Decoder, Item, Source};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Backend, Blob, ErrorKind, Result, Shape, context, ensure, error, settings};
use ferrocaffe_proto::schema::{Datum, LayerParameter};

use crate::image::{ColorMode, Cutout, Encoded, Image, Picture, Scaling};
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
        file: Encoded,
        /// The height and width to resize to.
        new_size: Option<[usize; 2]>,
        label: i32,
        /// Whether `force_color` and `force_gray` apply to it.
        can_be_forced: bool,
    },
}

impl Content {
    /// `name` stands for the record in errors.
    pub fn of(mut datum: Datum, mode: ColorMode, name: impl FnOnce() -> String) -> Content {
        if !datum.encoded() {
            return Content::Raw(datum);
        }
        let (bytes, name) = (datum.data.take().unwrap_or_default(), format!("{}: the encoded Datum", name()));
        Content::Image {
            file: Encoded { bytes, mode, name },
            new_size: None,
            label: datum.label(),
            can_be_forced: true,
        }
    }
}

struct Job<S> {
    /// A source that fails does so in the sample's turn.
    sample: Result<S>,
    /// Each sample has its own, so that the result does not depend on the number of threads.
    seed: u64,
    /// Whether a GPU's decoder takes JPEG files.
    defers: bool,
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
    Cropped(Cutout),
}

impl Loaded {
    /// `None` for floats.
    fn item(&self) -> Option<Item<'_>> {
        let source = match &self.values {
            Values::Whole { datum, .. } if datum.data().is_empty() => return None,
            Values::Whole { datum, shape: [_, height, width] } => Source::Planes {
                bytes: &datum.data()[self.crop.top * width + self.crop.left..],
                size: [*height, *width],
            },
            Values::Cropped(cutout) => cutout.source(self.shape),
        };
        Some(Item { source, crop: self.crop })
    }

    fn decode_on_host(&mut self) -> Result<()> {
        let Values::Cropped(cutout) = &mut self.values else { return Ok(()) };
        Ok(cutout.decode_on_host(self.shape)?)
    }
}

impl Weight for Loaded {
    fn bytes(&self) -> usize {
        match &self.values {
            Values::Whole { datum, .. } => datum.data().len() + size_of_val(&datum.float_data[..]),
            Values::Cropped(cutout) => cutout.bytes(),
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
    decoder: Decoder,
}

impl<S: Sample> Assembler<S> {
    pub fn new(layer: &LayerParameter, batch_size: u32) -> Result<Self> {
        let batch_size = checked_batch_size(batch_size)?;
        let transformer =
            Arc::new(Transformer::new(&layer.transform_param.clone().unwrap_or_default(), layer.phase())?);
        let shared = transformer.clone();
        let work = move |job: &Job<S>| load(&shared, job.sample.as_ref().map_err(Clone::clone)?, job.seed, job.defers);
        let pipeline = Pipeline::new(decoding_threads()?, batch_size, work);
        Ok(Self {
            batch_size,
            transformer,
            rng: context::fork_rng(),
            next: 0,
            seed: 0,
            pipeline,
            decoder: settings::decoder()?,
        })
    }

    pub fn gate(&self) -> Gate {
        self.pipeline.gate()
    }

    /// The shapes of the data and the labels of a batch that starts with `first`.
    pub fn shapes(&mut self, first: S) -> Result<Vec<Shape>> {
        let Loaded { values, shape, .. } = load(&self.transformer, &first, 0, false)?;
        if matches!(values, Values::Whole { .. }) {
            self.pipeline.limit_to(1);
            // There is nothing to decode.
            self.decoder = Decoder::Cpu;
        }
        Ok(vec![[&[self.batch_size], &shape[..]].concat(), vec![self.batch_size]])
    }

    /// Fills the data and the labels of `batch`. As in Caffe, its first sample decides its shape.
    /// Of several errors, that of the earliest sample is returned.
    pub fn assemble(
        &mut self,
        batch: &[Blob],
        backend: &dyn Backend,
        mut next_sample: impl FnMut() -> Result<S>,
    ) -> Result<()> {
        let defers = context::decodes_on(backend, self.decoder)?;
        let mut next_job = || {
            if self.next == 0 {
                self.seed = self.rng.next_u64();
            }
            let seed = self.seed ^ self.next as u64;
            self.next = (self.next + 1) % self.batch_size;
            Ok(Some(Job { sample: next_sample(), seed, defers }))
        };
        let mut first = None;
        let mut samples = self.pipeline.take(self.batch_size, &mut next_job, |job, loaded| {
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
        let write = |samples: &[Loaded]| self.write(&batch[0], samples, backend);
        match write(&samples) {
            // The host tells which file is at fault, if any is.
            Err(cause) if matches!(cause.kind(), ErrorKind::File | ErrorKind::OutOfMemory) => {
                log::debug!("A batch is left to the host: {cause}");
                samples.iter_mut().try_for_each(Loaded::decode_on_host).and_then(|()| write(&samples))?;
            }
            written => written?,
        }
        set_labels(&batch[1], samples.iter().map(|sample| sample.label as f32))
    }

    fn write(&self, blob: &Blob, samples: &[Loaded], backend: &dyn Backend) -> Result<()> {
        let (normalizer, part @ [channels, height, width]) = (&self.transformer.normalizer, samples[0].shape);
        let (shape, threads) = ([self.batch_size, channels, height, width], self.pipeline.free_threads());
        if let Some(items) = samples.iter().map(Loaded::item).collect::<Option<Vec<_>>>() {
            return normalizer.write_batch(blob, shape, &items, backend, threads);
        }
        write_batch(blob, shape, samples, threads, |sample, out| match (sample.item(), &sample.values) {
            (Some(item), _) => normalizer.apply_to_planes(&item, out, part),
            (None, Values::Whole { datum, shape }) => {
                normalizer.apply(&datum.float_data, *shape, sample.crop, out, part);
                Ok(())
            }
            (None, Values::Cropped(_)) => Err(error!(Internal, "an image has no bytes")),
        })
    }
}

fn load(transformer: &Transformer, sample: &impl Sample, seed: u64, defers: bool) -> Result<Loaded> {
    let rng = &mut Rng::new(seed);
    let loaded = match sample.read(transformer.color_mode)? {
        Content::Raw(datum) => keep_whole(transformer, datum, rng),
        Content::Image { file, new_size, label, can_be_forced } => {
            let picture = Picture::open(file, defers, Image::decode_for_training)?;
            cut(transformer, picture, new_size, label, can_be_forced, rng)
        }
    };
    loaded.map_err(|error| error.within(sample.name()))
}

fn keep_whole(transformer: &Transformer, datum: Datum, rng: &mut Rng) -> Result<Loaded> {
    let (whole, label) = (datum::shape(&datum)?, datum.label());
    let shape = transformer.output_shape(whole)?;
    let (crop, values) = (transformer.draw_crop(whole, shape, rng), Values::Whole { datum, shape: whole });
    Ok(Loaded { values, crop, shape, label, can_be_forced: false })
}

/// Of an image, only what the crop shows is resized and kept.
fn cut(
    transformer: &Transformer,
    picture: Picture<'_>,
    new_size: Option<[usize; 2]>,
    label: i32,
    can_be_forced: bool,
    rng: &mut Rng,
) -> Result<Loaded> {
    let [channels, size @ ..] = picture.shape();
    let [height, width] = new_size.unwrap_or(size);
    let shape = transformer.output_shape([channels, height, width]).map_err(|cause| {
        let needs_force = can_be_forced && !transformer.takes_channels(channels);
        if needs_force { error!(Shape, "{cause}; {FORCE_CHANNELS}") } else { cause }
    })?;
    let crop = transformer.draw_crop([channels, height, width], shape, rng);
    let scaling = Scaling::stretch(size, [height, width]).shifted(crop.top, crop.left);
    Ok(Loaded { values: Values::Cropped(picture.cut(scaling, shape)?), crop, shape, label, can_be_forced })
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
