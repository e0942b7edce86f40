//! Batches of images whose labels follow their crops, as boxes and as maps of classes do.

use std::sync::Arc;

use ferrocaffe_engine::images::{Item, Source};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Backend, Blob, Result, Shape, context, ensure};

use super::samples::{checked_batch_size, decoding_threads};
use crate::Transformer;
use crate::image::{Image, Scaling};
use crate::pipeline::{Gate, Pipeline, Weight};
use crate::preprocess::Crop;

/// An image that is cropped, but not yet mirrored.
pub struct Planes {
    pub bytes: Vec<u8>,
    pub shape: [usize; 3],
    pub crop: Crop,
}

impl Planes {
    /// At the crop that the transformer draws.
    pub fn draw(image: &Image, transformer: &Transformer, rng: &mut Rng) -> Result<Self> {
        let shape = transformer.output_shape(image.shape())?;
        Self::at(image, transformer.draw_crop(image.shape(), shape, rng), shape)
    }

    pub fn at(image: &Image, crop: Crop, shape: [usize; 3]) -> Result<Self> {
        let scaling = Scaling { factors: [1.0; 2], start: [crop.top, crop.left] };
        Ok(Self { bytes: image.view()?.scaled_planes(scaling, shape)?, shape, crop })
    }
}

pub struct Loaded<L> {
    pub image: Planes,
    pub label: L,
    /// The file or record, for errors.
    pub name: String,
}

impl<L: Weight> Weight for Loaded<L> {
    fn bytes(&self) -> usize {
        self.image.bytes.len() + self.label.bytes()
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

type Load<S, L> = dyn Fn(&S, &Transformer, &mut Rng) -> Result<Loaded<L>> + Send + Sync;

pub struct Loader<S, L> {
    batch_size: usize,
    transformer: Arc<Transformer>,
    load: Arc<Load<S, L>>,
    rng: Rng,
    pipeline: Pipeline<Job<S>, Loaded<L>>,
}

impl<S: Weight + Send + 'static, L: Weight + Send + Sync + 'static> Loader<S, L> {
    pub fn new(batch_size: u32, transformer: Transformer, load: Arc<Load<S, L>>) -> Result<Self> {
        let (batch_size, transformer) = (checked_batch_size(batch_size)?, Arc::new(transformer));
        let (own_load, own_transformer) = (load.clone(), transformer.clone());
        let pipeline = Pipeline::new(decoding_threads()?, batch_size, move |job: &Job<S>| {
            own_load(job.sample.as_ref().map_err(Clone::clone)?, &own_transformer, &mut Rng::new(job.seed))
        });
        Ok(Self { batch_size, transformer, load, rng: context::fork_rng(), pipeline })
    }

    pub fn gate(&self) -> Gate {
        self.pipeline.gate()
    }

    /// The shape of the images of a batch that starts with this sample, and its label.
    pub fn probe(&self, first: &S) -> Result<(Shape, L)> {
        let Loaded { image, label, .. } = (self.load)(first, &self.transformer, &mut Rng::new(0))?;
        Ok(([&[self.batch_size], &image.shape[..]].concat(), label))
    }

    /// Shapes and fills `images` with the next batch, and returns its samples.
    pub fn load(
        &mut self,
        images: &Blob,
        backend: &dyn Backend,
        mut next_sample: impl FnMut() -> Result<S>,
    ) -> Result<Vec<Loaded<L>>> {
        let mut next_job = || Ok(Some(Job { sample: next_sample(), seed: self.rng.next_u64() }));
        let samples = self.pipeline.take(self.batch_size, &mut next_job, |_, loaded| loaded)?;
        let shape @ [channels, height, width] = samples[0].image.shape;
        for Loaded { image, name, .. } in &samples {
            let remedy = if image.shape[0] == channels { "resize the images" } else { "set force_color or force_gray" };
            let (own, first) = (&image.shape, &shape);
            ensure!(
                own == first,
                Shape,
                "{name} has shape {}, but its batch has {}; {remedy}",
                describe(own),
                describe(first)
            );
        }
        let items = Vec::from_iter(samples.iter().map(|Loaded { image, .. }| Item {
            source: Source::Planes { bytes: &image.bytes, size: [height, width] },
            crop: image.crop,
        }));
        let (shape, threads) = ([self.batch_size, channels, height, width], self.pipeline.free_threads());
        self.transformer.normalizer.write_batch(images, shape, &items, backend, threads)?;
        Ok(samples)
    }
}
