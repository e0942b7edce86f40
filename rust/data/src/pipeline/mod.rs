//! The threads that decode images, for the data layers and for photos.
//!
//! A [`Pipeline`] turns jobs into samples of bytes, ahead of their use and in order. [`write_batch`] makes floats
//! of them on the host, unless a device does.

mod batch;
mod gate;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

pub use batch::write_batch;
use ferrocaffe_engine::{ErrorKind, Result, error};
use ferrocaffe_proto::headroom::{self, try_with_capacity};
pub use gate::Gate;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::image::within_budget;

/// The most that waiting jobs hold, and the most that finished samples do, apart from the latest of each thread.
const QUEUE_BYTES: usize = 128 << 20;
const STACK_BYTES: usize = 2 << 20;

/// What a job or a sample holds while it is in a queue.
pub trait Weight {
    fn bytes(&self) -> usize {
        0
    }
}

/// Runs jobs on several threads, of which its owner's is one. The others start when there is work for them, and end
/// before it is dropped.
pub struct Pipeline<J, T> {
    shared: Arc<Shared<J, T>>,
    threads: usize,
    /// The most jobs in the queue.
    capacity: usize,
    spares_owner: bool,
    workers: Vec<JoinHandle<()>>,
}

type Work<J, T> = Box<dyn Fn(&J) -> Result<T> + Send + Sync>;

struct Shared<J, T> {
    work: Work<J, T>,
    queue: Mutex<Queue<J, T>>,
    has_job: Condvar,
    has_sample: Condvar,
    gate: Gate,
}

struct Queue<J, T> {
    /// The jobs that have been started, the oldest first. One that is still running is `None`.
    started: VecDeque<Option<(J, Result<T>)>>,
    waiting: VecDeque<J>,
    /// How many jobs have left the queue.
    delivered: usize,
    job_bytes: usize,
    sample_bytes: usize,
    /// The owner runs a job by itself.
    is_held: bool,
    is_closed: bool,
}

impl<J, T> Queue<J, T> {
    fn len(&self) -> usize {
        self.started.len() + self.waiting.len()
    }

    fn can_start(&self) -> bool {
        !self.waiting.is_empty() && self.sample_bytes < QUEUE_BYTES && !self.is_held
    }
}

impl<J: Weight + Send + 'static, T: Weight + Send + 'static> Pipeline<J, T> {
    /// It works ahead by a batch, or by what keeps its threads busy.
    pub fn new(threads: usize, batch_size: usize, work: impl Fn(&J) -> Result<T> + Send + Sync + 'static) -> Self {
        let queue = Mutex::new(Queue {
            started: VecDeque::new(),
            waiting: VecDeque::new(),
            delivered: 0,
            job_bytes: 0,
            sample_bytes: 0,
            is_held: false,
            is_closed: false,
        });
        let (has_job, has_sample, gate) = Default::default();
        let shared = Arc::new(Shared { work: Box::new(work), queue, has_job, has_sample, gate });
        Self { shared, threads, capacity: batch_size.min(1024) + 2 * threads, spares_owner: false, workers: Vec::new() }
    }

    /// From now on it holds at most so many jobs. With one, only the owner works: for jobs that take less time than
    /// handing them over.
    pub fn limit_to(&mut self, jobs: usize) {
        self.capacity = jobs;
    }

    /// From now on the owner runs no job once there are other threads: for jobs that would keep it from its own work.
    pub fn spare_owner(&mut self) {
        self.spares_owner = true;
    }

    pub fn gate(&self) -> Gate {
        self.shared.gate.clone()
    }

    /// How many threads may work now.
    pub fn free_threads(&self) -> usize {
        if self.shared.gate.is_open() { self.threads } else { 1 }
    }

    /// What `accept` makes of the next `count` jobs and their samples, or of fewer if `next_job` runs out.
    ///
    /// If `accept` fails, or a thread cannot start, the rest of those jobs are passed over, to stay in step.
    pub fn take<R>(
        &mut self,
        count: usize,
        next_job: &mut impl FnMut() -> Result<Option<J>>,
        mut accept: impl FnMut(J, Result<T>) -> Result<R>,
    ) -> Result<Vec<R>> {
        let (mut accepted, mut outcome) = (try_with_capacity(count)?, Ok(()));
        for _ in 0..count {
            let queued = self.top_up(next_job)?;
            outcome = outcome.and_then(|()| self.start_workers(queued.min(self.threads).saturating_sub(1)));
            let Some((job, sample)) = self.pop() else { break };
            outcome = outcome.and_then(|()| accept(job, sample)).map(|one| accepted.push(one));
        }
        outcome.map(|()| accepted)
    }

