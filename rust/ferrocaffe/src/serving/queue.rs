//! The requests that wait, gathered into batches, and the workers that wait for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrocaffe_engine::{Result, Shape, ensure, error};
use parking_lot::{Condvar, Mutex};

use super::Input;
use super::statistics::Statistics;
use super::ticket::Reply;
use crate::Tensor;

/// What the requests of one batch have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Signature {
    pub shapes: Vec<Shape>,
    pub outputs: Vec<String>,
}

pub(super) struct Request {
    pub inputs: Vec<Input>,
    pub reply: Arc<Reply>,
    pub arrival: Instant,
}

pub(super) struct Batch {
    pub signature: Signature,
    /// The oldest first; never empty.
    pub requests: Vec<Request>,
    /// The most requests that it may have.
    pub limit: usize,
}

impl Batch {
    fn is_full(&self) -> bool {
        self.requests.len() >= self.limit
    }
}

pub(super) struct Queue {
    state: Mutex<State>,
    /// One for each worker.
    wakeups: Vec<Condvar>,
    capacity: usize,
    max_delay: Duration,
}

/// Invariant: while there are batches and idle workers, one of those is being woken or waits for the first deadline.
#[derive(Default)]
struct State {
    /// In the order of their first requests.
    batches: VecDeque<Batch>,
    /// The last is woken first, so that a light load needs the memory of few workers.
    idle: Vec<usize>,
    is_closed: bool,
    statistics: Statistics,
}

impl State {
    fn check_open(&self) -> Result<()> {
        ensure!(!self.is_closed, State, "the server has been closed");
        Ok(())
    }
}

impl Queue {
    pub fn new(workers: usize, capacity: usize, max_delay: Duration) -> Self {
        Self { state: Mutex::default(), wakeups: (0..workers).map(|_| Condvar::new()).collect(), capacity, max_delay }
    }

    fn wake_one(&self, state: &mut State) {
        if let Some(worker) = state.idle.pop() {
            self.wakeups[worker].notify_one();
        }
    }

    pub fn check_open(&self) -> Result<()> {
        self.state.lock().check_open()
    }

    /// Whether a new request would be among the next that the workers take.
    pub fn is_short(&self) -> bool {
        self.state.lock().statistics.queued < self.wakeups.len() as u64
    }

    /// Fails as [`Queue::push`] would now.
    pub fn check_room(&self) -> Result<()> {
        self.admit(&mut self.state.lock())
    }

    fn admit(&self, state: &mut State) -> Result<()> {
        state.check_open()?;
        if self.is_full(state) {
            state.statistics.rejected += 1;
            return Err(error!(Overloaded, "the server's queue is full: {} requests are waiting", self.capacity));
        }
        Ok(())
    }

    /// Adds a request to the batch that waits for its like, or else to a new one for at most `limit` requests.
    pub fn push(&self, signature: Signature, request: Request, limit: usize) -> Result<()> {
        let state = &mut *self.state.lock();
        self.admit(state)?;
        state.statistics.accepted += 1;
        state.statistics.queued += 1;
        let is_news = match state.batches.iter_mut().rfind(|batch| !batch.is_full() && batch.signature == signature) {
            Some(batch) => {
                batch.requests.push(request);
                batch.is_full()
            }
            None => {
                state.batches.push_back(Batch { signature, requests: vec![request], limit });
                true
            }
        };
        if is_news || self.is_full(state) {
            self.wake_one(state);
        }
        Ok(())
    }

    fn is_full(&self, state: &State) -> bool {
        state.statistics.queued >= self.capacity as u64
    }

    /// Waits for the oldest batch that is full or has waited long enough. `None` once all is done after `close`.
    pub fn next(&self, worker: usize) -> Option<Batch> {
        let mut state = self.state.lock();
        loop {
            let deadline = |batch: &Batch| batch.requests[0].arrival + self.max_delay;
            // Then no request can come, so waiting gains nothing.
            let (now, takes_no_more) = (Instant::now(), state.is_closed || self.is_full(&state));
            let ready =
                state.batches.iter().position(|batch| takes_no_more || batch.is_full() || deadline(batch) <= now);
            if let Some(batch) = ready.and_then(|position| state.batches.remove(position)) {
                let statistics = &mut state.statistics;
                statistics.queued -= batch.requests.len() as u64;
                statistics.running += batch.requests.len() as u64;
                batch.requests.iter().for_each(|request| statistics.queue_time.record(now - request.arrival));
                if !state.batches.is_empty() {
                    self.wake_one(&mut state);
                }
                return Some(batch);
            }
            if state.is_closed {
                return None;
            }
            state.idle.push(worker);
            match state.batches.iter().map(deadline).min() {
                Some(deadline) => _ = self.wakeups[worker].wait_until(&mut state, deadline),
                None => self.wakeups[worker].wait(&mut state),
            }
            state.idle.retain(|&other| other != worker);
        }
    }

    /// Takes a request out, unless a worker has it.
    pub fn withdraw(&self, reply: &Arc<Reply>) -> Option<Request> {
        let state = &mut *self.state.lock();
        let within = |batch: &Batch| batch.requests.iter().position(|request| Arc::ptr_eq(&request.reply, reply));
        let (index, position) = state.batches.iter().enumerate().find_map(|(at, batch)| Some((at, within(batch)?)))?;
        let request = state.batches[index].requests.remove(position);
        if state.batches[index].requests.is_empty() {
            state.batches.remove(index);
        }
        state.statistics.queued -= 1;
        state.statistics.cancelled += 1;
        Some(request)
    }

    pub fn count_pass(&self) {
        self.state.lock().statistics.passes += 1;
    }

    /// Counts the end of a request, and then gives its caller the result.
    pub fn finish(&self, request: Request, result: Result<Vec<Tensor>>) {
        {
            let statistics = &mut self.state.lock().statistics;
            statistics.running -= 1;
            *if result.is_ok() { &mut statistics.succeeded } else { &mut statistics.failed } += 1;
            statistics.latency.record(request.arrival.elapsed());
        }
        request.reply.send(result);
    }

    pub fn statistics(&self) -> Statistics {
        self.state.lock().statistics.clone()
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.wakeups.iter().for_each(|wakeup| _ = wakeup.notify_one());
    }
}
