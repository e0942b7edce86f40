//! The data or the diff of a blob: a host copy, a device copy, and the knowledge of which is right.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use super::view::{self, Access, HostView};
use super::{Buffer, DeviceMemory, Lineage, Place, Recompute, Snapshot, Watcher, Watchers};
use crate::ir::Slot;
use crate::{ErrorKind, Result, ensure};

/// A handle to the elements of a blob, as many as the blob had when the handle was taken.
///
/// Nothing is allocated until it is needed, and values move between host and device only when asked for.
#[derive(Clone)]
pub struct Storage {
    shared: Arc<Shared>,
    count: usize,
}

struct Shared {
    /// Unique in the process.
    identity: u64,
    /// No buffer is smaller. It only shrinks, under the lock, when memory for it cannot be had.
    capacity: AtomicUsize,
    /// Someone has asked for a value that a plan dropped, so later plans store it.
    wanted: AtomicBool,
    state: Mutex<State>,
}

/// What is about to be done with the elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    Modify,
    /// All of them are replaced, so the old ones need not be fetched.
    Overwrite,
}

const HOST: usize = 0;
const DEVICE: usize = 1;

/// Where the values are.
#[derive(Clone)]
enum Head {
    Zeros,
    /// In this buffer. The first `synced` elements of the other buffer are the same.
    Held {
        side: usize,
        synced: usize,
    },
    /// In a snapshot of another storage, not yet copied.
    Borrowed(Arc<Snapshot>),
    /// Nowhere: a plan did not store them.
    Dropped(Arc<dyn Recompute>, Slot),
    /// Nowhere yet: this will write so many of them into the host's buffer, which exists.
    Promised(Arc<Writer>, usize),
}

type Writer = dyn Fn(&mut [f32]) + Send + Sync;

struct State {
    buffers: [Option<Buffer>; 2],
    head: Head,
    /// Unique in the process, and new after every write.
    version: u64,
    /// The version and count of the storage that this one was last copied from, until it is written.
    origin: Option<(u64, usize)>,
    /// Snapshots that may share the buffers.
    snapshots: Vec<Weak<Snapshot>>,
    /// What the present host views may do without asking; see [`HostView::state_ptr`].
    view_state: Arc<AtomicU32>,
    /// The most elements that any host view covers.
    viewed: usize,
    /// Views whose memory is read and written without a look at the state word.
    escaped: Vec<Weak<()>>,
    watchers: Watchers,
}

pub(super) fn new_version() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn side_of(place: Place<'_>) -> usize {
    if place.is_device() { DEVICE } else { HOST }
}

impl State {
    fn changed(&mut self, head: Head) {
        self.watchers.alert();
        (self.head, self.version, self.origin) = (head, new_version(), None);
    }

    fn keep_promise(&mut self) {
        if let (Head::Promised(writer, count), Some(buffer)) = (&self.head, &self.buffers[HOST]) {
            // SAFETY: the host's buffer is never replaced, and had room then. The lock keeps other Rust users out.
            writer(unsafe { std::slice::from_raw_parts_mut(buffer.host_ptr(), *count) });
            self.head = Head::Held { side: HOST, synced: 0 };
        }
    }

    fn restrict_views(&self, state: u32) {
        self.view_state.fetch_max(state, Ordering::AcqRel);
    }

    fn has_escaped(&mut self) -> bool {
        self.escaped.retain(|view| view.strong_count() > 0);
        !self.escaped.is_empty()
    }

    /// An escaped view may have written at any time.
    fn distrust_if_escaped(&mut self) {
        if self.has_escaped() && matches!(self.head, Head::Held { side: HOST, .. }) {
            self.changed(Head::Held { side: HOST, synced: 0 });
        }
    }

    fn before_overwriting(&mut self, buffer: &Buffer) -> Result<()> {
        self.snapshots.retain(|snapshot| snapshot.strong_count() > 0);
        self.snapshots.iter().filter_map(Weak::upgrade).try_for_each(|snapshot| snapshot.release(buffer))
    }

