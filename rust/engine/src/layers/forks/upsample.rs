//! Upsample. With one bottom it repeats each pixel, as in YOLO. With two it undoes max pooling, as in SegNet.

use crate::ir::{CHANNELS_FIRST, CHANNELS_LAST, IndexRange, MAX_POSITIONS};
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::shape::{self, describe};
use crate::{Result, ensure};

/// How the height and the width of the top come about.
enum Size {
    Fixed([usize; 2]),
    Scaled { by: [usize; 2], less: [bool; 2] },
}

struct Nearest(Size);

struct Unpooling(Size);

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=2, 1..=1)?;
    let param = setup.definition.upsample_param.unwrap_or_default();
    let size = match (param.upsample_h, param.upsample_w) {
        (None, None) => {
            let [height, width] = [param.scale_h, param.scale_w].map(|scale| scale.map(|scale| scale as f32));
            let by = axes::pair("scale", param.scale, height, width)?.unwrap_or([param.scale(); 2]);
            for scale in by {
                let is_whole = scale >= 1.0 && scale.fract() == 0.0;
                ensure!(is_whole, Definition, "the scale is {scale}, but must be a whole number of at least 1");
            }
            Size::Scaled { by: by.map(|scale| scale as usize), less: [param.pad_out_h(), param.pad_out_w()] }
        }
        (height, width) => {
            let sizes = [height, width].map(|size| size.unwrap_or(0) as usize);
            ensure!(!sizes.contains(&0), Definition, "upsample_h and upsample_w must both be at least 1");
            Size::Fixed(sizes)
        }
    };
    if setup.bottoms.len() == 1 {
        return Logic::lowered(Nearest(size));
    }
    setup.set_forced_backward(1, false);
    Logic::lowered(Unpooling(size))
}

impl Size {
    fn top(&self, bottom: &[usize]) -> Result<[usize; 4]> {
        let [items, channels, height, width] = axes::as_images(bottom)?;
        let [height, width] = match *self {
            Self::Fixed(sizes) => sizes,
            Self::Scaled { by, less } => {
                [0, 1].map(|axis| [height, width][axis].saturating_mul(by[axis]).saturating_sub(less[axis].into()))
            }
        };
        shape::check(&[items, channels, height, width]).map(|()| [items, channels, height, width])
    }
}

impl Nearest {
    /// The NHWC shapes of the bottom and of the top, with the repetitions as axes of their own.
    fn shapes(&self, bottom: &[usize]) -> Result<[[usize; 5]; 2]> {
        let ([items, channels, height, width], top) = (axes::as_images(bottom)?, self.0.top(bottom)?);
        let is_multiple = top[2].is_multiple_of(height) && top[3].is_multiple_of(width);
        ensure!(is_multiple, Shape, "repeating the pixels of {} cannot give {}", describe(bottom), describe(&top));
        let repeated = |down, across| [items * height, down, width, across, channels];
        Ok([repeated(1, 1), repeated(top[2] / height.max(1), top[3] / width.max(1))])
    }
}

impl Layer for Nearest {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let x = io.bottom(0);
        let ([small, large], top) = (self.shapes(&x.shape())?, self.0.top(&x.shape())?);
        let repeated = x.permute(&CHANNELS_LAST).reshape(&small).broadcast(&large);
        Ok(vec![repeated.reshape(&CHANNELS_LAST.map(|axis| top[axis])).permute(&CHANNELS_FIRST)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let bottom = io.bottom(0).shape();
        let [small, large] = self.shapes(&bottom)?;
        io.set_bottom_diff(0, || {
            let sums = io.top_diff(0).permute(&CHANNELS_LAST).reshape(&large).sum_to(&small);
            sums.reshape(&CHANNELS_LAST.map(|axis| bottom[axis])).permute(&CHANNELS_FIRST)
        });
        Ok(())
    }
}

/// The number of planes of images, and of pixels in each.
fn planes(images: &[usize]) -> [usize; 2] {
    [shape::count(&images[..2]), shape::count(&images[2..])]
}

impl Layer for Unpooling {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (x, mask) = (io.bottom(0), io.bottom(1));
        let (bottom, top) = (x.shape(), self.0.top(&x.shape())?);
        ensure!(mask.shape() == bottom, Shape, "its mask has shape {mask}, not {x}");
        let (rows, [_, pixels]) = (planes(&bottom), planes(&top));
        ensure!(pixels <= MAX_POSITIONS, Shape, "a mask can address {MAX_POSITIONS} pixels, not {pixels}");
        // Pooling gives -1 for a window without an argmax.
        mask.check_indices(IndexRange { noun: "mask position", limit: pixels, ignored: Some(-1) });
        Ok(vec![x.reshape(&rows).place(mask.reshape(&rows), pixels, false).reshape(&top)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (mask, dy) = (io.bottom(1), io.top_diff(0));
        io.set_bottom_diff(0, || dy.reshape(&planes(&dy.shape())).pick(mask.reshape(&planes(&mask.shape()))));
        io.set_bottom_diff(1, || mask.zeros_like());
        Ok(())
    }
}
