//! How many photos go through a net at once. Sizes are powers of two, so that few plans serve any number of photos.

use std::cell::Cell;

use ferrocaffe_engine::shape::count;
use ferrocaffe_engine::{Backend, Result, settings};

const LARGEST_BATCH: usize = 64;
/// The most values in a batch's input, unless one photo has more.
const DEVICE_BATCH_VALUES: usize = 1 << 24;
const CPU_BATCH_VALUES: usize = 1 << 21;
/// With so many photos for each thread in a round, little time is lost in waiting for the last.
const PHOTOS_PER_THREAD: usize = 4;
/// So many keep both a card's JPEG decoders and its passes busy.
const DEVICE_ROUNDS: usize = 4;

pub(super) struct Batching {
    /// How many decode, the caller included.
    pub threads: usize,
    /// Whether decoding goes on during a pass. On the CPU the two would take each other's cores, and so take turns.
    pub overlaps: bool,
    /// How many photos are decoded before the net runs on them.
    pub round: usize,
    /// How many rounds are on their way to the net at a time.
    pub rounds_ahead: usize,
    largest: usize,
}

impl Batching {
    /// For photos of this shape.
    pub fn new(backend: &dyn Backend, shape: [usize; 3]) -> Result<Self> {
        let threads = backend.threads().map_or_else(settings::usable_threads, Ok)?;
        let overlaps = backend.memory().is_some();
        let most_values = if overlaps { DEVICE_BATCH_VALUES } else { CPU_BATCH_VALUES };
        let largest = 1 << (most_values / count(&shape)).clamp(1, LARGEST_BATCH).ilog2();
        let round = if overlaps { largest } else { (PHOTOS_PER_THREAD * threads).next_multiple_of(largest) };
        Ok(Self {
            threads,
            overlaps,
            round,
            rounds_ahead: if overlaps { DEVICE_ROUNDS.min(threads) } else { 1 },
            largest,
        })
    }

    /// The size of the next batch, if so many photos are left and the call's `latest` batch had that size. A device
    /// rounds up, since a further pass or plan costs it more than blank photos do.
    pub fn size_for(&self, photos: usize, latest: usize) -> usize {
        self.largest.min(if self.overlaps { photos.next_power_of_two().max(latest) } else { 1 << photos.ilog2() })
    }
}

/// What one call has learnt about the sizes of its batches.
pub(super) struct Sizes {
    pub latest: Cell<usize>,
    /// A larger one was too much for the net or the memory.
    pub most: Cell<usize>,
}
