//! The floating-point mode in which kernels run.
//!
//! Rust assumes the default mode, and calls it undefined behaviour to run its code with a changed MXCSR. We flush
//! denormals all the same, as numerical libraries do. In practice the compiler may fold a constant, or move an
//! operation across the switch, and so keep a denormal; no address depends on that.

/// What arithmetic does with numbers below `f32::MIN_POSITIVE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denormals {
    Keep,
    /// They count as zero. It is for convolutions and matrix products, where each operand is used many times, and some
    /// processors take a hundred times as long over a denormal one.
    Flush,
}

impl Denormals {
    /// Those of this thread.
    pub fn current() -> Self {
        if control::read() & control::FLUSH_BITS == 0 { Self::Keep } else { Self::Flush }
    }
}

/// While it lives, this thread rounds to nearest and traps nothing. The caller's mode and flags come back after.
pub struct FloatMode {
    saved: control::Word,
}

impl FloatMode {
    pub fn new(denormals: Denormals) -> Self {
        let saved = control::read();
        control::write(control::DEFAULT | if denormals == Denormals::Flush { control::FLUSH_BITS } else { 0 });
        Self { saved }
    }
}

impl Drop for FloatMode {
    fn drop(&mut self) {
        control::write(self.saved);
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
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

/// Other processors are left as they are: those of today handle denormal numbers at full speed.
#[cfg(not(target_arch = "x86_64"))]
mod control {
    pub type Word = u32;

    pub const FLUSH_BITS: Word = 0;
    pub const DEFAULT: Word = 0;

    pub fn read() -> Word {
        DEFAULT
    }

    pub fn write(_: Word) {}
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn denormals_vanish_only_while_the_guard_lives() {
        let half_of_the_least = || black_box(black_box(f32::MIN_POSITIVE) * black_box(0.5)).to_bits();
        let before = control::read();
        let guard = FloatMode::new(Denormals::Flush);
        assert_eq!(Denormals::current(), Denormals::Flush);
        assert_eq!(half_of_the_least(), 0);
        drop(guard);
        assert_eq!(control::read(), before);
        assert_ne!(half_of_the_least(), 0);
    }
}
