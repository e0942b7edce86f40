//! From a definition for training to one for prediction.

use std::collections::HashSet;
use std::path::Path;

use ferrocaffe_engine::{Net, NetOptions, Phase, Result, ensure, error};
use ferrocaffe_proto::schema::{LayerParameter, NetParameter, NetState, TransformationParameter};

use super::inputs::{is_data_layer, make_input, stated_shape};
use super::{copy_of, detection, filter_by_state, is_input, is_metric, merge_state, prune, reads_files};
use crate::evaluation::Samples;

/// So many images of a data set tell whether all have one size.
const PROBES: usize = 32;

/// A net for prediction.
pub struct Deployed {
    pub net: NetParameter,
    /// What fed it, if it was made from a training net.
    pub data_layer: Option<DataLayer>,
}

/// What a data layer reads, and what it does to an image.
pub struct DataLayer {
    /// Its database, list or folder.
    pub source: Option<String>,
    /// What goes before the names in a list.
    pub root_folder: String,
    /// The height and width before the crop, if the definition or the first sample tells them.
    pub size: Option<[usize; 2]>,
    /// It crops images of any size, and resizes none.
    pub only_crops: bool,
    pub transform: TransformationParameter,
}

impl DataLayer {
    /// Whether its first images differ in size. If they do not, they were most likely resized beforehand.
    pub fn has_images_of_several_sizes(&self) -> bool {
        let open = |source: &String| Samples::open(Path::new(source), &self.root_folder).ok();
        self.source.as_ref().and_then(open).is_some_and(|samples| samples.differ_in_size(PROBES))
    }
}

/// Takes an upgraded definition in the TEST phase. A training net gets an input for its data layer, and ends in what
/// its main loss reads, as probabilities if that loss makes them. It also keeps the blob `output`.
pub fn deploy(mut definition: NetParameter, output: Option<&str>) -> Result<Deployed> {
    merge_state(&mut definition.state, NetState { phase: Some(Phase::Test.into()), ..NetState::default() });
    let mut net = filter_by_state(copy_of(&definition)?)?;
    let inputs = net.layer.iter().filter(|layer| is_input(layer)).flat_map(|layer| &layer.top).count();
    if inputs == 1 || (inputs > 1 && !net.layer.iter().any(is_metric)) {
        return Ok(Deployed { net: definition, data_layer: None });
    }
    let feeds = |layer: &LayerParameter| {
        let is_source = is_input(layer) || is_data_layer(layer) || matches!(layer.r#type(), "MemoryData" | "Python");
        is_source && layer.bottom.is_empty() && !layer.top.is_empty()
    };
    if !net.layer.iter().any(feeds) {
        let Some(for_training) = definition.layer.iter().find(|layer| feeds(layer)) else {
            return Ok(Deployed { net: definition, data_layer: None });
        };
        let (include, exclude) = Default::default();
        net.layer.insert(0, LayerParameter { include, exclude, ..for_training.clone() });
    }
    let data_layers: Vec<_> = net.layer.iter_mut().filter(|layer| feeds(layer)).map(replace_source).collect();
    let last = |layers: &[LayerParameter], kind: &str| layers.iter().rfind(|layer| layer.r#type() == kind).cloned();
    // SSD's definitions have their loss in the TRAIN phase only.
    let box_loss = last(&definition.layer, "MultiBoxLoss").filter(|loss| loss.bottom.len() >= 4);
    if let (Some(loss), None) = (box_loss, last(&net.layer, "DetectionOutput")) {
        net.layer.extend(detection::in_place_of_loss(&loss, &net.layer)?);
    }
    let detections = last(&net.layer, "DetectionOutput").and_then(|layer| layer.top.into_iter().next());
    let mut kept = vec![detections.map_or_else(|| add_prediction(&mut net.layer), Ok)?];
    kept.extend(output.map(str::to_owned));
    let net = prune(net, &kept)?;
    let inputs: Vec<_> = net.layer.iter().filter(|layer| is_input(layer)).flat_map(|layer| &layer.top).collect();
    ensure!(inputs.len() == 1, Definition, "'{}' depends on the inputs {inputs:?}, not on images alone", kept[0]);
    Ok(Deployed { net, data_layer: data_layers.into_iter().next().flatten() })
}

fn replace_source(layer: &mut LayerParameter) -> Option<DataLayer> {
    if is_input(layer) {
        return None;
    }
    let transform = layer.transform_param.clone().unwrap_or_default();
    let [_, channels, height, width] = stated_shape(layer);
    let stated = [channels, height, width];
    let only_crops = height == 0 && transform.crop_size() > 0 && transform.mean_file.is_none();
    let [channels, height, width] = if height > 0 { stated } else { first_sample(layer).unwrap_or(stated) };
    let source = match layer.r#type() {
        "AnnotatedData" | "Data" => layer.data_param.take().and_then(|data| data.source),
        "ImageData" => layer.image_data_param.as_ref().and_then(|list| list.source.clone()),
        _ => None,
    };
    let root_folder = layer.image_data_param.take().and_then(|list| list.root_folder).unwrap_or_default();
    let cropped = |side: usize| if transform.crop_size() > 0 { transform.crop_size() as usize } else { side };
    let image = vec![1, channels, cropped(height), cropped(width)];
    *layer = LayerParameter { name: layer.name.take(), top: std::mem::take(&mut layer.top), ..Default::default() };
    make_input(layer, [image].into_iter().chain(std::iter::repeat(vec![1])));
    Some(DataLayer { source, root_folder, size: (height > 0).then_some([height, width]), only_crops, transform })
}

/// The data are often not where a model is used.
fn first_sample(layer: &LayerParameter) -> Option<[usize; 3]> {
    let mut layer = Some(layer).filter(|layer| reads_files(layer))?.clone();
    let TransformationParameter { force_color, force_gray, .. } = layer.transform_param.take().unwrap_or_default();
    if layer.r#type() != "WindowData" {
        layer.transform_param = Some(TransformationParameter { force_color, force_gray, ..Default::default() });
    }
    layer.data_param.iter_mut().for_each(|data| data.batch_size = Some(1));
    layer.image_data_param.iter_mut().for_each(|list| (list.batch_size, list.shuffle) = (Some(1), Some(false)));
    (layer.include, layer.exclude) = Default::default();
    let net = Net::new(&NetParameter { layer: vec![layer], ..NetParameter::default() }, NetOptions::default());
    let net = net.inspect_err(|cause| log::info!("The data do not tell the images' size: {cause}")).ok()?;
    net.blobs().first()?.blob.shape().get(1..)?.try_into().ok()
}

