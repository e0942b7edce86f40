//! ShuffleChannel, from ShuffleNet: deals the channels of the groups out in turn.

use super::{Layer, LayerIo, Logic, Setup};
use crate::ir::{CHANNELS_FIRST, CHANNELS_LAST, Var};
use crate::{Result, ensure, shape};

struct ShuffleChannel {
    groups: usize,
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(1..=1, 1..=1)?;
    Logic::lowered(ShuffleChannel {
        groups: setup.definition.shuffle_channel_param.unwrap_or_default().group() as usize,
    })
}

impl ShuffleChannel {
    /// The number of channels in a group.
    fn group_size(&self, bottom: &[usize]) -> Result<usize> {
        let (channels, groups) = (bottom[shape::axis_index(bottom, 1)?], self.groups);
        ensure!(
            groups > 0 && channels.is_multiple_of(groups),
            Shape,
            "group {groups} must divide the {channels} channels"
        );
        Ok(channels / groups)
    }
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

impl Layer for ShuffleChannel {
    fn forward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        io.set_top(0, transpose_channels(io.bottom(0), [self.groups, self.group_size(&io.bottom(0).shape())?]));
        Ok(())
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        let size = self.group_size(&io.bottom(0).shape())?;
        io.set_bottom_diff(0, || transpose_channels(io.top_diff(0), [size, self.groups]));
        Ok(())
    }
}
