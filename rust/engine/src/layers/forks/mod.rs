//! The layers of Caffe's forks. Their settings are in `forks.proto`.

mod activations;
mod auto_crop;
mod axpy;
pub mod bn;
mod box_coding;
mod center_loss;
mod channel_norm;
pub mod convolution;
pub mod correlation;
mod ctc_decoder;
pub mod dense_block;
pub mod detection_evaluate;
pub mod detection_output;
mod exp_max;
mod interp;
mod lattice;
mod lstm;
pub(super) mod margins;
mod mean_field;
mod multibox_loss;
mod normalize;
pub mod objects;
mod permute;
pub mod pooling_3d;
mod prior_box;
pub mod proposal;
mod psroi_pooling;
pub mod python;
mod reorg;
pub mod resample;
mod reverse;
mod roi_pooling;
mod shuffle_channel;
mod smooth_l1_loss;
mod targets;
pub mod text_proposal;
mod upsample;
mod warp;
mod yolo;

use ferrocaffe_proto::schema::LayerParameter;

use super::registry::BuiltIn;
use super::{HostIo, Setup, crop};
use crate::shape::describe;
use crate::{Blob, Result, ensure, error};
use python::Script;

pub(super) const TYPES: &[(&str, BuiltIn)] = &[
    ("AutoCrop", crop::create),
    ("Axpy", axpy::create),
    ("BN", bn::create),
    ("CenterLoss", center_loss::create),
    ("ChannelNorm", channel_norm::create),
    ("Convolution3D", convolution::create_3d),
    ("ConvolutionDepthwise", convolution::create_depthwise),
    ("Correlation", correlation::create),
    ("CTCGreedyDecoder", ctc_decoder::create),
    ("DenseBlock", dense_block::create),
    ("DepthwiseConvolution", convolution::create_depthwise),
    ("DetectionEvaluate", detection_evaluate::create),
    ("DetectionOutput", detection_output::create),
    ("Downsample", resample::create),
    ("ExpMax", exp_max::create),
    ("Flip", reverse::create_flip),
    ("FlowWarp", warp::create_flow_warp),
    ("Grid", warp::create_grid),
    ("Interp", interp::create),
    ("LabelSpecificAdd", margins::create_add),
    ("Lstm", lstm::create),
    ("MarginInnerProduct", margins::create_inner_product),
    ("MultiBoxLoss", multibox_loss::create),
    ("MultiStageMeanfield", mean_field::create),
    ("NegSquare", activations::neg_square),
    ("Normalize", normalize::create),
    ("NormalizeBBox", normalize::create),
    ("Permute", permute::create),
    ("Pooling3D", pooling_3d::create),
    ("PriorBox", prior_box::create),
    ("Proposal", proposal::create),
    ("PSROIPooling", psroi_pooling::create),
    ("ReLU6", activations::relu6),
    ("Reorg", reorg::create),
    ("Resample", resample::create),
    ("Reverse", reverse::create),
    ("ROIPooling", roi_pooling::create),
    ("ShuffleChannel", shuffle_channel::create),
    ("SmoothL1Loss", smooth_l1_loss::create),
    ("Transpose", permute::create_transpose),
    ("Upsample", upsample::create),
    ("Warp", warp::create),
    ("Yolov3DetectionOutput", yolo::create),
];

/// What makes a well-known Python layer, for programs that have not registered that type.
pub(super) fn in_place_of_python(layer: &LayerParameter) -> Option<BuiltIn> {
    let python = layer.python_param.as_ref().filter(|_| layer.r#type() == "Python")?;
    Some(match (python.module(), python.layer()) {
        ("rpn.anchor_target_layer", "AnchorTargetLayer") => targets::create_for_anchors,
        ("rpn.proposal_target_layer", "ProposalTargetLayer") => targets::create_for_proposals,
        _ => match Script::of(layer)? {
            Script::FasterRcnn | Script::Ssh => proposal::create,
            Script::Ctpn => text_proposal::create,
        },
    })
}

/// Writes into the layers of a net what their forks work out from other layers.
pub(crate) fn complete(layers: &mut [LayerParameter]) -> Result<()> {
    prior_box::densify_where_needed(layers);
    auto_crop::find_offsets(layers)
}

/// A blob for [`Setup::add_constant`].
pub(super) fn constant(shape: &[usize], values: &[f32]) -> Result<Blob> {
    let blob = Blob::new(shape)?;
    blob.data().set(values).map(|()| blob)
}

/// The batch, channels, length, height and width of a bottom that must hold clips of video.
fn as_clips(shape: &[usize]) -> Result<[usize; 5]> {
    shape.try_into().map_err(|_| error!(Shape, "a bottom of shape {} does not have 5 axes", describe(shape)))
}

/// For a host layer, which shapes its tops before it reads its bottoms.
fn refuse_in_place(setup: &Setup<'_>) -> Result<()> {
    let LayerParameter { bottom, top, .. } = setup.definition;
    ensure!(!top.iter().any(|top| bottom.contains(top)), Definition, "it cannot work in place");
    Ok(())
}

/// The backward pass of a host layer that only chooses among its bottoms' values.
fn pass_no_gradient(io: &HostIo) -> Result<()> {
    let mut needed = io.bottoms.iter().zip(&io.bottom_needs_diff).filter(|(_, needed)| **needed);
    needed.try_for_each(|(bottom, _)| bottom.diff().fill(0.0))
}
