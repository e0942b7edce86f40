//! The caller's end of a request.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Weak};

use ferrocaffe_engine::{Error, Result, error};
use parking_lot::{Condvar, Mutex};

use super::queue::Queue;
use crate::Tensor;

/// It hears of the end of a request, with its error if it failed, once [`Ticket::wait`] would no longer block.
/// It is called on a worker, which does nothing else meanwhile, or on the thread that cancels.
pub type Listener = Box<dyn FnOnce(Option<&Error>) + Send>;

pub(super) struct Reply {
    state: Mutex<State>,
    has_ended: Condvar,
}

enum State {
    Pending(Option<Listener>),
    Ended(Result<Vec<Tensor>>),
    Taken,
}

impl Reply {
    pub fn new(listener: Option<Listener>) -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(State::Pending(listener)), has_ended: Condvar::new() })
    }

    pub fn send(&self, result: Result<Vec<Tensor>>) {
        let failure = result.as_ref().err().cloned();
        let before = std::mem::replace(&mut *self.state.lock(), State::Ended(result));
        self.has_ended.notify_all();
        if let State::Pending(Some(listener)) = before {
            // The worker has other requests to answer.
            if panic::catch_unwind(AssertUnwindSafe(|| listener(failure.as_ref()))).is_err() {
                log::error!("the listener of a request has panicked");
            }
        }
    }
}

/// A request that a [`Server`](super::Server) has accepted. Dropping the ticket does not cancel it.
pub struct Ticket<T = Vec<Tensor>> {
    reply: Arc<Reply>,
    queue: Weak<Queue>,
    read: Box<dyn Fn(Vec<Tensor>) -> Result<T> + Send + Sync>,
}

impl Ticket {
    pub(super) fn new(reply: Arc<Reply>, queue: &Arc<Queue>) -> Self {
        Self { reply, queue: Arc::downgrade(queue), read: Box::new(Ok) }
    }
}

impl<T: 'static> Ticket<T> {
    /// The same request, with a further step that the thread which waits for it takes.
    pub fn map<U>(self, next: impl Fn(T) -> Result<U> + Send + Sync + 'static) -> Ticket<U> {
        let Self { reply, queue, read } = self;
        Ticket { reply, queue, read: Box::new(move |outputs| next(read(outputs)?)) }
    }

    /// Waits for the result, which can be taken once.
    pub fn wait(&self) -> Result<T> {
        let mut state = self.reply.state.lock();
        self.reply.has_ended.wait_while(&mut state, |state| matches!(state, State::Pending(_)));
        match std::mem::replace(&mut *state, State::Taken) {
            State::Ended(outputs) => (self.read)(outputs?),
            _ => Err(error!(State, "the result of the request has been taken")),
        }
    }

    /// Ends the request with an error, unless a worker has taken it. Returns whether it did.
    pub fn cancel(&self) -> bool {
        let request = self.queue.upgrade().and_then(|queue| queue.withdraw(&self.reply));
        request.map(|request| request.reply.send(Err(error!(State, "the request was cancelled")))).is_some()
    }
}
