//! Vectors of f32, one type for each instruction set.
//!
//! A vector type is named in one place, where a program is compiled, and only once the processor is known to have its
//! instructions. That is why arithmetic is safe here. Code that uses vectors must be inlined into [`Vector::enter`]:
//! anywhere else it is still right, but each instruction becomes a call.

mod convert;
mod extension;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
mod intrinsics;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

pub use convert::{Convert, to_bf16};
#[cfg(target_arch = "x86_64")]
pub use convert::{first_lanes, round_natively};
pub use extension::Extension;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512};

use crate::kernel::Ptr;

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;

/// The instructions that kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InstructionSet {
    Avx512,
    /// AVX2 with FMA.
    Avx2,
    Neon,
    /// Whatever every processor of the platform has.
    Portable,
}

impl InstructionSet {
    /// The fastest comes first.
    pub const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    pub fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"),
            Self::Neon => cfg!(target_arch = "aarch64"),
            _ => self == Self::Portable,
        }
    }

    /// The fastest that this processor has.
    pub fn best() -> Self {
        Self::ALL.into_iter().find(|set| set.is_available()).unwrap_or(Self::Portable)
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Neon => "NEON",
            Self::Portable => "portable code",
        })
    }
}

/// A register of f32 lanes. `&` and `|` work on the bits.
///
/// Loads and stores need no alignment. Their safety condition is that the elements they touch exist.
pub trait Vector:
    Convert
    + Send
    + Sync
    + 'static
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
{
    /// Whether [`Vector::mul_add`] rounds only once.
    const HAS_FMA: bool = true;
    const LANES: usize;
    const REGISTERS: usize;
    /// Whether a multiply-add takes [`Vector::splat_lane`] as an operand for nothing.
    const MULTIPLIES_BY_LANE: bool = false;

    /// The vector with which to transpose matrices that may be thin. It has at most 8 lanes.
    type Narrow: Vector;

    /// Runs `work`, which must be `#[inline(always)]`, as a function that is compiled for the instruction set.
    fn enter<R>(work: impl FnOnce() -> R) -> R;

    fn splat(value: f32) -> Self;

    unsafe fn load(from: Ptr) -> Self;
    unsafe fn store(self, to: Ptr);

    /// Fewer elements than there are lanes; the other lanes are 0.
    unsafe fn load_few(from: Ptr, count: usize) -> Self;
    unsafe fn store_few(self, to: Ptr, count: usize);

    /// Whole numbers from 0 to 255, one for each lane.
    unsafe fn load_bytes(from: *const u8) -> Self;
    unsafe fn store_bytes(self, to: *mut u8);

    /// `self * factor + addend`, with one rounding or two.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    fn trunc(self) -> Self;

    /// Transposes the first [`Vector::LANES`] rows.
    fn transpose(rows: [Self; MAX_LANES]) -> [Self; MAX_LANES];

    /// `self` unless `other` is greater.
    fn max(self, other: Self) -> Self;
    /// `self` unless `other` is less.
    fn min(self, other: Self) -> Self;

    fn if_greater(self, other: Self, yes: Self, no: Self) -> Self;
    fn if_at_least(self, other: Self, yes: Self, no: Self) -> Self;
    fn if_equal(self, other: Self, yes: Self, no: Self) -> Self;

    /// The bits, shifted left by the width of the mantissa.
    fn mantissa_to_exponent(self) -> Self;
    /// The bits, shifted right by the width of the mantissa.
    fn exponent_to_mantissa(self) -> Self;

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn splat_lane(self, lane: usize) -> Self {
        Self::splat(self.to_array()[lane])
    }

    /// In each group of 4 or 8 lanes, the lane with this index. The vector has several such groups.
    #[inline(always)]
    fn splat_in_groups(self, group: usize, index: usize) -> Self {
        let lanes = self.to_array();
        Self::from_array(std::array::from_fn(|lane| lanes[lane / group * group + index]))
    }

    /// The greater of it and zero. NaN stays; minus zero may lose its sign.
    #[inline(always)]
    fn relu(self) -> Self {
        self.max(Self::zero())
    }

    /// The same value, which must be computed by this point. It stops the compiler from starting later work early,
    /// for which a tile that fills every register has no room.
    #[inline(always)]
    fn settled(self) -> Self {
        self
    }

    /// `count` elements, or a whole vector if that is fewer.
    #[inline(always)]
    unsafe fn load_up_to(from: Ptr, count: usize) -> Self {
        // SAFETY: by the caller.
        unsafe { if count >= Self::LANES { Self::load(from) } else { Self::load_few(from, count) } }
    }

    #[inline(always)]
    unsafe fn store_up_to(self, to: Ptr, count: usize) {
        // SAFETY: by the caller.
        unsafe { if count >= Self::LANES { self.store(to) } else { self.store_few(to, count) } }
    }

    /// The lanes, and then zeros.
    #[inline(always)]
    fn to_array(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the array has room for any vector.
        unsafe { self.store(Ptr(lanes.as_mut_ptr())) };
        lanes
    }

    #[inline(always)]
    fn from_array(mut lanes: [f32; MAX_LANES]) -> Self {
        // SAFETY: the array fills any vector.
        unsafe { Self::load(Ptr(lanes.as_mut_ptr())) }
    }

    /// A bit for each lane that is not zero, NaN included.
    #[inline(always)]
    fn nonzero_lanes(self) -> u32 {
        self.to_array().iter().rev().fold(0, |bits, &lane| bits << 1 | u32::from(lane != 0.0))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let (mut lanes, mut half) = (self.to_array(), Self::LANES / 2);
        while half > 0 {
            for lane in 0..half {
                lanes[lane] += lanes[lane + half];
            }
            half /= 2;
        }
        lanes[0]
    }
}

