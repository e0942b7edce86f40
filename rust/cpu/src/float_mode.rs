//! The floating-point mode in which kernels run.

/// While it lives, this thread rounds to nearest and takes denormal numbers as zero. Gradients and momentum decay
/// into that range, where some processors are a hundred times slower. The caller's mode and flags come back after.
pub struct FlushDenormals {
    saved: control::Word,
}

impl FlushDenormals {
    pub fn new() -> Self {
        let saved = control::read();
        control::write(control::FLUSHING);
        Self { saved }
    }
}

impl Drop for FlushDenormals {
    fn drop(&mut self) {
        control::write(self.saved);
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub type Word = u32;

    const FLUSH_TO_ZERO: Word = 1 << 15;
    const EXCEPTIONS_MASKED: Word = 0x3F << 7;
    const DENORMALS_ARE_ZERO: Word = 1 << 6;
    pub const FLUSHING: Word = FLUSH_TO_ZERO | EXCEPTIONS_MASKED | DENORMALS_ARE_ZERO;

    pub fn read() -> Word {
        let mut word = 0;
        // SAFETY: it stores four bytes in `word`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack)) };
        word
    }

    pub fn write(word: Word) {
        // SAFETY: the word is `FLUSHING` or came from `read`, so no reserved bit is set. No address is ever computed
        // from floating-point arithmetic without a check, so the mode can change numbers only.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
    }
}

/// Other processors are left as they are: those of today handle denormal numbers at full speed.
#[cfg(not(target_arch = "x86_64"))]
mod control {
    pub type Word = u32;

    pub const FLUSHING: Word = 0;

    pub fn read() -> Word {
        FLUSHING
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
        let guard = FlushDenormals::new();
        assert_eq!(half_of_the_least(), 0);
        drop(guard);
        assert_eq!(control::read(), before);
        assert_ne!(half_of_the_least(), 0);
    }
}
