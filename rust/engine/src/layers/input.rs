//! Input: blobs that the caller fills and may reshape.

use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::{Result, ensure, shape};

struct Input;

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(0..=0, 1..)?;
    let shapes = setup.definition.input_param.clone().unwrap_or_default().shape;
    let (given, tops) = (shapes.len(), setup.top_count());
    ensure!(
        given <= 1 || given == tops,
        Definition,
        "there are {given} shapes for {tops} tops; give one, or one for each"
    );
    for top in 0..tops {
        // With no shape the blob is empty until the caller reshapes it.
        let sizes = shapes.get(top).or(shapes.first()).map_or(&[0][..], |shape| &shape.dim);
        setup.shape_top(top, shape::from_signed(sizes)?);
    }
    Logic::lowered(Input)
}

impl Layer for Input {
    fn forward<'g>(&self, _: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(Vec::new())
    }
}
