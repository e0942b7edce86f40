//! Storages against a plain model, over the host and two devices that are host memory in disguise.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::{Access, Buffer, DeviceMemory, HostBuffer, HostView, Place, Storage, Use, view};
use crate::random::Rng;
use crate::{Blob, BufferHandle, BufferOffset, ErrorKind, Result};

const COUNT: usize = 6;

#[derive(Default)]
struct PretendDevice {
    allocations: Mutex<HashMap<BufferHandle, HostBuffer>>,
    transfers: AtomicUsize,
}

// SAFETY: a handle is the address of a host buffer of that size, which is kept until it is freed.
unsafe impl DeviceMemory for PretendDevice {
    fn allocate(&self, bytes: usize) -> Result<BufferHandle> {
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

fn with_elements<T>(buffer: BufferHandle, user: impl FnOnce(&mut [f32]) -> T) -> T {
    // SAFETY: every buffer in these tests is host memory of at least this size, and is held by the caller.
    user(unsafe { std::slice::from_raw_parts_mut(buffer.raw() as *mut f32, COUNT) })
}

/// What Java does for each element.
fn through_view<T>(view: &HostView, access: Access, user: impl FnOnce(&mut [f32]) -> T) -> T {
    let allowed = if access == Access::Read { view::READABLE } else { view::WRITABLE };
    // SAFETY: the word lives as long as the view.
    if unsafe { *view.state_ptr() } > allowed {
        view.refresh(access).unwrap();
    }
    with_elements(BufferHandle::from_host(view.data_ptr()), user)
}

#[test]
fn any_sequence_of_uses_agrees_with_a_plain_array() {
    let devices: [Arc<dyn DeviceMemory>; 2] = [Arc::new(PretendDevice::default()), Arc::new(PretendDevice::default())];
    let places: [Place<'_>; 3] = [Place::Host, Place::Device(&devices[0]), Place::Device(&devices[1])];
    for seed in 0..300 {
        let mut rng = Rng::new(seed);
        let storages = [(); 3].map(|()| Storage::new(COUNT));
        let views = storages.each_ref().map(|storage| storage.host_view(Access::Read).unwrap());
        let escaped = seed % 3 == 0;
        if escaped {
            views[0].mark_escaped().unwrap();
        }
        let mut model = [[0.0_f32; COUNT]; 3];
        let mut snapshots = Vec::new();
        for turn in 1..120 {
            let (which, other, place) = (rng.below(3), rng.below(3), places[rng.below(3)]);
            let (storage, element, value) = (&storages[which], rng.below(COUNT), turn as f32);
            let mut write = |values: &mut [f32]| (values[element], model[which][element]) = (value, value);
            match rng.below(11) {
                0 => assert_eq!(storage.to_vec().unwrap(), model[which], "seed {seed}"),
                1 => {
                    through_view(&views[which], Access::Read, |values| assert_eq!(values, model[which], "seed {seed}"))
                }
                2 => {
                    let buffer = storage.acquire(place, Use::Read).unwrap();
                    with_elements(buffer.handle(), |values| assert_eq!(values, model[which], "seed {seed}"));
                }
                3 => through_view(&views[which], Access::Write, &mut write),
                4 if escaped && which == 0 => with_elements(BufferHandle::from_host(views[0].data_ptr()), &mut write),
                4 | 5 => {
                    let buffer = storage.acquire(place, Use::Modify).unwrap();
                    with_elements(buffer.handle(), &mut write);
                    storage.publish().unwrap();
                }
                6 => {
                    let buffer = storage.acquire(place, Use::Overwrite).unwrap();
                    with_elements(buffer.handle(), |values| values.fill(value));
                    storage.publish().unwrap();
                    model[which] = [value; COUNT];
                }
                7 => {
                    storage.copy_from(&storages[other]).unwrap();
                    model[which] = model[other];
                }
                8 => {
                    storage.fill(0.0).unwrap();
                    model[which] = [0.0; COUNT];
                }
                9 => storage.send_ahead(&devices[element % 2]).unwrap(),
                _ => snapshots.push((storage.snapshot().unwrap(), model[which])),
            }
        }
        for (snapshot, expected) in snapshots {
            assert_eq!(Storage::from_snapshot(snapshot).to_vec().unwrap(), expected, "seed {seed}");
        }
    }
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
fn a_view_survives_shrinking_and_is_retired_by_growth() {
    let blob = Blob::new(&[COUNT]).unwrap();
    let view = blob.data().host_view(Access::Write).unwrap();
    through_view(&view, Access::Write, |values| values.fill(2.0));
    blob.reshape(&[2]).unwrap();
    blob.reshape(&[2, 3]).unwrap();
    assert_eq!(blob.data().to_vec().unwrap(), [2.0; COUNT]);
    blob.reshape(&[COUNT + 1]).unwrap();
    assert_eq!(blob.data().to_vec().unwrap(), [0.0; COUNT + 1]);
    assert_eq!(view.refresh(Access::Read).unwrap_err().kind(), ErrorKind::State);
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
