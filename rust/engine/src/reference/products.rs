//! Matrix products, convolutions and unfolding.

use super::{Array, for_each_position};
use crate::ir::{Convolution, MatMul, Op};
use crate::memory::try_zeros;
use crate::{Result, error, shape};

pub(super) fn matmul(product: &MatMul, left: &Array, right: &Array, output: &mut Array) {
    let &MatMul { rows, columns, depth, left_transposed, right_transposed } = product;
    for (index, value) in output.values.iter_mut().enumerate() {
        let (row, column) = (index / columns, index % columns);
        let term = |k: usize| {
            let a = left.values[if left_transposed { k * rows + row } else { row * depth + k }];
            let b = right.values[if right_transposed { column * depth + k } else { k * columns + column }];
            f64::from(a) * f64::from(b)
        };
        *value = (0..depth).map(term).sum::<f64>() as f32;
    }
}

/// The elements of one channel of the input, of the output and of the filter.
fn plane_sizes(geometry: &Convolution) -> [usize; 3] {
    [shape::count(&geometry.input_shape()[2..]), shape::count(&geometry.output_shape()[2..]), geometry.taps()]
}

/// Calls `visit` with the input pixel, the output pixel and the tap of each product that is not in the padding.
fn for_each_tap(geometry: &Convolution, mut visit: impl FnMut(usize, usize, usize)) {
    let (outputs, taps) = (geometry.output_shape().split_off(2), geometry.filter_shape().split_off(2));
    for_each_position(&outputs, |output, output_position| {
        for_each_position(&taps, |tap, tap_position| {
            let mut axes = geometry.axes.iter().zip(output_position.iter().zip(tap_position));
            let input = axes.try_fold(0, |index, (axis, (&at, &tap))| Some(index * axis.input + axis.source(at, tap)?));
            input.inspect(|&input| visit(input, output, tap));
        });
    });
}

/// A convolution and its two gradients sum the same products; only the roles of the three arrays differ.
pub(super) fn convolve(op: &Op, first: &Array, second: &Array, result: &mut Array) -> Result<()> {
    const IMAGE: usize = 0;
    const FILTER: usize = 1;
    const FEATURE: usize = 2;
    let (geometry, [first_role, second_role, result_role]) = match op {
        Op::Convolve(geometry) | Op::ConvolvePlanes(geometry) => (geometry, [IMAGE, FILTER, FEATURE]),
        Op::ConvolveInputGradient(geometry) => (geometry, [FEATURE, FILTER, IMAGE]),
        Op::ConvolveFilterGradient(geometry) => (geometry, [IMAGE, FEATURE, FILTER]),
        _ => return Err(error!(Internal, "{} is not a convolution", op.name())),
    };
    let &Convolution { batch, channels, filters, groups, .. } = geometry;
    let (group_channels, group_filters) = (channels / groups, filters / groups);
    let [input_plane, output_plane, taps] = plane_sizes(geometry);
    let mut sums: Vec<f64> = try_zeros(result.values.len())?;
    for_each_tap(geometry, |input, output, tap| {
        for item in 0..batch {
            for filter in 0..filters {
                let first_channel = item * channels + filter / group_filters * group_channels;
                for channel in 0..group_channels {
                    let at = [
                        (first_channel + channel) * input_plane + input,
                        (filter * group_channels + channel) * taps + tap,
                        (item * filters + filter) * output_plane + output,
                    ];
                    sums[at[result_role]] +=
                        f64::from(first.values[at[first_role]]) * f64::from(second.values[at[second_role]]);
                }
            }
        }
    });
    result.values.iter_mut().zip(sums).for_each(|(value, sum)| *value = sum as f32);
    Ok(())
}

/// Calls `visit` with each index into the image and the index of its copy in an unfolded form of so many channels.
fn for_each_copy(geometry: &Convolution, unfolded_channels: usize, mut visit: impl FnMut(usize, usize)) {
    let [input_plane, output_plane, taps] = plane_sizes(geometry);
    for_each_tap(geometry, |input, output, tap| {
        for plane in 0..geometry.batch * geometry.channels {
            let unfolded_plane = plane / geometry.channels * unfolded_channels + plane % geometry.channels * taps + tap;
            visit(plane * input_plane + input, unfolded_plane * output_plane + output);
        }
    });
}

pub(super) fn unfold(geometry: &Convolution, image: &Array, columns: &mut Array) {
    for_each_copy(geometry, columns.shape[1], |pixel, copy| columns.values[copy] = image.values[pixel]);
}

pub(super) fn fold(geometry: &Convolution, columns: &Array, image: &mut Array) {
    for_each_copy(geometry, columns.shape[1], |pixel, copy| image.values[pixel] += columns.values[copy]);
}
