//! Remembers something about blobs until one of them changes, so that nobody has to ask each of them.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// Who wants to hear of a change.
pub(crate) trait Watcher: Send + Sync {
    /// It is called with a blob's or a storage's lock held, and so must use neither.
    fn alert(&self);
}

/// Each is alerted once, and then forgotten.
#[derive(Clone, Default)]
pub(crate) struct Watchers(Vec<Weak<dyn Watcher>>);

impl Watchers {
    pub fn add(&mut self, watcher: Weak<dyn Watcher>) {
        self.0.retain(|known| known.strong_count() > 0);
        self.0.push(watcher);
    }

    pub fn alert(&mut self) {
        self.0.drain(..).filter_map(|watcher| watcher.upgrade()).for_each(|watcher| watcher.alert());
    }
}

/// A value that is let go at the first alert. It must watch its blobs from before the value is worked out.
pub(crate) struct Memo<T>(Mutex<Contents<T>>);

enum Contents<T> {
    Awaited,
    Valid(Arc<T>),
    Outdated,
}

impl<T> Memo<T> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Contents::Awaited)))
    }

    /// It does nothing after an alert.
    pub fn set(&self, value: Arc<T>) {
        let mut contents = self.0.lock();
        if matches!(*contents, Contents::Awaited) {
            *contents = Contents::Valid(value);
        }
    }

    pub fn get(&self) -> Option<Arc<T>> {
        if let Contents::Valid(value) = &*self.0.lock() { Some(value.clone()) } else { None }
    }
}

impl<T: Send + Sync> Watcher for Memo<T> {
    fn alert(&self) {
        *self.0.lock() = Contents::Outdated;
    }
}
