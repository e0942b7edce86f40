//! The forks' other spellings of Convolution.

use ferrocaffe_proto::schema::ConvolutionParameter;

use crate::layers::convolution::create_with;
use crate::layers::{Logic, Setup};
use crate::{Result, ensure, error, shape};

/// The depthwise types, in which each channel is a group whether or not the definition says so.
pub(super) fn create_depthwise(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1.., 1..)?;
    let mut param = setup.definition.convolution_param.clone().unwrap_or_default();
    let channels = setup.bottoms[0][shape::axis_index(&setup.bottoms[0], param.axis())?] as u32;
    param.group = param.group.filter(|&group| group != 1).or(Some(channels));
    param.num_output.get_or_insert(channels);
    create_with(setup, &param, false)
}

/// Convolution3D, from C3D.
pub(super) fn create_3d(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    super::as_clips(&setup.bottoms[0])?;
    create_with(setup, &with_time_axis(setup.definition.convolution_param.clone().unwrap_or_default())?, false)
}

/// The settings of Convolution3D, as Convolution takes them for three axes.
pub fn with_time_axis(mut param: ConvolutionParameter) -> Result<ConvolutionParameter> {
    let (stride, pad) = (param.temporal_stride.take(), param.temporal_pad.take());
    for (name, sizes, temporal, default) in [
        ("kernel_size", &mut param.kernel_size, param.kernel_depth.take(), None),
        ("stride", &mut param.stride, stride, Some(1)),
        ("pad", &mut param.pad, pad, Some(0)),
    ] {
        ensure!(sizes.len() <= 1, Definition, "{name} is given {} times, not once", sizes.len());
        let missing = || error!(Definition, "it needs kernel_size and kernel_depth");
        let spatial = sizes.first().copied().or(default).ok_or_else(missing)?;
        *sizes = vec![temporal.or(default).ok_or_else(missing)?, spatial, spatial];
    }
    Ok(param)
}
