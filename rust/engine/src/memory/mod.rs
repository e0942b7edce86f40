//! Host and device memory, and the storage that keeps a blob's two copies in step.

mod buffer;
mod contents;
mod derived;
mod device;
mod memo;
mod residency;
mod snapshot;
mod storage;
#[cfg(test)]
mod tests;
mod view;
mod view_state;

pub use buffer::{
    Buffer, HostBuffer, PinnedBuffer, Place, allocated_host_bytes, live_device_bytes, live_host_bytes, try_zeros,
};
pub(crate) use contents::Recompute;
pub use derived::{Derived, Fingerprint, Lineage};
pub use device::{Address, BufferHandle, BufferOffset, DeviceMemory, Paging};
pub use ferrocaffe_proto::headroom;
pub(crate) use memo::{Memo, Watcher, Watchers};
pub(crate) use snapshot::Snapshot;
pub use storage::Storage;
pub(crate) use storage::Use;
pub use view::{DeviceView, HostView, ViewAddresses};
pub use view_state::Access;
