//! A blob's host memory, for a binding that reads and writes elements without calling in.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::buffer::Allocation;
use super::view_state::RETIRED;
use super::{Access, Buffer, DeviceMemory, Place, Storage, Use};
use crate::{Address, Result, ensure, error};

/// A blob's memory on a device, which stays allocated for as long as the view lives.
pub struct DeviceView(Buffer);

impl DeviceView {
    /// Brings the values to the device; for writing, also marks them there as the newest.
    pub fn new(storage: &Storage, memory: &Arc<dyn DeviceMemory>, access: Access) -> Result<Self> {
        let buffer =
            storage.acquire(Place::Device(memory), if access == Access::Write { Use::Modify } else { Use::Read })?;
        memory.finish()?;
        Ok(Self(buffer))
    }

    /// The pointer on the device, if that has pointers.
    pub fn address(&self) -> Result<Address> {
        let address = self.0.place().memory().and_then(|memory| memory.address(self.0.handle()));
        address.ok_or_else(|| error!(Device, "the memory of this device has no pointers"))
    }
}

/// Host memory and a state word. Both stay valid, and in place, for as long as the view or a clone of it lives.
#[derive(Clone)]
pub struct HostView {
    storage: Storage,
    buffer: Buffer,
    state: Arc<AtomicU32>,
    /// Tells the storage when the last clone of an escaped view is gone.
    alive: Arc<()>,
}

/// Keeps a view's memory and state word safe to touch, but not the values: when the blob and its views are gone, the
/// pages go back to the system.
pub struct ViewAddresses {
    _memory: Option<Arc<Allocation>>,
    _state: Arc<AtomicU32>,
}

impl HostView {
    pub(super) fn new(storage: Storage, buffer: Buffer, state: Arc<AtomicU32>) -> Self {
        Self { storage, buffer, state, alive: Arc::new(()) }
    }

    pub fn data_ptr(&self) -> *mut f32 {
        self.buffer.host_ptr()
    }

    /// The number of elements that the blob had when the view was taken.
    pub fn len(&self) -> usize {
        self.storage.len()
    }

    pub fn is_empty(&self) -> bool {
        self.storage.is_empty()
    }

    /// The word to look at before each access:
    ///
    /// | Value | Meaning |
    /// |---|---|
    /// | 0 | Read and write freely |
    /// | 1 | Read freely; [`HostView::refresh`] before a write |
    /// | 2 | Refresh before any access |
    /// | 3 | The blob has grown out of this memory |
    pub fn state_ptr(&self) -> *const u32 {
        self.state.as_ptr()
    }

    pub fn addresses(&self) -> ViewAddresses {
        ViewAddresses { _memory: self.buffer.host_allocation(), _state: self.state.clone() }
    }

    /// Brings the values up to date, and allows that access until the state word changes again.
    pub fn refresh(&self, access: Access) -> Result<()> {
        let retired = self.state.load(Ordering::Acquire) == RETIRED;
        ensure!(!retired, State, "the blob was reshaped beyond its capacity; take a new pointer from it");
        self.storage.refresh_views(access)
    }

    /// Says that the memory will be used with no look at the state word. While this view lives, the values are fetched
    /// after every pass and taken as changed before every pass; weights only if they differ from a copy.
    pub fn mark_escaped(&self) -> Result<()> {
        self.storage.add_escaped(Arc::downgrade(&self.alive));
        self.refresh(Access::Write)
    }

    /// Call it last on an escaped view: what was written through it since the latest pass would otherwise go unseen.
    pub fn note_writes(&self) {
        self.storage.note_escaped_writes();
    }
}
