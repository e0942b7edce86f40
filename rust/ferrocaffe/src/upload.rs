//! Large inputs go from the caller's memory straight to a GPU, with no copy of them on the host.

use std::sync::Arc;

use ferrocaffe_engine::memory::{DeviceMemory, Paging};
use ferrocaffe_engine::{Backend, Blob, Result};

/// Fewer values are copied by one thread in less time than others take to wake.
const LEAST_VALUES: usize = 1 << 18;

/// The way to a blob's memory on a device.
pub struct Upload {
    pub(crate) blob: Blob,
    pub(crate) device: Arc<dyn DeviceMemory>,
}

impl Upload {
    /// `None` where the values are better written to the blob on the host.
    pub(crate) fn to(blob: &Blob, backend: impl FnOnce() -> Result<Arc<dyn Backend>>) -> Result<Option<Self>> {
        if blob.count() < LEAST_VALUES {
            return Ok(None);
        }
        Ok(backend()?.memory().map(|device| Self { blob: blob.clone(), device }))
    }

    /// How many values it takes.
    pub fn count(&self) -> usize {
        self.blob.count()
    }

    /// Gives the blob the parts' values, end to end. It neither logs nor runs a layer, so a front end may hold its
    /// runtime still meanwhile.
    pub fn write(&self, parts: &[&[f32]]) -> Result<()> {
        self.blob.data().upload(&self.device, parts, Paging::Pageable)
    }
}
