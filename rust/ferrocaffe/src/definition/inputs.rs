//! Input layers in place of data layers, and their shapes.

use ferrocaffe_engine::layers::registry;
use ferrocaffe_engine::{Result, Shape, ensure, error};
use ferrocaffe_proto::schema::{BlobShape, InputParameter, LayerParameter, TransformationParameter};

use crate::ModelInput;

/// A Data or ImageData layer.
pub struct ImageLayer {
    /// The blob of its images.
    pub top: String,
    /// The channels, height and width that it imposes before any crop, with 0 for those that its files decide.
    pub sample_shape: [usize; 3],
    pub transform: Option<TransformationParameter>,
}

impl ImageLayer {
    /// `None` unless there is exactly one.
    pub fn only_one_in(layers: &[LayerParameter]) -> Option<Self> {
        let mut found = layers.iter().filter(|layer| reads_images(layer));
        let (Some(layer), None) = (found.next(), found.next()) else { return None };
        let [_, sample_shape @ ..] = stated_shape(layer);
        Some(Self { top: layer.top[0].clone(), sample_shape, transform: layer.transform_param.clone() })
    }
}

pub(crate) fn is_input(layer: &LayerParameter) -> bool {
    layer.r#type() == "Input"
}

/// Whether a layer needs files for its shapes.
pub fn reads_files(layer: &LayerParameter) -> bool {
    matches!(layer.r#type(), "AnnotatedData" | "Data" | "DenseImageData" | "HDF5Data" | "ImageData" | "WindowData")
}

fn reads_images(layer: &LayerParameter) -> bool {
    matches!(layer.r#type(), "Data" | "ImageData") && !layer.top.is_empty()
}

/// The batch size, channels, height and width that a data layer imposes, or zeros.
pub(super) fn stated_shape(layer: &LayerParameter) -> [usize; 4] {
    let transform = layer.transform_param.clone().unwrap_or_default();
    let forced = if transform.force_color() { 3 } else { u32::from(transform.force_gray()) };
    let sizes = match (layer.r#type(), &layer.data_param, &layer.image_data_param, &layer.memory_data_param) {
        ("Data", Some(data), ..) => [data.batch_size(), forced, 0, 0],
        ("AnnotatedData", Some(data), ..) => {
            let resize = transform.resize_param.unwrap_or_default();
            [data.batch_size(), forced, resize.height(), resize.width()]
        }
        ("ImageData", _, Some(list), _) => {
            [list.batch_size(), if list.is_color() { 3 } else { 1 }, list.new_height(), list.new_width()]
        }
        ("MemoryData", .., Some(sizes)) => [sizes.batch_size(), sizes.channels(), sizes.height(), sizes.width()],
        _ => [0; 4],
    };
    sizes.map(|size| size as usize)
}

/// Each top takes one of the shapes.
pub(super) fn make_input(layer: &mut LayerParameter, shapes: impl IntoIterator<Item = impl AsRef<[usize]>>) {
    let shapes = shapes.into_iter().take(layer.top.len());
    let shape = shapes.map(|shape| BlobShape { dim: shape.as_ref().iter().map(|&size| size as i64).collect() });
    layer.input_param = Some(InputParameter { shape: shape.collect() });
    layer.r#type = Some("Input".to_owned());
}

/// The first top gets this shape, and the second holds a label for each sample.
fn make_labelled_input(layer: &mut LayerParameter, shape: [usize; 4]) {
    make_input(layer, [&shape[..], &shape[..1]]);
}

/// Gives the tops of the Input layers these shapes, in order.
pub(crate) fn set_input_shapes(layers: &mut [LayerParameter], shapes: &[Shape]) {
    let mut shapes = shapes.iter();
    layers.iter_mut().filter(|layer| is_input(layer)).for_each(|layer| make_input(layer, &mut shapes));
}

/// Gives every input this first axis.
pub fn set_batch_size(layers: &mut [LayerParameter], batch: usize) {
    let shapes = layers.iter_mut().flat_map(|layer| &mut layer.input_param).flat_map(|param| &mut param.shape);
    shapes.filter_map(|shape| shape.dim.first_mut()).for_each(|first| *first = batch as i64);
}

/// Gives the first input this height and width. What else the definition leaves open is one image of three channels.
pub fn set_image_size(layers: &mut [LayerParameter], height: usize, width: usize) -> Result<()> {
    let inputs = ModelInput::all_of(layers);
    let first = inputs.first().ok_or_else(|| error!(Definition, "the net has no input"))?;
    let image = match first.sizes[..] {
        [batch, channels, _, _] => vec![batch.unwrap_or(1), channels.unwrap_or(3), height, width],
        [None] => vec![1, 3, height, width],
        _ => return Err(error!(Shape, "'{}' has shape {first}, so it has no height and width", first.name)),
    };
    let others = inputs[1..].iter().map(|input| input.sizes.iter().map(|size| size.unwrap_or(1)).collect());
    set_input_shapes(layers, &[image].into_iter().chain(others).collect::<Vec<_>>());
    Ok(())
}

pub fn memory_data_to_inputs(layers: &mut [LayerParameter]) {
    for layer in layers.iter_mut().filter(|layer| layer.r#type() == "MemoryData" && layer.top.len() == 2) {
        make_labelled_input(layer, stated_shape(layer));
    }
}

/// No video can be decoded here, so the caller gives C3D's VideoData its clips, cropped and less their mean.
pub fn video_data_to_inputs(layers: &mut [LayerParameter]) {
    for layer in layers.iter_mut().filter(|layer| layer.r#type() == "VideoData" && layer.top.len() <= 2) {
        let Some(list) = &layer.image_data_param else { continue };
        let crop = layer.transform_param.as_ref().and_then(|transform| transform.crop_size).or(list.crop_size);
        let [height, width] =
            crop.filter(|&crop| crop > 0).map_or([list.new_height(), list.new_width()], |crop| [crop; 2]);
        let shape = [list.batch_size(), 3, list.new_length(), height, width].map(|size| size as usize);
        make_input(layer, [&shape[..], &shape[..1]]);
    }
}

/// Whether a layer feeds the net from files, also where it is written in Python or its type is unknown.
pub(super) fn is_data_layer(layer: &LayerParameter) -> bool {
    reads_files(layer) || (layer.bottom.is_empty() && !layer.top.is_empty() && registry::complaint(layer).is_some())
}

/// Makes bare Input layers of MemoryData, and of Data and ImageData if the channels, height and width of their images
/// before any crop are given. Other layers that read files are refused.
pub fn feed_from_caller(layers: &mut [LayerParameter], sample_shape: Option<[usize; 3]>) -> Result<()> {
    for layer in layers {
        let shape = match sample_shape {
            Some([channels, height, width]) if reads_images(layer) => {
                let crop = layer.transform_param.as_ref().map(|transform| transform.crop_size() as usize);
                let crop = crop.filter(|&crop| crop > 0);
                [stated_shape(layer)[0], channels, crop.unwrap_or(height), crop.unwrap_or(width)]
            }
            _ if layer.r#type() == "MemoryData" => stated_shape(layer),
            _ => {
                let (name, kind) = (layer.name(), layer.r#type());
                ensure!(
                    !reads_files(layer),
                    Definition,
                    "layer '{name}' ({kind}) reads its own data, but here the samples come from columns: make it an \
                     Input layer with the same tops, whose shapes start with the batch size"
                );
                continue;
            }
        };
        let top = std::mem::take(&mut layer.top);
        *layer = LayerParameter { name: layer.name.take(), top, ..LayerParameter::default() };
        make_labelled_input(layer, shape);
    }
    Ok(())
}
