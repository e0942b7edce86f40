//! Keeps decoding threads off the cores that a pass needs.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

/// While it is closed, only the owner of a pipeline starts jobs. It is open at first, and clones are the same gate.
#[derive(Clone, Default)]
pub struct Gate(Arc<State>);

#[derive(Default)]
struct State {
    is_closed: Mutex<bool>,
    changed: Condvar,
}

impl Gate {
    pub fn set_open(&self, is_open: bool) {
        *self.0.is_closed.lock() = !is_open;
        if is_open {
            self.0.changed.notify_all();
        }
    }

    pub(super) fn is_open(&self) -> bool {
        !*self.0.is_closed.lock()
    }

    pub(super) fn wait(&self) {
        self.0.changed.wait_while(&mut self.0.is_closed.lock(), |is_closed| *is_closed);
    }
}
