//! The GEMM microkernel: a tile of accumulators in registers.
//!
//! The left operand is read in place, so its rows may be any pixels of an image and its depth any taps of a window.
//! So a convolution is an implicit GEMM, with no im2col.

use std::ops::Range;

use super::{Panel, Panels, Prefetcher, by_lane};
use crate::epilogue::Epilogue;
use crate::kernel::{LINE, Ptr, pieces};
use crate::simd::{Vector, unroll};

/// So many rows make whole tiles of every height.
pub const ROW_GROUP: usize = 24;

/// In elements, for prefetching a panel into L1. The hardware prefetcher is too late.
const PREFETCH_DISTANCE: usize = 384;

/// Where a row starts in the left operand and in the output.
#[derive(Clone, Copy, Default)]
pub struct Row {
    pub left: usize,
    pub output: usize,
}

/// A range of the depth (K) over which both operands have a constant stride.
#[derive(Clone, Copy)]
pub struct Run {
    /// From the start of a row, in elements.
    pub left: usize,
    /// The row of the panels.
    pub right: usize,
    /// At least 1.
    pub length: usize,
}

impl Run {
    /// What is left after so many steps, which may be nothing.
    #[inline(always)]
    pub(super) fn after(self, steps: usize, step: usize) -> Self {
        Self { left: self.left + steps * step, right: self.right + steps, length: self.length - steps }
    }
}

#[derive(Clone)]
pub struct Gemm<'a, V> {
    pub left: Ptr,
    /// The distance between neighbours within a run of the left operand.
    pub step: usize,
    pub runs: &'a [Run],
    pub right: Ptr,
    pub panels: Panels<V>,
    /// The panels to multiply by.
    pub chosen: Range<usize>,
    /// Seen from column 0.
    pub epilogue: Epilogue,
}

/// A GEMM with one panel.
struct Microkernel<'a> {
    left: Ptr,
    step: usize,
    runs: &'a [Run],
    /// About how many steps all runs have, if they are so short that one fetch serves them all.
    short_runs: Option<usize>,
    panel: Ptr,
    epilogue: Epilogue,
    last: usize,
}

impl<V: Vector> Gemm<'_, V> {
    /// Computes evenly spaced rows.
    #[inline(always)]
    pub unsafe fn multiply_spaced(&self, rows: Range<usize>, spacing: Row, prefetcher: &mut Prefetcher) {
        let mut group = [Row::default(); ROW_GROUP];
        for rows in pieces(rows, ROW_GROUP) {
            for (place, row) in group.iter_mut().zip(rows.clone()) {
                *place = Row { left: row * spacing.left, output: row * spacing.output };
            }
            // SAFETY: by the caller.
            unsafe { self.multiply(&group[..rows.len()], prefetcher) };
        }
    }

    /// Computes some rows, at best [`ROW_GROUP`].
    ///
    /// # Safety
    /// Each run must lie within the panels and, from each row, within the left operand. The output must have the rows.
    #[inline(never)]
    pub unsafe fn multiply(&self, rows: &[Row], prefetcher: &mut Prefetcher) {
        let Self { left, step, runs, .. } = *self;
        let short_runs =
            runs.first().filter(|run| run.length <= prefetcher.interval).map(|run| run.length * runs.len());
        for index in self.chosen.clone() {
            let Panel { columns, start, width } = self.panels.panel(index);
            let epilogue = self.epilogue.at_channel(columns.start);
            let last = columns.len() + V::LANES - width;
            let gemm = Microkernel { left, step, runs, short_runs, panel: self.right + start, epilogue, last };
            // SAFETY: by the caller.
            unsafe {
                match width / V::LANES {
                    1 => gemm.cover::<V, 8, 1>(rows, prefetcher),
                    2 if const { V::REGISTERS == 16 } => gemm.cover::<V, 6, 2>(rows, prefetcher),
                    _ if const { V::REGISTERS == 16 } => gemm.cover::<V, 4, 3>(rows, prefetcher),
                    2 => gemm.cover::<V, 8, 2>(rows, prefetcher),
                    // Each row takes a register too.
                    3 if const { V::MULTIPLIES_BY_LANE } => gemm.cover::<V, 6, 3>(rows, prefetcher),
                    3 => gemm.cover::<V, 8, 3>(rows, prefetcher),
                    _ => gemm.cover::<V, 6, 4>(rows, prefetcher),
                }
            }
        }
    }
}

