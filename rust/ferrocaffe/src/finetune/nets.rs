//! The definitions of the new model: a trained net's body, with the preprocessing before it and new heads.

use std::path::Path;

use ferrocaffe_data::preprocess::ChannelSteps;
use ferrocaffe_engine::{Net, Phase, Result, ensure, error};
use ferrocaffe_proto::encoding;
use ferrocaffe_proto::schema::{LayerParameter, NetParameter, ParamSpec};

use super::ssd::Ssd;
use crate::definition::{filter_by_state, is_input, layer, prune, strip_fillers, unused_name};

pub struct Nets {
    name: String,
    /// The blob of photos, blue first and from 0 to 255.
    input: String,
    shape: [usize; 3],
    /// The Scale layer that subtracts the mean and scales, if there is anything to do.
    normalization: Option<String>,
    /// From after the input to the scores.
    layers: Vec<LayerParameter>,
    pub heads: Vec<Head>,
    task: Task,
}

/// A layer that is replaced, and the one that replaces it.
pub struct Head {
    pub old: String,
    pub new: String,
    /// What both read, in the old net.
    pub features: String,
}

enum Task {
    /// With the blob of the scores.
    Classification(String),
    Detection(Box<Ssd>),
}

/// What a data layer is to read.
pub struct Feed<'a> {
    pub list: &'a Path,
    /// The names of the classes.
    pub labels: &'a Path,
    pub batch_size: usize,
    pub mirror: bool,
}

impl Nets {
    /// `output` is the blob of the old scores or detections.
    pub fn new(
        base: NetParameter,
        output: &str,
        is_detector: bool,
        shape: [usize; 3],
        steps: &ChannelSteps,
        classes: usize,
    ) -> Result<Self> {
        let mut base = filter_by_state(base)?;
        strip_fillers(&mut base);
        let new_name = |wanted: &str| unused_name(wanted, &base.layer);
        let [normalized, reordered] = ["normalized", "rgb"].map(new_name);
        let planes = ["blue", "green", "red"].map(new_name);
        let (heads, task, ends) = if is_detector {
            let (ssd, heads) = Ssd::with_new_heads(&mut base.layer, output, classes)?;
            let ends = ssd.bottoms.to_vec();
            (heads, Task::Detection(Box::new(ssd)), ends)
        } else {
            let (head, scores) = replace_classifier(&mut base.layer, output, classes)?;
            (vec![head], Task::Classification(scores.clone()), vec![scores])
        };
        let NetParameter { name, layer: body, .. } = prune(base, &ends)?;
        let (inputs, mut body): (Vec<_>, Vec<_>) = body.into_iter().partition(is_input);
        let [input] = &inputs.into_iter().flat_map(|layer| layer.top).collect::<Vec<_>>()[..] else {
            return Err(error!(Definition, "'{output}' must depend on one input"));
        };

        let (mut layers, mut start) = (Vec::new(), input.clone());
        if steps.is_rgb && shape[0] == 3 {
            let [blue, green, red] = planes.each_ref().map(String::as_str);
            layers.push(layer(blue, "Slice", &[&start], &[blue, green, red], "")?);
            layers.push(layer(&reordered, "Concat", &[red, green, blue], &[&reordered], "")?);
            start = reordered;
        }
        let normalizes = steps.means.iter().any(|&mean| mean != 0.0) || steps.scales.iter().any(|&scale| scale != 1.0);
        if normalizes {
            let settings = "param { lr_mult: 0 } param { lr_mult: 0 } scale_param { bias_term: true }";
            layers.push(layer(&normalized, "Scale", &[&start], &[&normalized], settings)?);
            start = normalized.clone();
        }
        let blobs = body.iter_mut().flat_map(|layer| layer.bottom.iter_mut().chain(&mut layer.top));
        blobs.filter(|blob| *blob == input).for_each(|blob| *blob = start.clone());
        for layer in &mut body {
            (layer.phase, layer.include, layer.exclude, layer.blobs, layer.loss_weight) = Default::default();
            layer.batch_norm_param.iter_mut().for_each(|settings| settings.use_global_stats = None);
        }
        layers.append(&mut body);
        Ok(Self {
            name: name.unwrap_or_default(),
            input: input.clone(),
            shape,
            normalization: normalizes.then_some(normalized),
            layers,
            heads,
            task,
        })
    }

    pub fn deploy(&self) -> Result<NetParameter> {
        let [channels, height, width] = self.shape;
        let shape = format!("input_param {{ shape {{ dim: [1, {channels}, {height}, {width}] }} }}");
        let input = layer(&self.unused("input"), "Input", &[], &[&self.input], &shape)?;
        let ending = match &self.task {
            Task::Classification(scores) => {
                let prob = self.unused("prob");
                vec![layer(&prob, "Softmax", &[scores], &[&prob], "")?]
            }
            Task::Detection(ssd) => ssd.detection(&self.layers)?,
        };
        Ok(self.net([vec![input], self.layers.clone(), ending]))
    }

