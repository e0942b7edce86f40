//! V1 (`layers { type: RELU }`) to today's layers.

use crate::schema::v1_layer_parameter::LayerType;
use crate::schema::{LayerParameter, ParamSpec, V1LayerParameter};

pub fn upgrade(mut old: V1LayerParameter) -> LayerParameter {
    move_transformation(&mut old);
    let spec = |index: usize| ParamSpec {
        name: old.param.get(index).cloned(),
        share_mode: old.blob_share_mode.get(index).copied(),
        lr_mult: old.blobs_lr.get(index).copied(),
        decay_mult: old.weight_decay.get(index).copied(),
    };
    let param = (0..param_count(&old)).map(spec).collect();
    let r#type = old.r#type.map(|_| type_name(old.r#type()).to_owned());
    macro_rules! keeping {
        ($($field:ident),*) => { LayerParameter { r#type, param, $($field: old.$field,)* ..Default::default() } };
    }
    keeping! {
        name, bottom, top, include, exclude, blobs, loss_weight, accuracy_param, argmax_param, concat_param,
        contrastive_loss_param, convolution_param, data_param, dropout_param, dummy_data_param, eltwise_param,
        exp_param, hdf5_data_param, hdf5_output_param, hinge_loss_param, image_data_param, infogain_loss_param,
        inner_product_param, lrn_param, memory_data_param, mvn_param, pooling_param, power_param, relu_param,
        sigmoid_param, softmax_param, slice_param, tanh_param, threshold_param, window_data_param, transform_param,
        loss_param, bn_param
    }
}

/// The number of `param` entries that the layer's lists make.
pub fn param_count(old: &V1LayerParameter) -> usize {
    let in_v0 = old.layer.as_ref().map_or(0, |v0| v0.blobs_lr.len().max(v0.weight_decay.len()));
    [old.param.len(), old.blob_share_mode.len(), old.blobs_lr.len(), old.weight_decay.len()]
        .into_iter()
        .fold(in_v0, usize::max)
}

/// Data layers once held the fields of `transform_param` themselves.
fn move_transformation(layer: &mut V1LayerParameter) {
    macro_rules! move_from {
        ($holder:ident) => {
            move_from!($holder: scale, mean_file, crop_size, mirror)
        };
        ($holder:ident: $($field:ident),*) => {{
            $(if let Some(value) = layer.$holder.as_mut().and_then(|holder| holder.$field.take()) {
                layer.transform_param.get_or_insert_default().$field = Some(value);
            })*
        }};
    }
    match layer.r#type() {
        LayerType::Data => move_from!(data_param),
        LayerType::ImageData | LayerType::VideoData => move_from!(image_data_param),
        LayerType::WindowData => move_from!(window_data_param),
        _ => {}
    }
}

fn type_name(layer_type: LayerType) -> &'static str {
    match layer_type {
        LayerType::None => "",
        LayerType::Absval => "AbsVal",
        LayerType::Accuracy => "Accuracy",
        LayerType::Argmax => "ArgMax",
        LayerType::Bnll => "BNLL",
        LayerType::Concat => "Concat",
        LayerType::ContrastiveLoss => "ContrastiveLoss",
        LayerType::Convolution => "Convolution",
        LayerType::Data => "Data",
        LayerType::Deconvolution => "Deconvolution",
        LayerType::Dropout => "Dropout",
        LayerType::DummyData => "DummyData",
        LayerType::EuclideanLoss => "EuclideanLoss",
        LayerType::Eltwise => "Eltwise",
        LayerType::Exp => "Exp",
        LayerType::Flatten => "Flatten",
        LayerType::Hdf5Data => "HDF5Data",
        LayerType::Hdf5Output => "HDF5Output",
        LayerType::HingeLoss => "HingeLoss",
        LayerType::Im2col => "Im2col",
        LayerType::ImageData => "ImageData",
        LayerType::InfogainLoss => "InfogainLoss",
        LayerType::InnerProduct => "InnerProduct",
        LayerType::Lrn => "LRN",
        LayerType::MemoryData => "MemoryData",
        LayerType::MultinomialLogisticLoss => "MultinomialLogisticLoss",
        LayerType::Mvn => "MVN",
        LayerType::Pooling => "Pooling",
        LayerType::Power => "Power",
        LayerType::Relu => "ReLU",
        LayerType::Sigmoid => "Sigmoid",
        LayerType::SigmoidCrossEntropyLoss => "SigmoidCrossEntropyLoss",
        LayerType::Silence => "Silence",
        LayerType::Softmax => "Softmax",
        LayerType::SoftmaxLoss => "SoftmaxWithLoss",
        LayerType::Split => "Split",
        LayerType::Slice => "Slice",
        LayerType::Tanh => "TanH",
        LayerType::WindowData => "WindowData",
        LayerType::Threshold => "Threshold",
        LayerType::Bn => "BN",
        LayerType::Convolution3d => "Convolution3D",
        LayerType::Pooling3d => "Pooling3D",
        LayerType::VideoData => "VideoData",
    }
}
