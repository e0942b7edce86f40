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

#[inline(always)]
pub fn prefetch_for_write(address: *const f32) {
    // SAFETY: a prefetch never faults, and processors that lack this one ignore it.
    unsafe { std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) }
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

/// Whether the processor has AMX for int8 and bf16, and Linux lets the process use it.
#[cfg(target_os = "linux")]
pub fn enable_amx() -> bool {
    const AMX_BF16_TILE_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    const ARCH_PRCTL: isize = 158;
    const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
    const XFEATURE_XTILEDATA: usize = 18;
    static IS_ENABLED: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        if std::arch::x86_64::__cpuid_count(7, 0).edx & AMX_BF16_TILE_INT8 != AMX_BF16_TILE_INT8 {
            return false;
        }
        let status: isize;
        // SAFETY: the call touches no memory. A kernel that does not know it, or a process with a signal stack that is
        // too small for the tiles, gets an error.
        unsafe {
            std::arch::asm!(
                "syscall",
                inlateout("rax") ARCH_PRCTL => status,
                in("rdi") ARCH_REQ_XCOMP_PERM,
                in("rsi") XFEATURE_XTILEDATA,
                lateout("rcx") _,
                lateout("r11") _,
                options(nostack),
            );
        }
        status == 0
    });
    *IS_ENABLED
}

#[cfg(not(target_os = "linux"))]
pub fn enable_amx() -> bool {
    false
}
