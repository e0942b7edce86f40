//! Assembles labelled samples into a batch, on several threads where they must be decoded.

use std::thread;

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::{Blob, Result, Shape, context, ensure, error, settings};
use ferrocaffe_proto::schema::{Datum, LayerParameter};

use crate::{Transformer, datum};

/// The most threads that decode for one layer.
const MAX_DECODERS: usize = 8;
const FORCE_CHANNELS: &str = "set force_color or force_gray in transform_param to give all images the same channels";

/// A sample that has its place in a batch, but has not been read.
pub trait Sample: Sync {
    fn read(&self) -> Result<Datum>;

    /// The file or record, for errors.
    fn name(&self) -> String;
}

struct Loaded {
    /// With raw values.
    datum: Datum,
    /// Once it is transformed.
    shape: [usize; 3],
    was_encoded: bool,
}

pub struct Assembler {
    pub batch_size: usize,
    transformer: Transformer,
    rng: Rng,
    decoders: usize,
}

impl Assembler {
    pub fn new(layer: &LayerParameter, batch_size: u32) -> Result<Assembler> {
        Ok(Assembler {
            batch_size: checked_batch_size(batch_size)?,
            transformer: Transformer::new(&layer.transform_param.clone().unwrap_or_default(), layer.phase())?,
            rng: context::fork_rng(),
            decoders: decoder_count()?,
        })
    }

    /// The shapes of the data and the labels of a batch that starts with `first`.
    pub fn shapes(&self, first: &impl Sample) -> Result<Vec<Shape>> {
        let shape = self.read(first)?.shape;
        Ok(vec![[&[self.batch_size], &shape[..]].concat(), vec![self.batch_size]])
    }

    /// Fills the data and the labels of `batch`. As in Caffe, its first sample decides its shape.
    pub fn assemble(&mut self, samples: &[impl Sample], decode_in_parallel: bool, batch: &[Blob]) -> Result<()> {
        let first = self.read(&samples[0])?;
        let shape = first.shape;
        // Each sample has a seed of its own, so that the result does not depend on the number of threads.
        let seed = self.rng.next_u64();
        let fill = |index: usize, out: &mut [f32]| {
            let later = (index > 0).then(|| self.read(&samples[index])).transpose()?;
            let Loaded { datum, shape: own_shape, was_encoded } = later.as_ref().unwrap_or(&first);
            let remedy = match (own_shape[0] == shape[0], *was_encoded || first.was_encoded) {
                (true, _) => "resize the images or set crop_size",
                (false, true) => FORCE_CHANNELS,
                (false, false) => "store all samples with the same number of channels",
            };
            ensure!(
                *own_shape == shape,
                Shape,
                "{} has shape {}, but its batch has {}; {remedy}",
                samples[index].name(),
                describe(own_shape),
                describe(&shape)
            );
            self.transformer.transform(datum, &mut Rng::new(seed ^ index as u64), out)?;
            Ok(datum.label() as f32)
        };
        fill_batch(batch, samples.len(), shape, if decode_in_parallel { self.decoders } else { 1 }, fill)
    }

    fn read(&self, sample: &impl Sample) -> Result<Loaded> {
        let mut datum = sample.read()?;
        let was_encoded = datum.encoded();
        let mut decode = || {
            if was_encoded {
                datum = self.transformer.decoded(&datum)?.into_owned();
            }
            let stored = datum::shape(&datum)?;
            self.transformer.output_shape(stored).map_err(|cause| {
                let can_be_forced = was_encoded && !self.transformer.takes_channels(stored[0]);
                if can_be_forced { error!(Shape, "{cause}; {FORCE_CHANNELS}") } else { cause }
            })
        };
        let shape = decode().map_err(|error| error.within(sample.name()))?;
        Ok(Loaded { datum, shape, was_encoded })
    }
}

pub fn checked_batch_size(batch_size: u32) -> Result<usize> {
    ensure!(batch_size > 0, Definition, "batch_size must be given, and at least 1");
    Ok(batch_size as usize)
}

/// Half of the threads that the process may use, which leaves the rest to the net.
pub fn decoder_count() -> Result<usize> {
    let from_openmp = || std::env::var("OMP_NUM_THREADS").ok()?.trim().parse().ok();
    let allowed =
        settings::threads()?.or_else(from_openmp).or_else(|| thread::available_parallelism().ok().map(usize::from));
    Ok((allowed.unwrap_or(1) / 2).clamp(1, MAX_DECODERS))
}

/// Shapes the data and the labels of `batch`, and has `fill` write each sample's values and return its label.
/// Of several errors, that of the earliest sample is returned.
pub fn fill_batch(
    batch: &[Blob],
    size: usize,
    sample_shape: [usize; 3],
    threads: usize,
    fill: impl Fn(usize, &mut [f32]) -> Result<f32> + Sync,
) -> Result<()> {
    let (data, labels) = (&batch[0], &batch[1]);
    data.reshape(&[&[size], &sample_shape[..]].concat())?;
    labels.reshape(&[size])?;
    let (sample_count, share) = (count(&sample_shape), size.div_ceil(threads));
    let fill_share = |(part, (data, labels)): (usize, (&mut [f32], &mut [f32]))| {
        let samples = data.chunks_mut(sample_count).zip(labels).enumerate();
        samples
            .into_iter()
            .try_for_each(|(index, (out, label))| fill(part * share + index, out).map(|value| *label = value))
    };
    let fill_all = |data: &mut [f32], labels: &mut [f32]| {
        thread::scope(|scope| {
            let mut shares = data.chunks_mut(share * sample_count).zip(labels.chunks_mut(share)).enumerate();
            let own_share = shares.next();
            let spawn = |share| {
                thread::Builder::new().name("ferrocaffe-decode".into()).spawn_scoped(scope, || fill_share(share))
            };
            let helpers: Vec<_> = shares.map(spawn).collect();
            own_share.map_or(Ok(()), fill_share)?;
            helpers.into_iter().try_for_each(|helper| {
                let helper = helper.map_err(|cause| error!(OutOfMemory, "cannot start a decoding thread: {cause}"))?;
                helper.join().map_err(|_| error!(Internal, "a decoding thread has failed"))?
            })
        })
    };
    data.data().overwrite(|data| labels.data().overwrite(|labels| fill_all(data, labels)))??
}
