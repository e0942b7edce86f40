//! A storage's host buffer and device buffer, and the copies that keep them coherent.

use std::sync::{Arc, Weak};

use super::{Buffer, Place, Snapshot};
use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Host,
    Device,
}

impl Side {
    pub fn of(place: Place<'_>) -> Self {
        if place.memory().is_some() { Self::Device } else { Self::Host }
    }

    fn other(self) -> Self {
        if self == Self::Host { Self::Device } else { Self::Host }
    }
}

/// Where values are that need no computing.
pub(super) enum Resolved {
    /// Never written, or cleared. What the buffers hold does not count.
    Zeros,
    /// In the buffer on the `newest` side. The first `synced` elements of the other buffer are the same.
    Resident { newest: Side, synced: usize },
    /// In a snapshot of another storage, not yet copied.
    Borrowed(Arc<Snapshot>),
}

impl Resolved {
    pub fn only_at(side: Side) -> Self {
        Self::Resident { newest: side, synced: 0 }
    }

    /// Whether the buffer on that side has the first `count` values.
    pub fn is_current(&self, side: Side, count: usize) -> bool {
        matches!(*self, Self::Resident { newest, synced } if newest == side || synced >= count)
    }
}

/// Invariants:
/// - No buffer is smaller than the storage's capacity.
/// - The host's buffer is never replaced, since views point into it. The device's is, by one on another device.
/// - Resident values have a buffer on the newest side, and one on the other side if any are synced.
/// - Every snapshot lets go of a buffer before that is written.
#[derive(Default)]
pub(super) struct Residency {
    /// By side.
    buffers: [Option<Buffer>; 2],
    /// Snapshots that may share the buffers.
    snapshots: Vec<Weak<Snapshot>>,
}

impl Residency {
    pub fn buffer(&self, side: Side) -> Option<&Buffer> {
        self.buffers[side as usize].as_ref()
    }

    pub fn buffer_at(&self, place: Place<'_>) -> Option<&Buffer> {
        self.buffer(Side::of(place)).filter(|buffer| buffer.is_at(place))
    }

    pub fn is_consistent(&self, values: Option<&Resolved>, capacity: usize) -> bool {
        let has = |side| self.buffer(side).is_some();
        let has_values = match values {
            Some(&Resolved::Resident { newest, synced }) => has(newest) && (synced == 0 || has(newest.other())),
            _ => true,
        };
        has_values && self.buffers.iter().flatten().all(|buffer| buffer.capacity() >= capacity)
    }

    /// The buffer at a place, whatever it holds. A new one is all zeros.
    pub fn allocate(&mut self, values: Option<&mut Resolved>, place: Place<'_>, capacity: usize) -> Result<Buffer> {
        if let Some(buffer) = self.buffer_at(place) {
            return Ok(buffer.clone());
        }
        let side = Side::of(place);
        if let (Some(_), Some(values @ Resolved::Resident { .. })) = (self.buffer(side), values) {
            // The buffer is on another device, and its values go by way of the host.
            self.fetch(values, Place::Host, capacity, capacity)?;
            *values = Resolved::only_at(Side::Host);
        }
        Ok(self.buffers[side as usize].insert(Buffer::new(place, capacity)?).clone())
    }

    /// Brings the first `count` values to a place.
    pub fn fetch(&mut self, values: &mut Resolved, place: Place<'_>, count: usize, capacity: usize) -> Result<Buffer> {
        let side = Side::of(place);
        let is_new = self.buffer_at(place).is_none();
        let buffer = self.allocate(Some(values), place, capacity)?;
        if values.is_current(side, count) {
            return Ok(buffer);
        }
        self.release_snapshots(&buffer)?;
        *values = match &*values {
            &Resolved::Resident { newest, synced } => {
                self.buffer(newest).map_or(Ok(()), |source| buffer.copy_from(source, synced..count))?;
                Resolved::Resident { newest, synced: count }
            }
            Resolved::Borrowed(snapshot) => snapshot.copy_into(&buffer).map(|()| Resolved::only_at(side))?,
            Resolved::Zeros if is_new => Resolved::only_at(side),
            Resolved::Zeros => buffer.clear(capacity).map(|()| Resolved::only_at(side))?,
        };
        Ok(buffer)
    }

    /// The buffers that hold the first `count` values, the newest first.
    pub fn copies(&self, newest: Side, synced: usize, count: usize) -> Vec<Buffer> {
        let other = self.buffer(newest.other()).filter(|_| synced >= count);
        self.buffer(newest).into_iter().chain(other).cloned().collect()
    }

    pub fn add_snapshot(&mut self, snapshot: &Arc<Snapshot>) {
        self.snapshots.retain(|snapshot| snapshot.strong_count() > 0);
        self.snapshots.push(Arc::downgrade(snapshot));
    }

    /// Makes the snapshots independent of a buffer that is about to be written: copy on write.
    pub fn release_snapshots(&mut self, buffer: &Buffer) -> Result<()> {
        self.snapshots.retain(|snapshot| snapshot.strong_count() > 0);
        self.snapshots.iter().filter_map(Weak::upgrade).try_for_each(|snapshot| snapshot.release(buffer))
    }
}
