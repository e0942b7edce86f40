//! Reorg, from YOLOv2: trades pixels for channels, in Darknet's order.

use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::shape::describe;
use crate::{Result, ensure};

struct Reorg(usize);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    Logic::lowered(Reorg(setup.definition.reorg_param.unwrap_or_default().stride() as usize))
}

impl Reorg {
    /// Darknet takes each item as one image that is `stride` times as wide, and deals out its blocks of pixels.
    /// These are the items, that image's rows of blocks, its columns of blocks, and the top's shape.
    fn sizes(&self, bottom: &[usize]) -> Result<([usize; 3], [usize; 4])> {
        let ([items, channels, height, width], stride) = (axes::as_images(bottom)?, self.0);
        let divides = |size: usize, by: usize| size > 0 && size.is_multiple_of(by);
        let fits = divides(height, stride) && divides(width, stride) && divides(channels, stride * stride);
        ensure!(
            fits,
            Shape,
            "stride {stride} must divide the sides of {}, and its square the channels",
            describe(bottom)
        );
        let block = stride * stride;
        Ok(([items, channels / block * height, width], [items, channels * block, height / stride, width / stride]))
    }
}

impl Layer for Reorg {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let ([items, rows, columns], top) = self.sizes(&io.bottom(0).shape())?;
        Ok(vec![io.bottom(0).reshape(&[items, rows, self.0, columns, self.0]).permute(&[0, 2, 4, 1, 3]).reshape(&top)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let ([items, rows, columns], _) = self.sizes(&io.bottom(0).shape())?;
        let dy = io.top_diff(0).reshape(&[items, self.0, self.0, rows, columns]);
        io.set_bottom_diff(0, || dy.permute(&[0, 3, 1, 4, 2]));
        Ok(())
    }
}
