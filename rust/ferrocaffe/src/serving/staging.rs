//! Pinned memory in which requests wait for a GPU. Each caller fills its own, and a worker then copies nothing.

use std::sync::Arc;

use ferrocaffe_engine::Shape;
use ferrocaffe_engine::memory::{DeviceMemory, PinnedBuffer};
use ferrocaffe_engine::shape::count;
use parking_lot::Mutex;

/// A worker copies fewer in less time than it takes to start a transfer.
const LEAST_VALUES: usize = 1 << 15;
/// In all buffers, whether idle or in use. None is given up for another size, since pinning stalls the device.
const MOST_VALUES: usize = 1 << 25;

pub(super) struct Staging {
    device: Arc<dyn DeviceMemory>,
    buffers: Mutex<Buffers>,
}

#[derive(Default)]
struct Buffers {
    idle: Vec<PinnedBuffer>,
    values: usize,
}

/// Room for an input, which goes back to its server when it is dropped.
pub struct Staged {
    pub(super) shape: Shape,
    /// Taken when it is dropped.
    buffer: Option<PinnedBuffer>,
    home: Arc<Staging>,
}

impl Staging {
    pub fn new(device: Arc<dyn DeviceMemory>) -> Arc<Self> {
        Arc::new(Self { device, buffers: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, shape: &[usize]) -> Option<Staged> {
        let wanted = Some(count(shape)).filter(|count| (LEAST_VALUES..=MOST_VALUES).contains(count))?;
        // So that similar sizes share buffers.
        let capacity = wanted.next_multiple_of(1 << (wanted.ilog2() - 2));
        let mut buffers = self.buffers.lock();
        let buffer = match buffers.idle.iter().rposition(|buffer| buffer.len() == capacity) {
            Some(position) => buffers.idle.remove(position),
            None if buffers.values + capacity > MOST_VALUES => return None,
            None => {
                buffers.values += capacity;
                drop(buffers);
                PinnedBuffer::new(&*self.device, capacity)
                    .inspect_err(|_| self.buffers.lock().values -= capacity)
                    .ok()?
            }
        };
        Some(Staged { shape: shape.to_vec(), buffer: Some(buffer), home: self.clone() })
    }

    /// Frees the buffers that are not in use.
    pub fn release(&self) {
        let idle = std::mem::take(&mut self.buffers.lock().idle);
        drop(idle);
    }
}

impl Staged {
    pub(super) fn device(&self) -> &Arc<dyn DeviceMemory> {
        &self.home.device
    }

    pub(super) fn values(&self) -> &[f32] {
        self.buffer.as_ref().map_or(&[], |buffer| &buffer[..count(&self.shape)])
    }

    /// They hold anything at first.
    pub fn values_mut(&mut self) -> &mut [f32] {
        self.buffer.as_mut().map_or(&mut [], |buffer| &mut buffer[..count(&self.shape)])
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.home.buffers.lock().idle.extend(self.buffer.take());
    }
}
