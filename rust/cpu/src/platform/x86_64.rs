//! x86-64.

use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};

#[inline(always)]
pub fn prefetch_l1<const AHEAD: usize>(address: *const f32) {
    // SAFETY: a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.wrapping_add(AHEAD).cast()) }
}

#[inline(always)]
pub fn prefetch_l2(address: *const f32) {
    // SAFETY: a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}

/// MXCSR.
pub mod float_control {
    use std::arch::asm;

    pub type Word = u32;

    const FLUSH_TO_ZERO: Word = 1 << 15;
    const DENORMALS_ARE_ZERO: Word = 1 << 6;
    pub const FLUSH_BITS: Word = FLUSH_TO_ZERO | DENORMALS_ARE_ZERO;
    /// Rounding to nearest, with all exceptions masked.
    pub const DEFAULT: Word = 0x3F << 7;

    pub fn read() -> Word {
        let mut word = 0;
        // SAFETY: it stores four bytes in `word`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack)) };
        word
    }

    pub fn write(word: Word) {
        // SAFETY: the word is made of these constants or came from `read`, so no reserved bit is set. No address is
        // ever computed from floating-point arithmetic without a check, so the mode can change numbers only.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
    }
}

pub use std::convert::identity as opaque;
