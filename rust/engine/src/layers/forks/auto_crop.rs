//! AutoCrop from RCF, and the Crop of HED and early FCNs: their offsets align the two bottoms on the image.

use std::collections::HashMap;

use ferrocaffe_proto::schema::{CropParameter, LayerParameter};

use crate::ir::Axis;
use crate::layers::{Pooling, Window};
use crate::{Result, error};

/// Layers whose tops have their pixels where the first bottom has.
#[rustfmt::skip]
const KEEP_PIXELS: &[&str] = &[
    "AbsVal", "BatchNorm", "Bias", "BN", "BNLL", "Clip", "Concat", "Dropout", "Eltwise", "ELU", "Exp", "Log", "LRN",
    "MVN", "Normalize", "Power", "PReLU", "ReLU", "ReLU6", "Scale", "Sigmoid", "Slice", "Softmax", "Split", "Swish",
    "TanH", "Threshold",
];

/// Where a blob's pixels lie on those of an earlier one: pixel `i` at `start + i * step`, down and across.
#[derive(Clone, Copy)]
struct Placement {
    /// The layer and the top that is that blob.
    origin: [usize; 2],
    start: [f64; 2],
    step: [f64; 2],
}

/// Gives a `crop_param` to each layer that is to find its own offsets.
pub(super) fn find_offsets(layers: &mut [LayerParameter]) -> Result<()> {
    if !layers.iter().any(|layer| is_crop(layer) && layer.crop_param.is_none()) {
        return Ok(());
    }
    let inferred = needs_aligning_crop(layers).then(|| offsets(layers, true).ok()).flatten();
    for (index, offset) in inferred.map_or_else(|| offsets(layers, false), Ok)? {
        let layer = &mut layers[index];
        if layer.r#type() == "Crop" && offset != [0, 0] {
            log::warn!(
                "layer '{}' crops at {offset:?}, as in HED's fork, since the net pads its image and gives no offsets. \
                 For BVLC Caffe's result, write crop_param {{ offset: 0 }}",
                layer.name()
            );
        }
        layer.crop_param = Some(CropParameter { axis: Some(2), offset: offset.into() });
    }
    Ok(())
}

fn is_crop(layer: &LayerParameter) -> bool {
    matches!(layer.r#type(), "AutoCrop" | "Crop")
}

/// Those forks have no `crop_param`, and their nets pad the image by more than a kernel reaches, only to crop that
/// margin later. Cropping such a net at 0 shifts its result by the margin.
fn needs_aligning_crop(layers: &[LayerParameter]) -> bool {
    let adds_a_margin = |layer: &LayerParameter| {
        layer.r#type() == "Convolution" && window(layer).is_some_and(|axes| axes.iter().all(|a| a.pad >= extent(a)))
    };
    layers.iter().any(adds_a_margin) && layers.iter().all(|layer| layer.crop_param.is_none())
}

fn extent(axis: &Axis) -> usize {
    axis.dilation * (axis.kernel - 1) + 1
}

/// That of a convolution or a pooling over images. A mistake in it is for the layer to report.
fn window(layer: &LayerParameter) -> Option<[Axis; 2]> {
    match layer.r#type() {
        "Convolution" | "ConvolutionDepthwise" | "Deconvolution" | "DepthwiseConvolution" => {
            Window::new(layer.convolution_param.as_ref()?, &[1; 4]).ok()?.axes.try_into().ok()
        }
        "Pooling" => {
            let Pooling { kernel, stride, pad, .. } =
                Pooling::new(layer.pooling_param.as_ref()?, layer.phase()).ok()?;
            let kernel = kernel?;
            Some([0, 1].map(|at| Axis { kernel: kernel[at], stride: stride[at], pad: pad[at], ..Axis::UNIT }))
        }
        _ => None,
    }
}

/// The index and the offsets of each AutoCrop that has none, and of each Crop if those `align` too.
fn offsets(layers: &[LayerParameter], align: bool) -> Result<Vec<(usize, [u32; 2])>> {
    let (mut placements, mut found) = (HashMap::<&str, Placement>::new(), Vec::new());
    for (index, layer) in layers.iter().enumerate() {
        let bottom = |at: usize| placements.get(layer.bottom.get(at)?.as_str()).copied();
        let aligns = layer.crop_param.is_none() && (layer.r#type() == "AutoCrop" || (align && is_crop(layer)));
        let placement = match (bottom(0), bottom(1)) {
            (Some(whole), Some(model)) if aligns => {
                let blame = |cause| error!(Definition, "layer '{}' cannot align its bottoms: {cause}", layer.name());
                found.push((index, whole.offset_of(&model).map_err(blame)?));
                Some(model)
            }
            (first, _) => first.and_then(|first| first.through(layer)),
        };
        for (top, name) in layer.top.iter().enumerate() {
            let own = Placement { origin: [index, top], start: [0.0; 2], step: [1.0; 2] };
            placements.insert(name, placement.unwrap_or(own));
        }
    }
    Ok(found)
}

impl Placement {
    /// That of the layer's tops, if this is its first bottom's and they are known to follow from it.
    fn through(mut self, layer: &LayerParameter) -> Option<Self> {
        if KEEP_PIXELS.contains(&layer.r#type()) {
            return Some(self);
        }
        for (at, axis) in window(layer)?.iter().enumerate() {
            let (centre, stride) = ((extent(axis) - 1) as f64 / 2.0 - axis.pad as f64, axis.stride as f64);
            if layer.r#type() == "Deconvolution" {
                self.step[at] /= stride;
                self.start[at] -= centre * self.step[at];
            } else {
                self.start[at] += centre * self.step[at];
                self.step[at] *= stride;
            }
        }
        Some(self)
    }

    /// The pixel of this blob at which the other begins.
    fn offset_of(&self, other: &Self) -> Result<[u32; 2], String> {
        const SLACK: f64 = 1e-6;
        if self.origin != other.origin {
            return Err("no convolutions and poolings lead to both from one blob".into());
        }
        if (0..2).any(|at| (self.step[at] / other.step[at] - 1.0).abs() > SLACK) {
            return Err(format!("their pixels are {:?} and {:?} apart", self.step, other.step));
        }
        let offsets = [0, 1].map(|at| (other.start[at] - self.start[at]) / self.step[at]);
        match offsets.iter().all(|offset| *offset > -SLACK && (offset - offset.round()).abs() < SLACK) {
            true => Ok(offsets.map(|offset| offset.round() as u32)),
            false => Err(format!("the offsets would be {offsets:?}")),
        }
    }
}
