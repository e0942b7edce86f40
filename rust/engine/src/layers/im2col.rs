//! Im2col: unfolds each window of the input into channels.

use super::window::Window;
use super::{Layer, LayerIo, Logic, Setup, Tops};
use crate::Result;
use crate::ir::Convolution;
use crate::shape::Shape;

struct Im2col(Window);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    let param = setup.definition.convolution_param.clone().unwrap_or_default();
    Logic::lowered(Im2col(Window::new(&param, &setup.bottoms[0])?))
}

impl Im2col {
    fn geometry(&self, bottom: &[usize]) -> Result<(Convolution, Shape)> {
        let (_, channels, _) = self.0.split(bottom)?;
        self.0.over(bottom, self.0.kernel().fold(channels, usize::saturating_mul), 1)
    }
}

impl Layer for Im2col {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (geometry, top_shape) = self.geometry(&io.bottom(0).shape())?;
        Ok(vec![io.bottom(0).reshape(&geometry.input_shape()).unfold(&geometry).reshape(&top_shape)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (geometry, _) = self.geometry(&io.bottom(0).shape())?;
        io.set_bottom_diff(0, || io.top_diff(0).reshape(&geometry.columns_shape()).fold(&geometry));
        Ok(())
    }
}
