//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

use super::intrinsics::{intrinsics, operators};
use super::{MAX_LANES, Vector};
use crate::kernel::Ptr;

#[derive(Clone, Copy)]
pub struct Neon(pub(super) float32x4_t);

operators!(Neon: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl Neon {
    intrinsics! {
        fn bits(self) -> uint32x4_t { vreinterpretq_u32_f32(self.0) }
        fn from_bits(bits: uint32x4_t) -> Self { Self(vreinterpretq_f32_u32(bits)) }
    }
}

impl BitAnd for Neon {
    type Output = Self;

    intrinsics!(
        fn bitand(self, other: Self) -> Self {
            Self::from_bits(vandq_u32(self.bits(), other.bits()))
        }
    );
}

impl BitOr for Neon {
    type Output = Self;

    intrinsics!(
        fn bitor(self, other: Self) -> Self {
            Self::from_bits(vorrq_u32(self.bits(), other.bits()))
        }
    );
}

impl Vector for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    const MULTIPLIES_BY_LANE: bool = true;

    type Narrow = Self;

    #[inline(never)]
    fn enter<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    // NEON's own maximum and minimum give NaN for either operand's.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        other.if_greater(self, other, self)
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.if_greater(other, other, self)
    }

    intrinsics! {
        fn settled(self) -> Self {
            let mut value = self.0;
            std::arch::asm!("/* {0:v} */", inout(vreg) value, options(nostack, preserves_flags));
            Self(value)
        }

        fn splat(value: f32) -> Self { Self(vdupq_n_f32(value)) }
        unsafe fn load(from: Ptr) -> Self { Self(vld1q_f32(from.0)) }
        unsafe fn store(self, to: Ptr) { vst1q_f32(to.0, self.0) }

        fn splat_lane(self, lane: usize) -> Self {
            Self(match lane {
                0 => vdupq_laneq_f32::<0>(self.0),
                1 => vdupq_laneq_f32::<1>(self.0),
                2 => vdupq_laneq_f32::<2>(self.0),
                _ => vdupq_laneq_f32::<3>(self.0),
            })
        }

        unsafe fn load_few(from: Ptr, count: usize) -> Self {
            let zeros = vdup_n_f32(0.0);
            let odd = if count & 1 != 0 { vld1_lane_f32::<0>((from + (count & 2)).0, zeros) } else { zeros };
            Self(if count & 2 != 0 { vcombine_f32(vld1_f32(from.0), odd) } else { vcombine_f32(odd, zeros) })
        }

        unsafe fn store_few(self, to: Ptr, count: usize) {
            let (mut rest, mut to) = (vget_low_f32(self.0), to);
            if count & 2 != 0 {
                vst1_f32(to.0, rest);
                (rest, to) = (vget_high_f32(self.0), to + 2);
            }
            if count & 1 != 0 {
                vst1_lane_f32::<0>(to.0, rest);
            }
        }

        unsafe fn load_bytes(from: *const u8) -> Self {
            let bytes = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            Self(vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes)))))
        }

        unsafe fn store_bytes(self, to: *mut u8) {
            let halves = vmovn_u32(vcvtq_u32_f32(self.0));
            let bytes = vmovn_u16(vcombine_u16(halves, halves));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_u8(bytes)))
        }

        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn sum(self) -> f32 { vaddv_f32(vadd_f32(vget_low_f32(self.0), vget_high_f32(self.0))) }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn trunc(self) -> Self { Self(vrndq_f32(self.0)) }
        fn relu(self) -> Self { Self(vmaxq_f32(self.0, vdupq_n_f32(0.0))) }

        fn if_greater(self, other: Self, yes: Self, no: Self) -> Self {
            Self(vbslq_f32(vcgtq_f32(self.0, other.0), yes.0, no.0))
        }

        fn if_at_least(self, other: Self, yes: Self, no: Self) -> Self {
            Self(vbslq_f32(vcgeq_f32(self.0, other.0), yes.0, no.0))
        }

        fn if_equal(self, other: Self, yes: Self, no: Self) -> Self {
            Self(vbslq_f32(vceqq_f32(self.0, other.0), yes.0, no.0))
        }

        fn mantissa_to_exponent(self) -> Self { Self::from_bits(vshlq_n_u32::<23>(self.bits())) }
        fn exponent_to_mantissa(self) -> Self { Self::from_bits(vshrq_n_u32::<23>(self.bits())) }

        fn transpose(rows: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
            let (top, bottom, mut columns) = (vtrnq_f32(rows[0].0, rows[1].0), vtrnq_f32(rows[2].0, rows[3].0), rows);
            for (i, top, bottom) in [(0, top.0, bottom.0), (1, top.1, bottom.1)] {
                columns[i] = Self(vcombine_f32(vget_low_f32(top), vget_low_f32(bottom)));
                columns[i + 2] = Self(vcombine_f32(vget_high_f32(top), vget_high_f32(bottom)));
            }
            columns
        }
    }
}
