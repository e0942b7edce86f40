//! The definitions of the new classifier: a trained net's body, with the preprocessing before it and a new head.

use std::path::Path;

use ferrocaffe_data::preprocess::ChannelSteps;
use ferrocaffe_engine::{Net, Phase, Result, ensure, error};
use ferrocaffe_proto::schema::{LayerParameter, NetParameter, ParamSpec};
use ferrocaffe_proto::{encoding, text};

use crate::definition::{filter_by_state, is_input, prune, strip_fillers, unused_name};

pub struct Nets {
    name: String,
    /// The blob of photos, blue first and from 0 to 255.
    input: String,
    shape: [usize; 3],
    /// The Scale layer that subtracts the mean and scales, if there is anything to do.
    normalization: Option<String>,
    /// From after the input to the scores.
    layers: Vec<LayerParameter>,
    /// The layer that is replaced, and the one that replaces it.
    pub old_head: String,
    pub new_head: String,
    /// What both read.
    pub features: String,
    scores: String,
}

/// What an ImageData layer is to read.
pub struct Feed<'a> {
    pub list: &'a Path,
    pub batch_size: usize,
    pub mirror: bool,
}

impl Nets {
    /// `output` is the blob of the old scores.
    pub fn new(
        base: NetParameter,
        output: &str,
        shape: [usize; 3],
        steps: &ChannelSteps,
        classes: usize,
    ) -> Result<Self> {
        let mut base = filter_by_state(base)?;
        strip_fillers(&mut base);
        let new_name = |wanted: &str| unused_name(wanted, &base.layer);
        let [new_head, pooled, normalized, reordered] = ["classifier", "scores", "normalized", "rgb"].map(new_name);
        let planes = ["blue", "green", "red"].map(new_name);
        let position = head_of(&base.layer, output)?;
        let old = base.layer.drain(position..).next().unwrap_or_default();
        let mut features = old.bottom[0].clone();
        let NetParameter { name, layer: body, .. } = prune(base, std::slice::from_ref(&features))?;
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
        let old_features = features.clone();
        let blobs = body.iter_mut().flat_map(|layer| layer.bottom.iter_mut().chain(&mut layer.top));
        blobs.chain([&mut features]).filter(|blob| *blob == input).for_each(|blob| *blob = start.clone());
        for layer in &mut body {
            (layer.phase, layer.include, layer.exclude, layer.blobs, layer.loss_weight) = Default::default();
            layer.batch_norm_param.iter_mut().for_each(|settings| settings.use_global_stats = None);
        }
        layers.append(&mut body);

        // Without a filler it starts as zeros, so that no random gradient disturbs the body.
        let mut head = layer(&new_head, old.r#type(), &[&features], &[&new_head], "")?;
        let (num_output, mut scores) = (Some(classes as u32), new_head.clone());
        if let Some(mut settings) = old.convolution_param.clone().filter(|_| old.r#type() == "Convolution") {
            (settings.num_output, settings.bias_term, settings.bias_filler) = (num_output, None, None);
            head.convolution_param = Some(settings);
            let average = "pooling_param { pool: AVE global_pooling: true }";
            layers.extend([head, layer(&pooled, "Pooling", &[&new_head], &[&pooled], average)?]);
            scores = pooled;
        } else {
            head.inner_product_param.get_or_insert_default().num_output = num_output;
            layers.push(head);
        }
        Ok(Self {
            name: name.unwrap_or_default(),
            input: input.clone(),
            shape,
            normalization: normalizes.then_some(normalized),
            layers,
            old_head: old.name().to_owned(),
            new_head,
            features: old_features,
            scores,
        })
    }

    pub fn deploy(&self) -> Result<NetParameter> {
        let [channels, height, width] = self.shape;
        let shape = format!("input_param {{ shape {{ dim: [1, {channels}, {height}, {width}] }} }}");
        let input = layer(&self.unused("input"), "Input", &[], &[&self.input], &shape)?;
        let prob = self.unused("prob");
        Ok(self.net([vec![input], self.layers.clone(), vec![layer(&prob, "Softmax", &[&self.scores], &[&prob], "")?]]))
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
        let judged = [&*self.scores, &label];
        let metrics = vec![
            layer(&loss, "SoftmaxWithLoss", &judged, &[&loss], "")?,
            layer(&accuracy, "Accuracy", &judged, &[&accuracy], "include { phase: TEST }")?,
        ];
        Ok(self.net([feeds.collect::<Result<_>>()?, layers, metrics]))
    }

    /// Gives a net of these layers the weights that do the preprocessing.
    pub fn set_normalization(&self, net: &Net, steps: &ChannelSteps) -> Result<()> {
        let layer = self.normalization.as_ref().and_then(|name| net.layer(name));
        let Some([scale, bias]) = layer.map(|layer| layer.params()) else { return Ok(()) };
        scale.data().set(&steps.scales)?;
        bias.data().set(&steps.means.iter().zip(&steps.scales).map(|(mean, scale)| -mean * scale).collect::<Vec<_>>())
    }

    fn data_layer(
        &self,
        Feed { list, batch_size, mirror }: Feed<'_>,
        phase: Phase,
        label: &str,
    ) -> Result<LayerParameter> {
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
        let mut layer = layer(&self.unused("photos"), "ImageData", &[], &[&self.input, label], &settings)?;
        let source = encoding::string(list.as_os_str().as_encoded_bytes());
        layer.image_data_param.get_or_insert_default().source = Some(source);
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

/// Names may hold anything, so only `settings` go through the text format.
fn layer(name: &str, kind: &str, bottoms: &[&str], tops: &[&str], settings: &str) -> Result<LayerParameter> {
    let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
    Ok(LayerParameter {
        name: Some(name.to_owned()),
        r#type: Some(kind.to_owned()),
        bottom: owned(bottoms),
        top: owned(tops),
        ..text::parse(settings.as_bytes(), kind)?
    })
}
