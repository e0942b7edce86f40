//! Flatten: merges a range of axes into one.

use super::{Logic, Setup, reshape};
use crate::{Result, ensure, shape};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let param = setup.definition.flatten_param.unwrap_or_default();
    reshape::by_rule(setup, move |bottom| {
        let (first, last) = (shape::axis_index(bottom, param.axis())?, shape::axis_index(bottom, param.end_axis())?);
        ensure!(first <= last + 1, Definition, "end_axis {last} lies before axis {first}");
        Ok([&bottom[..first], &[shape::count(&bottom[first..last + 1])], &bottom[last + 1..]].concat())
    })
}
