//! Serves one model to any number of threads: a bounded queue, workers with a predictor each, and optional batching.

mod photos;
mod pool;
mod queue;
mod staging;
mod statistics;
mod ticket;

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::{Device, NetOptions, Result, context, ensure, error, settings};
use ferrocaffe_proto::headroom;
use parking_lot::Mutex;
pub use photos::PhotoOptions;
use photos::Photos;
use pool::Pool;
use queue::{Queue, Request, Signature};
pub use staging::Staged;
pub use statistics::{Histogram, Statistics};
use ticket::Reply;
pub use ticket::{Listener, Ticket};

use crate::{Model, Tensor, Upload};

/// As much as NVRTC and cuDNN may need. It is address space only.
const STACK_BYTES: usize = 8 << 20;

/// One copies inputs, one has them on their way to the card, and one has the card.
const GPU_WORKERS: usize = 3;
/// By default. Further cores still help, through the CPU's pool of threads.
const MOST_CPU_WORKERS: usize = 16;

const MAX_WORKERS: usize = 4096;
const MAX_DELAY: Duration = Duration::from_secs(3600);

/// It is called on each worker's thread, and must call the work that it is given, once.
pub type ThreadWrapper = Arc<dyn Fn(&dyn Fn()) + Send + Sync>;

#[derive(Clone)]
pub struct ServerOptions {
    /// How many passes may run at once. `None` chooses by the device.
    pub workers: Option<usize>,
    /// The most items, along the first axis, that requests are joined to. 1 turns batching off.
    pub max_batch: usize,
    /// How long a request waits for others although a worker is idle.
    pub max_delay: Duration,
    /// How many requests may wait.
    pub queue_capacity: usize,
    /// What [`Server::classify`] and [`Server::detect`] need.
    pub photos: Option<PhotoOptions>,
    /// For a front end whose runtime must know of the threads.
    pub thread_wrapper: Option<ThreadWrapper>,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            workers: None,
            max_batch: 1,
            max_delay: Duration::ZERO,
            queue_capacity: 1024,
            photos: None,
            thread_wrapper: None,
        }
    }
}

/// The values of one input of a request.
pub enum Input {
    Host(Tensor),
    /// From [`Server::staging_for`], and filled.
    Pinned(Staged),
    /// From [`Server::upload_for`], and written.
    Device(Upload),
}

impl From<Tensor> for Input {
    fn from(tensor: Tensor) -> Self {
        Self::Host(tensor)
    }
}

