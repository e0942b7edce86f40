//! Host and device memory, and the storage that keeps a blob's two copies in step.

mod buffer;
mod derived;
mod device;
mod memo;
mod snapshot;
mod storage;
#[cfg(test)]
mod tests;
mod view;

pub use buffer::{Buffer, HostBuffer, Place, allocated_host_bytes, live_device_bytes, live_host_bytes, try_zeros};
pub use derived::{Derived, Fingerprint, Lineage};
pub use device::{Address, BufferHandle, BufferOffset, DeviceMemory};
pub use ferrocaffe_proto::headroom;
pub(crate) use memo::{Memo, Watcher, Watchers};
pub(crate) use snapshot::{Recompute, Snapshot};
pub use storage::Storage;
pub(crate) use storage::Use;
pub use view::{Access, DeviceView, HostView, ViewAddresses};
