//! A lock for objects that call user code and may see a panic.

use std::cell::{Cell, RefCell};

use parking_lot::ReentrantMutex;

use crate::{Result, ensure, error};

/// Serialises calls from several threads. Where a plain mutex would deadlock or expose a half-changed value, as after
/// a call back into the object or a panic, it gives an error.
pub(crate) struct Exclusive<T> {
    noun: &'static str,
    inner: ReentrantMutex<(RefCell<T>, Cell<bool>)>,
}

impl<T> Exclusive<T> {
    pub fn new(noun: &'static str, value: T) -> Self {
        Self { noun, inner: ReentrantMutex::new((RefCell::new(value), Cell::new(false))) }
    }

    pub fn with<R>(&self, user: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let (noun, guard) = (self.noun, self.inner.lock());
        let (value, unfinished) = &*guard;
        let mut value =
            value.try_borrow_mut().map_err(|_| error!(State, "the {noun} was called from within its own pass"))?;
        ensure!(!unfinished.replace(true), State, "the {noun} cannot be used after an internal error; build it again");
        let result = user(&mut value);
        unfinished.set(false);
        result
    }

    /// Keeps other threads out for a series of calls to [`Exclusive::with`].
    pub fn hold<R>(&self, series: impl FnOnce() -> R) -> R {
        let _guard = self.inner.lock();
        series()
    }
}