/// Any thread may use it. Each request gets what a [`Predictor`](crate::Predictor) would give it alone, within the
/// precision's rounding. Dropping the server closes it.
pub struct Server {
    model: Arc<Model>,
    queue: Arc<Queue>,
    pool: Arc<Pool>,
    photos: Option<Photos>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Server {
    /// Starts the workers. Each builds its predictor, with `net_options`, when it first gets a request.
    pub fn new(model: Arc<Model>, net_options: NetOptions, options: ServerOptions) -> Result<Self> {
        let ServerOptions { workers, max_batch, max_delay, queue_capacity, photos, thread_wrapper } = options;
        let device = net_options.device.unwrap_or(model.device());
        let backend = net_options.backend.map_or_else(|| context::backend_or_fallback(device), Ok)?;
        let workers = match (workers, backend.device()) {
            (Some(workers), _) => workers,
            (None, Device::Cpu) => settings::usable_threads()?.min(MOST_CPU_WORKERS),
            (None, Device::Gpu(_)) => GPU_WORKERS,
        };
        ensure!(
            (1..=MAX_WORKERS).contains(&workers),
            InvalidArgument,
            "{workers} workers; expected 1 to {MAX_WORKERS}"
        );
        ensure!(max_batch > 0, InvalidArgument, "the largest batch must be at least 1");
        ensure!(max_delay <= MAX_DELAY, InvalidArgument, "the longest wait is {max_delay:?}; expected at most an hour");
        ensure!(queue_capacity > 0, InvalidArgument, "the queue must have room for at least one request");

        let net_options = NetOptions { backend: Some(backend), ..net_options };
        let server = Self {
            queue: Arc::new(Queue::new(workers, queue_capacity, max_delay)),
            pool: Arc::new(Pool::new(model.clone(), net_options, workers, max_batch)),
            photos: photos.map(Photos::new),
            threads: Mutex::default(),
            model,
        };
        (0..workers).try_for_each(|worker| server.start(worker, thread_wrapper.clone()))?;
        Ok(server)
    }

    fn start(&self, worker: usize, wrapper: Option<ThreadWrapper>) -> Result<()> {
        let (queue, pool) = (self.queue.clone(), self.pool.clone());
        let serve = move || {
            pool.serve(worker, &queue);
            pool.release(worker);
        };
        let _room = headroom::claim_for_thread(STACK_BYTES)?;
        let builder = thread::Builder::new().name("ferrocaffe-server".into()).stack_size(STACK_BYTES);
        let started = builder.spawn(move || wrapper.map_or_else(&serve, |wrapper| wrapper(&serve)));
        let thread = started.map_err(|cause| error!(OutOfMemory, "cannot start a thread of the server: {cause}"))?;
        self.threads.lock().push(thread);
        Ok(())
    }

    /// Room on the GPU for an input of this shape, if it had better go there at once than wait on the host.
    pub fn upload_for(&self, shape: &[usize]) -> Option<Upload> {
        // A long queue must not take the memory that the passes need.
        self.queue.is_short().then(|| self.pool.upload_for(shape)).flatten()
    }

    /// Room for an input of this shape, from which the GPU can fetch it, if that pays.
    pub fn staging_for(&self, shape: &[usize]) -> Option<Staged> {
        self.pool.staging.as_ref()?.take(shape)
    }

    /// Queues a request, and returns at once; a full queue gives an error of the kind `Overloaded`. There is a tensor
    /// for each input, in the model's order, and the result has one for each name in `outputs`.
    pub fn submit(
        &self,
        inputs: Vec<impl Into<Input>>,
        outputs: Vec<String>,
        listener: Option<Listener>,
    ) -> Result<Ticket> {
        let (signature, inputs) = self.take_apart(inputs, outputs)?;
        let (limit, reply) = (self.pool.limit(&signature), Reply::new(listener));
        self.queue.push(signature, Request { inputs, reply: reply.clone(), arrival: Instant::now() }, limit)?;
        Ok(Ticket::new(reply, &self.queue))
    }

    /// Prepares every worker for requests like this one, on the calling thread. The statistics do not count it.
    pub fn warm_up(&self, inputs: Vec<impl Into<Input>>, outputs: Vec<String>) -> Result<()> {
        self.queue.check_open()?;
        let (signature, inputs) = self.take_apart(inputs, outputs)?;
        self.pool.warm_up(&signature, &inputs)
    }

    fn take_apart(&self, inputs: Vec<impl Into<Input>>, outputs: Vec<String>) -> Result<(Signature, Vec<Input>)> {
        let (given, needed) = (inputs.len(), self.model.inputs().len());
        ensure!(given == needed, InvalidArgument, "{given} tensors were given, but the model has {needed} inputs");
        let inputs: Vec<Input> = inputs.into_iter().map(Into::into).collect();
        let shape_of = |input: &Input| match input {
            Input::Host(Tensor { shape, values }) => {
                let given = values.len();
                ensure!(given == count(shape), Shape, "{given} values do not make the shape {}", describe(shape));
                Ok(shape.clone())
            }
            Input::Pinned(staged) => Ok(staged.shape.clone()),
            Input::Device(upload) => Ok(upload.blob.shape()),
        };
        Ok((Signature { shapes: inputs.iter().map(shape_of).collect::<Result<_>>()?, outputs }, inputs))
    }

    pub fn statistics(&self) -> Statistics {
        self.queue.statistics()
    }

    /// Refuses further requests, finishes those that it has accepted, and ends the workers.
    pub fn close(&self) {
        self.queue.close();
        let threads = std::mem::take(&mut *self.threads.lock());
        // A listener may close the server. Its worker then ends after the others.
        for thread in threads.into_iter().filter(|thread| thread.thread().id() != thread::current().id()) {
            if thread.join().is_err() {
                log::error!("a thread of the server has panicked");
            }
        }
        self.pool.staging.iter().for_each(|staging| staging.release());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.close();
    }
}
