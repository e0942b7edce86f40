//! What a storage's host views may do without calling in.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use super::residency::{Resolved, Side};

// The values of the state word, from the most permissive on; see `HostView::state_ptr`.
pub(super) const WRITABLE: u32 = 0;
pub(super) const READABLE: u32 = 1;
pub(super) const STALE: u32 = 2;
pub(super) const RETIRED: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Reading too.
    Write,
}

/// Invariants:
/// - While the word is `WRITABLE`, the values are on the host alone.
/// - While it is `READABLE`, the host's buffer has all the values that any view covers.
/// - Only [`ViewState::grant`] makes it more permissive, and a `RETIRED` word never changes again.
pub(super) struct ViewState {
    word: Arc<AtomicU32>,
    /// The most elements that any view covers.
    covered: usize,
    /// Views whose memory is read and written without a look at the word.
    escaped: Vec<Weak<()>>,
}

impl ViewState {
    pub fn new() -> Self {
        Self { word: Arc::new(STALE.into()), covered: 0, escaped: Vec::new() }
    }

    pub fn word(&self) -> Arc<AtomicU32> {
        self.word.clone()
    }

    pub fn covered(&self) -> usize {
        self.covered
    }

    pub fn is_consistent(&self, values: Option<&Resolved>, capacity: usize) -> bool {
        match self.word.load(Ordering::Acquire) {
            WRITABLE => matches!(values, Some(Resolved::Resident { newest: Side::Host, synced: 0 })),
            READABLE => values.is_some_and(|values| values.is_current(Side::Host, self.covered.min(capacity))),
            word => word == STALE,
        }
    }

    /// Allows an access, once the first `covered` values are ready for it on the host.
    pub fn grant(&mut self, access: Access, covered: usize) {
        self.covered = covered;
        self.word.store(if access == Access::Write { WRITABLE } else { READABLE }, Ordering::Release);
    }

    /// Makes the word no more permissive than this.
    pub fn restrict(&self, word: u32) {
        self.word.fetch_max(word, Ordering::AcqRel);
    }

    /// Makes the views so far unusable. Later ones get a new word.
    pub fn retire(&mut self) {
        self.restrict(RETIRED);
        self.word = Arc::new(STALE.into());
    }

    pub fn add_escaped(&mut self, view: Weak<()>) {
        if !self.escaped.iter().any(|known| known.ptr_eq(&view)) {
            self.escaped.push(view);
        }
    }

    pub fn escaped_count(&mut self) -> usize {
        self.escaped.retain(|view| view.strong_count() > 0);
        self.escaped.len()
    }

    pub fn has_escaped(&mut self) -> bool {
        self.escaped_count() > 0
    }
}
