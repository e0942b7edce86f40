//! The transforms along one axis, for `A` points: 0, some pairs of opposite numbers, and infinity, in this order.
//!
//! With `Q` for the product of `x² - a²` over the pairs, they follow from Lagrange's interpolation at the roots of
//! `x Q(x)`. All coefficients are worked out by the compiler.

use crate::simd::Vector;

const MAX_PAIRS: usize = 2;

struct Points<const A: usize>;

impl<const A: usize> Points<A> {
    const PAIRS: usize = A / 2 - 1;

    /// Numbers on both sides of 1 keep the rounding errors least. These have short binary fractions.
    const POSITIVE: [f32; MAX_PAIRS] = if A == 6 { [0.625, 1.5] } else { [1.0, 0.0] };

    /// The coefficients in `x²` of `Q` without each pair in turn, and then of the whole `Q`.
    const POLYNOMIALS: [[f32; MAX_PAIRS + 1]; MAX_PAIRS + 1] = {
        let mut all = [[1.0, 0.0, 0.0]; MAX_PAIRS + 1];
        let mut step = 0;
        while step < (Self::PAIRS + 1) * Self::PAIRS {
            let (without, pair) = (step / Self::PAIRS, step % Self::PAIRS);
            if pair != without {
                let ([a, b, c], root) = (all[without], Self::POSITIVE[pair] * Self::POSITIVE[pair]);
                all[without] = [-root * a, a - root * b, b - root * c];
            }
            step += 1;
        }
        all
    };

    /// For each point, one over the product of its distances to the other finite ones.
    const WEIGHTS: [f32; A] = {
        let mut weights = [1.0; A];
        weights[0] = 1.0 / Self::POLYNOMIALS[Self::PAIRS][0];
        let mut pair = 0;
        while pair < Self::PAIRS {
            let [a, b, _] = Self::POLYNOMIALS[pair];
            let square = Self::POSITIVE[pair] * Self::POSITIVE[pair];
            weights[2 * pair + 1] = 1.0 / (2.0 * square * (a + square * b));
            weights[2 * pair + 2] = weights[2 * pair + 1];
            pair += 1;
        }
        weights
    };
}

/// Every second value from `first` on, times the coefficients of a polynomial whose highest is 1.
#[inline(always)]
fn alternate_sum<V: Vector, const A: usize>(
    values: &[V; A],
    first: usize,
    coefficients: &[f32; MAX_PAIRS + 1],
    degree: usize,
) -> V {
    let mut sum = values[first + 2 * degree];
    for power in 0..degree {
        sum = values[first + 2 * power].mul_add(V::splat(coefficients[power]), sum);
    }
    sum
}

/// The transform of a tile's input.
#[inline(always)]
pub fn input_transform<V: Vector, const A: usize>(input: [V; A]) -> [V; A] {
    let (pairs, mut points) = (Points::<A>::PAIRS, input);
    points[0] = alternate_sum(&input, 0, &Points::<A>::POLYNOMIALS[pairs], pairs);
    points[A - 1] = alternate_sum(&input, 1, &Points::<A>::POLYNOMIALS[pairs], pairs);
    for pair in 0..pairs {
        let even = alternate_sum(&input, 2, &Points::<A>::POLYNOMIALS[pair], pairs - 1);
        let odd = alternate_sum(&input, 1, &Points::<A>::POLYNOMIALS[pair], pairs - 1);
        points[2 * pair + 1] = odd.mul_add(V::splat(Points::<A>::POSITIVE[pair]), even);
        points[2 * pair + 2] = odd.mul_add(V::splat(-Points::<A>::POSITIVE[pair]), even);
    }
    points
}

/// The polynomial with these coefficients at each point: the transform of a filter, or of an output's gradient.
#[inline(always)]
pub fn evaluate<V: Vector, const N: usize, const A: usize>(coefficients: [V; N]) -> [V; A] {
    let mut points = [coefficients[0]; A];
    points[A - 1] = coefficients[N - 1];
    for pair in 0..Points::<A>::PAIRS {
        let a = Points::<A>::POSITIVE[pair];
        let (mut sums, mut factors) = ([coefficients[0], coefficients[1]], [1.0; 2]);
        for power in 2..N {
            factors[power % 2] *= a * a;
            sums[power % 2] = coefficients[power].mul_add(V::splat(factors[power % 2]), sums[power % 2]);
        }
        points[2 * pair + 1] = sums[1].mul_add(V::splat(a), sums[0]);
        points[2 * pair + 2] = sums[1].mul_add(V::splat(-a), sums[0]);
    }
    points
}

/// The transpose of [`evaluate`]: from the points to an output, or to a filter's gradient.
#[inline(always)]
pub fn output_transform<V: Vector, const A: usize, const N: usize>(points: [V; A]) -> [V; N] {
    let mut sums = [points[0]; N];
    sums[N - 1] = points[A - 1];
    for pair in 0..Points::<A>::PAIRS {
        let (plus, minus) = (points[2 * pair + 1], points[2 * pair + 2]);
        let (parts, mut factor) = ([plus + minus, plus - minus], 1.0);
        for power in 0..N {
            let is_first_term = pair == 0 && power != 0 && power != N - 1;
            let (part, scale) = (parts[power % 2], V::splat(factor));
            sums[power] = if is_first_term { part * scale } else { part.mul_add(scale, sums[power]) };
            factor *= Points::<A>::POSITIVE[pair];
        }
    }
    sums
}

/// A point's factor in the interpolation.
#[inline(always)]
pub fn weight<const A: usize>(point: usize) -> f32 {
    Points::<A>::WEIGHTS[point]
}

/// Applies the factors of the interpolation. They go on the filter's side, which is the smaller.
#[inline(always)]
pub fn weigh<V: Vector, const A: usize>(mut points: [V; A]) -> [V; A] {
    for index in 0..A - 1 {
        points[index] = points[index] * V::splat(Points::<A>::WEIGHTS[index]);
    }
    points
}

/// Transforms `$from` x `$from` vectors along both axes. The first expression gives each of them, and the last is
/// evaluated for each row of `$to` results.
macro_rules! both_axes {
    ($from:expr => $to:expr, |$y:ident, $x:ident| $load:expr, |$line:ident| $transform:expr,
     |$index:ident, $row:ident| $store:expr) => {{
        let mut halfway = [[std::mem::MaybeUninit::<V>::uninit(); $from]; $to];
        for $x in 0..$from {
            let mut $line = [V::zero(); $from];
            for $y in 0..$from {
                $line[$y] = $load;
            }
            let column: [V; $to] = $transform;
            for row in 0..$to {
                halfway[row][$x].write(column[row]);
            }
        }
        for $index in 0..$to {
            let mut $line = [V::zero(); $from];
            for column in 0..$from {
                // The loop above has written every element.
                $line[column] = halfway[$index][column].assume_init();
            }
            let $row: [V; $to] = $transform;
            $store
        }
    }};
}

pub(super) use both_axes;
