//! Stores results from registers, fused with the bias, the addend, ReLU and the gate.

use crate::kernel::Ptr;
use crate::simd::{Vector, load_strip, store_strip};

/// An output, and what is applied to each value on its way there.
///
/// A store is safe if the output has the elements and they are the task's own, and if the bias has as many elements as
/// are stored in a row.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    pub output: Ptr,
    pub bias: Option<Ptr>,
    pub addend: Option<Ptr>,
    pub relu: bool,
    pub gate: Option<Ptr>,
}

impl Epilogue {
    #[inline(always)]
    pub fn plain(output: Ptr) -> Self {
        Self { output, bias: None, addend: None, relu: false, gate: None }
    }

    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.bias.is_none() && self.addend.is_none() && !self.relu && self.gate.is_none()
    }

    /// Advanced to a later element of the same channel.
    #[inline(always)]
    pub fn at(&self, offset: usize) -> Self {
        let moved = |place: Ptr| place + offset;
        Self { output: moved(self.output), addend: self.addend.map(moved), gate: self.gate.map(moved), ..*self }
    }

    /// Advanced to a later channel of the same pixel.
    #[inline(always)]
    pub fn at_channel(&self, channel: usize) -> Self {
        Self { bias: self.bias.map(|bias| bias + channel), ..self.at(channel) }
    }

    /// For one part of a sum that accumulates in the output. The addend may alias the output, so it is added with the
    /// first part.
    #[inline(always)]
    pub fn for_partial_sum(&self, is_first: bool, is_last: bool) -> Self {
        Self {
            output: self.output,
            bias: self.bias.filter(|_| is_first),
            addend: if is_first { self.addend } else { Some(self.output) },
            relu: self.relu && is_last,
            gate: self.gate.filter(|_| is_last),
        }
    }

    /// Stores a strip at each offset. All loads come before all stores, so an offset may be repeated.
    #[inline(always)]
    pub unsafe fn store_rows<V: Vector, const M: usize, const N: usize>(
        &self,
        offsets: [usize; M],
        mut rows: [[V; N]; M],
        last: usize,
    ) {
        // SAFETY: by the caller; the addend and the gate have the output's shape.
        unsafe {
            if let Some(bias) = self.bias {
                let bias = load_strip::<V, N>(bias, last);
                for i in 0..M {
                    for j in 0..N {
                        rows[i][j] = rows[i][j] + bias[j];
                    }
                }
            }
            if let Some(addend) = self.addend {
                for i in 0..M {
                    let addend = load_strip::<V, N>(addend + offsets[i], last);
                    for j in 0..N {
                        rows[i][j] = rows[i][j] + addend[j];
                    }
                }
            }
            if self.relu {
                for i in 0..M {
                    for j in 0..N {
                        rows[i][j] = rows[i][j].relu();
                    }
                }
            }
            if let Some(gate) = self.gate {
                for i in 0..M {
                    let gate = load_strip::<V, N>(gate + offsets[i], last);
                    for j in 0..N {
                        rows[i][j] = gate[j].if_greater(V::zero(), rows[i][j], V::zero());
                    }
                }
            }
            let output = self.output;
            for i in 0..M {
                store_strip(rows[i], output + offsets[i], last);
            }
        }
    }

    #[inline(always)]
    pub unsafe fn store_strip<V: Vector, const N: usize>(&self, offset: usize, strip: [V; N], last: usize) {
        // SAFETY: by the caller.
        unsafe { self.store_rows([offset], [strip], last) }
    }

    /// Stores `count` elements, or a whole vector if that is fewer.
    #[inline(always)]
    pub unsafe fn store<V: Vector>(&self, offset: usize, vector: V, count: usize) {
        // SAFETY: by the caller.
        unsafe { self.store_rows([offset], [[vector]], count) }
    }

    /// Stores a run of elements, or of zeros. There must be no bias.
    #[inline(always)]
    pub unsafe fn store_run<V: Vector>(&self, offset: usize, from: Option<Ptr>, count: usize) {
        let mut at = 0;
        // SAFETY: by the caller.
        unsafe {
            while at + 4 * V::LANES <= count {
                let strip = if let Some(from) = from { load_strip(from + at, V::LANES) } else { [V::zero(); 4] };
                self.store_strip(offset + at, strip, V::LANES);
                at += 4 * V::LANES;
            }
            while at < count {
                let vector = if let Some(from) = from { V::load_up_to(from + at, count - at) } else { V::zero() };
                self.store(offset + at, vector, count - at);
                at += V::LANES;
            }
        }
    }
}
