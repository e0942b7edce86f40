//! Interp, from DeepLab and PSPNet: bilinear resizing with the corners aligned.

use ferrocaffe_proto::schema::InterpParameter;

use crate::ir::{CHANNELS_FIRST, CHANNELS_LAST, Resampling};
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::shape::{self, describe};
use crate::{Result, ensure};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=2, 1..=1)?;
    setup.set_forced_backward(1, false);
    let mut param = setup.definition.interp_param.unwrap_or_default();
    // Converters write out the sizes that they do not mean as 0.
    [param.height, param.width] = [param.height, param.width].map(|size| size.filter(|&size| size != 0));
    let InterpParameter { height, width, zoom_factor, shrink_factor, .. } = param;
    for (name, value) in
        [("height", height), ("width", width), ("zoom_factor", zoom_factor), ("shrink_factor", shrink_factor)]
    {
        let value = value.unwrap_or(1);
        ensure!(value > 0, Definition, "{name} is {value}, but must be at least 1");
    }
    ensure!(height.is_some() == width.is_some(), Definition, "give both height and width, or neither");
    let is_sized = height.or(zoom_factor).or(shrink_factor).is_some() || setup.bottoms.len() == 2;
    ensure!(is_sized, Definition, "it needs height and width, a zoom_factor, a shrink_factor or a second bottom");
    ensure!(param.pad_beg() <= 0 && param.pad_end() <= 0, Definition, "pad_beg and pad_end can only crop: 0 or less");
    Logic::lowered(param)
}

/// For the height and the width, as axes of NHWC: the axis, the size after cropping, and the size of the top.
fn sizes(param: &InterpParameter, io: &LayerIo<'_, '_>) -> Result<[(usize, usize, usize); 2]> {
    let bottom = axes::as_images(&io.bottom(0).shape())?;
    let cut = param.pad_beg().unsigned_abs() as usize + param.pad_end().unsigned_abs() as usize;
    ensure!(bottom[2].min(bottom[3]) > cut, Shape, "no pixel of {} is left to interpolate", describe(&bottom));
    let cropped = [bottom[2] - cut, bottom[3] - cut];
    let top = if io.bottom_count() == 2 {
        let [_, _, height, width] = axes::as_images(&io.bottom(1).shape())?;
        [height, width]
    } else if param.height.is_some() && param.zoom_factor() == 1 && param.shrink_factor() == 1 {
        [param.height() as usize, param.width() as usize]
    } else {
        cropped.map(|size| (size - 1) / param.shrink_factor() as usize * param.zoom_factor() as usize + 1)
    };
    shape::check(&[bottom[0], bottom[1], top[0], top[1]])?;
    Ok([(1, cropped[0], top[0]), (2, cropped[1], top[1])])
}

impl Layer for InterpParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (sizes @ [(_, height, _), (_, width, _)], x) = (sizes(self, io)?, io.bottom(0));
        let start = -(self.pad_beg() as isize);
        let mut y =
            x.window(&[0, 0, start, start], &[x.shape()[0], x.shape()[1], height, width]).permute(&CHANNELS_LAST);
        // The rows come last, since they are the longer runs to combine.
        for (axis, from, to) in sizes.into_iter().rev() {
            y = y.resample(Resampling::aligned(axis, from, to), to);
        }
        Ok(vec![y.permute(&CHANNELS_FIRST)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let (mut dx, start) = (io.top_diff(0).permute(&CHANNELS_LAST), self.pad_beg() as isize);
        for (axis, from, to) in sizes(self, io)? {
            dx = dx.resample(Resampling::aligned(axis, from, to).transposed(), from);
        }
        io.set_bottom_diff(0, || dx.permute(&CHANNELS_FIRST).window(&[0, 0, start, start], &io.bottom(0).shape()));
        io.set_bottom_diff(1, || io.bottom(1).zeros_like());
        Ok(())
    }
}
