//! The data or the diff of a blob: its [`Contents`], their [`Residency`] and the [`ViewState`], under one lock.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use super::contents::Contents;
use super::device::{Paging, upload_in_turn};
use super::residency::{Residency, Resolved, Side};
use super::view_state::{READABLE, STALE, ViewState};
use super::{Access, Buffer, DeviceMemory, HostView, Lineage, Place, Recompute, Snapshot, Watcher, Watchers};
use crate::images::Batch;
use crate::ir::Slot;
use crate::{Backend, BufferHandle, ErrorKind, Result, ensure, error};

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
    /// In elements. It only shrinks, under the lock, when so much memory cannot be had.
    capacity: AtomicUsize,
    /// Someone has asked for a value that a plan dropped, so later plans store it.
    wanted: AtomicBool,
    /// [`Storage::escaped_view`] has needed a replay.
    was_looked_at: AtomicBool,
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

/// Invariants, beyond those of the parts: whatever changes the values alerts the watchers, takes a new version and
/// forgets the origin. Moving or resolving them does not change the version.
struct State {
    contents: Contents,
    residency: Residency,
    views: ViewState,
    /// Unique in the process.
    version: u64,
    /// What the values are a copy of.
    origin: Option<Origin>,
    /// For weights with an escaped view: a copy of what the views covered at this version. Nothing writes it.
    witness: Option<Buffer>,
    watchers: Watchers,
}

/// The first `count` values of some storage, at one of its versions.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Origin {
    version: u64,
    count: usize,
}

pub(super) fn new_version() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl State {
    fn assert_invariants(&mut self, capacity: usize) {
        if let Contents::Promised { count, .. } = self.contents {
            let has_room = self.residency.buffer(Side::Host).is_some_and(|buffer| buffer.capacity() >= count);
            assert!(has_room, "promised values have no room on the host");
        }
        let values = self.contents.resolved().map(|values| &*values);
        assert!(self.residency.is_consistent(values, capacity), "a storage lacks a buffer, or has too small a one");
        assert!(self.views.is_consistent(values, capacity), "views may use values that are not current");
        let may_be_a_copy = matches!(values, Some(Resolved::Borrowed(_) | Resolved::Resident { .. }));
        assert!(self.origin.is_none() || may_be_a_copy, "values that are no copy have an origin");
    }

    fn change(&mut self, contents: Contents) {
        self.watchers.alert();
        self.contents = contents;
        self.version = new_version();
        self.origin = None;
        self.witness = None;
    }

    /// Changes the values to some that are in no buffer.
    fn replace(&mut self, contents: Contents) {
        self.change(contents);
        self.views.restrict(STALE);
    }

    /// The host's buffer, if it has the newest values and an escaped view may write them.
    fn escaped_buffer(&mut self) -> Option<Buffer> {
        let is_on_host = matches!(self.contents, Contents::Resolved(Resolved::Resident { newest: Side::Host, .. }));
        if self.views.has_escaped() && is_on_host { self.residency.buffer(Side::Host).cloned() } else { None }
    }

    /// An escaped view may have written at any time, unless the witness shows that it has not.
    fn distrust_if_escaped(&mut self) {
        let Some(host) = self.escaped_buffer() else {
            self.witness = None;
            return;
        };
        let count = self.views.covered();
        // SAFETY: both buffers are on the host and have so many initialised elements, and the lock keeps Rust's writers out.
        let bits = |buffer: &Buffer| unsafe { std::slice::from_raw_parts(buffer.host_ptr().cast::<u32>(), count) };
        let is_as_witnessed = |witness: &Buffer| witness.capacity() == count && bits(witness) == bits(&host);
        if !self.witness.as_ref().is_some_and(is_as_witnessed) {
            self.change(Contents::Resolved(Resolved::only_at(Side::Host)));
        }
    }

    /// The buffer at a place. Unless they are to be overwritten, it has the first `count` values.
    fn buffer_for(&mut self, place: Place<'_>, usage: Use, count: usize, capacity: usize) -> Result<Buffer> {
        match (usage, self.contents.resolved()) {
            (Use::Overwrite, values) => self.residency.allocate(values, place, capacity),
            (_, Some(values)) => self.residency.fetch(values, place, count.min(capacity), capacity),
            (_, None) => Err(error!(Internal, "values were used before they were computed")),
        }
    }
}

