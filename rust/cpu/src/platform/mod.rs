//! What depends on the processor's architecture, but for vectors.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(not(any(target_arch = "aarch64", target_arch = "x86_64")), path = "other.rs")]
mod processor;

/// The same number, of which the compiler knows nothing. Otherwise it computes all addresses of a long loop
/// beforehand, and keeps them on the stack.
pub use processor::opaque;
#[cfg(target_arch = "x86_64")]
pub use processor::prefetch_for_write;
pub use processor::{enable_amx, float_control, prefetch_l1, prefetch_l2};
