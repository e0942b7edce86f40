//! The packed form of a GEMM's right operand.

use std::marker::PhantomData;
use std::ops::Range;

use crate::kernel::{Ptr, pieces};
use crate::simd::{MAX_LANES, Vector};
use crate::transpose::{Matrix, load_columns};

/// A `depth` x `columns` matrix, cut into panels of columns that are as wide as a tile. The panels follow each other,
/// each row-major, and the last is padded with zeros to whole vectors.
#[derive(Clone, Copy)]
pub struct Panels<V> {
    pub depth: usize,
    pub columns: usize,
    vector: PhantomData<V>,
}

pub struct Panel {
    pub columns: Range<usize>,
    /// Its offset in the packed matrix.
    pub start: usize,
    /// Its row stride: the columns, padded to whole vectors.
    pub width: usize,
}

impl<V: Vector> Panels<V> {
    /// The columns of every panel but the last.
    pub const WIDTH: usize = V::REGISTERS / 8 * V::LANES;

    #[inline(always)]
    pub fn new(depth: usize, columns: usize) -> Self {
        Self { depth, columns, vector: PhantomData }
    }

    #[inline(always)]
    pub fn elements(&self) -> usize {
        self.depth * self.columns.next_multiple_of(V::LANES)
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        // A tile of one vector is slow. With 16 registers there is one of three, which absorbs the odd vector.
        let taken_along = if V::REGISTERS == 16 { V::LANES } else { 0 };
        self.columns.saturating_sub(taken_along).div_ceil(Self::WIDTH).max(1)
    }

    /// The distance between the rows of the widest panel.
    pub fn widest(&self) -> usize {
        self.panel(0).width.max(self.panel(self.count() - 1).width)
    }

    /// The columns of some panels.
    #[inline(always)]
    pub fn columns_of(&self, panels: Range<usize>) -> Range<usize> {
        panels.start * Self::WIDTH..if panels.end == self.count() { self.columns } else { panels.end * Self::WIDTH }
    }

    #[inline(always)]
    pub fn panel(&self, index: usize) -> Panel {
        let columns = self.columns_of(index..index + 1);
        Panel { start: columns.start * self.depth, width: columns.len().next_multiple_of(V::LANES), columns }
    }

    /// Packs some rows, of which `from` has the first, for some panels.
    #[inline(always)]
    pub unsafe fn pack_rows(&self, from: Matrix, rows: Range<usize>, panels: Range<usize>, packed: Ptr) {
        // A few rows at a time: the source is read along its rows, and the panels are written in whole lines.
        for group in pieces(rows.clone(), 8) {
            for index in panels.clone() {
                let Panel { columns, start, width } = self.panel(index);
                for row in group.clone() {
                    let source = from.start + (row - rows.start) * from.stride + columns.start;
                    let to = packed + start + row * width;
                    // SAFETY: the caller vouches for the source, and for `elements` at `packed`.
                    unsafe {
                        if columns.len() == Self::WIDTH {
                            for j in 0..Self::WIDTH / V::LANES {
                                V::load(source + j * V::LANES).store(to + j * V::LANES);
                            }
                        } else {
                            for piece in pieces(0..columns.len(), V::LANES) {
                                V::load_up_to(source + piece.start, piece.len()).store(to + piece.start);
                            }
                        }
                    }
                }
            }
        }
    }

    /// Packs a panel from a source that has a row for each column. The source's first `count` columns become the rows
    /// that `rows` yields. There may be a factor for each column.
    #[inline(always)]
    pub unsafe fn pack_columns(
        &self,
        from: Matrix,
        factors: Option<Ptr>,
        count: usize,
        mut rows: impl Iterator<Item = usize>,
        index: usize,
        packed: Ptr,
    ) {
        let Panel { columns, start, width } = self.panel(index);
        for piece in pieces(0..count, V::LANES) {
            let mut places = [Ptr::NULL; MAX_LANES];
            for place in &mut places[..piece.len()] {
                *place = packed + start + rows.next().unwrap_or(0) * width;
            }
            for across in pieces(0..width, V::LANES) {
                let corner = from.start + (columns.start + across.start) * from.stride + piece.start;
                let present = columns.len().saturating_sub(across.start);
                // SAFETY: as for `pack_rows`.
                unsafe {
                    let mut square = load_columns::<V>(corner, from.stride, present, piece.len());
                    if let Some(factors) = factors {
                        let factors = V::load_up_to(factors + columns.start + across.start, present);
                        for row in 0..V::LANES {
                            square[row] = square[row] * factors;
                        }
                    }
                    store_rows(square, places, piece.len(), across.start);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn store_rows<S: Vector>(square: [S; MAX_LANES], places: [Ptr; MAX_LANES], count: usize, offset: usize) {
    for row in 0..S::LANES {
        if row < count {
            // SAFETY: by the caller.
            unsafe { square[row].store(places[row] + offset) };
        }
    }
}
