//! The last stage: from samples of bytes to a blob of floats.

use std::thread;

use ferrocaffe_engine::shape::count;
use ferrocaffe_engine::{Blob, Result, error};

use super::start_thread;

/// Fewer are written in about the time that a thread takes to get a busy core.
const VALUES_PER_THREAD: usize = 1 << 21;
/// So many use up the memory's bandwidth.
const MOST_THREADS: usize = 8;

/// Gives `blob` this shape, and has `write` fill its items from `samples`. Items beyond those are zeros.
pub fn write_batch<S: Sync>(
    blob: &Blob,
    shape: [usize; 4],
    samples: &[S],
    threads: usize,
    write: impl Fn(&S, &mut [f32]) -> Result<()> + Sync,
) -> Result<()> {
    blob.reshape(&shape)?;
    let item = count(&shape[1..]);
    let threads = (samples.len() * item / VALUES_PER_THREAD).min(threads).clamp(1, MOST_THREADS);
    let share = samples.len().div_ceil(threads).max(1);
    let write_share = |(samples, values): (&[S], &mut [f32])| {
        samples.iter().zip(values.chunks_exact_mut(item)).try_for_each(|(sample, out)| write(sample, out))
    };
    blob.data().overwrite(|values| {
        let (values, padding) = values.split_at_mut(samples.len() * item);
        padding.fill(0.0);
        let mut shares = samples.chunks(share).zip(values.chunks_mut(share * item));
        let own_share = shares.next();
        thread::scope(|scope| {
            let start = |share| start_thread(|builder| builder.spawn_scoped(scope, || write_share(share)));
            let helpers: Vec<_> = shares.map(start).collect();
            let own = own_share.into_iter().try_for_each(write_share);
            let join = |helper: Result<thread::ScopedJoinHandle<'_, Result<()>>>| {
                helper?.join().map_err(|_| error!(Internal, "a fault in Ferrocaffe while it wrote a batch"))?
            };
            // Each is joined, whatever became of the others.
            helpers.into_iter().map(join).collect::<Vec<_>>().into_iter().chain([own]).collect()
        })
    })?
}
