//! Transposition, a square of vectors at a time.

use std::ops::Range;

use crate::kernel::{Call, Ptr, pieces};
use crate::simd::{Square, Vector, with_constant};
use crate::sink::Sink;

/// The side of the pieces that are handed to threads. Source and result of one fit the first cache together.
const PIECE: usize = 48;

/// The columns of a block of at most a square. What lies outside the block is 0.
#[inline(always)]
pub unsafe fn load_columns<S: Square>(from: Ptr, stride: usize, rows: usize, columns: usize) -> [S; 8] {
    let mut square = [S::zero(); 8];
    // SAFETY: the caller vouches for the block.
    unsafe {
        if rows >= S::LANES && columns >= S::LANES {
            for row in 0..S::LANES {
                square[row] = S::load(from + row * stride);
            }
        } else {
            for row in 0..S::LANES {
                if row < rows {
                    square[row] = S::load_up_to(from + row * stride, columns);
                }
            }
        }
    }
    S::transpose(square)
}

/// A matrix with its rows `stride` apart.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub start: Ptr,
    pub stride: usize,
}

/// Stores a block of a matrix, transposed, in a sink whose rows are `stride` apart.
#[inline(always)]
pub unsafe fn transpose<V: Vector>(from: Matrix, rows: Range<usize>, columns: Range<usize>, to: &Sink, stride: usize) {
    let side = V::Square::LANES;
    if rows.len() == stride && (2..=4).contains(&stride) && to.is_plain() {
        // As for an image of three channels.
        let from = Matrix { start: from.start + rows.start * from.stride + columns.start, ..from };
        let to = to.output + rows.start + columns.start * stride;
        // SAFETY: the caller vouches for the block on both sides.
        return with_constant!(N = stride, [2, 3] else 4, unsafe { interleave::<N>(from, to, columns.len()) });
    }
    for columns in pieces(columns, side) {
        for rows in pieces(rows.clone(), side) {
            let to = to.at_channel(rows.start).at(columns.start * stride);
            let corner = from.start + rows.start * from.stride + columns.start;
            // SAFETY: the caller vouches for the block on both sides.
            unsafe {
                let square = load_columns::<V::Square>(corner, from.stride, rows.len(), columns.len());
                if rows.len() == side && columns.len() == side && side == 8 {
                    let (mut offsets, mut strips) = ([0; 8], [[square[0]]; 8]);
                    for column in 0..8 {
                        (offsets[column], strips[column]) = (column * stride, [square[column]]);
                    }
                    to.store_rows(offsets, strips, side);
                    continue;
                }
                for column in 0..side {
                    if column < columns.len() {
                        to.store(column * stride, square[column], rows.len());
                    }
                }
            }
        }
    }
}

/// Transposes `N` rows. The compiler turns each batch into shuffles.
#[inline(always)]
unsafe fn interleave<const N: usize>(from: Matrix, to: Ptr, columns: usize) {
    const BATCH: usize = 16;
    let whole = columns - columns % BATCH;
    // SAFETY: by the caller.
    unsafe {
        for first in (0..whole).step_by(BATCH) {
            let (mut rows, mut turned) = ([[0.0; BATCH]; N], [[0.0; N]; BATCH]);
            for row in 0..N {
                rows[row] = (from.start + row * from.stride + first).0.cast::<[f32; BATCH]>().read();
            }
            for column in 0..BATCH {
                for row in 0..N {
                    turned[column][row] = rows[row][column];
                }
            }
            (to + first * N).0.cast::<[[f32; N]; BATCH]>().write(turned);
        }
        for column in whole..columns {
            for row in 0..N {
                (to + column * N + row).write((from.start + row * from.stride + column).read());
            }
        }
    }
}

/// Transposes dense matrices into the call's sink, on all threads.
pub unsafe fn transpose_all<V: Vector>(call: &Call<'_>, from: Ptr, [matrices, rows, columns]: [usize; 3]) {
    // A thin matrix gets long pieces.
    let length = |across: usize| (PIECE / across).max(1) * PIECE;
    let (height, width) = (length(columns), length(rows));
    let (down, across) = (rows.div_ceil(height), columns.div_ceil(width));
    call.each_part::<V>(
        matrices * across * down,
        height.min(rows) * width.min(columns),
        #[inline(always)]
        |part, _| {
            for piece in part {
                let (offset, piece) = (piece / (down * across) * rows * columns, piece % (down * across));
                let (top, left) = (piece % down * height, piece / down * width);
                let from = Matrix { start: from + offset, stride: columns };
                let (piece_rows, piece_columns) = (top..rows.min(top + height), left..columns.min(left + width));
                // SAFETY: the caller vouches for the matrices, and the pieces are apart.
                unsafe { transpose::<V>(from, piece_rows, piece_columns, &call.sink.at(offset), rows) };
            }
        },
    );
}
