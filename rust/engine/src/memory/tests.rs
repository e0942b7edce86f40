//! Storages against a plain model, over the host and two devices that are host memory in disguise.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::view_state::{READABLE, RETIRED, WRITABLE};
use super::{Access, Buffer, DeviceMemory, HostBuffer, HostView, Memo, Place, Recompute, Snapshot, Storage, Use};
use crate::ir::Slot;
use crate::random::Rng;
use crate::{Blob, BufferHandle, BufferOffset, ErrorKind, Result, ensure};

const COUNT: usize = 6;

#[derive(Default)]
struct PretendDevice {
    allocations: Mutex<HashMap<BufferHandle, HostBuffer>>,
    transfers: AtomicUsize,
    max_bytes: Option<usize>,
}

// SAFETY: a handle is the address of a host buffer of that size, which is kept until it is freed.
unsafe impl DeviceMemory for PretendDevice {
    fn allocate(&self, bytes: usize) -> Result<BufferHandle> {
        ensure!(self.max_bytes.is_none_or(|limit| bytes <= limit), OutOfMemory, "the device is full");
        let buffer = HostBuffer::new(bytes / 4)?;
        // SAFETY: the buffer has that many bytes. Like a real device's, they are not zeros.
        unsafe { buffer.as_ptr().cast::<u8>().write_bytes(0xff, bytes) };
        let handle = BufferHandle::from_host(buffer.as_ptr());
        self.allocations.lock().insert(handle, buffer);
        Ok(handle)
    }

    unsafe fn free(&self, buffer: BufferHandle) {
        assert!(self.allocations.lock().remove(&buffer).is_some());
    }

    unsafe fn clear(&self, buffer: BufferHandle, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { (buffer.raw() as *mut u8).write_bytes(0, bytes) };
        Ok(())
    }

    unsafe fn upload(&self, to: BufferOffset, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy(to, BufferHandle::from_host(from.cast_mut()).at(0), bytes) }
    }

    unsafe fn download(&self, to: *mut u8, from: BufferOffset, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy(BufferHandle::from_host(to).at(0), from, bytes) }
    }

    unsafe fn copy(&self, to: BufferOffset, from: BufferOffset, bytes: usize) -> Result<()> {
        self.transfers.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller vouches for both ranges.
        unsafe { std::ptr::copy_nonoverlapping(from.address() as *const u8, to.address() as *mut u8, bytes) };
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn pin(&self, _: *mut u8, _: usize) -> Option<Box<dyn Any + Send + Sync>> {
        None
    }
}

fn with_elements<T>(buffer: BufferHandle, count: usize, user: impl FnOnce(&mut [f32]) -> T) -> T {
    // SAFETY: every buffer in these tests is host memory, and the caller holds one of at least this size.
    user(unsafe { std::slice::from_raw_parts_mut(buffer.raw() as *mut f32, count) })
}

fn state_word(view: &HostView) -> u32 {
    // SAFETY: the word lives as long as the view.
    unsafe { *view.state_ptr() }
}

/// What Java does for each element.
fn through_view<T>(view: &HostView, access: Access, user: impl FnOnce(&mut [f32]) -> T) -> T {
    if state_word(view) > if access == Access::Read { READABLE } else { WRITABLE } {
        view.refresh(access).unwrap();
    }
    with_elements(BufferHandle::from_host(view.data_ptr()), view.len(), user)
}

/// A pass whose dropped values are those of a snapshot, or forgotten.
struct Pass(Option<Arc<Snapshot>>);

impl Recompute for Pass {
    fn value(&self, _: Slot) -> Result<Option<Arc<Snapshot>>> {
        Ok(self.0.clone())
    }
}

/// Returns a memo that is valid until the storage is touched.
fn mark_dropped(storage: &Storage, values: Option<Arc<Snapshot>>) -> Arc<Memo<()>> {
    let memo = Memo::new();
    storage.mark_dropped(Arc::new(Pass(values)), Slot::Loss, Arc::<Memo<()>>::downgrade(&memo));
    memo.set(Arc::new(()));
    memo
}

/// A blob, a view of its data, and what they should hold.
struct Subject {
    blob: Blob,
    view: HostView,
    escapes: bool,
    /// One for each element of the capacity. A write leaves those beyond its count unspecified.
    model: Vec<Option<f32>>,
}

impl Subject {
    fn new(escapes: bool) -> Self {
        let blob = Blob::new(&[COUNT]).unwrap();
        Self { view: Self::view_of(&blob, escapes), blob, escapes, model: vec![Some(0.0); COUNT] }
    }