/// Returns the blob that holds the prediction.
fn add_prediction(layers: &mut Vec<LayerParameter>) -> Result<String> {
    let weight = |layer: &LayerParameter| {
        layer.loss_weight.first().copied().unwrap_or(if layer.r#type() == "Accuracy" { 0.0 } else { 1.0 })
    };
    let metrics = layers.iter().filter(|layer| is_metric(layer) && !layer.bottom.is_empty());
    // Of equals it takes the last, as auxiliary heads come first.
    let Some(loss) = metrics.max_by(|a, b| weight(a).total_cmp(&weight(b))) else {
        let last = layers.iter().rev().find_map(|layer| layer.top.first());
        return last.cloned().ok_or_else(|| error!(Definition, "the net has no output"));
    };
    let (kind, softmax_param) = match loss.r#type() {
        "SoftmaxWithLoss" => ("Softmax", loss.softmax_param),
        "SigmoidCrossEntropyLoss" => ("Sigmoid", None),
        _ => return Ok(loss.bottom[0].clone()),
    };
    let name = unused_name("prob", layers);
    let (r#type, bottom, top) = (Some(kind.to_owned()), vec![loss.bottom[0].clone()], vec![name.clone()]);
    layers.push(LayerParameter { name: Some(name.clone()), r#type, bottom, top, softmax_param, ..Default::default() });
    Ok(name)
}

/// `wanted`, with a number if a layer or a blob has that name.
pub(crate) fn unused_name(wanted: &str, layers: &[LayerParameter]) -> String {
    let taken: HashSet<&String> = layers.iter().flat_map(|layer| layer.name.iter().chain(&layer.top)).collect();
    let mut names = std::iter::once(wanted.to_owned()).chain((2..).map(|number| format!("{wanted}_{number}")));
    names.find(|name| !taken.contains(name)).unwrap_or_default()
}
