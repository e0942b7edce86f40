//! Arrays, for any processor. The one for bf16 is slower than f32, and only completes the target.

use super::{Dot, Microkernel, Word};
use crate::kernel::Ptr;

pub const INT8: Microkernel = Microkernel::in_registers::<Words<false>, 2>(Word::Shorts, 2);
pub const BF16: Microkernel = Microkernel::in_registers::<Words<true>, 2>(Word::Bf16, 2);

#[derive(Clone, Copy)]
struct Words<const IS_BF16: bool>([u32; 4]);

impl<const IS_BF16: bool> Dot for Words<IS_BF16> {
    const LANES: usize = 4;

    #[inline(never)]
    unsafe fn enter(work: impl FnOnce()) {
        work();
    }

    #[inline(always)]
    unsafe fn zero() -> Self {
        Self([0; 4])
    }

    #[inline(always)]
    unsafe fn load(from: Ptr) -> Self {
        // SAFETY: by the caller.
        Self(unsafe { from.0.cast::<[u32; 4]>().read() })
    }

    #[inline(always)]
    unsafe fn splat(from: Ptr) -> Self {
        // SAFETY: by the caller.
        Self([unsafe { from.0.cast::<u32>().read_unaligned() }; 4])
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr) {
        // SAFETY: by the caller.
        unsafe { to.0.cast::<[u32; 4]>().write(self.0) }
    }

    #[inline(always)]
    unsafe fn dot(mut self, image: Self, filter: Self) -> Self {
        let floats = |word: u32| [word << 16, word & 0xffff_0000].map(f32::from_bits);
        let shorts = |word: u32| [word, word >> 16].map(|half| i32::from(half as i16));
        for (lane, sum) in self.0.iter_mut().enumerate() {
            *sum = if IS_BF16 {
                let (a, b) = (floats(image.0[lane]), floats(filter.0[lane]));
                (f32::from_bits(*sum) + a[0] * b[0] + a[1] * b[1]).to_bits()
            } else {
                let (a, b) = (shorts(image.0[lane]), shorts(filter.0[lane]));
                sum.wrapping_add_signed(a[0] * b[0] + a[1] * b[1])
            };
        }
        self
    }
}
