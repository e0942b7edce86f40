//! Caches a value that depends on blobs, which invalidate it when they change, so that nobody polls them.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// An observer of changes to a blob or a storage.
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

/// A value that the first alert invalidates. It must watch its blobs from before the value is computed.
pub(crate) struct Memo<T>(Mutex<Entry<T>>);

enum Entry<T> {
    Pending,
    Valid(Arc<T>),
    Invalidated,
}

impl<T> Memo<T> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Entry::Pending)))
    }

    /// It does nothing after an alert.
    pub fn set(&self, value: Arc<T>) {
        let mut entry = self.0.lock();
        if matches!(*entry, Entry::Pending) {
            *entry = Entry::Valid(value);
        }
    }

    pub fn get(&self) -> Option<Arc<T>> {
        if let Entry::Valid(value) = &*self.0.lock() { Some(value.clone()) } else { None }
    }
}

impl<T: Send + Sync> Watcher for Memo<T> {
    fn alert(&self) {
        *self.0.lock() = Entry::Invalidated;
    }
}
