//! Reshape and Flatten: the same elements under another shape.

use ferrocaffe_proto::schema::ReshapeParameter;

use super::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::shape::{self, Shape, describe};
use crate::{Result, ensure, error};

struct Reshape<F>(F);

/// Reshape: a size of 0 is copied from the bottom, and one of -1 is inferred.
pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    let param = setup.definition.reshape_param.clone().unwrap_or_default();
    by_rule(setup, move |bottom| reshaped(&param, bottom))
}

/// Flatten: merges a range of axes into one.
pub(super) fn flatten(setup: &mut Setup<'_>) -> Result<Logic> {
    let param = setup.definition.flatten_param.unwrap_or_default();
    by_rule(setup, move |bottom| {
        let (first, last) = (shape::axis_index(bottom, param.axis())?, shape::axis_index(bottom, param.end_axis())?);
        ensure!(first <= last + 1, Definition, "end_axis {last} lies before axis {first}");
        Ok([&bottom[..first], &[shape::count(&bottom[first..last + 1])], &bottom[last + 1..]].concat())
    })
}

/// A layer that gives its bottom the shape that a rule makes of the bottom's.
fn by_rule(setup: &Setup<'_>, rule: impl Fn(&[usize]) -> Result<Shape> + Send + Sync + 'static) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    Logic::lowered(Reshape(rule))
}

fn reshaped(param: &ReshapeParameter, bottom: &[usize]) -> Result<Shape> {
    let sizes = param.shape.as_ref().map_or(&[][..], |shape| &shape.dim);
    // The axis names a gap between axes, so -1 is after the last.
    let start = shape::axis_index(&[bottom, &[1]].concat(), param.axis())
        .map_err(|_| error!(Shape, "axis {} lies outside shape {}", param.axis(), describe(bottom)))?;
    let end = start + axes::span(bottom, start, param.num_axes())?.len();
    let (mut top, mut inferred) = (bottom[..start].to_vec(), None);
    for &size in sizes {
        let axis = top.len();
        top.push(match size {
            0 => *bottom
                .get(axis)
                .ok_or_else(|| error!(Shape, "shape {} has no axis {axis} to copy", describe(bottom)))?,
            -1 => {
                ensure!(inferred.replace(axis).is_none(), Definition, "only one size may be -1");
                1
            }
            _ => size.try_into().map_err(|_| error!(Definition, "the size {size} is negative"))?,
        });
    }
    top.extend(&bottom[end..]);
    shape::check(&top)?;
    if let Some(axis) = inferred {
        let (total, known) = (shape::count(bottom), shape::count(&top));
        ensure!(total.is_multiple_of(known), Shape, "shape {} cannot be cut into parts of {known}", describe(bottom));
        // An empty batch leaves the size open, so it is what one item would give.
        let solid = |shape: &[usize]| shape.iter().map(|&size| size.max(1)).product::<usize>();
        top[axis] = total.checked_div(known).unwrap_or(solid(bottom) / solid(&top));
    }
    Ok(top)
}

impl<F: Fn(&[usize]) -> Result<Shape> + Send + Sync> Layer for Reshape<F> {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![io.bottom(0).reshape(&self.0(&io.bottom(0).shape())?)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_bottom_diff(0, || io.top_diff(0));
        Ok(())
    }
}
