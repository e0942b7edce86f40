//! AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

use super::intrinsics::{intrinsics, operators};
use super::{MAX_LANES, Vector};
use crate::kernel::Ptr;

#[derive(Clone, Copy)]
pub struct Avx2(pub(super) __m256);

#[derive(Clone, Copy)]
pub struct Avx512(pub(super) __m512);

operators!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
operators!(Avx2: BitAnd bitand _mm256_and_ps, BitOr bitor _mm256_or_ps);
operators!(Avx512: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);
operators!(Avx512: BitAnd bitand _mm512_and_ps, BitOr bitor _mm512_or_ps);

const TOWARDS_ZERO: i32 = _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC;

/// Any 8 consecutive entries are a load mask.
static MASKS: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];

impl Vector for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    type Narrow = Self;

    #[inline(always)]
    fn enter<R>(work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the processor has the instructions wherever the type is used.
        unsafe { with_avx2(work) }
    }

    #[inline(always)]
    fn settled(self) -> Self {
        #[inline]
        #[target_feature(enable = "avx")]
        fn in_register(mut value: __m256) -> __m256 {
            // SAFETY: there is no instruction.
            unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) value, options(nostack, preserves_flags)) };
            value
        }
        // SAFETY: the processor has the instructions wherever the type is used.
        Self(unsafe { in_register(self.0) })
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        unsafe fn load(from: Ptr) -> Self { Self(_mm256_loadu_ps(from.0)) }
        unsafe fn store(self, to: Ptr) { _mm256_storeu_ps(to.0, self.0) }

        unsafe fn load_few(from: Ptr, count: usize) -> Self {
            Self(_mm256_maskload_ps(from.0, _mm256_loadu_si256(MASKS.as_ptr().add(8 - count).cast())))
        }

        // A masked store takes dozens of cycles on AMD's processors.
        unsafe fn store_few(self, to: Ptr, count: usize) {
            let (mut rest, mut to) = (_mm256_castps256_ps128(self.0), to);
            if count & 4 != 0 {
                _mm_storeu_ps(to.0, rest);
                (rest, to) = (_mm256_extractf128_ps::<1>(self.0), to + 4);
            }
            if count & 2 != 0 {
                _mm_storeu_si64(to.0.cast(), _mm_castps_si128(rest));
                (rest, to) = (_mm_movehl_ps(rest, rest), to + 2);
            }
            if count & 1 != 0 {
                _mm_store_ss(to.0, rest);
            }
        }

        unsafe fn load_bytes(from: *const u8) -> Self {
            Self(_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))))
        }

        unsafe fn store_bytes(self, to: *mut u8) {
            let whole = _mm256_cvttps_epi32(self.0);
            let halves = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256::<1>(whole));
            _mm_storeu_si64(to, _mm_packus_epi16(halves, halves))
        }

        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn splat_in_groups(self, _: usize, index: usize) -> Self { Self(_mm256_permutevar_ps(self.0, _mm256_set1_epi32(index as i32))) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn trunc(self) -> Self { Self(_mm256_round_ps::<TOWARDS_ZERO>(self.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(other.0, self.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(other.0, self.0)) }
        fn nonzero_lanes(self) -> u32 { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NEQ_UQ>(self.0, _mm256_setzero_ps())) as u32 }

        fn if_greater(self, other: Self, yes: Self, no: Self) -> Self {
            Self(_mm256_blendv_ps(no.0, yes.0, _mm256_cmp_ps::<_CMP_GT_OQ>(self.0, other.0)))
        }

        fn if_at_least(self, other: Self, yes: Self, no: Self) -> Self {
            Self(_mm256_blendv_ps(no.0, yes.0, _mm256_cmp_ps::<_CMP_GE_OQ>(self.0, other.0)))
        }

        fn if_equal(self, other: Self, yes: Self, no: Self) -> Self {
            Self(_mm256_blendv_ps(no.0, yes.0, _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0)))
        }

        fn mantissa_to_exponent(self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))))
        }

        fn exponent_to_mantissa(self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_srli_epi32::<23>(_mm256_castps_si256(self.0))))
        }

        fn transpose(rows: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
            let (mut pairs, mut quads, mut columns) = ([rows[0].0; 8], [rows[0].0; 8], rows);
            for i in [0, 2, 4, 6] {
                pairs[i] = _mm256_unpacklo_ps(rows[i].0, rows[i + 1].0);
                pairs[i + 1] = _mm256_unpackhi_ps(rows[i].0, rows[i + 1].0);
            }
            for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                quads[to] = _mm256_shuffle_ps::<0x44>(pairs[from], pairs[from + 2]);
                quads[to + 1] = _mm256_shuffle_ps::<0xEE>(pairs[from], pairs[from + 2]);
            }
            for i in 0..4 {
                columns[i] = Self(_mm256_permute2f128_ps::<0x20>(quads[i], quads[i + 4]));
                columns[i + 4] = Self(_mm256_permute2f128_ps::<0x31>(quads[i], quads[i + 4]));
            }
            columns
        }
    }
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1_u32 << count) - 1) as __mmask16
}

