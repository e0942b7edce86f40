//! Lane by lane.

use super::{Convert, load_through, store_first, to_bf16};
use crate::simd::{Portable, Vector};

const LANES: usize = Portable::LANES;

impl Convert for Portable {
    #[inline(always)]
    unsafe fn load_codes(from: *const u8, count: usize) -> Self {
        // SAFETY: by the caller.
        unsafe { load_through(from, count, LANES, |from| Self::load_bytes(from)) }
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u16, count: usize) -> Self {
        // SAFETY: by the caller.
        let halves = unsafe { load_through(from, count, LANES, |from| from.cast::<[u16; LANES]>().read()) };
        Self(halves.map(|half| f32::from_bits(u32::from(half) << 16)))
    }

    #[inline(always)]
    unsafe fn store_codes<const N: usize>(strip: [Self; N], to: *mut u8, count: usize) {
        // The sum has no bits left for a fraction, so it is rounded without a call into the C library.
        let round = |lane: f32| (lane.clamp(0.0, 255.0) + 8_388_608.0 - 8_388_608.0) as u8;
        // SAFETY: by the caller.
        unsafe { store_first(strip.map(|vector| vector.0.map(round)), to, count) }
    }

    #[inline(always)]
    unsafe fn store_bf16<const N: usize>(strip: [Self; N], to: *mut u16, count: usize, _: bool) {
        // SAFETY: by the caller.
        unsafe { store_first(strip.map(|vector| vector.0.map(to_bf16)), to, count) }
    }

    #[inline(always)]
    fn integers_to_floats(self) -> Self {
        Self(self.0.map(|lane| lane.to_bits().cast_signed() as f32))
    }

    #[inline(always)]
    fn shift_down(self) -> Self {
        Self(self.0.map(|lane| f32::from_bits(lane.to_bits() >> 16)))
    }
}
