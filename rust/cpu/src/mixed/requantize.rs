//! The epilogue of a narrow product: scales its sums, adds the bias and the addend, applies ReLU and the gate, and rounds
//! to the output's dtype.

use std::ops::Range;

use super::format::{Format, Storage};
use crate::epilogue::Epilogue;
use crate::kernel::{Ptr, Site};
use crate::simd::{Vector, load_strip, unroll, with_constant};

/// Marks a row of sums that belongs to no pixel.
pub const NO_PIXEL: usize = usize::MAX;

#[derive(Clone, Copy)]
pub struct Requantizer {
    pub input: Format,
    pub output: Format,
    addend: Format,
    gate: Format,
}

/// For each column: `raw output = sum * factor + offset`. Both have room for a strip beyond the last.
#[derive(Clone, Copy)]
pub struct Scaling {
    pub factors: Ptr,
    pub offsets: Ptr,
}

impl Scaling {
    #[inline(always)]
    pub fn at(self, column: usize) -> Self {
        Self { factors: self.factors + column, offsets: self.offsets + column }
    }
}

/// A block of sums, and where they go.
#[derive(Clone, Copy)]
pub struct Sums<'a> {
    pub start: Ptr,
    pub stride: usize,
    pub are_integers: bool,
    /// For each row, the index of its pixel's first element in the output.
    pub pixels: &'a [usize],
    /// The output's channel for the first column, and the columns: at most four vectors.
    pub channel: usize,
    pub count: usize,
    pub scaling: Scaling,
    /// The elements from each pixel to one that is worth prefetching.
    pub ahead: usize,
}

impl Requantizer {
    pub fn new(site: Site<'_>) -> Self {
        let (node, epilogue) = (site.node, site.node.epilogue);
        let [input, output, addend, gate] =
            [Some(node.inputs[0]), Some(node.outputs[0]), epilogue.addend, epilogue.gate]
                .map(|value| value.map_or(Format::F32, |value| Format::of(site, value)));
        Self { input, output, addend, gate }
    }

    /// Writes the scaling of some channels. Each has a weight scale in `scales`, and in `excess` what the zero point has
    /// added to its sums.
    #[inline(always)]
    pub unsafe fn prepare(&self, epilogue: &Epilogue, channels: Range<usize>, scales: Ptr, excess: Ptr, to: Scaling) {
        let inverse = self.output.scale.recip();
        let (factor, zero) =
            (self.input.scale * inverse, self.output.zero - self.addend.zero * self.addend.scale * inverse);
        let count = channels.len();
        // SAFETY: by the caller.
        let (scales, excess, factors, offsets, bias) = unsafe {
            let read = |from: Ptr| std::slice::from_raw_parts(from.0, count);
            let write = |to: Ptr| std::slice::from_raw_parts_mut(to.0, count);
            (
                read(scales),
                read(excess),
                write(to.factors),
                write(to.offsets),
                epilogue.bias.map(|bias| read(bias + channels.start)),
            )
        };
        for column in 0..count {
            factors[column] = scales[column] * factor;
            offsets[column] = zero - excess[column] * factors[column];
        }
        for (offset, bias) in offsets.iter_mut().zip(bias.unwrap_or_default()) {
            *offset += bias * inverse;
        }
    }

    pub unsafe fn store<V: Vector>(&self, epilogue: &Epilogue, sums: &Sums<'_>) {
        // SAFETY: by the caller.
        with_constant!(N = sums.count.div_ceil(V::LANES), [1, 2, 3] else 4, unsafe { self.store_strips::<V, N>(epilogue, sums) });
    }

    unsafe fn store_strips<V: Vector, const N: usize>(&self, epilogue: &Epilogue, sums: &Sums<'_>) {
        let (output, addend) = (self.output.storage, epilogue.addend.map(|_| self.addend.storage));
        let is_usual = sums.count == N * V::LANES && epilogue.gate.is_none();
        // The usual cases get loops without branches.
        macro_rules! rows {
            ($output:expr, $addend:expr, $gate:expr, $last:expr) => {
                V::enter(
                    #[inline(always)]
                    // SAFETY: by the caller.
                    move || unsafe { self.rows::<V, N>(epilogue, sums, $output, $addend, $gate, $last) },
                )
            };
        }
        const NATIVE: Storage = Storage::Bf16 { is_native: true };
        match (output, addend) {
            (Storage::Codes, None) if is_usual => rows!(Storage::Codes, None, None, V::LANES),
            (Storage::Codes, Some(Storage::Codes)) if is_usual => {
                rows!(Storage::Codes, Some(Storage::Codes), None, V::LANES)
            }
            (NATIVE, None) if const { V::LANES == 16 } && is_usual => rows!(NATIVE, None, None, V::LANES),
            (NATIVE, Some(NATIVE)) if const { V::LANES == 16 } && is_usual => {
                rows!(NATIVE, Some(NATIVE), None, V::LANES)
            }
            _ => rows!(output, addend, epilogue.gate, sums.count - (N - 1) * V::LANES),
        }
    }

