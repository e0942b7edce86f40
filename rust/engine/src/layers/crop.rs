//! Crop: cuts its first bottom to the sizes of its second, from some axis on.

use ferrocaffe_proto::schema::CropParameter;

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::shape::{self, Shape, describe};
use crate::{Result, ensure};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(2..=2, 1..=1)?;
    Logic::lowered(setup.definition.crop_param.clone().unwrap_or_default())
}

/// Where the top starts within the first bottom, and its shape.
fn window(param: &CropParameter, io: &LayerIo<'_, '_>) -> Result<(Vec<isize>, Shape)> {
    let (whole, model, given) = (io.bottom(0).shape(), io.bottom(1).shape(), &param.offset);
    let first = shape::axis_index(&whole, param.axis())?;
    let (count, cropped) = (given.len(), whole.len() - first);
    ensure!(count <= 1 || count == cropped, Definition, "offset is given {count} times for {cropped} axes");
    let (mut offsets, mut sizes) = (vec![0; whole.len()], whole.clone());
    for axis in first..whole.len() {
        let offset = given.get(axis - first).or(given.first()).map_or(0, |&offset| offset as usize);
        ensure!(
            model.get(axis).is_some_and(|size| offset + size <= whole[axis]),
            Shape,
            "shape {} at offset {offset} does not lie within shape {} along axis {axis}",
            describe(&model),
            describe(&whole)
        );
        (offsets[axis], sizes[axis]) = (offset as isize, model[axis]);
    }
    Ok((offsets, sizes))
}

impl Layer for CropParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (offsets, shape) = window(self, io)?;
        Ok(vec![io.bottom(0).window(&offsets, &shape)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let back: Vec<isize> = window(self, io)?.0.iter().map(|offset| -offset).collect();
        io.set_bottom_diff(0, || io.top_diff(0).window(&back, &io.bottom(0).shape()));
        io.set_bottom_diff(1, || io.bottom(1).zeros_like());
        Ok(())
    }
}