    /// The buffer at a place, and whether it is new and so all zeros.
    fn buffer(&mut self, place: Place<'_>, capacity: usize) -> Result<(Buffer, bool)> {
        let side = side_of(place);
        match self.buffers[side].clone() {
            Some(buffer) if buffer.is_at(place) => return Ok((buffer, false)),
            // It is on another device, and its values go by way of the host.
            Some(_) => {
                if let Head::Held { side: DEVICE, .. } = self.head {
                    self.make_current(Place::Host, capacity, capacity)?;
                }
                if let Head::Held { .. } = self.head {
                    self.head = Head::Held { side: HOST, synced: 0 };
                }
            }
            None => {}
        }
        let buffer = Buffer::new(place, capacity)?;
        self.buffers[side] = Some(buffer.clone());
        Ok((buffer, true))
    }

    /// Brings the first `count` values to a place.
    fn make_current(&mut self, place: Place<'_>, count: usize, capacity: usize) -> Result<Buffer> {
        let side = side_of(place);
        let (buffer, is_new) = self.buffer(place, capacity)?;
        let mut head = Head::Held { side, synced: 0 };
        match self.head.clone() {
            Head::Held { side: newest, synced } if newest == side || synced >= count => return Ok(buffer),
            Head::Held { side: newest, synced } => {
                if let Some(source) = self.buffers[newest].clone() {
                    self.before_overwriting(&buffer)?;
                    buffer.copy_from(&source, synced..count)?;
                }
                head = Head::Held { side: newest, synced: count };
            }
            Head::Borrowed(snapshot) => {
                self.before_overwriting(&buffer)?;
                snapshot.copy_into(&buffer)?;
            }
            Head::Zeros | Head::Dropped(..) | Head::Promised(..) if is_new => {}
            Head::Zeros | Head::Dropped(..) | Head::Promised(..) => {
                self.before_overwriting(&buffer)?;
                buffer.clear(capacity)?;
            }
        }
        self.head = head;
        Ok(buffer)
    }
}

impl Storage {
    /// Zeros, which take no memory yet.
    pub(crate) fn new(count: usize) -> Self {
        let state = State {
            buffers: [None, None],
            head: Head::Zeros,
            version: new_version(),
            origin: None,
            snapshots: Vec::new(),
            view_state: Arc::new(view::STALE.into()),
            viewed: 0,
            escaped: Vec::new(),
            watchers: Watchers::default(),
        };
        let wanted = AtomicBool::new(false);
        let (identity, capacity, state) = (state.version, count.into(), Mutex::new(state));
        Self { shared: Arc::new(Shared { identity, capacity, wanted, state }), count }
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Whether both handles are to the same memory.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Reads the values on the host. The closure must not use this storage.
    pub fn read<T>(&self, reader: impl FnOnce(&[f32]) -> T) -> Result<T> {
        let (_state, buffer) = self.locked(Place::Host, Use::Read, self.count)?;
        // SAFETY: the buffer has at least `count` initialised elements, and the lock keeps other Rust writers out.
        Ok(reader(unsafe { std::slice::from_raw_parts(buffer.host_ptr(), self.count) }))
    }

    /// Changes the values on the host. The closure must not use this storage.
    pub fn write<T>(&self, writer: impl FnOnce(&mut [f32]) -> T) -> Result<T> {
        self.write_as(Use::Modify, writer)
    }

    /// Like [`Storage::write`] for a closure that sets every element, so that the old values are not fetched.
    pub fn overwrite<T>(&self, writer: impl FnOnce(&mut [f32]) -> T) -> Result<T> {
        self.write_as(Use::Overwrite, writer)
    }

    /// Like [`Storage::overwrite`], but the closure waits until the values are needed, which may be never.
    /// The memory is reserved now, and left untouched.
    pub(crate) fn promise(&self, writer: impl Fn(&mut [f32]) + Send + Sync + 'static) -> Result<()> {
        self.acquire(Place::Host, Use::Overwrite)?;
        self.replace(Head::Promised(Arc::new(writer), self.count), None)
    }

    /// Takes the memory that replacing the values on the host will need, so that several can change all or none.
    pub(crate) fn reserve(&self) -> Result<()> {
        let mut state = self.shared.state.lock();
        let capacity = self.capacity(&state)?;
        let (buffer, _) = state.buffer(Place::Host, capacity)?;
        state.watchers.alert();
        state.before_overwriting(&buffer)
    }

    fn write_as<T>(&self, usage: Use, writer: impl FnOnce(&mut [f32]) -> T) -> Result<T> {
        let (_state, buffer) = self.locked(Place::Host, usage, self.count)?;
        // SAFETY: the buffer has at least `count` initialised elements, and the lock keeps other Rust users out.
        Ok(writer(unsafe { std::slice::from_raw_parts_mut(buffer.host_ptr(), self.count) }))
    }

    /// Replaces all values.
    pub fn set(&self, values: &[f32]) -> Result<()> {
        self.require_count(values.len())?;
        self.overwrite(|own| own.copy_from_slice(values))
    }

    pub fn fill(&self, value: f32) -> Result<()> {
        if value.to_bits() == 0 {
            return self.replace(Head::Zeros, None);
        }
        self.overwrite(|values| values.fill(value))
    }

    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let mut copy = super::try_zeros(self.count)?;
        self.read(|values| copy.copy_from_slice(values))?;
        Ok(copy)
    }