impl Vector for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    type Narrow = Avx2;

    #[inline(always)]
    fn enter<R>(work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the processor has the instructions wherever the type is used.
        unsafe { with_avx512(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        unsafe fn load(from: Ptr) -> Self { Self(_mm512_loadu_ps(from.0)) }
        unsafe fn store(self, to: Ptr) { _mm512_storeu_ps(to.0, self.0) }
        unsafe fn load_few(from: Ptr, count: usize) -> Self { Self(_mm512_maskz_loadu_ps(first_lanes(count), from.0)) }
        unsafe fn store_few(self, to: Ptr, count: usize) { _mm512_mask_storeu_ps(to.0, first_lanes(count), self.0) }

        unsafe fn load_bytes(from: *const u8) -> Self {
            Self(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))))
        }

        unsafe fn store_bytes(self, to: *mut u8) {
            _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(self.0)))
        }

        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn nonzero_lanes(self) -> u32 { _mm512_cmp_ps_mask::<_CMP_NEQ_UQ>(self.0, _mm512_setzero_ps()).into() }

        fn splat_in_groups(self, group: usize, index: usize) -> Self {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let firsts = _mm512_and_si512(lanes, _mm512_set1_epi32(-(group as i32)));
            Self(_mm512_permutexvar_ps(_mm512_or_si512(firsts, _mm512_set1_epi32(index as i32)), self.0))
        }

        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn trunc(self) -> Self { Self(_mm512_roundscale_ps::<TOWARDS_ZERO>(self.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(other.0, self.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(other.0, self.0)) }

        fn if_greater(self, other: Self, yes: Self, no: Self) -> Self {
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, other.0), no.0, yes.0))
        }

        fn if_at_least(self, other: Self, yes: Self, no: Self) -> Self {
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GE_OQ>(self.0, other.0), no.0, yes.0))
        }

        fn if_equal(self, other: Self, yes: Self, no: Self) -> Self {
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0), no.0, yes.0))
        }

        fn mantissa_to_exponent(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
        }

        fn exponent_to_mantissa(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_srli_epi32::<23>(_mm512_castps_si512(self.0))))
        }

        // Squares of four within each quarter of a vector, and then the quarters themselves.
        fn transpose(rows: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
            let (mut quads, mut columns) = ([rows[0].0; MAX_LANES], rows);
            for first in [0, 4, 8, 12] {
                let [a, b, c, d] = [rows[first].0, rows[first + 1].0, rows[first + 2].0, rows[first + 3].0];
                let low = [_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d)];
                let high = [_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d)];
                quads[first] = _mm512_shuffle_ps::<0x44>(low[0], low[1]);
                quads[first + 1] = _mm512_shuffle_ps::<0xEE>(low[0], low[1]);
                quads[first + 2] = _mm512_shuffle_ps::<0x44>(high[0], high[1]);
                quads[first + 3] = _mm512_shuffle_ps::<0xEE>(high[0], high[1]);
            }
            for i in 0..4 {
                let [a, b, c, d] = [quads[i], quads[i + 4], quads[i + 8], quads[i + 12]];
                let even = [_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0x88>(c, d)];
                let odd = [_mm512_shuffle_f32x4::<0xDD>(a, b), _mm512_shuffle_f32x4::<0xDD>(c, d)];
                columns[i] = Self(_mm512_shuffle_f32x4::<0x88>(even[0], even[1]));
                columns[i + 4] = Self(_mm512_shuffle_f32x4::<0x88>(odd[0], odd[1]));
                columns[i + 8] = Self(_mm512_shuffle_f32x4::<0xDD>(even[0], even[1]));
                columns[i + 12] = Self(_mm512_shuffle_f32x4::<0xDD>(odd[0], odd[1]));
            }
            columns
        }
    }
}
