//! Vectors as small arrays, which the compiler maps to the vectors of the platform, or to scalar code.

use std::array::from_fn;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

use super::{MAX_LANES, Vector};
use crate::kernel::Ptr;

const LANES: usize = 4;

#[derive(Clone, Copy)]
#[repr(align(16))]
pub struct Portable(pub(super) [f32; LANES]);

/// A vector from an expression for each lane.
macro_rules! lanes {
    (|$lane:ident| $value:expr) => {{
        let mut lanes = [0.0; LANES];
        for $lane in 0..LANES {
            lanes[$lane] = $value;
        }
        Portable(lanes)
    }};
}

macro_rules! operators {
    ($($operator:ident $method:ident |$a:ident, $b:ident| $value:expr;)*) => {$(
        impl $operator for Portable {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                lanes!(|lane| {
                    let ($a, $b) = (self.0[lane], other.0[lane]);
                    $value
                })
            }
        }
    )*};
}

operators! {
    Add add |a, b| a + b;
    Sub sub |a, b| a - b;
    Mul mul |a, b| a * b;
    Div div |a, b| a / b;
    BitAnd bitand |a, b| f32::from_bits(a.to_bits() & b.to_bits());
    BitOr bitor |a, b| f32::from_bits(a.to_bits() | b.to_bits());
}

macro_rules! choices {
    ($($method:ident $comparison:tt),*) => {$(
        #[inline(always)]
        fn $method(self, other: Self, yes: Self, no: Self) -> Self {
            lanes!(|lane| if self.0[lane] $comparison other.0[lane] { yes.0[lane] } else { no.0[lane] })
        }
    )*};
}

impl Vector for Portable {
    const HAS_FMA: bool = false;
    const LANES: usize = LANES;
    const REGISTERS: usize = 16;

    type Narrow = Self;

    #[inline(always)]
    fn transpose(rows: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
        from_fn(|column| lanes!(|row| rows[row].0[column % LANES]))
    }

    #[inline(never)]
    fn enter<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(from: Ptr) -> Self {
        // SAFETY: by the caller.
        Self(unsafe { from.0.cast::<[f32; LANES]>().read() })
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr) {
        // SAFETY: by the caller.
        unsafe { to.0.cast::<[f32; LANES]>().write(self.0) }
    }

    #[inline(never)]
    unsafe fn load_few(from: Ptr, count: usize) -> Self {
        // SAFETY: by the caller.
        unsafe { lanes!(|lane| if lane < count { (from + lane).read() } else { 0.0 }) }
    }

    #[inline(never)]
    unsafe fn store_few(self, to: Ptr, count: usize) {
        for lane in (0..LANES).filter(|&lane| lane < count) {
            // SAFETY: by the caller.
            unsafe { (to + lane).write(self.0[lane]) };
        }
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const u8) -> Self {
        // SAFETY: by the caller.
        unsafe { lanes!(|lane| from.add(lane).read().into()) }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8) {
        // SAFETY: by the caller.
        unsafe { to.cast::<[u8; LANES]>().write(self.0.map(|lane| lane as u8)) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        lanes!(|lane| self.0[lane].sqrt())
    }

    #[inline(always)]
    fn trunc(self) -> Self {
        lanes!(|lane| self.0[lane].trunc())
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        other.if_greater(self, other, self)
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.if_greater(other, other, self)
    }

    choices!(if_greater >, if_at_least >=, if_equal ==);

    #[inline(always)]
    fn mantissa_to_exponent(self) -> Self {
        lanes!(|lane| f32::from_bits(self.0[lane].to_bits() << 23))
    }

    #[inline(always)]
    fn exponent_to_mantissa(self) -> Self {
        lanes!(|lane| f32::from_bits(self.0[lane].to_bits() >> 23))
    }
}
