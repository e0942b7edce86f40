//! Operations that reorder, resize and sample images.

use super::{Array, for_each_position, offset};
use crate::ir::{Regions, Resampling, Tensor};
use crate::shape;

pub(super) fn permute(order: &[usize], input: &Array, output: &mut Array) {
    let strides = Tensor::row_major(input.shape.clone()).permuted_strides(order);
    for_each_position(&output.shape, |index, position| output.values[index] = input.values[offset(position, &strides)]);
}

pub(super) fn resample(resampling: Resampling, input: &Array, output: &mut Array) {
    let (sizes @ [_, _, inner], inputs) = (shape::around(&output.shape, resampling.axis), input.shape[resampling.axis]);
    for_each_position(&sizes, |index, at| {
        let value = |tap: usize| f64::from(input.values[(at[0] * inputs + tap) * inner + at[2]]);
        let terms = resampling.taps(at[1], inputs).map(|(tap, weight)| value(tap) * f64::from(weight));
        output.values[index] = terms.sum::<f64>() as f32;
    });
}

/// The element of a matrix that the position with this index names.
fn named(matrix: &[usize], positions: &Array, index: usize) -> Option<usize> {
    let (position, row) = (positions.values[index], index / positions.shape[1]);
    (position > -1.0 && (position as usize) < matrix[1]).then(|| row * matrix[1] + position as usize)
}

pub(super) fn pick(matrix: &Array, positions: &Array, output: &mut Array) {
    for (index, value) in output.values.iter_mut().enumerate() {
        *value = named(&matrix.shape, positions, index).map_or(0.0, |element| matrix.values[element]);
    }
}

pub(super) fn place(sums: bool, values: &Array, positions: &Array, matrix: &mut Array) {
    for (index, &value) in values.values.iter().enumerate() {
        if let Some(element) = named(&matrix.shape, positions, index) {
            matrix.values[element] = if sums { matrix.values[element] + value } else { value };
        }
    }
}

pub(super) fn pool_regions(geometry: &Regions, images: &Array, regions: &Array, outputs: &mut [Array]) {
    let [count, height, width, channels] = std::array::from_fn(|axis| images.shape[axis]);
    for_each_position(&outputs[0].shape.clone(), |index, at| {
        let region = std::array::from_fn(|field| regions.values[at[0] * 5 + field]);
        let (image, [rows, columns]) = geometry.bin(region, at[1], at[2], [count, height, width]);
        let mut best = (if rows.is_empty() || columns.is_empty() { 0.0 } else { f32::MIN }, -1.0);
        for pixel in rows.flat_map(|row| columns.clone().map(move |column| (image * height + row) * width + column)) {
            let value = images.values[pixel * channels + at[3]];
            if value > best.0 {
                best = (value, pixel as f32);
            }
        }
        (outputs[0].values[index], outputs[1].values[index]) = best;
    });
}
