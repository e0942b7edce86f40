//! NEON.

use std::arch::aarch64::*;

use super::{Convert, load_through, store_first};
use crate::simd::intrinsics::intrinsics;
use crate::simd::{Neon, Vector};

impl Convert for Neon {
    intrinsics! {
        unsafe fn load_codes(from: *const u8, count: usize) -> Self { load_through(from, count, 4, |from| Self::load_bytes(from)) }

        unsafe fn load_bf16(from: *const u16, count: usize) -> Self {
            Self(vreinterpretq_f32_u32(vshll_n_u16::<16>(load_through(from, count, 4, |from| vld1_u16(from)))))
        }

        fn integers_to_floats(self) -> Self { Self(vcvtq_f32_s32(vreinterpretq_s32_f32(self.0))) }
        fn shift_down(self) -> Self { Self(vreinterpretq_f32_u32(vshrq_n_u32::<16>(vreinterpretq_u32_f32(self.0)))) }
    }

    #[inline(always)]
    unsafe fn store_codes<const N: usize>(strip: [Self; N], to: *mut u8, count: usize) {
        // SAFETY: every Arm processor has the instructions. The caller vouches for memory.
        unsafe {
            let half = |index: usize| vqmovn_u32(vcvtnq_u32_f32(strip[index.min(N - 1)].0));
            let bytes = |first: usize| vqmovn_u16(vcombine_u16(half(first), half(first + 1)));
            if N <= 2 {
                store_first(bytes(0), to, count)
            } else {
                store_first(vcombine_u8(bytes(0), bytes(2)), to, count)
            }
        }
    }

    #[inline(always)]
    unsafe fn store_bf16<const N: usize>(strip: [Self; N], to: *mut u16, count: usize, _: bool) {
        // SAFETY: as above.
        unsafe {
            let round = |Self(value): Self| {
                let bits = vreinterpretq_u32_f32(value);
                let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
                let rounded = vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
                vbsl_u16(vmovn_u32(vceqq_f32(value, value)), rounded, vdup_n_u16(0x7fff))
            };
            store_first(strip.map(round), to, count);
        }
    }
}
