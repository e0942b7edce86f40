//! The calls of Caffe's `DataTransformer` that write into a blob.

use ferrocaffe_engine::memory::try_zeros;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::{Blob, Result, ensure, error};
use ferrocaffe_proto::schema::Datum;

use crate::{Transformer, datum};

impl Transformer {
    /// Transforms a raw or encoded Datum into one sample of a blob.
    pub fn datum_into_blob(&self, given: &Datum, rng: &mut Rng, blob: &Blob, sample: usize) -> Result<()> {
        let raw = self.decoded(given)?;
        let shape = self.output_shape(datum::shape(&raw)?)?;
        let mut values = try_zeros(count(&shape))?;
        self.transform(&raw, rng, &mut values)?;
        store_samples(blob, sample, 1, shape, &values)
    }

    /// Transforms all samples of a blob. An empty output is given its shape.
    pub fn blob_into_blob(&self, input: &Blob, rng: &mut Rng, output: &Blob) -> Result<()> {
        let ((samples, from), given) = (samples_of(input)?, input.data().to_vec()?);
        let to = self.output_shape(from)?;
        ensure!(given.len() == samples * count(&from), Shape, "the blob to transform has no values");
        let mut values = try_zeros(samples * count(&to))?;
        // As in Caffe, one crop and one mirroring serve all the samples.
        let seed = rng.next_u64();
        for (sample, out) in given.chunks_exact(count(&from)).zip(values.chunks_exact_mut(count(&to))) {
            self.transform_values(from, sample, &mut Rng::new(seed), out)?;
        }
        if output.count() == 0 {
            output.reshape(&[samples, to[0], to[1], to[2]])?;
        }
        store_samples(output, 0, samples, to, &values)
    }
}

/// The number of samples in a blob and the shape of one, as Caffe's four-index methods see them.
fn samples_of(blob: &Blob) -> Result<(usize, [usize; 3])> {
    let shape = blob.shape();
    ensure!(shape.len() <= 4, Shape, "a blob of shape {} does not hold images", describe(&shape));
    let axis = |index: usize| shape.get(index).copied().unwrap_or(1);
    Ok((axis(0), [axis(1), axis(2), axis(3)]))
}

/// Fills consecutive samples of a blob, from `first` on.
fn store_samples(blob: &Blob, first: usize, samples: usize, shape: [usize; 3], values: &[f32]) -> Result<()> {
    let (room, own) = samples_of(blob)?;
    let misfit = || {
        let (wanted, own) = (describe(&shape), describe(&blob.shape()));
        error!(Shape, "{} transformed samples of shape {wanted} do not fit a blob of shape {own}", first + samples)
    };
    if own != shape || first + samples > room {
        return Err(misfit());
    }
    let range = first * count(&shape)..first * count(&shape) + values.len();
    blob.data().write(|all| all.get_mut(range).map(|part| part.copy_from_slice(values)))?.ok_or_else(misfit)
}
