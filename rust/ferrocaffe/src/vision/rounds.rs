//! The photos that are decoded before the net runs on them. For a GPU they also become batches in its memory, on other
//! threads, while it works on the round before.

use std::collections::VecDeque;

use ferrocaffe_data::pipeline::Weight;
use ferrocaffe_data::preprocess::{Prepared, Preprocessor};
use ferrocaffe_engine::{Backend, Blob, ErrorKind, Result};
use parking_lot::Mutex;

pub(super) struct Round {
    /// Each is ready, or says why it cannot be used.
    pub photos: Mutex<Vec<Result<Prepared>>>,
    /// The size of the batches to make ahead, if any are to be.
    pub batch_size: Option<usize>,
}

/// The batches of a round's usable photos, in their order.
#[derive(Default)]
pub(super) struct Batches(pub VecDeque<Blob>);

// The number of rounds is bounded instead.
impl Weight for Round {}
impl Weight for Batches {}

impl Round {
    /// Afterwards any batch of its photos can be written, since none is left that the device's decoder refuses.
    pub fn make_batches(&self, preprocessor: &Preprocessor, backend: &dyn Backend) -> Result<Batches> {
        let Some(size) = self.batch_size else { return Ok(Batches::default()) };
        let photos = &mut *self.photos.lock();
        let usable: Vec<&Prepared> = photos.iter().flatten().collect();
        let write = |photos: &[&Prepared]| {
            let blob = Blob::default();
            preprocessor.write_batch(&blob, photos, size, backend, 1).map(|()| blob)
        };
        match usable.chunks(size).map(write).collect() {
            Err(cause) if matches!(cause.kind(), ErrorKind::File | ErrorKind::OutOfMemory) => {
                log::debug!("A round of photos is left to the host: {cause}");
                for photo in photos {
                    if let Some(cause) = photo.as_mut().ok().and_then(|prepared| prepared.decode_on_host().err()) {
                        *photo = Err(cause);
                    }
                }
                Ok(Batches::default())
            }
            batches => batches.map(Batches),
        }
    }
}
