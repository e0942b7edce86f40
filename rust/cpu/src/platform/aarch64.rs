//! 64-bit Arm.

use std::arch::asm;

/// The distance is a constant because the compiler folds no addition into assembly.
#[inline(always)]
pub fn prefetch_l1<const AHEAD: usize>(address: *const f32) {
    // SAFETY: a prefetch never faults.
    unsafe {
        asm!(
            "prfm pldl1keep, [{}, #{}]",
            in(reg) address,
            const AHEAD * size_of::<f32>(),
            options(nostack, readonly, preserves_flags),
        )
    }
}

#[inline(always)]
pub fn prefetch_l2(address: *const f32) {
    // SAFETY: a prefetch never faults.
    unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) }
}

/// FPCR.
pub mod float_control {
    use std::arch::asm;

    pub type Word = u64;

    /// It flushes both operands and results.
    pub const FLUSH_BITS: Word = 1 << 24;
    /// Rounding to nearest, with no traps.
    pub const DEFAULT: Word = 0;

    pub fn read() -> Word {
        let word;
        // SAFETY: it only reads a register that every program may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) word, options(nostack, preserves_flags)) };
        word
    }

    pub fn write(word: Word) {
        // A write drains the pipeline.
        if word != read() {
            // SAFETY: the word is made of these constants or came from `read`, so no reserved bit is set. No address
            // is ever computed from floating-point arithmetic without a check, so the mode can change numbers only.
            unsafe { asm!("msr fpcr, {}", in(reg) word, options(nostack)) };
        }
    }
}

#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

pub fn enable_amx() -> bool {
    false
}