    fn view_of(blob: &Blob, escapes: bool) -> HostView {
        let view = blob.data().host_view(Access::Read).unwrap();
        if escapes {
            view.mark_escaped().unwrap();
        }
        view
    }

    fn expected(&self) -> Vec<Option<f32>> {
        self.model[..self.blob.count()].to_vec()
    }

    fn expect(&mut self, values: Vec<Option<f32>>) {
        self.model.fill(None);
        self.model[..values.len()].copy_from_slice(&values);
    }

    fn resize(&mut self, count: usize) {
        self.blob.reshape(&[count]).unwrap();
        assert_eq!(state_word(&self.view) == RETIRED, count > self.model.len());
        if count > self.model.len() {
            assert_eq!(self.view.refresh(Access::Read).unwrap_err().kind(), ErrorKind::State);
            self.model = vec![Some(0.0); count];
            self.view = Self::view_of(&self.blob, self.escapes);
        }
    }
}

#[test]
fn any_sequence_of_uses_agrees_with_a_plain_array() {
    let devices: [Arc<dyn DeviceMemory>; 2] = [Arc::new(PretendDevice::default()), Arc::new(PretendDevice::default())];
    let places: [Place<'_>; 3] = [Place::Host, Place::Device(&devices[0]), Place::Device(&devices[1])];
    for seed in 0..1000 {
        let check = |values: &[f32], expected: &[Option<f32>]| {
            let agree = values.iter().zip(expected).all(|(&value, expected)| expected.is_none_or(|own| own == value));
            assert!(agree, "seed {seed}: {values:?} is not {expected:?}");
        };
        let mut rng = Rng::new(seed);
        let mut subjects = [seed % 3 == 0, false, false].map(Subject::new);
        let mut snapshots = Vec::new();
        for turn in 1..150 {
            let other = &subjects[rng.below(3)];
            let (source, source_values) = (other.blob.data(), other.expected());
            let subject = &mut subjects[rng.below(3)];
            let (storage, mut expected) = (subject.blob.data(), subject.expected());
            let place = places[rng.below(3)];
            let count = storage.len();
            let element = rng.below(count);
            let value = turn as f32;
            let mut write = |values: &mut [f32]| {
                check(values, &expected);
                values[element] = value;
                expected[element] = Some(value);
                expected.clone()
            };
            match rng.below(18) {
                0 => check(&storage.to_vec().unwrap(), &expected),
                1 => through_view(&subject.view, Access::Read, |values| check(values, &subject.model)),
                2 => {
                    let buffer = if turn % 2 == 0 { storage.acquire(place, Use::Read) } else { storage.lend(place) };
                    with_elements(buffer.as_ref().unwrap().handle(), count, |values| check(values, &expected));
                }
                3 => subject.expect(through_view(&subject.view, Access::Write, write)),
                4 if subject.escapes => {
                    subject.expect(with_elements(BufferHandle::from_host(subject.view.data_ptr()), count, write))
                }
                4 | 5 => {
                    let buffer = storage.acquire(place, Use::Modify).unwrap();
                    subject.expect(with_elements(buffer.handle(), count, &mut write));
                    storage.publish().unwrap();
                }
                6 => {
                    let buffer = storage.acquire(place, Use::Overwrite).unwrap();
                    with_elements(buffer.handle(), count, |values| values.fill(value));
                    storage.publish().unwrap();
                    subject.expect(vec![Some(value); count]);
                }
                7 | 8 => {
                    subject.resize(source.len());
                    subject.blob.data().copy_from(&source).unwrap();
                    subject.expect(source_values);
                }
                9 => {
                    storage.fill(0.0).unwrap();
                    subject.model.fill(Some(0.0));
                }
                10 => storage.send_ahead(&devices[element % 2]).unwrap(),
                11 => snapshots.push((storage.snapshot().unwrap(), expected)),
                12 => {
                    storage.promise(move |values| values.fill(value)).unwrap();
                    subject.expect(vec![Some(value); count]);
                }
                // No plan drops a blob that has an escaped view.
                13 if !subject.escapes => {
                    let snapshot = source.snapshot().unwrap();
                    subject.resize(source.len());
                    mark_dropped(&subject.blob.data(), Some(snapshot));
                    subject.expect(source_values);
                }
                14 => storage.recover().unwrap(),
                15 => storage.reserve().unwrap(),
                16 => _ = storage.lineage(),
                _ => subject.resize(1 + rng.below(subject.model.len() + 1)),
            }
        }
        subjects.iter().for_each(|subject| check(&subject.blob.data().to_vec().unwrap(), &subject.expected()));
        for (snapshot, expected) in snapshots {
            check(&Storage::from_snapshot(snapshot).to_vec().unwrap(), &expected);
        }
    }
}

#[test]
fn forgotten_values_can_be_written_but_not_read() {
    let storage = Storage::new(COUNT);
    let untouched = mark_dropped(&storage, None);
    assert!(untouched.get().is_some() && !storage.is_zeros());
    assert_eq!(storage.to_vec().unwrap_err().kind(), ErrorKind::State);
    assert_eq!(Storage::new(COUNT).copy_from(&storage).unwrap_err().kind(), ErrorKind::State);
    assert!(untouched.get().is_none() && storage.is_wanted());
    storage.write(|values| values.fill(1.0)).unwrap();
    assert_eq!(storage.to_vec().unwrap(), [1.0; COUNT]);
}

#[test]
fn the_capacity_shrinks_to_a_count_that_fits_a_device() {
    let device: Arc<dyn DeviceMemory> = Arc::new(PretendDevice { max_bytes: Some(8), ..PretendDevice::default() });
    let large = Storage::new(COUNT);
    large.fill(2.0).unwrap();
    assert_eq!(large.acquire(Place::Device(&device), Use::Read).err().unwrap().kind(), ErrorKind::OutOfMemory);
    let buffer = large.resized(2).acquire(Place::Device(&device), Use::Read).unwrap();
    with_elements(buffer.handle(), 2, |values| assert_eq!(values, [2.0; 2]));
    assert_eq!(large.to_vec().unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert!(!large.resized(COUNT).is_same(&large));
}

#[test]
fn feeding_a_device_costs_one_transfer_for_a_new_batch_and_none_for_the_same() {
    let pretend = Arc::new(PretendDevice::default());
    let device: Arc<dyn DeviceMemory> = pretend.clone();
    let (batch, input) = (Storage::new(COUNT), Storage::new(COUNT));
    let mut latest_pass = None;
    let mut pass = || {
        input.copy_from(&batch).unwrap();
        latest_pass = None;
        input.acquire(Place::Device(&device), Use::Read).unwrap();
        latest_pass = Some(input.snapshot().unwrap());
        pretend.transfers.swap(0, Ordering::Relaxed)
    };
    for round in 1..4 {
        batch.fill(round as f32).unwrap();
        assert_eq!([pass(), pass()], [1, 0]);
    }
    drop((latest_pass, input));
    assert!(pretend.allocations.lock().is_empty());
}

#[test]
fn weights_with_an_escaped_view_travel_again_only_after_a_write() {
    let pretend = Arc::new(PretendDevice::default());
    let device: Arc<dyn DeviceMemory> = pretend.clone();
    let weights = Storage::new(COUNT);
    let view = weights.escaped_view().unwrap();
    let write = |value| with_elements(BufferHandle::from_host(view.data_ptr()), COUNT, |values| values[1] = value);
    let pass = |expected: f32| {
        weights.lineage();
        let buffer = weights.acquire(Place::Device(&device), Use::Read).unwrap();
        with_elements(buffer.handle(), COUNT, |values| assert_eq!(values[1].to_bits(), expected.to_bits()));
        let snapshot = Storage::from_snapshot(weights.snapshot().unwrap());
        assert_eq!(snapshot.to_vec().unwrap()[1].to_bits(), expected.to_bits());
        pretend.transfers.swap(0, Ordering::Relaxed)
    };
    for value in [0.0, -0.0, f32::NAN, 2.0] {
        write(value);
        assert_eq!([pass(value), pass(value), pass(value)], [1, 0, 0]);
    }
    write(3.0);
    view.note_writes();
    drop(view);
    assert_eq!([pass(3.0), pass(3.0)], [1, 0]);
    assert!(!weights.is_wanted());
}

#[test]
fn a_promise_is_kept_when_read_and_never_if_replaced() {
    let [read, replaced] = [(); 2].map(|()| Storage::new(COUNT));
    read.promise(|values| values.fill(3.0)).unwrap();
    replaced.promise(|_| panic!("nobody needs these values")).unwrap();
    replaced.copy_from(&read).unwrap();
    assert_eq!([read.to_vec().unwrap(), replaced.to_vec().unwrap()], [[3.0; COUNT]; 2]);
}

#[test]
fn an_impossible_allocation_is_an_error() {
    for count in [usize::MAX, 1 << 58] {
        assert_eq!(Buffer::new(Place::Host, count).err().map(|error| error.kind()), Some(ErrorKind::OutOfMemory));
    }
}
