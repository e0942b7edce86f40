//! The innermost loops of every product: a tile of sums in registers.
//!
//! The left operand is read where it lies, one number at a time, so its rows may be any pixels of an image and its
//! depth any taps of a window. That is why convolution needs no unfolded copy.

use std::ops::Range;

use super::Panels;
use crate::kernel::{Ptr, pieces};
use crate::simd::Vector;
use crate::sink::Sink;

/// So many rows make whole tiles of every height.
pub const ROW_GROUP: usize = 24;

/// Where a row starts in the left operand and in the output.
#[derive(Clone, Copy, Default)]
pub struct Row {
    pub left: usize,
    pub output: usize,
}

/// A stretch of the depth along which both operands advance evenly.
#[derive(Clone, Copy)]
pub struct Run {
    /// From the start of a row, in elements.
    pub left: usize,
    /// The row of the panels.
    pub right: usize,
    /// At least 1.
    pub length: usize,
}

#[derive(Clone)]
pub struct Product<'a, V> {
    pub left: Ptr,
    /// The distance between neighbours within a run of the left operand.
    pub step: usize,
    pub runs: &'a [Run],
    pub right: Ptr,
    pub panels: Panels<V>,
    /// The panels to multiply by.
    pub chosen: Range<usize>,
    /// Seen from column 0.
    pub sink: Sink,
}

/// A product with one panel.
struct PanelProduct<'a> {
    left: Ptr,
    step: usize,
    runs: &'a [Run],
    panel: Ptr,
    sink: Sink,
    last: usize,
}

impl<V: Vector> Product<'_, V> {
    /// Computes evenly spaced rows.
    #[inline(always)]
    pub unsafe fn multiply_spaced(&self, rows: Range<usize>, spacing: Row) {
        let mut group = [Row::default(); ROW_GROUP];
        for rows in pieces(rows, ROW_GROUP) {
            for (place, row) in group.iter_mut().zip(rows.clone()) {
                *place = Row { left: row * spacing.left, output: row * spacing.output };
            }
            // SAFETY: by the caller.
            unsafe { self.multiply(&group[..rows.len()]) };
        }
    }

    /// Computes some rows, at best [`ROW_GROUP`].
    ///
    /// # Safety
    /// Each run must lie within the panels and, from each row, within the left operand. The sink must have the rows.
    #[inline(never)]
    pub unsafe fn multiply(&self, rows: &[Row]) {
        let Self { left, step, runs, .. } = *self;
        for index in self.chosen.clone() {
            let (columns, start, width) = self.panels.panel(index);
            let (sink, last) = (self.sink.at_channel(columns.start), columns.len() + V::LANES - width);
            let product = PanelProduct { left, step, runs, panel: self.right + start, sink, last };
            // SAFETY: by the caller.
            unsafe {
                match width / V::LANES {
                    1 => product.tiles::<V, 8, 1>(rows),
                    2 if V::REGISTERS == 16 => product.tiles::<V, 6, 2>(rows),
                    _ if V::REGISTERS == 16 => product.tiles::<V, 4, 3>(rows),
                    2 => product.tiles::<V, 8, 2>(rows),
                    3 => product.tiles::<V, 8, 3>(rows),
                    _ => product.tiles::<V, 6, 4>(rows),
                }
            }
        }
    }
}

impl PanelProduct<'_> {
    /// Covers the rows with tiles of `M` rows and `N` vectors, and lower ones at the end.
    #[inline(always)]
    unsafe fn tiles<V: Vector, const M: usize, const N: usize>(&self, mut rows: &[Row]) {
        while !rows.is_empty() {
            // SAFETY: by the caller.
            let done = unsafe {
                match rows.len() {
                    1 | 2 => self.tile::<V, 2, N>(rows),
                    3 | 4 => self.tile::<V, 4, N>(rows),
                    7 | 8 if M == 6 => self.tile::<V, 4, N>(rows),
                    _ => self.tile::<V, M, N>(rows),
                }
            };
            rows = &rows[done..];
        }
    }

    /// Computes the first `M` rows, and returns how many there were. Missing ones repeat the last.
    #[inline(always)]
    unsafe fn tile<V: Vector, const M: usize, const N: usize>(&self, rows: &[Row]) -> usize {
        let count = rows.len().min(M);
        V::enter(
            #[inline(always)]
            || {
                let mut starts = [Ptr::NULL; M];
                for i in 0..M {
                    starts[i] = self.left + rows[i.min(count - 1)].left;
                }
                let mut sums = [[V::zero(); N]; M];
                let step = self.step;
                // SAFETY: by the caller; panels are padded to whole vectors.
                unsafe {
                    for run in self.runs {
                        let (mut at, mut right) = (run.left, self.panel + run.right * N * V::LANES);
                        let end = right + run.length * N * V::LANES;
                        loop {
                            add_products(&mut sums, &starts, at, right);
                            (at, right) = (at + step, right + N * V::LANES);
                            if right == end {
                                break;
                            }
                        }
                    }
                    let mut offsets = [0; M];
                    for i in 0..M {
                        offsets[i] = rows[i.min(count - 1)].output;
                    }
                    self.sink.store_rows(offsets, sums, self.last);
                }
            },
        );
        count
    }
}

#[inline(always)]
unsafe fn add_products<V: Vector, const M: usize, const N: usize>(
    sums: &mut [[V; N]; M],
    starts: &[Ptr; M],
    at: usize,
    right: Ptr,
) {
    // SAFETY: by the caller.
    unsafe {
        let factors = crate::simd::load_strip::<V, N>(right, V::LANES);
        for i in 0..M {
            let factor = V::splat((starts[i] + at).read());
            for j in 0..N {
                sums[i][j] = factor.mul_add(factors[j], sums[i][j]);
                if M * N + N + 1 == V::REGISTERS {
                    sums[i][j] = sums[i][j].settled();
                }
            }
        }
    }
}
