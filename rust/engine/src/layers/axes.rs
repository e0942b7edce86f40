//! Settings that name axes, which several layers share.

use crate::ir::Var;
use crate::shape::{self, describe};
use crate::{Result, ensure, error};

/// The axis that `axis` gives, or else the older unsigned field called `old_name`.
pub(super) fn either(axis: Option<i32>, old_name: &str, old: Option<u32>) -> Result<i32> {
    ensure!(axis.is_none() || old.is_none(), Definition, "give either axis or {old_name}, not both");
    Ok(axis.or(old.map(|old| old.try_into().unwrap_or(i32::MAX))).unwrap_or(1))
}

/// The sizes of `count` axes from `start` on, or of all the rest for -1.
pub(super) fn span(shape: &[usize], start: usize, count: i32) -> Result<&[usize]> {
    let rest = &shape[start..];
    let length = if count == -1 { rest.len() } else { count.try_into().unwrap_or(usize::MAX) };
    ensure!(length <= rest.len(), Shape, "shape {} has no {count} axes from axis {start} on", describe(shape));
    Ok(&rest[..length])
}

/// An operand that matches the axes from `axis` on, shaped to broadcast over the whole.
pub(super) fn aligned<'g>(operand: Var<'g>, whole: Var<'g>, axis: i32) -> Result<Var<'g>> {
    let (own, all) = (operand.shape(), whole.shape());
    if own.is_empty() {
        return Ok(operand);
    }
    let start = shape::axis_index(&all, axis)?;
    ensure!(all[start..].starts_with(&own), Shape, "shape {operand} does not match shape {whole} from axis {start} on");
    let mut aligned = vec![1; all.len()];
    aligned[start..start + own.len()].copy_from_slice(&own);
    Ok(operand.reshape(&aligned))
}

/// The size of the first axis, and the count of the rest.
pub(super) fn as_rows(shape: &[usize]) -> Result<[usize; 2]> {
    let [_, rows, columns] = shape::around(shape, shape::axis_index(shape, 0)?);
    Ok([rows, columns])
}

/// The batch, channels, height and width of a bottom that must hold images.
pub(super) fn as_images(shape: &[usize]) -> Result<[usize; 4]> {
    shape.try_into().map_err(|_| error!(Shape, "a bottom of shape {} does not have 4 axes", describe(shape)))
}

/// A setting that is given once for both axes, or as `_h` and `_w`.
pub(super) fn pair<T: Copy>(
    name: &str,
    both: Option<T>,
    height: Option<T>,
    width: Option<T>,
) -> Result<Option<[T; 2]>> {
    let stem = name.trim_end_matches("_size");
    match (both, height, width) {
        (both, None, None) => Ok(both.map(|value| [value; 2])),
        (None, Some(height), Some(width)) => Ok(Some([height, width])),
        _ => Err(error!(Definition, "give either {name}, or both {stem}_h and {stem}_w")),
    }
}
