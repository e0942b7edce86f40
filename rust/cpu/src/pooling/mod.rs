//! Pooling of channels-last images, and its gradient. Vectors run across the channels.

mod forward;
mod gradient;

use std::mem::MaybeUninit;

use ferrocaffe_engine::ir::DType;

use crate::kernel::Ptr;
use crate::simd::{MAX_LANES, Vector, load_strip, store_strip};
pub use forward::forward;
pub use gradient::gradient;

/// The argmax of a step.
#[derive(Clone, Copy)]
struct Argmax {
    start: Ptr,
    dtype: DType,
    count: usize,
}

impl Argmax {
    #[inline(always)]
    unsafe fn load<V: Vector, const N: usize>(&self, offset: usize, last: usize) -> [V; N] {
        let mut strip = [V::zero(); N];
        // SAFETY: the caller vouches for the strip. Whole vectors are read only where the tensor has them.
        unsafe {
            if self.dtype == DType::U8 && offset + N * V::LANES <= self.count {
                for j in 0..N {
                    strip[j] = V::load_bytes(self.start.0.cast::<u8>().add(offset + j * V::LANES));
                }
                return strip;
            }
            if self.dtype == DType::F32 {
                return load_strip(self.start + offset, last);
            }
            let mut widened = MaybeUninit::<[V; N]>::uninit();
            widen(self.start.0.cast::<u8>().add(offset), Ptr(widened.as_mut_ptr().cast()), (N - 1) * V::LANES + last);
            load_strip(Ptr(widened.as_mut_ptr().cast()), last)
        }
    }

    /// It may overwrite bytes beyond the strip up to `spare`, as they are the task's own and yet to be written.
    #[inline(always)]
    unsafe fn store<V: Vector, const N: usize>(&self, offset: usize, strip: [V; N], last: usize, spare: usize) {
        let bytes = self.start.0.cast::<u8>().wrapping_add(offset);
        // SAFETY: by the caller.
        unsafe {
            if self.dtype == DType::F32 {
                return store_strip(strip, self.start + offset, last);
            }
            let (mut padded, fits) = ([0; MAX_LANES], last == V::LANES || offset + N * V::LANES <= spare);
            for j in 0..N {
                strip[j].store_bytes(if fits || j + 1 < N { bytes.add(j * V::LANES) } else { padded.as_mut_ptr() });
            }
            if !fits {
                bytes.add((N - 1) * V::LANES).copy_from_nonoverlapping(padded.as_ptr(), last);
            }
        }
    }
}

#[inline(always)]
unsafe fn widen(from: *const u8, to: Ptr, count: usize) {
    for index in 0..count {
        // SAFETY: by the caller. A volatile read keeps this rare loop from being unrolled into every kernel.
        unsafe { (to + index).write(from.add(index).read_volatile().into()) };
    }
}