    /// Returns the length of the queue.
    fn top_up(&self, next_job: &mut impl FnMut() -> Result<Option<J>>) -> Result<usize> {
        let mut queue = self.shared.queue.lock();
        while queue.len() < self.capacity && queue.job_bytes < QUEUE_BYTES {
            let Some(job) = MutexGuard::unlocked(&mut queue, &mut *next_job)? else { break };
            queue.job_bytes += job.bytes();
            queue.waiting.push_back(job);
            self.shared.has_job.notify_one();
        }
        Ok(queue.len())
    }

    fn start_workers(&mut self, count: usize) -> Result<()> {
        while self.workers.len() < count {
            let shared = self.shared.clone();
            self.workers.push(start_thread(|builder| builder.spawn(move || shared.serve()))?);
        }
        Ok(())
    }

    /// The oldest job. Until it is done, this thread runs others.
    fn pop(&self) -> Option<(J, Result<T>)> {
        let (shared, mut queue) = (&*self.shared, self.shared.queue.lock());
        while queue.len() > 0 && !matches!(queue.started.front(), Some(Some(_))) {
            if queue.can_start() && (self.workers.is_empty() || !self.spares_owner) {
                shared.run_next(&mut queue);
            } else {
                shared.has_sample.wait(&mut queue);
            }
        }
        let (job, mut sample) = queue.started.pop_front()??;
        let mut were_stopped = !queue.can_start();
        queue.delivered += 1;
        queue.job_bytes -= job.bytes();
        queue.sample_bytes -= sample.as_ref().map_or(0, T::bytes);
        // The others may have taken the memory that it would have had alone.
        if !self.workers.is_empty() && sample.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            queue.is_held = true;
            shared.has_sample.wait_while(&mut queue, |queue| queue.started.iter().any(Option::is_none));
            sample = MutexGuard::unlocked(&mut queue, || shared.run(&job));
            (queue.is_held, were_stopped) = (false, true);
        }
        if were_stopped && queue.can_start() {
            shared.has_job.notify_all();
        }
        Some((job, sample))
    }
}

impl<J, T: Weight> Shared<J, T> {
    fn serve(&self) {
        let mut queue = self.queue.lock();
        while !queue.is_closed {
            if !queue.can_start() {
                self.has_job.wait(&mut queue);
            } else if self.gate.is_open() {
                self.run_next(&mut queue);
            } else {
                MutexGuard::unlocked(&mut queue, || self.gate.wait());
            }
        }
    }

    fn run_next(&self, queue: &mut MutexGuard<'_, Queue<J, T>>) {
        let Some(job) = queue.waiting.pop_front() else { return };
        let number = queue.delivered + queue.started.len();
        queue.started.push_back(None);
        let sample = MutexGuard::unlocked(queue, || self.run(&job));
        queue.sample_bytes += sample.as_ref().map_or(0, T::bytes);
        let place = number - queue.delivered;
        queue.started[place] = Some((job, sample));
        self.has_sample.notify_one();
    }

    fn run(&self, job: &J) -> Result<T> {
        let work = AssertUnwindSafe(|| within_budget(|| (self.work)(job)));
        catch_unwind(work).unwrap_or_else(|_| Err(error!(Internal, "a fault in Ferrocaffe while it prepared an image")))
    }
}

impl<J, T> Drop for Pipeline<J, T> {
    fn drop(&mut self) {
        self.shared.queue.lock().is_closed = true;
        self.shared.has_job.notify_all();
        self.shared.gate.set_open(true);
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

fn start_thread<H>(spawn: impl FnOnce(Builder) -> std::io::Result<H>) -> Result<H> {
    let _room = headroom::claim_for_thread(STACK_BYTES)?;
    spawn(Builder::new().name("ferrocaffe-decode".into()).stack_size(STACK_BYTES))
        .map_err(|cause| error!(OutOfMemory, "out of host memory or threads: cannot start a decoding thread: {cause}"))
}