    /// Takes the values of another storage. They move when and where they are first needed, and not at all if this
    /// storage has them already.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        self.require_count(source.count)?;
        if self.is_same(source) {
            return Ok(());
        }
        let snapshot = source.snapshot()?;
        let origin = Some((snapshot.version, snapshot.count));
        let mut state = self.shared.state.lock();
        state.distrust_if_escaped();
        if state.origin == origin {
            return Ok(());
        }
        drop(state);
        self.replace(Head::Borrowed(snapshot), origin)
    }

    fn require_count(&self, given: usize) -> Result<()> {
        ensure!(given == self.count, Shape, "{given} values were given for a blob of {} elements", self.count);
        Ok(())
    }

    /// The host memory itself, for a binding that must not call in for each element.
    pub fn host_view(&self, access: Access) -> Result<HostView> {
        let (state, buffer) = self.open_to_views(access)?;
        Ok(HostView::new(self.clone(), buffer, state.view_state.clone()))
    }

    /// The device that has a buffer for these elements, if any.
    pub fn device(&self) -> Option<Arc<dyn DeviceMemory>> {
        self.shared.state.lock().buffers[DEVICE].as_ref()?.place().memory().cloned()
    }

    /// Brings new values from the host to a device ahead of their use, while that device goes on with other work.
    pub fn send_ahead(&self, device: &Arc<dyn DeviceMemory>) -> Result<()> {
        let mut state = self.shared.state.lock();
        let capacity = self.capacity(&state)?;
        if let (Head::Held { side: HOST, synced: 0 }, Some(host)) = (&state.head, state.buffers[HOST].clone()) {
            state.restrict_views(view::READABLE);
            let (buffer, _) = state.buffer(Place::Device(device), capacity)?;
            state.before_overwriting(&buffer)?;
            buffer.copy_aside(&host, self.count)?;
            state.head = Head::Held { side: HOST, synced: self.count };
        }
        Ok(())
    }

    // For host views.

    pub(super) fn refresh_views(&self, access: Access) -> Result<()> {
        self.open_to_views(access).map(drop)
    }

    fn open_to_views(&self, access: Access) -> Result<(MutexGuard<'_, State>, Buffer)> {
        let viewed = {
            let mut state = self.shared.state.lock();
            state.viewed = state.viewed.max(self.count);
            state.viewed
        };
        let (usage, granted) = match access {
            Access::Read => (Use::Read, view::READABLE),
            Access::Write => (Use::Modify, view::WRITABLE),
        };
        let (state, buffer) = self.locked(Place::Host, usage, viewed)?;
        state.view_state.store(granted, Ordering::Release);
        Ok((state, buffer))
    }

    pub(super) fn add_escaped(&self, view: Weak<()>) {
        let mut state = self.shared.state.lock();
        if !state.escaped.iter().any(|known| known.ptr_eq(&view)) {
            state.escaped.push(view);
        }
        state.watchers.alert();
        self.shared.wanted.store(true, Ordering::Relaxed);
    }

    // For blobs.

    pub(crate) fn can_hold(&self, count: usize) -> bool {
        count <= self.shared.capacity.load(Ordering::Relaxed)
    }

    /// This storage with another count, or new zeros if that is beyond its capacity.
    pub(crate) fn resized(&self, count: usize) -> Self {
        if self.can_hold(count) {
            return Self { shared: self.shared.clone(), count };
        }
        let grown = Self::new(count);
        grown.shared.wanted.store(self.is_wanted(), Ordering::Relaxed);
        grown
    }

    /// Makes the host views so far unusable. Another blob that has this storage can take new ones.
    pub(crate) fn retire(&self) {
        let mut state = self.shared.state.lock();
        state.restrict_views(view::RETIRED);
        state.view_state = Arc::new(view::STALE.into());
    }

    // For passes.

    pub(crate) fn is_wanted(&self) -> bool {
        self.shared.wanted.load(Ordering::Relaxed)
    }

    pub(crate) fn is_zeros(&self) -> bool {
        matches!(self.shared.state.lock().head, Head::Zeros)
    }

    /// A number that changes whenever the values may have.
    pub(crate) fn version(&self) -> u64 {
        let mut state = self.shared.state.lock();
        state.distrust_if_escaped();
        state.restrict_views(view::READABLE);
        state.version
    }

    /// Alerts the watcher when the values may next change, which for an escaped view is at once.
    pub(crate) fn watch(&self, watcher: Weak<dyn Watcher>) {
        let mut state = self.shared.state.lock();
        state.watchers.add(watcher);
        state.restrict_views(view::READABLE);
        if state.has_escaped() {
            state.watchers.alert();
        }
    }

    pub(crate) fn lineage(&self) -> Lineage {
        Lineage::of_storage(self.shared.identity, self.version())
    }

    /// The buffer at a place, ready for that use.
    pub(crate) fn acquire(&self, place: Place<'_>, usage: Use) -> Result<Buffer> {
        Ok(self.locked(place, usage, self.count)?.1)
    }

    /// The values at a place, to be read once. If they have to travel there, that copy ends with the result.
    pub(crate) fn lend(&self, place: Place<'_>) -> Result<Buffer> {
        let is_there = |buffer: &Buffer| buffer.is_at(place);
        if self.shared.state.lock().buffers.iter().flatten().any(is_there) {
            return self.acquire(place, Use::Read);
        }
        let buffer = Buffer::new(place, self.count)?;
        self.snapshot()?.copy_into(&buffer)?;
        Ok(buffer)
    }

    /// Brings new values to views that will not ask for them.
    pub(crate) fn publish(&self) -> Result<()> {
        if self.shared.state.lock().has_escaped() {
            self.refresh_views(Access::Write)?;
        }
        Ok(())
    }

    /// Forgets values that are about to be replaced, and lets go of whatever they depended on.
    pub(crate) fn discard(&self) {
        self.set_head(Head::Zeros, None);
    }

    /// Records that a pass computed new values without storing them. The watcher hears when they are asked for, or change.
    pub(crate) fn mark_dropped(&self, pass: Arc<dyn Recompute>, slot: Slot, watcher: Weak<dyn Watcher>) {
        let mut state = self.shared.state.lock();
        state.changed(Head::Dropped(pass, slot));
        state.watchers.add(watcher);
        state.restrict_views(view::STALE);
    }

    /// Recomputes dropped values for this once; later plans may drop them again.
    pub(crate) fn recover(&self) -> Result<()> {
        self.recovered(false).map(drop)
    }

    pub(crate) fn from_snapshot(snapshot: Arc<Snapshot>) -> Self {
        let storage = Self::new(snapshot.count);
        storage.set_head(Head::Borrowed(snapshot), None);
        storage
    }

    /// The present values, for as long as the snapshot is held.
    pub(crate) fn snapshot(&self) -> Result<Arc<Snapshot>> {
        let mut state = self.recovered(true)?;
        let capacity = self.capacity(&state)?;
        state.distrust_if_escaped();
        state.restrict_views(view::READABLE);
        let mut copies = match &state.head {
            Head::Borrowed(snapshot) if snapshot.count == self.count => return Ok(snapshot.clone()),
            Head::Borrowed(_) => vec![state.make_current(Place::Host, self.count, capacity)?],
            &Head::Held { side, synced } => {
                let other = state.buffers[1 - side].clone().filter(|_| synced >= self.count);
                state.buffers[side].clone().into_iter().chain(other).collect()
            }
            Head::Zeros | Head::Dropped(..) | Head::Promised(..) => Vec::new(),
        };
        if state.has_escaped() {
            // No write through such a view is announced, so its memory cannot be shared.
            copies =
                copies.first().map(|copy| copy.duplicate(copy.place(), self.count)).transpose()?.into_iter().collect();
        }
        let snapshot = Arc::new(Snapshot::new(self.count, state.version, copies));
        state.snapshots.retain(|snapshot| snapshot.strong_count() > 0);
        state.snapshots.push(Arc::downgrade(&snapshot));
        Ok(snapshot)
    }

    fn replace(&self, head: Head, origin: Option<(u64, usize)>) -> Result<()> {
        self.set_head(head, origin);
        self.publish()
    }

    fn set_head(&self, head: Head, origin: Option<(u64, usize)>) {
        let mut state = self.shared.state.lock();
        state.changed(head);
        state.origin = origin;
        state.restrict_views(view::STALE);
    }

    /// The state, once its values are neither promised nor dropped. No lock is held while they are recomputed.
    fn recovered(&self, remember: bool) -> Result<MutexGuard<'_, State>> {
        loop {
            let mut state = self.shared.state.lock();
            state.keep_promise();
            let Head::Dropped(pass, slot) = state.head.clone() else { return Ok(state) };
            let version = state.version;
            state.watchers.alert();
            drop(state);
            self.shared.wanted.fetch_or(remember, Ordering::Relaxed);
            let snapshot = pass.value(slot)?;
            let mut state = self.shared.state.lock();
            if state.version == version && matches!(state.head, Head::Dropped(..)) {
                state.head = Head::Borrowed(snapshot);
            }
        }
    }

    /// The capacity, which holds this handle's elements for as long as the state stays locked.
    fn capacity(&self, _locked: &State) -> Result<usize> {
        let (capacity, count) = (self.shared.capacity.load(Ordering::Relaxed), self.count);
        ensure!(count <= capacity, OutOfMemory, "memory for {count} elements could not be had, only for {capacity}");
        Ok(capacity)
    }

    fn locked(&self, place: Place<'_>, usage: Use, count: usize) -> Result<(MutexGuard<'_, State>, Buffer)> {
        let mut state = if usage == Use::Overwrite { self.shared.state.lock() } else { self.recovered(true)? };
        if place.is_device() {
            state.distrust_if_escaped();
        }
        let capacity = self.capacity(&state)?;
        let mut provide = |capacity: usize| match usage {
            Use::Overwrite => Ok(state.buffer(place, capacity)?.0),
            Use::Read | Use::Modify => state.make_current(place, count.min(capacity), capacity),
        };
        let buffer = match provide(capacity) {
            // A batch that did not fit must not keep a smaller one from running.
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.count < capacity => {
                self.shared.capacity.store(self.count, Ordering::Relaxed);
                provide(self.count)?
            }
            other => other?,
        };
        if usage != Use::Read {
            // First, since the snapshots that watchers hold would otherwise be copied.
            state.watchers.alert();
            state.before_overwriting(&buffer)?;
            state.changed(Head::Held { side: side_of(place), synced: 0 });
        }
        if place.is_device() {
            state.restrict_views(if usage == Use::Read { view::READABLE } else { view::STALE });
        }
        Ok((state, buffer))
    }
}