    /// `rates` gives the `lr_mult` of each parameter of a layer.
    pub fn training(
        &self,
        training: Feed<'_>,
        validation: Option<Feed<'_>>,
        rates: impl Fn(&LayerParameter) -> Result<Vec<f32>>,
    ) -> Result<NetParameter> {
        let [label, loss, accuracy] = ["label", "loss", "accuracy"].map(|name| self.unused(name));
        let feeds = [(Phase::Train, Some(training)), (Phase::Test, validation)];
        let feeds = feeds.into_iter().filter_map(|(phase, feed)| Some(self.data_layer(feed?, phase, &label)));
        let mut layers = self.layers.clone();
        for layer in &mut layers {
            let rates = rates(layer)?;
            layer.param.resize(rates.len().max(layer.param.len()), ParamSpec::default());
            layer.param.iter_mut().zip(rates).for_each(|(spec, rate)| spec.lr_mult = Some(rate));
            // Batches of a few photos would spoil the statistics that normalisations have learned.
            if layer.r#type() != "Dropout" {
                layer.set_phase(Phase::Test);
            }
        }
        let metrics = match &self.task {
            Task::Classification(scores) => vec![
                layer(&loss, "SoftmaxWithLoss", &[scores, &label], &[&loss], "")?,
                layer(&accuracy, "Accuracy", &[scores, &label], &[&accuracy], "include { phase: TEST }")?,
            ],
            Task::Detection(ssd) => ssd.metrics(&label, &loss, &self.layers)?,
        };
        Ok(self.net([feeds.collect::<Result<_>>()?, layers, metrics]))
    }

    /// Gives a net of these layers the weights that do the preprocessing.
    pub fn set_normalization(&self, net: &Net, steps: &ChannelSteps) -> Result<()> {
        let layer = self.normalization.as_ref().and_then(|name| net.layer(name));
        let Some([scale, bias]) = layer.map(|layer| layer.params()) else { return Ok(()) };
        scale.data().set(&steps.scales)?;
        bias.data().set(&steps.means.iter().zip(&steps.scales).map(|(mean, scale)| -mean * scale).collect::<Vec<_>>())
    }

    fn data_layer(&self, feed: Feed<'_>, phase: Phase, label: &str) -> Result<LayerParameter> {
        let (Feed { list, labels, batch_size, mirror }, name) = (feed, self.unused("photos"));
        let text_of = |path: &Path| Some(encoding::string(path.as_os_str().as_encoded_bytes()));
        if matches!(self.task, Task::Detection(_)) {
            let settings = Ssd::data_settings(self.shape, phase, batch_size, mirror);
            let mut layer = layer(&name, "AnnotatedData", &[], &[&self.input, label], &settings)?;
            layer.data_param.get_or_insert_default().source = text_of(list);
            layer.annotated_data_param.get_or_insert_default().label_map_file = text_of(labels);
            return Ok(layer);
        }
        let ([channels, height, width], trains) = (self.shape, phase == Phase::Train);
        // Training shifts a photo by a little. Crops can only be square.
        let (margin, crop) = if trains && height == width { (height / 16, height) } else { (0, 0) };
        let settings = format!(
            "include {{ phase: {} }} transform_param {{ crop_size: {crop} mirror: {mirror} }} image_data_param {{
                batch_size: {batch_size} shuffle: {trains} is_color: {} new_height: {} new_width: {} }}",
            phase.as_str_name(),
            channels == 3,
            height + margin,
            width + margin,
        );
        let mut layer = layer(&name, "ImageData", &[], &[&self.input, label], &settings)?;
        layer.image_data_param.get_or_insert_default().source = text_of(list);
        Ok(layer)
    }

    fn unused(&self, wanted: &str) -> String {
        let input = LayerParameter { top: vec![self.input.clone()], ..LayerParameter::default() };
        unused_name(wanted, &[&self.layers[..], &[input]].concat())
    }

    fn net(&self, parts: [Vec<LayerParameter>; 3]) -> NetParameter {
        NetParameter { name: Some(self.name.clone()), layer: parts.concat(), ..NetParameter::default() }
    }
}

/// Puts a new head in the place of the old one and of all after it. Returns it, and the blob of its scores.
fn replace_classifier(layers: &mut Vec<LayerParameter>, output: &str, classes: usize) -> Result<(Head, String)> {
    let [new, pooled] = ["classifier", "scores"].map(|wanted| unused_name(wanted, layers));
    let position = head_of(layers, output)?;
    let old = layers.drain(position..).next().unwrap_or_default();
    // Without a filler it starts as zeros, so that no random gradient disturbs the body.
    let mut head = layer(&new, old.r#type(), &[&old.bottom[0]], &[&new], "")?;
    let (num_output, mut scores) = (Some(classes as u32), new.clone());
    if let Some(mut settings) = old.convolution_param.clone().filter(|_| old.r#type() == "Convolution") {
        (settings.num_output, settings.bias_term, settings.bias_filler) = (num_output, None, None);
        head.convolution_param = Some(settings);
        let average = "pooling_param { pool: AVE global_pooling: true }";
        layers.extend([head, layer(&pooled, "Pooling", &[&new], &[&pooled], average)?]);
        scores = pooled;
    } else {
        head.inner_product_param.get_or_insert_default().num_output = num_output;
        layers.push(head);
    }
    Ok((Head { old: old.name().to_owned(), new, features: old.bottom[0].clone() }, scores))
}

/// The position of the last product or convolution on the way to `output`.
fn head_of<'a>(layers: &'a [LayerParameter], output: &'a str) -> Result<usize> {
    let mut blob = output;
    for (position, layer) in layers.iter().enumerate().rev() {
        if !layer.top.iter().any(|top| top == blob) {
            continue;
        }
        let (name, kind) = (layer.name(), layer.r#type());
        ensure!(
            layer.bottom.len() == 1,
            Definition,
            "'{output}' comes from layer '{name}' ({kind}), not from one InnerProduct or Convolution that could be \
             replaced; name the blob of a classifier's scores"
        );
        let is_grouped = layer.convolution_param.as_ref().is_some_and(|settings| settings.group() > 1);
        if kind == "InnerProduct" || (kind == "Convolution" && !is_grouped) {
            return Ok(position);
        }
        blob = &layer.bottom[0];
    }
    Err(error!(InvalidArgument, "the net has no blob '{blob}'"))
}
