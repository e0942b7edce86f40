//! Transposition, a square of vectors at a time.

use std::ops::Range;

use crate::epilogue::Epilogue;
use crate::kernel::{Call, Ptr, pieces};
use crate::simd::{MAX_LANES, Vector};

/// The side of the pieces that are handed to threads. Source and result of one fit L1 together.
const PIECE: usize = 48;

/// The columns of a block of at most a square. What lies outside the block is 0.
#[inline(always)]
pub unsafe fn load_columns<S: Vector>(from: Ptr, stride: usize, rows: usize, columns: usize) -> [S; MAX_LANES] {
    let mut square = [S::zero(); MAX_LANES];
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

/// Stores a block of a matrix, transposed, in an output whose rows are `stride` apart.
#[inline(always)]
pub unsafe fn transpose<V: Vector>(
    from: Matrix,
    rows: Range<usize>,
    columns: Range<usize>,
    to: &Epilogue,
    stride: usize,
) {
    let side = V::Narrow::LANES;
    let mut columns = columns;
    if rows == (0..3) && stride == 3 && to.is_plain() {
        // SAFETY: the caller vouches for the block on both sides, which do not overlap.
        return unsafe {
            let plane =
                |row| std::slice::from_raw_parts((from.start + row * from.stride + columns.start).0, columns.len());
            let pixels = std::slice::from_raw_parts_mut((to.output + 3 * columns.start).0.cast(), columns.len());
            interleave([plane(0), plane(1), plane(2)], pixels)
        };
    }
    if rows.len() == stride && stride < side && to.is_plain() {
        // As for an image of a few channels: whole vectors are stored, and each overwrites the excess of the last.
        while columns.len() >= 2 * side {
            // SAFETY: the excess of the last store falls on columns of the block that are yet to come.
            unsafe {
                let square = load_columns::<V::Narrow>(
                    from.start + rows.start * from.stride + columns.start,
                    from.stride,
                    stride,
                    side,
                );
                for column in 0..side {
                    square[column].store(to.output + rows.start + (columns.start + column) * stride);
                }
            }
            columns.start += side;
        }
    }
    for columns in pieces(columns, side) {
        for rows in pieces(rows.clone(), side) {
            let to = to.at_channel(rows.start).at(columns.start * stride);
            let corner = from.start + rows.start * from.stride + columns.start;
            // SAFETY: the caller vouches for the block on both sides.
            unsafe {
                let square = load_columns::<V::Narrow>(corner, from.stride, rows.len(), columns.len());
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

/// The compiler makes shuffles of this.
#[inline(always)]
fn interleave([first, second, third]: [&[f32]; 3], pixels: &mut [[f32; 3]]) {
    for (((pixel, first), second), third) in pixels.iter_mut().zip(first).zip(second).zip(third) {
        *pixel = [*first, *second, *third];
    }
}

/// Transposes dense matrices into the call's output, on all threads.
pub unsafe fn transpose_all<V: Vector>(call: &Call<'_>, from: Ptr, [matrices, rows, columns]: [usize; 3]) {
    // A thin matrix gets long pieces.
    let length = |across: usize| (PIECE / across).max(1) * PIECE;
    let (height, width) = (length(columns), length(rows));
    let (down, across) = (rows.div_ceil(height), columns.div_ceil(width));
    call.parallel_ranges::<V>(
        matrices * across * down,
        height.min(rows) * width.min(columns),
        #[inline(always)]
        |part, _| {
            for piece in part {
                let (offset, piece) = (piece / (down * across) * rows * columns, piece % (down * across));
                let (top, left) = (piece % down * height, piece / down * width);
                let from = Matrix { start: from + offset, stride: columns };
                let piece_rows = top..rows.min(top + height);
                let piece_columns = left..columns.min(left + width);
                // SAFETY: the caller vouches for the matrices, and the pieces are apart.
                unsafe { transpose::<V>(from, piece_rows, piece_columns, &call.epilogue.at(offset), rows) };
            }
        },
    );
}