impl Storage {
    /// Zeros, which take no memory yet.
    pub(crate) fn new(count: usize) -> Self {
        let identity = new_version();
        let state = Mutex::new(State {
            contents: Contents::ZEROS,
            residency: Residency::default(),
            views: ViewState::new(),
            version: identity,
            origin: None,
            witness: None,
            watchers: Watchers::default(),
        });
        let shared =
            Shared { identity, capacity: count.into(), wanted: false.into(), was_looked_at: false.into(), state };
        Self { shared: Arc::new(shared), count }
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
        let (_state, buffer) = self.locked(Place::Host, Use::Read)?;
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
        self.lock().replace(Contents::Promised { writer: Box::new(writer), count: self.count });
        self.publish()
    }

    /// Takes the memory that replacing the values on the host will need, so that several can change all or none.
    pub(crate) fn reserve(&self) -> Result<()> {
        let mut state = self.lock();
        let capacity = self.capacity(&state)?;
        let buffer = state.buffer_for(Place::Host, Use::Overwrite, self.count, capacity)?;
        state.watchers.alert();
        state.residency.release_snapshots(&buffer)
    }

    fn write_as<T>(&self, usage: Use, writer: impl FnOnce(&mut [f32]) -> T) -> Result<T> {
        let (_state, buffer) = self.locked(Place::Host, usage)?;
        // SAFETY: the buffer has at least `count` initialised elements, and the lock keeps other Rust users out.
        Ok(writer(unsafe { std::slice::from_raw_parts_mut(buffer.host_ptr(), self.count) }))
    }

    /// Replaces all values.
    pub fn set(&self, values: &[f32]) -> Result<()> {
        self.require_count(values.len())?;
        self.overwrite(|own| own.copy_from_slice(values))
    }

    /// Replaces all values with those of the parts, end to end, straight in a device's memory. It does not log.
    pub fn upload(&self, device: &Arc<dyn DeviceMemory>, parts: &[&[f32]], paging: Paging) -> Result<()> {
        self.require_count(parts.iter().map(|part| part.len()).sum())?;
        // SAFETY: floats are plain bytes.
        let bytes = |part: &&[f32]| unsafe { std::slice::from_raw_parts(part.as_ptr().cast(), size_of_val(*part)) };
        let parts: Vec<&[u8]> = parts.iter().map(bytes).collect();
        // SAFETY: the buffer has at least `count` elements.
        self.overwrite_on(device, |to| unsafe {
            match paging {
                Paging::Pageable => device.upload_pageable(to, &parts),
                Paging::Pinned => upload_in_turn(&**device, to, &parts),
            }
        })
    }

    /// Replaces all values with a batch of images, by the backend's [`ImageWriter`](crate::images::ImageWriter).
    pub fn write_images(&self, backend: &dyn Backend, batch: &Batch<'_>) -> Result<()> {
        let (device, writer) = backend
            .memory()
            .zip(backend.image_writer())
            .ok_or_else(|| error!(Internal, "a device writes no images"))?;
        batch.check(self.count)?;
        // SAFETY: the batch has passed its check, for a buffer of at least `count` elements in the backend's memory.
        self.overwrite_on(&device, |to| unsafe { writer.write(batch, to) })
    }

    fn overwrite_on(&self, device: &Arc<dyn DeviceMemory>, write: impl Fn(BufferHandle) -> Result<()>) -> Result<()> {
        let (mut state, buffer) = self.locked(Place::Device(device), Use::Overwrite)?;
        let written = write(buffer.handle()).inspect_err(|_| state.replace(Contents::ZEROS));
        drop(state);
        written.and(self.publish())
    }

