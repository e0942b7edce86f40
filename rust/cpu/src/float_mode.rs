//! The floating-point mode in which kernels run.
//!
//! Rust assumes the default mode, and calls it undefined behaviour to run its code with a changed MXCSR or FPCR. We
//! flush denormals all the same, as numerical libraries do. In practice the compiler may fold a constant, or move an
//! operation across the switch, and so keep a denormal; no address depends on that.

use crate::platform::float_control as control;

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

/// While it lives, this thread rounds to nearest and traps nothing. The caller's mode comes back after.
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

#[cfg(all(test, any(target_arch = "aarch64", target_arch = "x86_64")))]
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
