//! The labels of SSD's fork: a row for each object of a batch. A row whose image is -1, or whose box is empty, is none.

use crate::shape::{self, describe};
use crate::{Result, ensure};

/// The image, the class, a number among the image's objects of that class, the corners, and whether it is difficult.
pub const ROW: usize = 8;
pub const IMAGE: usize = 0;
pub const CLASS: usize = 1;
pub const CORNERS: usize = 3;
pub const DIFFICULT: usize = 7;

pub(super) fn count_rows(shape: &[usize]) -> Result<usize> {
    let has_rows = shape.last() == Some(&ROW);
    ensure!(
        has_rows,
        Shape,
        "its labels have shape {}, not 1x1x(objects)x{ROW} as from AnnotatedData",
        describe(shape)
    );
    Ok(shape::count(shape) / ROW)
}
