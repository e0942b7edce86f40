//! What is particular to an SSD: its heads, its loss and its data.

use ferrocaffe_engine::{Phase, Result, ensure, error};
use ferrocaffe_proto::schema::multi_box_loss_parameter::ConfLossType;
use ferrocaffe_proto::schema::{DetectionOutputParameter, LayerParameter, MultiBoxLossParameter, NetStateRule};

use super::nets::Head;
use crate::definition::{detection_layers, layer, unused_name};

/// Milder than SSD's own, which takes a hundred epochs to pay. Hues stay, since they may tell the classes apart.
const AUGMENTATION: &str = "distort_param { brightness_prob: 0.5 brightness_delta: 16 contrast_prob: 0.5
    contrast_lower: 0.8 contrast_upper: 1.2 } expand_param { prob: 0.3 max_expand_ratio: 1.5 } emit_constraint { }";
const SAMPLERS: &str = "batch_sampler { max_sample: 1 max_trials: 1 } batch_sampler { max_sample: 2 max_trials: 50
    sampler { min_scale: 0.6 min_aspect_ratio: 0.8 max_aspect_ratio: 1.25 }
    sample_constraint { min_object_coverage: 0.9 } }";

pub struct Ssd {
    /// The blobs of the offsets, of the scores before they become probabilities, and of the prior boxes.
    pub bottoms: [String; 3],
    is_logistic: bool,
    param: DetectionOutputParameter,
}

/// The last of the layers before `end` that writes a blob.
fn writer(layers: &[LayerParameter], end: usize, blob: &str) -> Result<usize> {
    let position = layers[..end].iter().rposition(|layer| layer.top.iter().any(|top| top == blob));
    position.ok_or_else(|| error!(InvalidArgument, "the net has no blob '{blob}'"))
}

fn refusal(layer: &LayerParameter) -> ferrocaffe_engine::Error {
    let (name, kind) = (layer.name(), layer.r#type());
    error!(Definition, "of detectors, only an SSD can be fine-tuned, and layer '{name}' ({kind}) is not as in one")
}

impl Ssd {
    /// Gives the convolutions that make the scores new names and so many classes, which include the background.
    pub fn with_new_heads(layers: &mut [LayerParameter], output: &str, classes: usize) -> Result<(Self, Vec<Head>)> {
        let end = writer(layers, layers.len(), output)?;
        let detection = layers[end].clone();
        let old = detection.detection_output_param.clone().unwrap_or_default();
        let is_plain = old.share_location() && old.normalized_bbox() && !old.use_polygon() && old.num_classes() > 0;
        let (true, [offsets, scores, priors]) = (is_plain, &detection.bottom[..]) else {
            return Err(refusal(&detection));
        };

        // Back through the Softmax, and the reshaping around it.
        let (mut position, mut scores, mut is_logistic) = (writer(layers, end, scores)?, scores.clone(), None);
        while let [bottom] = &layers[position].bottom[..] {
            match layers[position].r#type() {
                kind @ ("Softmax" | "Sigmoid") if is_logistic.is_none() => is_logistic = Some(kind == "Sigmoid"),
                "Reshape" => {}
                "Flatten" if is_logistic.is_none() => {}
                _ => break,
            }
            ensure!(!layers[position].top.contains(bottom), Definition, "'{bottom}' must not be changed in place");
            (position, scores) = (writer(layers, position, bottom)?, bottom.clone());
        }
        let is_logistic = is_logistic.ok_or_else(|| refusal(&layers[position]))?;

        let (mut open, mut heads) = (vec![position], Vec::new());
        while let Some(position) = open.pop() {
            let (new, own) = (unused_name(layers[position].name(), layers), &mut layers[position]);
            let (kind, bottoms) = (own.r#type().to_owned(), own.bottom.clone());
            match (&*kind, &mut own.convolution_param, &bottoms[..]) {
                ("Concat" | "Flatten" | "Permute", ..) => {
                    for bottom in bottoms.iter().rev() {
                        open.push(writer(layers, position, bottom)?);
                    }
                }
                ("Convolution", Some(settings), [features])
                    if settings.group() == 1 && settings.num_output().is_multiple_of(old.num_classes()) =>
                {
                    settings.num_output = Some(settings.num_output() / old.num_classes() * classes as u32);
                    (settings.bias_term, settings.bias_filler) = (None, None);
                    own.param.clear();
                    let old = own.name.replace(new.clone()).unwrap_or_default();
                    heads.push(Head { old, new, features: features.clone() });
                }
                _ => return Err(refusal(own)),
            }
        }
        let param = DetectionOutputParameter {
            num_classes: Some(classes as u32),
            background_label_id: Some(0),
            confidence_threshold: Some(0.01),
            nms_param: old.nms_param,
            keep_top_k: old.keep_top_k,
            code_type: old.code_type,
            variance_encoded_in_target: old.variance_encoded_in_target,
            clip: old.clip,
            ..DetectionOutputParameter::default()
        };
        Ok((Self { bottoms: [offsets.clone(), scores, priors.clone()], is_logistic, param }, heads))
    }

    /// The layers that end the deploy net, after these.
    pub fn detection(&self, body: &[LayerParameter]) -> Result<Vec<LayerParameter>> {
        detection_layers(&self.bottoms.each_ref().map(String::as_str), self.is_logistic, self.param.clone(), body)
    }

    /// The layers that end the training net.
    pub fn metrics(&self, label: &str, loss: &str, body: &[LayerParameter]) -> Result<Vec<LayerParameter>> {
        let [offsets, scores, priors] = self.bottoms.each_ref().map(String::as_str);
        let kind = if self.is_logistic { ConfLossType::Logistic } else { ConfLossType::Softmax };
        let mut trains = layer(loss, "MultiBoxLoss", &[offsets, scores, priors, label], &[loss], "")?;
        trains.propagate_down = vec![true, true, false, false];
        trains.multibox_loss_param = Some(MultiBoxLossParameter {
            num_classes: self.param.num_classes,
            conf_loss_type: Some(kind.into()),
            code_type: self.param.code_type,
            encode_variance_in_target: self.param.variance_encoded_in_target,
            ..MultiBoxLossParameter::default()
        });
        let (mut tests, name) = (self.detection(body)?, unused_name("mean_average_precision", body));
        let detections = tests.last().map_or("", |last| last.name()).to_owned();
        let settings = format!(
            "detection_evaluate_param {{ num_classes: {} evaluate_difficult_gt: false }}",
            self.param.num_classes()
        );
        tests.push(layer(&name, "DetectionEvaluate", &[&detections, label], &[&name], &settings)?);
        let in_tests = NetStateRule { phase: Some(Phase::Test.into()), ..NetStateRule::default() };
        tests.iter_mut().for_each(|layer| layer.include.push(in_tests.clone()));
        Ok([vec![trains], tests].concat())
    }

    /// Of an AnnotatedData layer, but for its files.
    pub fn data_settings(
        [channels, height, width]: [usize; 3],
        phase: Phase,
        batch_size: usize,
        mirror: bool,
    ) -> String {
        let (augmentation, samplers) = if phase == Phase::Train { (AUGMENTATION, SAMPLERS) } else { ("", "") };
        format!(
            "include {{ phase: {} }} data_param {{ batch_size: {batch_size} }} annotated_data_param {{ {samplers} }}
             transform_param {{ mirror: {mirror} force_{}: true resize_param {{ height: {height} width: {width} }}
                 {augmentation} }}",
            phase.as_str_name(),
            if channels == 3 { "color" } else { "gray" },
        )
    }
}