/// `N` vectors of consecutive elements. The last holds `last` elements.
#[inline(always)]
pub unsafe fn load_strip<V: Vector, const N: usize>(from: Ptr, last: usize) -> [V; N] {
    let mut strip = [V::zero(); N];
    for j in 0..N {
        // SAFETY: by the caller.
        strip[j] = unsafe { V::load_up_to(from + j * V::LANES, if j + 1 < N { V::LANES } else { last }) };
    }
    strip
}

#[inline(always)]
pub unsafe fn store_strip<V: Vector, const N: usize>(strip: [V; N], to: Ptr, last: usize) {
    for j in 0..N {
        // SAFETY: by the caller.
        unsafe { strip[j].store_up_to(to + j * V::LANES, if j + 1 < N { V::LANES } else { last }) };
    }
}

/// Cuts a range into strips of up to four vectors, and evaluates the body for each with its number of vectors as a
/// constant, its first element, and the number of elements in its last vector. The last strip comes first.
macro_rules! for_each_strip {
    ($vector:ty, $range:expr, |$n:ident, $first:ident, $last:ident| $body:expr) => {{
        let (range, width): (std::ops::Range<usize>, usize) = ($range, 4 * <$vector>::LANES);
        for index in (0..range.len().div_ceil(width)).rev() {
            let strip = range.start + index * width..range.end.min(range.start + (index + 1) * width);
            let ($first, $last) = (strip.start, (strip.len() - 1) % <$vector>::LANES + 1);
            $crate::simd::with_constant!($n = strip.len().div_ceil(<$vector>::LANES), [1, 2, 3] else 4, $body)
        }
    }};
}

/// Evaluates the body with a number as a constant.
macro_rules! with_constant {
    ($name:ident = $value:expr, [$($choice:literal),*] else $other:literal, $body:expr) => {
        match $value {
            $($choice => {
                const $name: usize = $choice;
                $body
            })*
            _ => {
                const $name: usize = $other;
                $body
            }
        }
    };
}

/// Repeats the body with each number below a count of up to 16 as a constant. The compiler unrolls only short loops.
macro_rules! unroll {
    ($count:expr, |$index:ident| $body:block) => {
        $crate::simd::unroll!($count, $index, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($count:expr, $index:ident, $body:block, $($value:literal)*) => {
        // Not a constant, which would be evaluated even for vectors that never come here.
        assert!(std::convert::identity($count) <= 16);
        $(
            // Lints see the repetitions beyond the count too.
            #[allow(unconditional_panic, clippy::out_of_bounds_indexing)]
            if const { $value < $count } {
                const $index: usize = $value;
                $body
            };
        )*
    };
}

pub(crate) use {for_each_strip, unroll, with_constant};

/// Copies elements between ranges that do not overlap. For short runs it is much quicker than a call of `memcpy`.
#[inline(always)]
pub unsafe fn copy<V: Vector>(from: Ptr, to: Ptr, count: usize) {
    // SAFETY: by the caller. The last vector overlaps the one before, and stays within the run.
    unsafe {
        if count < V::LANES {
            return V::load_few(from, count).store_few(to, count);
        }
        let mut at = 0;
        while at < count {
            let within = at.min(count - V::LANES);
            V::load(from + within).store(to + within);
            at += V::LANES;
        }
    }
}

#[inline(always)]
pub unsafe fn fill<V: Vector>(to: Ptr, count: usize, value: f32) {
    for piece in crate::kernel::pieces(0..count, V::LANES) {
        // SAFETY: by the caller.
        unsafe { V::splat(value).store_up_to(to + piece.start, piece.len()) };
    }
}
