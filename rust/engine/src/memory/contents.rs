//! What a storage holds: values that can be copied, or a way to compute them.

use std::sync::Arc;

use super::residency::{Resolved, Side};
use super::{Buffer, Snapshot};
use crate::Result;
use crate::ir::Slot;

/// A pass that can recompute the values that its plan did not store.
pub(crate) trait Recompute: Send + Sync {
    /// `None` if the net was told to forget the pass.
    fn value(&self, slot: Slot) -> Result<Option<Arc<Snapshot>>>;
}

/// Only [`Resolved`] values can be copied anywhere, so lazy ones are never taken for zeros.
///
/// Invariant: promised values have a host buffer with room for them, which no snapshot shares.
pub(super) enum Contents {
    Resolved(Resolved),
    /// A plan computed them without storing them.
    Dropped {
        pass: Arc<dyn Recompute>,
        slot: Slot,
    },
    /// The writer will fill the first `count` elements of the host's buffer.
    Promised {
        writer: Box<Writer>,
        count: usize,
    },
}

type Writer = dyn Fn(&mut [f32]) + Send + Sync;

impl Contents {
    pub const ZEROS: Self = Self::Resolved(Resolved::Zeros);

    pub fn resolved(&mut self) -> Option<&mut Resolved> {
        if let Self::Resolved(values) = self { Some(values) } else { None }
    }

    /// Runs the writer, if the values are promised.
    pub fn keep_promise(&mut self, host: Option<&Buffer>) {
        if let (Self::Promised { writer, count }, Some(buffer)) = (&*self, host) {
            // SAFETY: the host's buffer is never replaced, and had room then. The lock keeps other Rust users out.
            writer(unsafe { std::slice::from_raw_parts_mut(buffer.host_ptr(), *count) });
            *self = Self::Resolved(Resolved::only_at(Side::Host));
        }
    }
}
