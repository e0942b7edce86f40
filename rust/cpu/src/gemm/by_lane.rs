//! The microkernel's loops for vectors that [multiply by a lane](Vector::MULTIPLIES_BY_LANE).
//!
//! They load the left operand as whole vectors, along its rows or across them, whichever way its elements are adjacent.
//! Each sum gets its terms in the same order as with broadcasts.

use super::microkernel::{Run, prefetch_ahead};
use crate::kernel::Ptr;
use crate::simd::{Vector, load_strip, unroll};

/// The steps in an iteration of [`add_across_rows`].
const UNROLLED: usize = 2;

/// Adds as much of a run as suits these loops, and returns the rest, which may be empty.
#[inline(always)]
pub unsafe fn add_most<V: Vector, const M: usize, const N: usize>(
    sums: &mut [[V; N]; M],
    starts: &[Ptr; M],
    step: usize,
    panel: Ptr,
    run: Run,
) -> Run {
    let (right, mut done) = (panel + run.right * N * V::LANES, 0);
    // SAFETY: the caller vouches for the run.
    unsafe {
        if step == 1 {
            done = run.length / V::LANES * V::LANES;
            add_along_rows(sums, starts, run.left, right, done);
        } else if M >= V::LANES && (1..M).all(|i| starts[i] == starts[0] + i) {
            done = run.length / UNROLLED * UNROLLED;
            add_across_rows(sums, starts[0] + run.left, step, right, done);
        }
    }
    run.after(done, step)
}

/// For rows of adjacent elements, from `at` on.
#[inline(always)]
unsafe fn add_along_rows<V: Vector, const M: usize, const N: usize>(
    sums: &mut [[V; N]; M],
    starts: &[Ptr; M],
    mut at: usize,
    mut right: Ptr,
    steps: usize,
) {
    // Some vectors of the panel are loaded while the last are multiplied: pairs, if the tile leaves room for them.
    let together = if M * N + M + 4 <= V::REGISTERS { 2 } else { 1 };
    let end = right + steps * N * V::LANES;
    while right != end {
        // SAFETY: by the caller.
        unsafe {
            let mut rows = [V::zero(); M];
            for i in 0..M {
                rows[i] = V::load(starts[i] + at);
            }
            let mut factors = [V::zero(); 16];
            for index in 0..together {
                factors[index] = V::load(right + index * V::LANES);
            }
            unroll!(V::LANES * N, |INDEX| {
                if INDEX.is_multiple_of(together) && INDEX + together < V::LANES * N {
                    for index in INDEX + together..INDEX + 2 * together {
                        factors[index] = V::load(right + index * V::LANES);
                    }
                }
                for i in 0..M {
                    let sum = &mut sums[i][INDEX % N];
                    *sum = rows[i].splat_lane(INDEX / N).mul_add(factors[INDEX], *sum).settled();
                }
            });
        }
        prefetch_ahead(right, V::LANES * N * V::LANES);
        (at, right) = (at + V::LANES, right + V::LANES * N * V::LANES);
    }
}

/// For adjacent rows, as those of a transposed matrix are.
#[inline(always)]
unsafe fn add_across_rows<V: Vector, const M: usize, const N: usize>(
    sums: &mut [[V; N]; M],
    mut left: Ptr,
    step: usize,
    mut right: Ptr,
    steps: usize,
) {
    let end = right + steps * N * V::LANES;
    while right != end {
        unroll!(UNROLLED, |STEP| {
            // SAFETY: by the caller. The last vector overlaps the one before, and stays within the rows.
            unsafe {
                let factors = load_strip::<V, N>(right + STEP * N * V::LANES, V::LANES);
                for i in 0..M {
                    let first = (i / V::LANES * V::LANES).min(M - V::LANES);
                    let factor = V::load(left + first).splat_lane(i - first);
                    for j in 0..N {
                        sums[i][j] = factor.mul_add(factors[j], sums[i][j]);
                    }
                }
            }
            left = left + step;
        });
        prefetch_ahead(right, UNROLLED * N * V::LANES);
        right = right + UNROLLED * N * V::LANES;
    }
}