    pub fn fill(&self, value: f32) -> Result<()> {
        if value.to_bits() == 0 {
            self.lock().replace(Contents::ZEROS);
            return self.publish();
        }
        self.overwrite(|values| values.fill(value))
    }

    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let mut copy = super::try_zeros(self.count)?;
        self.read(|values| copy.copy_from_slice(values))?;
        Ok(copy)
    }

    pub(crate) fn sum_of(&self, term: impl Fn(f64) -> f64) -> Result<f64> {
        self.read(|values| values.iter().fold(0.0, |sum, &value| sum + term(value.into())))
    }

    /// Takes the values of another storage. They move when and where they are first needed, and not at all if this
    /// storage has them already.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        self.require_count(source.count)?;
        if self.is_same(source) {
            return Ok(());
        }
        let snapshot = source.snapshot()?;
        let origin = Some(Origin { version: snapshot.version, count: snapshot.count });
        let mut state = self.lock();
        state.distrust_if_escaped();
        if state.origin == origin {
            return Ok(());
        }
        state.replace(Contents::Resolved(Resolved::Borrowed(snapshot)));
        state.origin = origin;
        drop(state);
        self.publish()
    }

    fn require_count(&self, given: usize) -> Result<()> {
        ensure!(given == self.count, Shape, "{given} values were given for a blob of {} elements", self.count);
        Ok(())
    }

    /// The host memory itself, for a binding that must not call in for each element.
    pub fn host_view(&self, access: Access) -> Result<HostView> {
        let (state, buffer) = self.open_to_views(access)?;
        Ok(HostView::new(self.clone(), buffer, state.views.word()))
    }

    /// A view that has [escaped](HostView::mark_escaped). It may have been taken only for a look, so later plans
    /// store a dropped value only while the view lives, or from its second replay on.
    pub fn escaped_view(&self) -> Result<HostView> {
        if self.is_dropped() && self.shared.was_looked_at.swap(true, Ordering::Relaxed) {
            self.keep();
        }
        self.recover()?;
        let view = self.host_view(Access::Write)?;
        view.mark_escaped().map(|()| view)
    }

    /// Whether reading the values would replay a pass.
    pub fn is_dropped(&self) -> bool {
        matches!(self.lock().contents, Contents::Dropped { .. })
    }

    /// Says that the values will be read after each pass, so that plans store them instead of leaving them to a replay.
    pub fn keep(&self) {
        self.shared.wanted.store(true, Ordering::Relaxed);
    }

    /// The device that has a buffer for these elements, if any.
    pub fn device(&self) -> Option<Arc<dyn DeviceMemory>> {
        self.lock().residency.buffer(Side::Device)?.place().memory().cloned()
    }

    /// Brings new values from the host to a device ahead of their use, while that device goes on with other work.
    pub fn send_ahead(&self, device: &Arc<dyn DeviceMemory>) -> Result<()> {
        let mut state = self.lock();
        let capacity = self.capacity(&state)?;
        if let Contents::Resolved(Resolved::Resident { newest: Side::Host, synced: 0 }) = state.contents
            && let Some(host) = state.residency.buffer(Side::Host).cloned()
        {
            state.views.restrict(READABLE);
            let buffer = state.buffer_for(Place::Device(device), Use::Overwrite, self.count, capacity)?;
            state.residency.release_snapshots(&buffer)?;
            buffer.copy_aside(&host, self.count)?;
            state.contents = Contents::Resolved(Resolved::Resident { newest: Side::Host, synced: self.count });
        }
        Ok(())
    }

    // For host views.

    pub(super) fn refresh_views(&self, access: Access) -> Result<()> {
        self.open_to_views(access).map(drop)
    }

    fn open_to_views(&self, access: Access) -> Result<(MutexGuard<'_, State>, Buffer)> {
        let usage = if access == Access::Write { Use::Modify } else { Use::Read };
        let mut state = self.lock_for(usage)?;
        let covered = state.views.covered().max(self.count);
        let buffer = self.prepare(&mut state, Place::Host, usage, covered)?;
        state.views.grant(access, covered);
        Ok((state, buffer))
    }

    pub(super) fn add_escaped(&self, view: Weak<()>) {
        let mut state = self.lock();
        state.views.add_escaped(view);
        state.watchers.alert();
    }

    pub(super) fn note_escaped_writes(&self) {
        let mut state = self.lock();
        state.distrust_if_escaped();
        if state.views.escaped_count() == 1 {
            state.witness = None;
        }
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
        grown.shared.wanted.store(self.shared.wanted.load(Ordering::Relaxed), Ordering::Relaxed);
        grown
    }

    /// Makes the host views so far unusable. Another blob that has this storage can take new ones.
    pub(crate) fn retire(&self) {
        self.lock().views.retire();
    }

    // For passes.

    pub(crate) fn is_wanted(&self) -> bool {
        self.shared.wanted.load(Ordering::Relaxed) || self.lock().views.has_escaped()
    }

    pub(crate) fn is_zeros(&self) -> bool {
        matches!(self.lock().contents, Contents::Resolved(Resolved::Zeros))
    }

    /// A number that changes whenever the values may have.
    pub(crate) fn version(&self) -> u64 {
        let mut state = self.lock();
        state.distrust_if_escaped();
        state.views.restrict(READABLE);
        state.version
    }

    /// Alerts the watcher when the values may next change, which for an escaped view is at once.
    pub(crate) fn watch(&self, watcher: Weak<dyn Watcher>) {
        let mut state = self.lock();
        state.watchers.add(watcher);
        state.views.restrict(READABLE);
        if state.views.has_escaped() {
            state.watchers.alert();
        }
    }

    /// For weights. Comparing them with a witness costs each pass less than packing or uploading them again would.
    pub(crate) fn lineage(&self) -> Lineage {
        let mut state = self.lock();
        state.distrust_if_escaped();
        state.views.restrict(READABLE);
        if let Some(host) = state.escaped_buffer().filter(|_| state.witness.is_none()) {
            state.witness = host.duplicate(Place::Host, state.views.covered()).ok();
        }
        Lineage::of_storage(self.shared.identity, state.version)
    }

    /// The buffer at a place, ready for that use.
    pub(crate) fn acquire(&self, place: Place<'_>, usage: Use) -> Result<Buffer> {
        Ok(self.locked(place, usage)?.1)
    }

    /// The values at a place, to be read once. If they have to travel there, that copy ends with the result.
    pub(crate) fn lend(&self, place: Place<'_>) -> Result<Buffer> {
        if self.lock().residency.buffer_at(place).is_some() {
            return self.acquire(place, Use::Read);
        }
        let buffer = Buffer::new(place, self.count)?;
        self.snapshot()?.copy_into(&buffer)?;
        Ok(buffer)
    }

    /// Brings new values to the host if an escaped view, which never refreshes, may read them.
    pub(crate) fn publish(&self) -> Result<()> {
        if self.lock().views.has_escaped() {
            self.refresh_views(Access::Write)?;
        }
        Ok(())
    }

    /// Lets go of values that a pass is about to replace, or failed to, and of whatever they depend on. Until they are
    /// written they read as zeros, which is what a parameter's diff was before a pass that only overwrites it.
    pub(crate) fn discard(&self) {
        self.lock().replace(Contents::ZEROS);
    }

    /// Records that a pass computed new values without storing them. Any later use or change alerts the watcher.
    pub(crate) fn mark_dropped(&self, pass: Arc<dyn Recompute>, slot: Slot, watcher: Weak<dyn Watcher>) {
        let mut state = self.lock();
        state.replace(Contents::Dropped { pass, slot });
        state.watchers.add(watcher);
    }

    /// Computes lazy values now. Later plans may drop them again.
    pub(crate) fn recover(&self) -> Result<()> {
        self.resolve(Use::Read, false).map(drop)
    }

    pub(crate) fn from_snapshot(snapshot: Arc<Snapshot>) -> Self {
        let storage = Self::new(snapshot.count);
        storage.lock().replace(Contents::Resolved(Resolved::Borrowed(snapshot)));
        storage
    }

    /// The present values, for as long as the snapshot is held.
    pub(crate) fn snapshot(&self) -> Result<Arc<Snapshot>> {
        let mut state = self.lock_for(Use::Read)?;
        let capacity = self.capacity(&state)?;
        state.distrust_if_escaped();
        state.views.restrict(READABLE);
        let mut copies = match state.contents.resolved() {
            Some(Resolved::Zeros) => Vec::new(),
            Some(&mut Resolved::Resident { newest, synced }) => state.residency.copies(newest, synced, self.count),
            Some(Resolved::Borrowed(snapshot)) if snapshot.count == self.count => return Ok(snapshot.clone()),
            _ => vec![state.buffer_for(Place::Host, Use::Read, self.count, capacity)?],
        };
        if state.views.has_escaped()
            && let Some(newest) = copies.first()
        {
            // No write through such a view is announced, so its memory cannot be shared.
            let witness = state.witness.clone().filter(|witness| witness.capacity() >= self.count);
            copies = vec![witness.map_or_else(|| newest.duplicate(newest.place(), self.count), Ok)?];
        }
        let snapshot = Arc::new(Snapshot::new(self.count, state.version, copies));
        state.residency.add_snapshot(&snapshot);
        Ok(snapshot)
    }

    /// Debug builds check here what the previous holder of the lock has left, also after an error.
    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.shared.state.lock();
        if cfg!(debug_assertions) {
            state.assert_invariants(self.shared.capacity.load(Ordering::Relaxed));
        }
        state
    }

    /// The state, with its values resolved if that use needs them.
    fn lock_for(&self, usage: Use) -> Result<MutexGuard<'_, State>> {
        if usage == Use::Overwrite { Ok(self.lock()) } else { self.resolve(usage, true) }
    }

    /// The state, once its values are neither promised nor dropped. No lock is held while they are recomputed.
    fn resolve(&self, usage: Use, is_wanted: bool) -> Result<MutexGuard<'_, State>> {
        loop {
            let mut state = self.lock();
            let State { contents, residency, .. } = &mut *state;
            contents.keep_promise(residency.buffer(Side::Host));
            let Contents::Dropped { pass, slot } = contents else { return Ok(state) };
            let (pass, slot) = (pass.clone(), *slot);
            let version = state.version;
            state.watchers.alert();
            drop(state);
            self.shared.wanted.fetch_or(is_wanted, Ordering::Relaxed);
            let values = match pass.value(slot)? {
                Some(snapshot) => Resolved::Borrowed(snapshot),
                // A binding cannot say that it will write every element, so a writer must be able to start afresh.
                None if usage == Use::Modify => Resolved::Zeros,
                None => return Err(error!(State, "the blob was not stored, and the net was told to forget its pass")),
            };
            let mut state = self.lock();
            if state.version == version && matches!(state.contents, Contents::Dropped { .. }) {
                state.contents = Contents::Resolved(values);
            }
        }
    }

    /// The capacity, which holds this handle's elements for as long as the state stays locked.
    fn capacity(&self, _locked: &State) -> Result<usize> {
        let capacity = self.shared.capacity.load(Ordering::Relaxed);
        let count = self.count;
        ensure!(count <= capacity, OutOfMemory, "memory for {count} elements could not be had, only for {capacity}");
        Ok(capacity)
    }

    fn locked(&self, place: Place<'_>, usage: Use) -> Result<(MutexGuard<'_, State>, Buffer)> {
        let mut state = self.lock_for(usage)?;
        let buffer = self.prepare(&mut state, place, usage, self.count)?;
        Ok((state, buffer))
    }

    /// Makes the first `count` elements at a place ready for a use, and records that use.
    fn prepare(&self, state: &mut State, place: Place<'_>, usage: Use, count: usize) -> Result<Buffer> {
        let side = Side::of(place);
        if side == Side::Device {
            state.distrust_if_escaped();
        }
        let capacity = self.capacity(state)?;
        let buffer = match state.buffer_for(place, usage, count, capacity) {
            // A batch that did not fit must not keep a smaller one from running.
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.count < capacity => {
                self.shared.capacity.store(self.count, Ordering::Relaxed);
                state.buffer_for(place, usage, count, self.count)?
            }
            other => other?,
        };
        if usage != Use::Read {
            // First, since the snapshots that watchers hold would otherwise be copied.
            state.watchers.alert();
            state.residency.release_snapshots(&buffer)?;
            state.change(Contents::Resolved(Resolved::only_at(side)));
        }
        if side == Side::Device {
            state.views.restrict(if usage == Use::Read { READABLE } else { STALE });
        }
        Ok(buffer)
    }
}
