//! MemoryData: batches from arrays that the caller hands over.

use super::{HostIo, HostLayer, Logic, Setup};
use crate::shape::{self, describe};
use crate::{Blob, Result, Storage, ensure, error};

/// Reach it with [`crate::NetLayer::with_host_layer`]. It applies no transformation, and wraps around at the end.
pub struct MemoryData {
    batch_size: usize,
    sample_shape: [usize; 3],
    samples: Option<Samples>,
}

struct Samples {
    data: Array,
    labels: Array,
    count: usize,
    next: usize,
}

/// Memory of the caller's, which it may change between passes.
pub type LentArray = Box<dyn AsRef<[f32]> + Send>;

enum Array {
    Blob(Storage),
    Lent(LentArray),
}

impl Array {
    fn len(&self) -> usize {
        match self {
            Self::Blob(values) => values.len(),
            Self::Lent(values) => (**values).as_ref().len(),
        }
    }
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(0..=0, 2..=2)?;
    let param = setup.definition.memory_data_param.unwrap_or_default();
    let sizes = [param.batch_size(), param.channels(), param.height(), param.width()].map(|size| size as usize);
    ensure!(
        !sizes.contains(&0),
        Definition,
        "batch_size, channels, height and width are {}, but each must be at least 1",
        describe(&sizes)
    );
    let [batch_size, sample_shape @ ..] = sizes;
    Logic::host(MemoryData { batch_size, sample_shape, samples: None })
}

impl MemoryData {
    pub fn batch_size(&self) -> usize {
        self.batch_size
    }

    /// Channels, height and width.
    pub fn sample_shape(&self) -> [usize; 3] {
        self.sample_shape
    }

    /// The index of the sample that the next batch starts with.
    pub fn position(&self) -> usize {
        self.samples.as_ref().map_or(0, |samples| samples.next)
    }

    /// Takes effect in the next forward pass.
    pub fn set_batch_size(&mut self, batch_size: usize) -> Result<()> {
        ensure!(batch_size > 0, InvalidArgument, "the batch size must be at least 1");
        shape::check(&self.shape_of(batch_size))?;
        self.batch_size = batch_size;
        Ok(())
    }

    /// Starts again with the first `count` samples and labels. The blobs' memory is retained, and later writes to it
    /// are seen.
    pub fn reset_shared(&mut self, data: &Blob, labels: &Blob, count: usize) -> Result<()> {
        self.reset(Array::Blob(data.data()), Array::Blob(labels.data()), count)
    }

    /// [`MemoryData::reset_shared`] for memory that is no blob's.
    pub fn reset_lent(&mut self, data: LentArray, labels: LentArray, count: usize) -> Result<()> {
        self.reset(Array::Lent(data), Array::Lent(labels), count)
    }

    fn reset(&mut self, data: Array, labels: Array, count: usize) -> Result<()> {
        let (batch_size, needed) = (self.batch_size, shape::count(&self.shape_of(count)));
        ensure!(
            count > 0 && count.is_multiple_of(batch_size),
            InvalidArgument,
            "the number of samples is {count}, but must be a positive multiple of the batch size {batch_size}"
        );
        let (values, given) = (data.len(), labels.len());
        ensure!(values >= needed, InvalidArgument, "{count} samples need {needed} values, but there are {values}");
        ensure!(given >= count, InvalidArgument, "{count} samples need as many labels, but there are {given}");
        self.samples = Some(Samples { data, labels, count, next: 0 });
        Ok(())
    }

    fn shape_of(&self, samples: usize) -> [usize; 4] {
        let [channels, height, width] = self.sample_shape;
        [samples, channels, height, width]
    }
}

impl HostLayer for MemoryData {
    fn reshape(&mut self, io: &HostIo) -> Result<()> {
        io.tops[0].reshape(&self.shape_of(self.batch_size))?;
        io.tops[1].reshape(&[self.batch_size, 1, 1, 1])
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let samples = self.samples.as_mut().ok_or_else(|| error!(State, "it has no data yet; call Reset first"))?;
        let (batch_size, count) = (self.batch_size, samples.count);
        ensure!(
            count.is_multiple_of(batch_size) && samples.next.is_multiple_of(batch_size),
            State,
            "the new batch size {batch_size} does not suit its {count} samples; call Reset again"
        );
        let sources = [(&samples.data, shape::count(&self.sample_shape)), (&samples.labels, 1)];
        for ((source, sample_size), top) in sources.into_iter().zip(&io.tops) {
            copy_part(source, samples.next * sample_size, batch_size * sample_size, &top.data())?;
        }
        samples.next = (samples.next + batch_size) % count;
        Ok(())
    }
}

fn copy_part(source: &Array, start: usize, length: usize, target: &Storage) -> Result<()> {
    let source = match source {
        Array::Blob(values) => values,
        Array::Lent(values) => return target.set(&(**values).as_ref()[start..start + length]),
    };
    if length == source.len() {
        return target.copy_from(source);
    }
    // The caller may have handed over the top itself, so the two are never locked together.
    let part = Storage::new(length);
    source.read(|values| part.set(&values[start..start + length]))??;
    target.copy_from(&part)
}
