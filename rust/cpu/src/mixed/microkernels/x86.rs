//! AVX2 and AVX-512, with and without their dot products.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Dot, Microkernel, Word};
use crate::kernel::Ptr;
use crate::simd;

pub const AVX2: Microkernel = Microkernel::in_registers::<Avx2, 2>(Word::Shorts, 14);
pub const AVX_VNNI: Microkernel =
    Microkernel::in_registers::<AvxVnni, 2>(Word::Bytes, 16).fusing::<AvxVnni, simd::Avx2, 2, false>();
pub const AVX512: Microkernel = Microkernel::in_registers::<Avx512, 4>(Word::Shorts, 16);
pub const AVX512_VNNI: Microkernel =
    Microkernel::in_registers::<Avx512Vnni, 4>(Word::Bytes, 32).fusing::<Avx512Vnni, simd::Avx512, 4, false>();
pub const AVX512_BF16: Microkernel =
    Microkernel::in_registers::<Avx512Bf16, 4>(Word::Bf16, 16).fusing::<Avx512Bf16, simd::Avx512, 4, true>();

/// The products are assembly, which keeps each sum in its register. The compiler would reorder and spill them.
macro_rules! dot {
    ($name:ident($register:ty, $class:ident, $splat:ident), $features:literal, [$($line:literal),*] $(, $temporary:ident)?) => {
        #[derive(Clone, Copy)]
        struct $name($register);

        impl Dot for $name {
            const LANES: usize = size_of::<$register>() / 4;

            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn enter(work: impl FnOnce()) {
                work();
            }

            #[inline(always)]
            unsafe fn zero() -> Self {
                // SAFETY: the caller knows that the processor has the instructions.
                Self(unsafe { $splat(0) })
            }

            #[inline(always)]
            unsafe fn load(from: Ptr) -> Self {
                // SAFETY: by the caller.
                Self(unsafe { from.0.cast::<$register>().read_unaligned() })
            }

            #[inline(always)]
            unsafe fn splat(from: Ptr) -> Self {
                // SAFETY: by the caller.
                Self(unsafe { $splat(from.0.cast::<i32>().read_unaligned()) })
            }

            #[inline(always)]
            unsafe fn store(self, to: Ptr) {
                // SAFETY: by the caller.
                unsafe { to.0.cast::<$register>().write_unaligned(self.0) }
            }

            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn dot(mut self, image: Self, filter: Self) -> Self {
                // SAFETY: the caller knows that the processor has the instructions, which touch only these registers.
                unsafe {
                    asm!(
                        $($line,)*
                        sums = inout($class) self.0,
                        image = in($class) image.0,
                        filter = in($class) filter.0,
                        $($temporary = out($class) _,)?
                        options(nomem, nostack, preserves_flags),
                    );
                }
                self
            }
        }
    };
}

dot!(
    Avx2(__m256i, ymm_reg, _mm256_set1_epi32),
    "avx2",
    ["vpmaddwd {pairs}, {image}, {filter}", "vpaddd {sums}, {sums}, {pairs}"],
    pairs
);
dot!(AvxVnni(__m256i, ymm_reg, _mm256_set1_epi32), "avx2,fma", ["{{vex}} vpdpbusd {sums}, {image}, {filter}"]);
dot!(
    Avx512(__m512i, zmm_reg, _mm512_set1_epi32),
    "avx512f",
    ["vpmaddwd {pairs}, {image}, {filter}", "vpaddd {sums}, {sums}, {pairs}"],
    pairs
);
dot!(
    Avx512Vnni(__m512i, zmm_reg, _mm512_set1_epi32),
    "avx512f,avx512bw,avx512dq,avx512vl",
    ["vpdpbusd {sums}, {image}, {filter}"]
);
dot!(
    Avx512Bf16(__m512i, zmm_reg, _mm512_set1_epi32),
    "avx512f,avx512bw,avx512dq,avx512vl",
    ["vdpbf16ps {sums}, {image}, {filter}"]
);
