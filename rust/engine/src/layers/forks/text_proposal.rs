//! CTPN's ProposalLayer: narrow boxes whose top and bottom the net has moved, and their scores.
//!
//! It neither sorts nor suppresses. The tops have a row for each pixel and anchor.

use ferrocaffe_proto::schema::LayerParameter;

use super::{proposal, python};
use crate::ir::CHANNELS_LAST;
use crate::layers::{Layer, LayerIo, Logic, Setup, Tops, axes};
use crate::{Result, ensure};

/// The side of the pixel of the feature map that anchors are centred on, and so their width.
pub const BASE: i32 = 16;
const HEIGHTS: [i32; 10] = [11, 16, 23, 33, 48, 68, 97, 139, 198, 283];

pub struct TextProposal {
    pub stride: f32,
    /// Of the first pixel's anchors.
    pub centres: [f32; 10],
    pub heights: [f32; 10],
}

impl TextProposal {
    pub fn of(layer: &LayerParameter) -> Result<Self> {
        let [stride] = python::settings(layer, ["feat_stride"])?;
        let stride = python::whole_number("feat_stride", &stride)?.map_or(BASE as f32, |stride| stride as f32);
        // The script halves the heights as integers, and rounds the edges towards zero.
        let edges = HEIGHTS.map(|height| [-1, 1].map(|sign| (BASE - 1 + sign * (height / 2 * 2)) / 2));
        let centres = edges.map(|[top, bottom]| (top + bottom) as f32 / 2.0);
        Ok(Self { stride, centres, heights: edges.map(|[top, bottom]| (bottom - top + 1) as f32) })
    }
}

pub(super) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    setup.expect(3..=3, 2..=2)?;
    let layer = TextProposal::of(setup.definition)?;
    for (name, values) in [("centres", &layer.centres), ("heights", &layer.heights)] {
        setup.add_constant(name, super::constant(&[1, 1, HEIGHTS.len(), 1], values)?);
    }
    (0..3).for_each(|bottom| setup.set_forced_backward(bottom, false));
    Logic::lowered(layer)
}

impl Layer for TextProposal {
    fn forward<'g>(&self, io: &LayerIo<'_, 'g>) -> Tops<'g> {
        let (scores, offsets, anchors) = (io.bottom(0), io.bottom(1), HEIGHTS.len());
        let [images, channels, rows, columns] = axes::as_images(&scores.shape())?;
        let fits = (images, channels) == (1, 2 * anchors) && offsets.shape() == scores.shape();
        ensure!(fits, Shape, "shapes {scores} and {offsets} are not both one image of {} channels", 2 * anchors);
        let info = io.bottom(2).reshape(&[proposal::info_columns(&io.bottom(2).shape(), 1)?]);
        let (grid, count) = ([rows, columns, anchors, 1], rows * columns * anchors);
        let offsets = offsets.permute(&CHANNELS_LAST).reshape(&[rows, columns, anchors, 2]);
        let [y, left] = [0, 1].map(|axis| io.builder().coordinate(&grid, axis) * self.stride);
        let height = offsets.slice(3, 1, 1).exp() * io.constant("heights");
        let top = offsets.slice(3, 0, 1) * io.constant("heights") + (io.constant("centres") + y) - height / 2.0;
        let corners = [(left, 1), (top, 0), (left + (BASE - 1) as f32, 1), (top + height, 0)].map(|(place, side)| {
            place.min(info.slice(0, side, 1) - 1.0).max(0.0).broadcast(&grid).reshape(&[count, 1])
        });
        let scores = scores.slice(1, anchors, anchors).permute(&CHANNELS_LAST);
        Ok(vec![io.builder().concat(&corners, 1), scores.reshape(&[count, 1])])
    }

    fn backward(&self, io: &LayerIo<'_, '_>) -> Result<()> {
        (0..3).for_each(|bottom| io.set_bottom_diff(bottom, || io.bottom(bottom).zeros_like()));
        Ok(())
    }
}
