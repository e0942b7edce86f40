//! Elementary functions of vectors, to within a few units in the last place.
//!
//! Each reduces its argument to a short interval, and sums a Taylor series there.

use std::f32::consts::{LOG2_E, SQRT_2};

use super::Vector;

/// Adding this rounds a small number to a whole one, which then sits in the low bits of the mantissa.
const ROUNDER: f32 = (3 << 22) as f32;

/// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

#[inline(always)]
fn bits<V: Vector>(bits: u32) -> V {
    V::splat(f32::from_bits(bits))
}

/// The highest coefficient comes first.
#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[0]);
    for index in 1..N {
        sum = sum.mul_add(x, V::splat(coefficients[index]));
    }
    sum
}

#[inline(always)]
fn round<V: Vector>(x: V) -> V {
    (x + V::splat(ROUNDER)) - V::splat(ROUNDER)
}

/// For a whole number from -126 to 127.
#[inline(always)]
fn two_to_the<V: Vector>(exponent: V) -> V {
    (exponent + V::splat(ROUNDER + 127.0)).mantissa_to_exponent()
}

/// `n` and `m` such that `exp(x) = 2^n * (1 + m)`.
#[inline(always)]
fn split_exp<V: Vector>(x: V) -> (V, V) {
    let n = round(x * V::splat(LOG2_E));
    let r = n.mul_add(V::splat(-LN_2_LOW), n.mul_add(V::splat(-LN_2_HIGH), x));
    let series = polynomial(r, [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5]);
    (n, (r * r).mul_add(series, r))
}

#[inline(always)]
pub fn abs<V: Vector>(x: V) -> V {
    x & bits(0x7FFF_FFFF)
}

#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    let (n, m) = split_exp(x.max(V::splat(-105.0)).min(V::splat(89.0)));
    // Two factors reach the ends of the range, where one would not exist.
    let half = round(n * V::splat(0.5));
    (m + V::splat(1.0)) * two_to_the(half) * two_to_the(n - half)
}

#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    let (n, m) = split_exp(abs(x).min(V::splat(10.0)) * V::splat(2.0));
    let scale = two_to_the(n);
    let exp_minus_one = m.mul_add(scale, scale - V::splat(1.0));
    (exp_minus_one / (exp_minus_one + V::splat(2.0))) | (x & bits(0x8000_0000))
}

#[inline(always)]
pub fn ln<V: Vector>(x: V) -> V {
    let (one, whole, least) = (V::splat(1.0), (1 << 23) as f32, V::splat(f32::MIN_POSITIVE));
    // A denormal number is scaled into the normal range first.
    let normal = x * x.if_at_least(least, one, V::splat(whole));
    let bias = x.if_at_least(least, V::splat(whole + 127.0), V::splat(whole + 127.0 + 23.0));
    let exponent = (normal.exponent_to_mantissa() | V::splat(whole)) - bias;
    let mantissa = (normal & bits(0x007F_FFFF)) | one;
    let exponent = mantissa.if_greater(V::splat(SQRT_2), exponent + one, exponent);
    let f = mantissa.if_greater(V::splat(SQRT_2), mantissa * V::splat(0.5), mantissa) - one;
    // ln(1 + f) = 2 atanh(s), and 2s = f - sf.
    let s = f / (f + V::splat(2.0));
    let tail = s * s * polynomial(s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
    let small = s.mul_add(tail - f, exponent * V::splat(LN_2_LOW));
    let finite = exponent.mul_add(V::splat(LN_2_HIGH), f + small);
    let outside = x.if_equal(V::zero(), V::splat(f32::NEG_INFINITY), V::splat(f32::NAN));
    x.if_greater(V::zero(), x.if_equal(V::splat(f32::INFINITY), x, finite), outside)
}

/// `pow(x, 0.5)`, which differs from the square root at minus zero and minus infinity.
#[inline(always)]
pub fn pow_half<V: Vector>(x: V) -> V {
    x.if_equal(V::splat(f32::NEG_INFINITY), V::splat(f32::INFINITY), abs(x.sqrt()))
}

#[inline(always)]
pub fn pow<V: Vector>(x: V, y: V) -> V {
    let (zero, one, greatest) = (V::zero(), V::splat(1.0), V::splat(f32::MAX));
    let is_ordinary = x.if_at_least(V::splat(f32::MIN_POSITIVE), greatest.if_at_least(x, one, zero), zero);
    let is_ordinary = greatest.if_at_least(abs(y), is_ordinary, zero);
    let (mut bases, exponents) = (x.to_array(), y.to_array());
    if is_ordinary.sum() == V::LANES as f32 {
        for lane in 0..V::LANES {
            bases[lane] = ordinary_pow(bases[lane], exponents[lane]);
        }
    } else {
        any_pow(&mut bases[..V::LANES], &exponents);
    }
    V::from_array(bases)
}

#[inline(never)]
fn any_pow(bases: &mut [f32], exponents: &[f32]) {
    bases.iter_mut().zip(exponents).for_each(|(base, &exponent)| *base = base.powf(exponent));
}

/// For a positive normal base and a finite exponent. The logarithm needs more bits than f32 has. Without branches, so
/// that the compiler can do all lanes at once.
#[inline(always)]
fn ordinary_pow(x: f32, y: f32) -> f32 {
    use std::f64::consts::{LN_2, LOG2_E};
    const ROUNDER: f64 = (3_u64 << 51) as f64;
    let exponent = (x.to_bits() as i32 - std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa = f64::from(f32::from_bits((x.to_bits() as i32 - (exponent << 23)) as u32));
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let series = [11.0, 9.0, 7.0, 5.0, 3.0, 1.0].iter().fold(0.0, |sum, odd| sum * (s * s) + 2.0 * LOG2_E / odd);
    let power = (f64::from(y) * (f64::from(exponent) + s * series)).clamp(-200.0, 200.0);
    let rounded = power + (ROUNDER + 1023.0);
    let r = (power - (rounded - (ROUNDER + 1023.0))) * LN_2;
    let factorials = [5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0];
    let series = factorials.iter().fold(0.0, |sum, factorial| sum * r + 1.0 / factorial);
    (series * f64::from_bits(rounded.to_bits() << 52)) as f32
}
