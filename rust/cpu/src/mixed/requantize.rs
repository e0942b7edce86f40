//! The epilogue of a narrow product: scales its sums, adds the bias and the addend, applies ReLU and the gate, and rounds
//! to the output's dtype.

use std::ops::Range;

use super::format::{Format, Storage};
use crate::epilogue::Epilogue;
use crate::kernel::{Ptr, Site};
use crate::simd::{Vector, load_strip, with_constant};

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
        let (zero, addend_factor) = (V::splat(self.output.zero), V::splat(self.addend.scale / self.output.scale));
        let floor = if epilogue.relu { zero } else { V::splat(f32::NEG_INFINITY) };
        // Codes saturate at 0.
        let needs_floor = epilogue.relu && (output != Storage::Codes || self.output.zero > 0.0);
        let (outputs, addends, gate_format) = (epilogue.output, epilogue.addend.unwrap_or(Ptr::NULL), self.gate);
        // SAFETY: the caller vouches for the pixels. The sums and the scaling have room for whole vectors.
        unsafe {
            let (factors, offsets) =
                (load_strip::<V, N>(scaling.factors, last), load_strip::<V, N>(scaling.offsets, last));
            for (row, &pixel) in pixels.iter().enumerate() {
                if pixel == NO_PIXEL {
                    continue;
                }
                let (mut strip, at) = (load_strip::<V, N>(start + row * stride, V::LANES), pixel + channel);
                if are_integers {
                    for j in 0..N {
                        strip[j] = strip[j].integers_to_floats();
                    }
                }
                for j in 0..N {
                    strip[j] = strip[j].mul_add(factors[j], offsets[j]);
                }
                if let Some(addend) = addend {
                    addends.add_bytes((at + ahead) * addend.bytes()).prefetch();
                    let addend = addend.load::<V, N>(addends.add_bytes(at * addend.bytes()), last);
                    for j in 0..N {
                        strip[j] = addend[j].mul_add(addend_factor, strip[j]);
                    }
                }
                if needs_floor {
                    for j in 0..N {
                        strip[j] = strip[j].max(floor);
                    }
                }
                if let Some(gate) = gate {
                    let gate = gate_format.storage.load::<V, N>(gate_format.at(gate, at), last);
                    for j in 0..N {
                        strip[j] = gate[j].if_greater(V::splat(gate_format.zero), strip[j], zero);
                    }
                }
                outputs.add_bytes((at + ahead) * output.bytes()).prefetch();
                output.store(strip, outputs.add_bytes(at * output.bytes()), last);
            }
        }
    }
}
