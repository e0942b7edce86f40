//! NEON, with and without its dot product.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Dot, Microkernel, Word};
use crate::kernel::Ptr;

pub const NEON: Microkernel = Microkernel::in_registers::<Words<false>, 4>(Word::Shorts, 2);
pub const DOT_PROD: Microkernel = Microkernel::in_registers::<Words<true>, 4>(Word::SignedBytes, 8);

#[derive(Clone, Copy)]
struct Words<const HAS_DOT_PROD: bool>(int32x4_t);

impl<const HAS_DOT_PROD: bool> Dot for Words<HAS_DOT_PROD> {
    const LANES: usize = 4;

    #[inline(never)]
    unsafe fn enter(work: impl FnOnce()) {
        work();
    }

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: every Arm processor has the instruction.
        Self(unsafe { vdupq_n_s32(0) })
    }

    #[inline(always)]
    unsafe fn load(from: Ptr) -> Self {
        // SAFETY: by the caller.
        Self(unsafe { vld1q_s32(from.0.cast()) })
    }

    #[inline(always)]
    unsafe fn splat(from: Ptr) -> Self {
        // SAFETY: by the caller.
        Self(unsafe { vdupq_n_s32(from.0.cast::<i32>().read_unaligned()) })
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr) {
        // SAFETY: by the caller.
        unsafe { vst1q_s32(to.0.cast(), self.0) }
    }

    #[inline(always)]
    unsafe fn dot(mut self, image: Self, filter: Self) -> Self {
        // SAFETY: the caller knows whether the processor has the dot product, which touches only these registers.
        unsafe {
            if HAS_DOT_PROD {
                asm!(
                    ".arch_extension dotprod",
                    "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                    inout(vreg) self.0,
                    in(vreg) image.0,
                    in(vreg) filter.0,
                    options(nomem, nostack, preserves_flags),
                );
                return self;
            }
            // A product of two codes fits 16 bits.
            Self(vpadalq_s16(self.0, vmulq_s16(vreinterpretq_s16_s32(image.0), vreinterpretq_s16_s32(filter.0))))
        }
    }
}
