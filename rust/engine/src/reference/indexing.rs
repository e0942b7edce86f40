//! Operations that move elements without arithmetic.

use super::{Array, for_each_position};
use crate::shape;

pub(super) fn copy(offsets: &[isize], input: &Array, output: &mut Array) {
    for_each_position(&output.shape, |index, position| {
        let mut axes = position.iter().zip(offsets).zip(&input.shape);
        let source = axes.try_fold(0, |source, ((&at, &offset), &size)| {
            Some(source * size + at.checked_add_signed(offset).filter(|&at| at < size)?)
        });
        output.values[index] = source.map_or(0.0, |source| input.values[source]);
    });
}

pub(super) fn concat(axis: usize, inputs: &[Array], output: &mut Array) {
    let run = |array: &Array| shape::count(&array.shape[axis..]);
    let output_run = run(output);
    let mut start = 0;
    for input in inputs {
        for (from, to) in input.values.chunks(run(input)).zip(output.values.chunks_mut(output_run)) {
            to[start..start + from.len()].copy_from_slice(from);
        }
        start += run(input);
    }
}

/// The part of a table that an index names.
fn row(table: &Array, index: f32) -> Option<std::ops::Range<usize>> {
    let (row, columns) = (index as usize, table.shape[1]);
    (index > -1.0 && row < table.shape[0]).then(|| row * columns..(row + 1) * columns)
}

pub(super) fn gather(table: &Array, indices: &Array, output: &mut Array) {
    for (to, &index) in output.values.chunks_mut(table.shape[1]).zip(&indices.values) {
        if let Some(row) = row(table, index) {
            to.copy_from_slice(&table.values[row]);
        }
    }
}

pub(super) fn scatter(rows: &Array, indices: &Array, table: &mut Array) {
    for (from, &index) in rows.values.chunks(rows.shape[1]).zip(&indices.values) {
        if let Some(row) = row(table, index) {
            table.values[row].iter_mut().zip(from).for_each(|(sum, value)| *sum += value);
        }
    }
}

pub(super) fn top_k(axis: usize, input: &Array, outputs: &mut [Array]) {
    let [outer, size, inner] = shape::around(&input.shape, axis);
    let k = outputs[0].shape[axis];
    for line in 0..outer * inner {
        let index = |length: usize, position: usize| (line / inner * length + position) * inner + line % inner;
        let value = |position: usize| input.values[index(size, position)];
        // Adding zero makes the two zeros equal.
        let score = |position: usize| if value(position).is_nan() { f32::NEG_INFINITY } else { value(position) + 0.0 };
        let mut ranked: Vec<usize> = (0..size).collect();
        ranked.sort_unstable_by(|&a, &b| score(b).total_cmp(&score(a)).then(b.cmp(&a)));
        for (rank, &position) in ranked[..k].iter().enumerate() {
            outputs[0].values[index(k, rank)] = value(position);
            outputs[1].values[index(k, rank)] = position as f32;
        }
    }
}
