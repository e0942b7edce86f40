//! What GPU backends share. Nothing here knows a driver or needs a device.

#![forbid(unsafe_code)]

pub mod autotune;
pub mod binaries;
pub mod cache;
pub mod copy;
mod divisor;
pub mod formula;
mod gemm;
pub mod packs;

pub use divisor::Divisor;
pub use gemm::Gemm;
