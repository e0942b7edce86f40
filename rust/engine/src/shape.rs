//! Shapes, in Caffe's axis order, and their limits.

use crate::{Result, ensure, error};

/// The size of each axis. A scalar has no axes.
pub type Shape = Vec<usize>;

/// The most axes a blob may have, as in Caffe.
pub const MAX_AXES: usize = 32;

/// The most elements a blob may have, as in Caffe. Kernels rely on it to index with 32 bits.
pub const MAX_COUNT: usize = i32::MAX as usize;

/// The number of elements. It saturates, so that an absurd shape reaches [`check`] instead of overflowing.
pub fn count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product, &size| product.saturating_mul(size))
}

/// Refuses a shape beyond the limits.
pub fn check(shape: &[usize]) -> Result<()> {
    ensure!(shape.len() <= MAX_AXES, Shape, "a shape has {} axes; the limit is {MAX_AXES}", shape.len());
    // An empty axis must not hide the others: strides are products of them.
    let extent = shape.iter().fold(1_usize, |product, &size| product.saturating_mul(size.max(1)));
    ensure!(extent <= MAX_COUNT, Shape, "shape {} has more than the limit of {MAX_COUNT} elements", describe(shape));
    Ok(())
}

/// A shape from the signed sizes of a definition or a caller.
pub fn from_signed(sizes: &[i64]) -> Result<Shape> {
    let convert = |&size| usize::try_from(size).map_err(|_| error!(Shape, "shape {sizes:?} has a negative size"));
    sizes.iter().map(convert).collect()
}

/// The index of an axis that may count from the end, as -1 does.
pub fn axis_index(shape: &[usize], axis: i32) -> Result<usize> {
    let axes = shape.len() as i64;
    let axis = i64::from(axis);
    ensure!((-axes..axes).contains(&axis), Shape, "axis {axis} does not exist in shape {}", describe(shape));
    Ok(axis.rem_euclid(axes) as usize)
}

/// The shape of one number for each position along axis 1, which broadcasts over this one.
pub fn per_channel(shape: &[usize]) -> Shape {
    shape.iter().enumerate().map(|(axis, &size)| if axis == 1 { size } else { 1 }).collect()
}

/// The counts before, of and after an axis.
pub fn around(shape: &[usize], axis: usize) -> [usize; 3] {
    [count(&shape[..axis]), shape[axis], count(&shape[axis + 1..])]
}

/// The shape for a message: `2x3x4`, or `scalar`.
pub fn describe(shape: &[usize]) -> String {
    if shape.is_empty() {
        return "scalar".to_owned();
    }
    shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_hold_without_overflow() {
        assert!(check(&[MAX_COUNT]).is_ok());
        assert!(check(&[1 << 16, 1 << 15]).is_err());
        assert!(check(&[usize::MAX, usize::MAX, 0]).is_err());
        assert!(check(&[1; MAX_AXES + 1]).is_err());
    }

    #[test]
    fn axes_count_from_either_end() {
        assert_eq!(axis_index(&[2, 3, 4], -1), Ok(2));
        assert_eq!(axis_index(&[2, 3, 4], 0), Ok(0));
        assert!(axis_index(&[2, 3, 4], 3).is_err());
        assert!(axis_index(&[], 0).is_err());
    }
}
