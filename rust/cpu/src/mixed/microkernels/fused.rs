//! Microkernels whose epilogue works on their registers.

use std::marker::PhantomData;

use super::{Block, Dot, Microkernel, Sink, multiply_into};
use crate::mixed::requantize::{Sums, Writer};
use crate::simd::Vector;

/// The words of a depth so long that a tile's own output arrives while it is summed.
const LONG_DEPTH: usize = 48;

impl Microkernel {
    /// [`Dot::enter`] must enable the instructions of `V`, which is the same register.
    pub(super) const fn fusing<D: Dot, V: Vector, const N: usize, const IS_BF16: bool>(self) -> Self {
        assert!(size_of::<D>() == size_of::<V>());
        Self { fused: Some(multiply::<D, V, N, IS_BF16>), ..self }
    }
}

unsafe fn multiply<D: Dot, V: Vector, const N: usize, const IS_BF16: bool>(
    block: &Block<'_>,
    sums: &Sums<'_>,
    writer: &Writer,
) {
    let ahead = if block.runs.len() * block.words < LONG_DEPTH { sums.ahead } else { 0 };
    // SAFETY: by the caller.
    unsafe { multiply_into::<D, N>(block, Output::<V, IS_BF16> { sums, writer, ahead, vector: PhantomData }) }
}

#[derive(Clone, Copy)]
struct Output<'a, V, const IS_BF16: bool> {
    sums: &'a Sums<'a>,
    writer: &'a Writer,
    ahead: usize,
    vector: PhantomData<V>,
}

impl<V, const IS_BF16: bool> Output<'_, V, IS_BF16> {
    /// Missing rows repeat the last.
    #[inline(always)]
    fn pixels<const M: usize>(self, first: usize, offset: usize) -> [usize; M] {
        let (all, mut pixels) = (self.sums.pixels, [0; M]);
        for i in 0..M {
            pixels[i] = all[(first + i).min(all.len() - 1)] + self.sums.channel + offset;
        }
        pixels
    }
}

impl<D: Dot, V: Vector, const IS_BF16: bool> Sink<D> for Output<'_, V, IS_BF16> {
    #[inline(always)]
    fn expect<const M: usize>(self, first: usize) {
        self.writer.prefetch::<M>(self.pixels(first, self.ahead), self.sums.count);
    }

    #[inline(always)]
    unsafe fn take<const M: usize, const N: usize>(self, first: usize, sums: [[D; N]; M]) {
        let (&Sums { count, scaling, .. }, mut tile) = (self.sums, [[V::zero(); N]; M]);
        // SAFETY: the caller vouches for the pixels, and the scaling has room for whole vectors. Any bits are floats.
        unsafe {
            for j in 0..N {
                let (factor, offset) =
                    (V::load(scaling.factors + j * V::LANES), V::load(scaling.offsets + j * V::LANES));
                for i in 0..M {
                    let sum = std::mem::transmute_copy::<D, V>(&sums[i][j]);
                    tile[i][j] = if IS_BF16 { sum } else { sum.integers_to_floats() }.mul_add(factor, offset);
                }
            }
            match count == N * V::LANES {
                true => self.writer.store(self.pixels(first, 0), tile, V::LANES),
                false => self.writer.store(self.pixels(first, 0), tile, count - (N - 1) * V::LANES),
            }
        }
    }
}
