//! Loads batches ahead of the net, on a thread of its own, and sends them on to its GPU.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use ferrocaffe_engine::{Backend, Blob, Result, Shape, ensure, error, fork};

use crate::pipeline::Gate;

/// The most batches to load ahead, whatever the definition asks for.
const MAX_DEPTH: usize = 64;

/// From this size on a blob goes to the net's GPU while the pass before is running. A smaller one arrives in less
/// time than two threads lose by taking turns in the driver.
const SENT_AHEAD_COUNT: usize = 1 << 17;

/// What a data layer reads.
pub trait Source: Send + 'static {
    /// The shapes of the first batch's blobs. It is called once, before any batch is loaded.
    fn shapes(&mut self) -> Result<Vec<Shape>>;

    /// Shapes and fills one blob for each of [`Source::shapes`], for a net that runs on this backend.
    fn load(&mut self, batch: &[Blob], backend: &dyn Backend) -> Result<()>;

    /// What holds back the threads that help to load, if there are any.
    fn gate(&self) -> Gate {
        Gate::default()
    }
}

type Batch = Vec<Blob>;

/// A batch to fill again, and where its net runs.
type Order = (Batch, Arc<dyn Backend>);

/// A fixed set of batches goes round between the two threads, so their memory is allocated, and pinned, only once.
pub struct Prefetcher {
    loaded: Receiver<(Batch, Result<()>)>,
    /// The batch that the net is using.
    current: Batch,
    gate: Gate,
    /// Taken when the prefetcher is dropped.
    worker: Option<(Sender<Order>, JoinHandle<()>)>,
    /// The [`fork::generation`] in which the thread runs.
    generation: usize,
}

impl Prefetcher {
    pub fn start(
        mut source: Box<dyn Source>,
        blob_count: usize,
        depth: usize,
        backend: &Arc<dyn Backend>,
    ) -> Result<Prefetcher> {
        let ((spent, spent_queue), (loaded_queue, loaded)) = (channel::<Order>(), channel());
        let gate = source.gate();
        let new_batch = || (0..blob_count).map(|_| Blob::default()).collect();
        for _ in 0..depth.clamp(1, MAX_DEPTH) {
            let _ = spent.send((new_batch(), backend.clone()));
        }
        let work = move || {
            for (batch, backend) in spent_queue {
                let (outcome, device) = (source.load(&batch, &*backend), backend.memory());
                let large = batch.iter().filter(|blob| outcome.is_ok() && blob.count() >= SENT_AHEAD_COUNT);
                for (blob, device) in large.zip(device.iter().cycle()) {
                    // If there is no room for it, the batch travels when it is needed.
                    let _ = blob.data().send_ahead(device);
                }
                if loaded_queue.send((batch, outcome)).is_err() {
                    return;
                }
            }
        };
        let thread = thread::Builder::new().name("ferrocaffe-prefetch".into()).spawn(work);
        let thread = thread.map_err(|cause| error!(OutOfMemory, "cannot start the prefetch thread: {cause}"))?;
        Ok(Prefetcher {
            loaded,
            current: new_batch(),
            gate,
            worker: Some((spent, thread)),
            generation: fork::generation(),
        })
    }

    /// Gives the next batch to `tops`. A batch that failed is an error here, in its turn, and the next call goes on.
    pub fn deliver(&mut self, tops: &[Blob], backend: &Arc<dyn Backend>) -> Result<()> {
        ensure!(
            self.generation == fork::generation(),
            State,
            "it began reading before this process was forked, and its thread stayed with the parent; build the net again"
        );
        let wait = |_| {
            self.gate.set_open(true);
            self.loaded.recv().map_err(|_| error!(Internal, "the prefetch thread has failed"))
        };
        let (mut batch, outcome) = self.loaded.try_recv().or_else(wait)?;
        // A pass on the CPU needs the cores itself, so all of them decode only while the net waits.
        self.gate.set_open(backend.memory().is_some());
        let outcome = outcome.and_then(|()| {
            std::mem::swap(&mut batch, &mut self.current);
            tops.iter().zip(&self.current).try_for_each(|(top, blob)| top.copy_from(blob, false, true))
        });
        if let Some((spent, _)) = &self.worker {
            let _ = spent.send((batch, backend.clone()));
        }
        outcome
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        // With both queues closed, the thread ends after the batch that it is working on.
        self.loaded = channel().1;
        self.gate.set_open(true);
        if let Some((spent, thread)) = self.worker.take() {
            drop(spent);
            let _ = thread.join();
        }
    }
}