impl Microkernel<'_> {
    /// Covers the rows with tiles of `M` rows and `N` vectors, and shorter ones at the end.
    #[inline(always)]
    unsafe fn cover<V: Vector, const M: usize, const N: usize>(&self, rows: &[Row], prefetcher: &mut Prefetcher) {
        // Tiles of five rows waste none, and still have enough sums to hide the latency.
        let in_fives = 5 * (rows.len().next_multiple_of(M) - rows.len());
        if const { V::REGISTERS == 16 && M == 6 } && (1..=rows.len()).contains(&in_fives) {
            let (sixes, fives) = rows.split_at(rows.len() - in_fives);
            // SAFETY: by the caller.
            return unsafe {
                self.tiles::<V, M, N>(sixes.as_chunks().0, prefetcher);
                self.tiles::<V, 5, N>(fives.as_chunks().0, prefetcher);
            };
        }
        // Two tiles of four rows are quicker than one of six and one of two.
        let in_fours = if M == 6 && rows.len() > M && matches!(rows.len() % M, 1 | 2) { M } else { 0 };
        let (whole, rest) = rows.split_at(rows.len() / M * M - in_fours);
        // SAFETY: by the caller.
        unsafe {
            self.tiles::<V, M, N>(whole.as_chunks().0, prefetcher);
            for rest in rest.chunks(if rest.len() < M { M } else { 4 }) {
                match rest.len() {
                    1 | 2 => self.tiles::<V, 2, N>(&[padded_tile(rest)], prefetcher),
                    3 | 4 => self.tiles::<V, 4, N>(&[padded_tile(rest)], prefetcher),
                    _ => self.tiles::<V, M, N>(&[padded_tile(rest)], prefetcher),
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn tiles<V: Vector, const M: usize, const N: usize>(&self, tiles: &[[Row; M]], prefetcher: &mut Prefetcher) {
        V::enter(
            #[inline(always)]
            move || {
                for rows in tiles {
                    // SAFETY: by the caller.
                    unsafe { self.tile::<V, M, N>(rows, prefetcher) };
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn tile<V: Vector, const M: usize, const N: usize>(&self, rows: &[Row; M], prefetcher: &mut Prefetcher) {
        let (mut starts, mut offsets, mut sums) = ([Ptr::NULL; M], [0; M], [[V::zero(); N]; M]);
        for i in 0..M {
            starts[i] = self.left + rows[i].left;
        }
        let step = self.step;
        // SAFETY: by the caller; panels are padded to whole vectors.
        unsafe {
            if let Some(steps) = self.short_runs {
                prefetcher.fetch(steps);
                for run in self.runs {
                    add_run(&mut sums, &starts, step, self.panel, *run);
                }
            } else {
                for mut rest in self.runs.iter().copied() {
                    while rest.length > 0 {
                        let length = rest.length.min(prefetcher.interval);
                        prefetcher.fetch(length);
                        add_run(&mut sums, &starts, step, self.panel, Run { length, ..rest });
                        rest = rest.after(length, step);
                    }
                }
            }
            for i in 0..M {
                offsets[i] = rows[i].output;
            }
            self.epilogue.store_rows(offsets, sums, self.last);
        }
    }
}

/// A tile whose missing rows repeat the last.
#[inline(always)]
fn padded_tile<const M: usize>(rows: &[Row]) -> [Row; M] {
    std::array::from_fn(|index| rows[index.min(rows.len() - 1)])
}

#[inline(always)]
unsafe fn add_run<V: Vector, const M: usize, const N: usize>(
    sums: &mut [[V; N]; M],
    starts: &[Ptr; M],
    step: usize,
    panel: Ptr,
    mut run: Run,
) {
    if const { V::MULTIPLIES_BY_LANE } {
        // SAFETY: by the caller.
        run = unsafe { by_lane::add_most(sums, starts, step, panel, run) };
        if run.length == 0 {
            return;
        }
    }
    let (mut at, mut right) = (run.left, panel + run.right * N * V::LANES);
    let end = right + run.length * N * V::LANES;
    loop {
        // SAFETY: by the caller; a run is never empty.
        unsafe { add_products(sums, starts, at, right) };
        (at, right) = (at + step, right + N * V::LANES);
        if right == end {
            break;
        }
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
        prefetch_ahead(right, N * V::LANES);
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

/// Keeps the prefetching of a panel in step with so many elements, up to four lines, that are read at `right`.
#[inline(always)]
pub fn prefetch_ahead(right: Ptr, count: usize) {
    unroll!(4, |INDEX| {
        if INDEX * LINE < count {
            right.prefetch_l1::<{ PREFETCH_DISTANCE + INDEX * LINE }>();
        }
    });
}
