//! Tensors of any dtype, read and written as vectors of f32.

use ferrocaffe_engine::ir::{DType, ValueId};

use crate::kernel::{Ptr, Site};
use crate::simd::{self, Vector, with_constant};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    F32,
    Bf16 { is_native: bool },
    Codes,
}

/// How a tensor holds its numbers. Each is `(raw - zero) * scale`, where the raw value is the code or the float itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub storage: Storage,
    pub zero: f32,
    pub scale: f32,
}

impl Format {
    pub const F32: Self = Self { storage: Storage::F32, zero: 0.0, scale: 1.0 };

    pub fn of(site: Site<'_>, value: ValueId) -> Self {
        match site.plan.tensor(value).dtype {
            DType::Bf16 => Self { storage: Storage::Bf16 { is_native: site.extension.has_bf16() }, ..Self::F32 },
            DType::Quantized(codes) => {
                Self { storage: Storage::Codes, zero: codes.zero_point().into(), scale: codes.scale() }
            }
            _ => Self::F32,
        }
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.storage.bytes()
    }

    /// The place of an element.
    #[inline(always)]
    pub fn at(self, start: Ptr, index: usize) -> Ptr {
        start.add_bytes(index * self.bytes())
    }

    /// One number.
    pub unsafe fn read(self, from: Ptr) -> f32 {
        // SAFETY: by the caller.
        unsafe {
            match self.storage {
                Storage::F32 => from.read(),
                Storage::Bf16 { .. } => f32::from_bits(u32::from(from.0.cast::<u16>().read()) << 16),
                Storage::Codes => (f32::from(from.0.cast::<u8>().read()) - self.zero) * self.scale,
            }
        }
    }
}

impl Storage {
    #[inline(always)]
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 { .. } => 2,
            Self::Codes => 1,
        }
    }

    /// Raw values, as [`simd::load_strip`].
    #[inline(always)]
    pub unsafe fn load<V: Vector, const N: usize>(self, from: Ptr, last: usize) -> [V; N] {
        let mut strip = [V::zero(); N];
        // SAFETY: by the caller.
        unsafe {
            match self {
                Self::F32 => strip = simd::load_strip(from, last),
                Self::Bf16 { .. } => {
                    for j in 0..N {
                        strip[j] = V::load_bf16(
                            from.0.cast::<u16>().add(j * V::LANES),
                            if j + 1 < N { V::LANES } else { last },
                        );
                    }
                }
                Self::Codes => {
                    for j in 0..N {
                        strip[j] = V::load_codes(
                            from.0.cast::<u8>().add(j * V::LANES),
                            if j + 1 < N { V::LANES } else { last },
                        );
                    }
                }
            }
        }
        strip
    }

    /// Rounds raw values, and stores them as [`simd::store_strip`] does.
    #[inline(always)]
    pub unsafe fn store<V: Vector, const N: usize>(self, strip: [V; N], to: Ptr, last: usize) {
        let count = (N - 1) * V::LANES + last;
        // SAFETY: by the caller.
        unsafe {
            match self {
                Self::F32 => simd::store_strip(strip, to, last),
                Self::Bf16 { is_native } => V::store_bf16(strip, to.0.cast(), count, is_native),
                Self::Codes => V::store_codes(strip, to.0.cast(), count),
            }
        }
    }
}

/// From one format to another.
#[derive(Clone, Copy, Debug)]
pub struct Conversion {
    pub from: Format,
    pub to: Format,
    factor: f32,
}

impl Conversion {
    pub fn new(from: Format, to: Format) -> Self {
        Self { from, to, factor: from.scale / to.scale }
    }

    /// The raw values of the target for those of the source.
    #[inline(always)]
    pub fn apply<V: Vector, const N: usize>(&self, mut strip: [V; N]) -> [V; N] {
        if self.from.storage == Storage::Codes || self.to.storage == Storage::Codes {
            for j in 0..N {
                strip[j] = (strip[j] - V::splat(self.from.zero)).mul_add(V::splat(self.factor), V::splat(self.to.zero));
            }
        }
        strip
    }

    /// Converts rows of consecutive elements. `strides` are the elements between rows, in the source and the target.
    pub unsafe fn rows<V: Vector>(&self, from: Ptr, to: Ptr, [rows, count]: [usize; 2], strides: [usize; 2]) {
        let this = *self;
        V::enter(
            #[inline(always)]
            // SAFETY: by the caller.
            move || unsafe {
                let (whole, rest) = (count / (4 * V::LANES) * 4 * V::LANES, count % (4 * V::LANES));
                for row in 0..rows {
                    let (from, to) = (this.from.at(from, row * strides[0]), this.to.at(to, row * strides[1]));
                    if this.from == this.to {
                        copy_bytes(from, to, count * this.to.bytes());
                        continue;
                    }
                    for at in (0..whole).step_by(4 * V::LANES) {
                        this.strip::<V, 4>(this.from.at(from, at), this.to.at(to, at), V::LANES);
                    }
                    if rest > 0 {
                        let (from, to, last) =
                            (this.from.at(from, whole), this.to.at(to, whole), (rest - 1) % V::LANES + 1);
                        with_constant!(N = rest.div_ceil(V::LANES), [1, 2, 3] else 4, this.strip::<V, N>(from, to, last));
                    }
                }
            },
        );
    }

    pub unsafe fn run<V: Vector>(&self, from: Ptr, to: Ptr, count: usize) {
        // SAFETY: by the caller.
        unsafe { self.rows::<V>(from, to, [1, count], [0; 2]) }
    }

    #[inline(always)]
    unsafe fn strip<V: Vector, const N: usize>(&self, from: Ptr, to: Ptr, last: usize) {
        // SAFETY: by the caller.
        unsafe { self.to.storage.store(self.apply(self.from.storage.load::<V, N>(from, last)), to, last) }
    }
}

/// Copies between ranges that do not overlap. For short runs it is much quicker than a call of `memcpy`.
#[inline(always)]
pub unsafe fn copy_bytes(from: Ptr, to: Ptr, count: usize) {
    /// The last piece overlaps the one before.
    #[inline(always)]
    unsafe fn in_pieces<const N: usize>(from: Ptr, to: Ptr, count: usize) {
        let mut at = 0;
        while at < count {
            let within = at.min(count - N);
            // SAFETY: by the caller, who has at least one piece.
            unsafe {
                to.add_bytes(within).0.cast::<[u8; N]>().write(from.add_bytes(within).0.cast::<[u8; N]>().read())
            };
            at += N;
        }
    }
    // SAFETY: by the caller.
    unsafe {
        match count {
            64.. => in_pieces::<64>(from, to, count),
            16.. => in_pieces::<16>(from, to, count),
            _ => to.0.cast::<u8>().copy_from_nonoverlapping(from.0.cast(), count),
        }
    }
}