    #[inline(always)]
    unsafe fn rows<V: Vector, const N: usize>(
        &self,
        epilogue: &Epilogue,
        sums: &Sums<'_>,
        output: Storage,
        addend: Option<Storage>,
        gate: Option<Ptr>,
        last: usize,
    ) {
        let Sums { start, stride, are_integers, pixels, channel, scaling, ahead, .. } = *sums;
        let (writer, gate_format) = (self.writer(epilogue), self.gate);
        // SAFETY: the caller vouches for the pixels. The sums and the scaling have room for whole vectors.
        unsafe {
            let (factors, offsets) =
                (load_strip::<V, N>(scaling.factors, last), load_strip::<V, N>(scaling.offsets, last));
            for (row, &pixel) in pixels.iter().enumerate() {
                if pixel == NO_PIXEL {
                    continue;
                }
                let (mut tile, at) = ([load_strip::<V, N>(start + row * stride, V::LANES)], pixel + channel);
                for j in 0..N {
                    let sum = if are_integers { tile[0][j].integers_to_floats() } else { tile[0][j] };
                    tile[0][j] = sum.mul_add(factors[j], offsets[j]);
                }
                if let Some(addend) = addend {
                    writer.addends.add_bytes((at + ahead) * addend.bytes()).prefetch();
                    writer.add(addend, [at], &mut tile, last);
                }
                writer.clamp(&mut tile);
                if let Some(gate) = gate {
                    let gate = gate_format.storage.load::<V, N>(gate_format.at(gate, at), last);
                    for j in 0..N {
                        tile[0][j] = gate[j].if_greater(V::splat(gate_format.zero), tile[0][j], V::splat(writer.zero));
                    }
                }
                writer.outputs.add_bytes((at + ahead) * output.bytes()).prefetch();
                writer.put(output, [at], tile, last);
            }
        }
    }

    #[inline(always)]
    pub fn writer(&self, epilogue: &Epilogue) -> Writer {
        let Format { storage: output, zero, scale } = self.output;
        Writer {
            outputs: epilogue.output,
            output,
            addends: epilogue.addend.unwrap_or(Ptr::NULL),
            addend: epilogue.addend.map(|_| self.addend.storage),
            addend_factor: self.addend.scale / scale,
            zero,
            // Codes saturate at 0.
            clamps: epilogue.relu && (output != Storage::Codes || zero > 0.0),
        }
    }
}

/// What follows the scaling, but for the gate. A tile has a strip for each pixel, given by its first element's index.
#[derive(Clone, Copy)]
pub struct Writer {
    outputs: Ptr,
    output: Storage,
    addends: Ptr,
    addend: Option<Storage>,
    addend_factor: f32,
    zero: f32,
    clamps: bool,
}

impl Writer {
    /// Prefetches what a strip of up to 64 channels will touch.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn prefetch<const M: usize>(&self, pixels: [usize; M], channels: usize) {
        for line in (0..channels * self.output.bytes()).step_by(64) {
            for i in 0..M {
                self.outputs.add_bytes(pixels[i] * self.output.bytes() + line).prefetch_for_write();
            }
        }
        let Some(addend) = self.addend else { return };
        for line in (0..channels * addend.bytes()).step_by(64) {
            for i in 0..M {
                self.addends.add_bytes(pixels[i] * addend.bytes() + line).prefetch_l1::<0>();
            }
        }
    }

    /// All loads come before all stores, so a pixel may be repeated.
    #[inline(always)]
    pub unsafe fn store<V: Vector, const M: usize, const N: usize>(
        &self,
        pixels: [usize; M],
        mut tile: [[V; N]; M],
        last: usize,
    ) {
        const NATIVE: Storage = Storage::Bf16 { is_native: true };
        const EMULATED: Storage = Storage::Bf16 { is_native: false };
        // SAFETY: by the caller. Each storage is a constant, so that a tile takes one branch and not one a row.
        unsafe {
            match self.addend {
                None => {}
                Some(Storage::Codes) => self.add(Storage::Codes, pixels, &mut tile, last),
                Some(Storage::Bf16 { .. }) => self.add(NATIVE, pixels, &mut tile, last),
                Some(Storage::F32) => self.add(Storage::F32, pixels, &mut tile, last),
            }
            self.clamp(&mut tile);
            match self.output {
                Storage::Codes => self.put(Storage::Codes, pixels, tile, last),
                NATIVE => self.put(NATIVE, pixels, tile, last),
                EMULATED => self.put(EMULATED, pixels, tile, last),
                Storage::F32 => self.put(Storage::F32, pixels, tile, last),
            }
        }
    }

    #[inline(always)]
    unsafe fn add<V: Vector, const M: usize, const N: usize>(
        &self,
        storage: Storage,
        pixels: [usize; M],
        tile: &mut [[V; N]; M],
        last: usize,
    ) {
        unroll!(M, |I| {
            // SAFETY: by the caller.
            let addend = unsafe { storage.load::<V, N>(self.addends.add_bytes(pixels[I] * storage.bytes()), last) };
            for j in 0..N {
                tile[I][j] = addend[j].mul_add(V::splat(self.addend_factor), tile[I][j]);
            }
        });
    }

    #[inline(always)]
    fn clamp<V: Vector, const M: usize, const N: usize>(&self, tile: &mut [[V; N]; M]) {
        if self.clamps {
            for i in 0..M {
                for j in 0..N {
                    tile[i][j] = tile[i][j].max(V::splat(self.zero));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn put<V: Vector, const M: usize, const N: usize>(
        &self,
        storage: Storage,
        pixels: [usize; M],
        tile: [[V; N]; M],
        last: usize,
    ) {
        unroll!(M, |I| {
            // SAFETY: by the caller.
            unsafe { storage.store(tile[I], self.outputs.add_bytes(pixels[I] * storage.bytes()), last) };
        });
    }
}
