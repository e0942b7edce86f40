//! The layers that turn the offsets and scores of an SSD into detections.

use ferrocaffe_engine::Result;
use ferrocaffe_proto::schema::multi_box_loss_parameter::ConfLossType;
use ferrocaffe_proto::schema::{DetectionOutputParameter, LayerParameter, NonMaximumSuppressionParameter};

use super::{layer, unused_name};

/// From the bottoms of MultiBoxLoss without its labels, in which the scores are not yet probabilities. `taken` are the
/// net's other layers.
pub(crate) fn detection_layers(
    bottoms: &[&str],
    is_logistic: bool,
    param: DetectionOutputParameter,
    taken: &[LayerParameter],
) -> Result<Vec<LayerParameter>> {
    let [rows, probabilities, flat, output] =
        ["conf_rows", "conf_prob", "conf_flat", "detection_out"].map(|name| unused_name(name, taken));
    let shape = format!("reshape_param {{ shape {{ dim: [0, -1, {}] }} }}", param.num_classes());
    let (kind, settings) = if is_logistic { ("Sigmoid", "") } else { ("Softmax", "softmax_param { axis: 2 }") };
    let operands = [&[bottoms[0], &flat], &bottoms[2..]].concat();
    Ok(vec![
        layer(&rows, "Reshape", &bottoms[1..2], &[&rows], &shape)?,
        layer(&probabilities, kind, &[&rows], &[&probabilities], settings)?,
        layer(&flat, "Flatten", &[&probabilities], &[&flat], "")?,
        LayerParameter {
            detection_output_param: Some(param),
            ..layer(&output, "DetectionOutput", &operands, &[&output], "")?
        },
    ])
}

/// What detects as a MultiBoxLoss layer with at least four bottoms trains, with SSD's usual thresholds.
pub(super) fn in_place_of_loss(loss: &LayerParameter, taken: &[LayerParameter]) -> Result<Vec<LayerParameter>> {
    let own = loss.multibox_loss_param.unwrap_or_default();
    let param = DetectionOutputParameter {
        num_classes: own.num_classes,
        share_location: own.share_location,
        background_label_id: Some(own.background_label_id() as i32),
        nms_param: Some(NonMaximumSuppressionParameter { nms_threshold: Some(0.45), top_k: Some(400), eta: None }),
        code_type: own.code_type,
        keep_top_k: Some(200),
        variance_encoded_in_target: own.encode_variance_in_target,
        confidence_threshold: Some(0.01),
        objectness_score: (loss.bottom.len() > 4).then(|| own.objectness_score()),
        ..DetectionOutputParameter::default()
    };
    let bottoms: Vec<&str> = loss.bottom[..3].iter().chain(&loss.bottom[4..]).map(String::as_str).collect();
    detection_layers(&bottoms, own.conf_loss_type() == ConfLossType::Logistic, param, taken)
}
