//! V0 (`layers { layer { type: "conv" } }`) to V1.

use std::collections::HashMap;

use crate::schema::v1_layer_parameter::LayerType;
use crate::schema::{V0LayerParameter, V1LayerParameter};
use crate::text;

const PADDING: &str = "padding";

const TYPES: &[(&str, LayerType)] = &[
    ("accuracy", LayerType::Accuracy),
    ("bnll", LayerType::Bnll),
    ("concat", LayerType::Concat),
    ("conv", LayerType::Convolution),
    ("data", LayerType::Data),
    ("dropout", LayerType::Dropout),
    ("euclidean_loss", LayerType::EuclideanLoss),
    ("flatten", LayerType::Flatten),
    ("hdf5_data", LayerType::Hdf5Data),
    ("hdf5_output", LayerType::Hdf5Output),
    ("im2col", LayerType::Im2col),
    ("images", LayerType::ImageData),
    ("infogain_loss", LayerType::InfogainLoss),
    ("innerproduct", LayerType::InnerProduct),
    ("lrn", LayerType::Lrn),
    ("multinomial_logistic_loss", LayerType::MultinomialLogisticLoss),
    ("pool", LayerType::Pooling),
    ("relu", LayerType::Relu),
    ("sigmoid", LayerType::Sigmoid),
    ("softmax", LayerType::Softmax),
    ("softmax_loss", LayerType::SoftmaxLoss),
    ("split", LayerType::Split),
    ("tanh", LayerType::Tanh),
    ("window_data", LayerType::WindowData),
];

/// Changes `layers` only if all of them can be upgraded.
pub fn upgrade(layers: &mut Vec<V1LayerParameter>) -> Result<(), String> {
    let types = layers.iter().map(layer_type).collect::<Result<Vec<_>, _>>()?;
    let paddings = paddings(layers)?;
    let mut upgraded = Vec::new();
    for ((mut layer, layer_type), padding) in std::mem::take(layers).into_iter().zip(types).zip(paddings) {
        if let Some(mut old) = layer.layer.take() {
            if old.r#type() == PADDING {
                continue;
            }
            if let Some(padding) = padding {
                old.pad = Some(padding.pad);
                layer.bottom = vec![padding.bottom];
            }
            layer.r#type = layer_type.map(Into::into);
            move_fields(old, &mut layer);
        }
        upgraded.push(layer);
    }
    *layers = upgraded;
    Ok(())
}

fn layer_type(layer: &V1LayerParameter) -> Result<Option<LayerType>, String> {
    let Some(old) = layer.layer.as_ref().filter(|old| old.r#type.is_some() && old.r#type() != PADDING) else {
        return Ok(None);
    };
    match TYPES.iter().find(|(name, _)| *name == old.r#type()) {
        Some(&(_, layer_type)) => Ok(Some(layer_type)),
        None => Err(format!("layer \"{}\" has the unknown V0 type \"{}\"", old.name(), old.r#type())),
    }
}

/// A V0 padding layer, which becomes the `pad` of the layers that read its top.
#[derive(Clone)]
struct Padding {
    pad: u32,
    bottom: String,
}

/// For each layer, the padding layer that feeds it.
fn paddings(layers: &[V1LayerParameter]) -> Result<Vec<Option<Padding>>, String> {
    let no_v0 = V0LayerParameter::default();
    let mut padded_blobs: HashMap<&str, Padding> = HashMap::new();
    let mut paddings = Vec::new();
    for layer in layers {
        let old = layer.layer.as_ref().unwrap_or(&no_v0);
        let padding = layer.bottom.iter().find_map(|bottom| padded_blobs.get(bottom.as_str())).cloned();
        if padding.is_some() && !(matches!(old.r#type(), "conv" | "pool") && layer.bottom.len() == 1) {
            let name = old.name();
            return Err(format!("layer \"{name}\" reads a padding layer, as only conv and pool with one bottom can"));
        }
        paddings.push(padding);
        for top in &layer.top {
            padded_blobs.remove(top.as_str());
        }
        if old.r#type() == PADDING {
            let ([bottom], [top]) = (&layer.bottom[..], &layer.top[..]) else {
                return Err(format!("the padding layer \"{}\" needs one bottom and one top", old.name()));
            };
            padded_blobs.insert(top, Padding { pad: old.pad(), bottom: bottom.clone() });
        }
    }
    Ok(paddings)
}

fn move_fields(mut old: V0LayerParameter, new: &mut V1LayerParameter) {
    /// `moves!(holder: old_field => new_field, ...)` moves the fields that are set into `new.holder`.
    macro_rules! moves {
        ($holder:ident: $($from:ident => $to:ident),*) => {{
            $(if let Some(value) = old.$from.take() {
                new.$holder.get_or_insert_default().$to = Some(value);
            })*
        }};
    }
    new.name = old.name.take();
    new.blobs = std::mem::take(&mut old.blobs);
    new.blobs_lr = std::mem::take(&mut old.blobs_lr);
    new.weight_decay = std::mem::take(&mut old.weight_decay);
    moves!(transform_param: scale => scale, meanfile => mean_file, cropsize => crop_size, mirror => mirror);
    match new.r#type() {
        LayerType::Convolution => {
            moves!(convolution_param: num_output => num_output, biasterm => bias_term, group => group,
                weight_filler => weight_filler, bias_filler => bias_filler);
            let convolution = new.convolution_param.get_or_insert_default();
            convolution.pad.extend(old.pad.take());
            convolution.kernel_size.extend(old.kernelsize.take());
            convolution.stride.extend(old.stride.take());
        }
        LayerType::InnerProduct => moves!(inner_product_param: num_output => num_output, biasterm => bias_term,
            weight_filler => weight_filler, bias_filler => bias_filler),
        LayerType::Pooling => {
            moves!(pooling_param: pad => pad, kernelsize => kernel_size, stride => stride, pool => pool)
        }
        LayerType::Dropout => moves!(dropout_param: dropout_ratio => dropout_ratio),
        LayerType::Lrn => moves!(lrn_param: local_size => local_size, alpha => alpha, beta => beta, k => k),
        LayerType::Concat => moves!(concat_param: concat_dim => concat_dim),
        LayerType::InfogainLoss => moves!(infogain_loss_param: source => source),
        LayerType::Data => moves!(data_param: source => source, batchsize => batch_size, rand_skip => rand_skip),
        LayerType::Hdf5Data => moves!(hdf5_data_param: source => source, batchsize => batch_size),
        LayerType::Hdf5Output => new.hdf5_output_param = old.hdf5_output_param.take(),
        LayerType::ImageData => {
            moves!(image_data_param: source => source, batchsize => batch_size, rand_skip => rand_skip,
                shuffle_images => shuffle);
            let images = new.image_data_param.get_or_insert_default();
            images.new_height = old.new_height.take().map(i32::cast_unsigned);
            images.new_width = old.new_width.take().map(i32::cast_unsigned);
        }
        LayerType::WindowData => moves!(window_data_param: source => source, batchsize => batch_size,
            det_fg_threshold => fg_threshold, det_bg_threshold => bg_threshold, det_fg_fraction => fg_fraction,
            det_context_pad => context_pad, det_crop_mode => crop_mode),
        _ => {}
    }
    let type_name = old.r#type.take().unwrap_or_default();
    if old != V0LayerParameter::default() {
        let unused = text::print(&old).split_whitespace().collect::<Vec<_>>().join(" ");
        log::warn!("Layer \"{}\": a V0 {type_name} layer has no use for {unused}", new.name());
    }
}
