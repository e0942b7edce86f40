//! Any other architecture: nothing is prefetched, and the floating-point mode is left as it is.

pub fn prefetch_l1<const AHEAD: usize>(_: *const f32) {}

pub fn prefetch_l2(_: *const f32) {}

pub mod float_control {
    pub type Word = u32;

    pub const FLUSH_BITS: Word = 0;
    pub const DEFAULT: Word = 0;

    pub fn read() -> Word {
        DEFAULT
    }

    pub fn write(_: Word) {}
}

pub use std::convert::identity as opaque;

pub fn enable_amx() -> bool {
    false
}
