//! AVX2 and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Convert, padded, store_first};
use crate::simd::intrinsics::intrinsics;
use crate::simd::{Avx2, Avx512, Vector};

impl Convert for Avx2 {
    intrinsics! {
        unsafe fn load_codes(from: *const u8, count: usize) -> Self {
            if count >= 8 { Self::load_bytes(from) } else { Self::load_bytes(padded(from, count).as_ptr()) }
        }

        unsafe fn load_bf16(from: *const u16, count: usize) -> Self {
            let halves = if count >= 8 { _mm_loadu_si128(from.cast()) } else { _mm_loadu_si128(padded(from, count).as_ptr().cast()) };
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves))))
        }

        fn integers_to_floats(self) -> Self { Self(_mm256_cvtepi32_ps(_mm256_castps_si256(self.0))) }
        fn shift_down(self) -> Self { Self(_mm256_castsi256_ps(_mm256_srli_epi32::<16>(_mm256_castps_si256(self.0)))) }
    }

    #[inline(always)]
    unsafe fn store_codes<const N: usize>(strip: [Self; N], to: *mut u8, count: usize) {
        // SAFETY: the processor has the instructions wherever the type is used. The caller vouches for memory.
        unsafe {
            let mut whole = [_mm256_setzero_si256(); 4];
            for j in 0..N {
                // What is too large for an i32 would become the least one, as NaN does.
                whole[j] = _mm256_cvtps_epi32(strip[j].min(Self::splat(255.0)).0);
            }
            let bytes =
                _mm256_packus_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
            let bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            match N {
                1 => store_first(_mm_cvtsi128_si64(_mm256_castsi256_si128(bytes)), to, count),
                2 => store_first(_mm256_castsi256_si128(bytes), to, count),
                _ => store_first(bytes, to, count),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_bf16<const N: usize>(strip: [Self; N], to: *mut u16, count: usize, _: bool) {
        // SAFETY: as above.
        unsafe {
            for j in 0..N {
                let (value, bits) = (strip[j].0, _mm256_castps_si256(strip[j].0));
                let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
                let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
                let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(value, value));
                let halves = _mm256_srli_epi32::<16>(_mm256_or_si256(rounded, nan));
                let packed = _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
                store_first(packed, to.add(8 * j), if j + 1 < N { 8 } else { count - 8 * j });
            }
        }
    }
}

/// A mask of the first lanes, or of all 64.
#[inline(always)]
pub fn first_lanes(count: usize) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

/// It is assembly so that it can be inlined where the processor is not known to have it.
#[inline]
#[target_feature(enable = "avx512f")]
pub unsafe fn round_natively(low: __m512, high: __m512) -> __m512i {
    let halves;
    // SAFETY: the caller knows that the processor has the instruction.
    unsafe {
        asm!("vcvtne2ps2bf16 {}, {}, {}", lateout(zmm_reg) halves, in(zmm_reg) high, in(zmm_reg) low, options(nomem, nostack, preserves_flags));
    }
    halves
}

impl Convert for Avx512 {
    intrinsics! {
        unsafe fn load_codes(from: *const u8, count: usize) -> Self {
            if count >= 16 {
                return Self::load_bytes(from);
            }
            Self(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first_lanes(count) as u16, from.cast()))))
        }

        unsafe fn load_bf16(from: *const u16, count: usize) -> Self {
            let halves = match count {
                16.. => _mm256_loadu_si256(from.cast()),
                _ => _mm256_maskz_loadu_epi16(first_lanes(count) as u16, from.cast()),
            };
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves))))
        }

        fn integers_to_floats(self) -> Self { Self(_mm512_cvtepi32_ps(_mm512_castps_si512(self.0))) }
        fn shift_down(self) -> Self { Self(_mm512_castsi512_ps(_mm512_srli_epi32::<16>(_mm512_castps_si512(self.0)))) }
    }

    #[inline(always)]
    unsafe fn store_codes<const N: usize>(strip: [Self; N], to: *mut u8, count: usize) {
        // SAFETY: the processor has the instructions wherever the type is used. The caller vouches for memory.
        unsafe {
            let mut whole = [_mm512_setzero_si512(); 4];
            for j in 0..N {
                whole[j] = _mm512_cvtps_epi32(strip[j].min(Self::splat(255.0)).0);
            }
            let bytes =
                _mm512_packus_epi16(_mm512_packs_epi32(whole[0], whole[1]), _mm512_packs_epi32(whole[2], whole[3]));
            let bytes = _mm512_permutexvar_epi32(
                _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
                bytes,
            );
            // A masked store that spans two cache lines is slow, even if it writes to only one.
            match N {
                1 => _mm_mask_storeu_epi8(to.cast(), first_lanes(count) as u16, _mm512_castsi512_si128(bytes)),
                2 => _mm256_mask_storeu_epi8(to.cast(), first_lanes(count) as u32, _mm512_castsi512_si256(bytes)),
                _ => _mm512_mask_storeu_epi8(to.cast(), first_lanes(count), bytes),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_bf16<const N: usize>(strip: [Self; N], to: *mut u16, count: usize, is_native: bool) {
        // SAFETY: as above.
        unsafe {
            if is_native {
                for j in 0..N.div_ceil(2) {
                    let halves = round_natively(strip[2 * j].0, strip[(2 * j + 1).min(N - 1)].0);
                    let (to, mask) = (to.add(32 * j).cast(), first_lanes(count) >> (32 * j));
                    match 2 * j + 1 < N {
                        true => _mm512_mask_storeu_epi16(to, mask as u32, halves),
                        false => _mm256_mask_storeu_epi16(to, mask as u16, _mm512_castsi512_si256(halves)),
                    }
                }
                return;
            }
            for j in 0..N {
                let (value, bits) = (strip[j].0, _mm512_castps_si512(strip[j].0));
                let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
                let (is_number, half) =
                    (_mm512_cmp_ps_mask::<_CMP_ORD_Q>(value, value), _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
                let rounded = _mm512_mask_add_epi32(_mm512_set1_epi32(-1), is_number, bits, half);
                let halves = _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(rounded));
                _mm256_mask_storeu_epi16(to.add(16 * j).cast(), (first_lanes(count) >> (16 * j)) as u16, halves);
            }
        }
    }
}
