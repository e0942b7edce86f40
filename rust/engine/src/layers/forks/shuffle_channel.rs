//! ShuffleChannel, from ShuffleNet: deals the channels of the groups out in turn.

use ferrocaffe_proto::schema::ShuffleChannelParameter;

use crate::ir::{CHANNELS_FIRST, CHANNELS_LAST, Var};
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops};
use crate::{Result, ensure, shape};

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    Logic::lowered(setup.definition.shuffle_channel_param.unwrap_or_default())
}

/// The number of groups, and of channels in each.
fn grouping(param: &ShuffleChannelParameter, bottom: &[usize]) -> Result<[usize; 2]> {
    let (channels, groups) = (bottom[shape::axis_index(bottom, 1)?], param.group() as usize);
    ensure!(groups > 0 && channels.is_multiple_of(groups), Shape, "group {groups} must divide the {channels} channels");
    Ok([groups, channels / groups])
}

/// Takes the channels as a matrix of this shape, and transposes it.
fn transpose_channels(x: Var<'_>, [rows, columns]: [usize; 2]) -> Var<'_> {
    let [items, _, pixels] = shape::around(&x.shape(), 1);
    if x.shape().len() != 4 {
        return x.reshape(&[items, rows, columns, pixels]).permute(&[0, 2, 1, 3]).reshape(&x.shape());
    }
    let x = x.permute(&CHANNELS_LAST);
    x.reshape(&[items * pixels, rows, columns]).permute(&[0, 2, 1]).reshape(&x.shape()).permute(&CHANNELS_FIRST)
}

impl Layer for ShuffleChannelParameter {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        Ok(vec![transpose_channels(io.bottom(0), grouping(self, &io.bottom(0).shape())?)])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let [groups, size] = grouping(self, &io.bottom(0).shape())?;
        io.set_bottom_diff(0, || transpose_channels(io.top_diff(0), [size, groups]));
        Ok(())
    }
}
