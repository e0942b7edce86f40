//! Loads and stores of narrow numbers, which become f32 lanes.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "x86_64")]
pub use x86::{first_lanes, round_natively};

use super::MAX_LANES;

/// A `count` is that of the elements that exist. Loads give 0 for the other lanes. A strip has up to four vectors, and
/// elements in each.
pub trait Convert: Copy {
    /// Whole numbers from 0 to 255.
    unsafe fn load_codes(from: *const u8, count: usize) -> Self;
    unsafe fn load_bf16(from: *const u16, count: usize) -> Self;

    /// Rounds to the nearest, a tie to the even one, and saturates. NaN gives 0.
    unsafe fn store_codes<const N: usize>(strip: [Self; N], to: *mut u8, count: usize);

    /// Rounds likewise. `is_native` says that the processor has AVX-512 BF16.
    unsafe fn store_bf16<const N: usize>(strip: [Self; N], to: *mut u16, count: usize, is_native: bool);

    /// The numbers that the lanes' bits are as `i32`.
    fn integers_to_floats(self) -> Self;

    /// The upper half of each lane's bits, as its lower half.
    fn shift_down(self) -> Self;
}

/// Rounds to the nearest, and a tie to the even one.
#[inline(always)]
pub fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fff } else { (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
}

/// For a processor without masks: so many elements, and then zeros.
#[inline(never)]
unsafe fn padded<T: Copy + Default>(from: *const T, count: usize) -> [T; MAX_LANES] {
    let mut elements = [T::default(); MAX_LANES];
    // SAFETY: by the caller, who asks for less than a vector.
    unsafe { elements.as_mut_ptr().copy_from_nonoverlapping(from, count) };
    elements
}

/// Lets `load` read so many lanes, of which only `count` exist.
#[inline(always)]
unsafe fn load_through<T: Copy + Default, R>(
    from: *const T,
    count: usize,
    lanes: usize,
    load: impl Fn(*const T) -> R,
) -> R {
    // SAFETY: by the caller.
    if count >= lanes { load(from) } else { load(unsafe { padded(from, count) }.as_ptr()) }
}

/// Stores the first `count` elements of a register, or all of it.
#[inline(always)]
unsafe fn store_first<T, R: Copy>(register: R, to: *mut T, count: usize) {
    // SAFETY: by the caller.
    unsafe {
        if count * size_of::<T>() >= size_of::<R>() {
            to.cast::<R>().write_unaligned(register);
        } else {
            let copy = register;
            to.copy_from_nonoverlapping((&raw const copy).cast(), count);
        }
    }
}
