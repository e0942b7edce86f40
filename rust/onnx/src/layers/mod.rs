//! Each layer type in ONNX's operators. The engine has built the net, so definitions and shapes are known to be sound.

mod arithmetic;
mod boxes;
mod flow;
mod forks;
mod movement;
mod normalization;
mod pooling;
mod products;
mod recurrent;
mod regions;

use ferrocaffe_engine::layers::forks::python::Script;
use ferrocaffe_engine::layers::registry;
use ferrocaffe_engine::{NetLayer, Phase, Result};
use ferrocaffe_proto::schema::LayerParameter;
use ferrocaffe_proto::schema::pooling_parameter::PoolMethod;
pub use normalization::absorbs;

use crate::graph::Value;
use crate::io::Io;

type Tops<'g> = Result<Vec<Value<'g>>>;
type Exporter = for<'g> fn(&Io<'_, 'g>) -> Tops<'g>;

/// What exports a layer, or else the end of a sentence that says why nothing does.
pub fn exporter(layer: &LayerParameter) -> Result<Exporter, &'static str> {
    let is_stochastic = layer.pooling_param.is_some_and(|param| param.pool() == PoolMethod::Stochastic)
        || layer.spp_param.is_some_and(|param| param.pool == Some(PoolMethod::Stochastic.into()));
    if layer.phase == Some(Phase::Train.into()) && (is_stochastic || layer.r#type() == "Dropout") {
        return Err("draws random numbers, since its phase is TRAIN");
    }
    if layer.dropout_param.is_some_and(|param| param.sample_weights_test()) {
        return Err("draws random numbers, since it has sample_weights_test");
    }
    Ok(match layer.r#type() {
        "AbsVal" => |io| Ok(vec![io.x().apply("Abs")]),
        "ArgMax" => movement::arg_max,
        "Axpy" => forks::axpy,
        "BatchNorm" => normalization::batch_norm,
        "BatchReindex" => movement::batch_reindex,
        "Bias" => arithmetic::bias,
        "BNLL" => |io| Ok(vec![io.x().apply("Softplus")]),
        "Clip" => arithmetic::clip,
        "Concat" => movement::concat,
        "Convolution" | "ConvolutionDepthwise" | "DepthwiseConvolution" => |io| products::convolution(io, "Conv"),
        "Crop" => movement::crop,
        "Deconvolution" => |io| products::convolution(io, "ConvTranspose"),
        "DetectionOutput" if has_adaptive_suppression(layer) => {
            return Err("has an eta, which ONNX's suppression lacks");
        }
        "DetectionOutput" => boxes::detection_output,
        "Dropout" => arithmetic::dropout,
        "DummyData" if has_constant_fillers(layer) => movement::constants,
        "Eltwise" => arithmetic::eltwise,
        "ELU" => arithmetic::elu,
        "Embed" => products::embed,
        "Exp" => arithmetic::exp,
        "Filter" => movement::filter,
        "Flatten" | "Reshape" => |io| Ok(vec![io.as_top(io.x(), io.shape())]),
        "Im2col" => products::im2col,
        "InnerProduct" => products::inner_product,
        "Input" | "Silence" => |_| Ok(Vec::new()),
        "Interp" => forks::interp,
        "Log" => arithmetic::log,
        "LRN" => normalization::lrn,
        "LSTM" => recurrent::lstm,
        "LSTMUnit" => recurrent::lstm_unit,
        "MVN" => normalization::mvn,
        "Normalize" | "NormalizeBBox" => forks::normalize,
        "Parameter" => |io| Ok(vec![io.param(0, "values")?]),
        "Permute" => forks::permute,
        "Pooling" => pooling::pooling,
        "Power" => arithmetic::power,
        "PReLU" => |io| Ok(vec![io.x().with("PRelu", io.aligned_param(0, "slopes", 1)?)]),
        "PriorBox" => boxes::prior_box,
        "Reduction" => arithmetic::reduction,
        "ReLU" => arithmetic::relu,
        "ReLU6" => forks::relu6,
        "RNN" => recurrent::rnn,
        "ROIPooling" => forks::roi_pooling,
        "Scale" => arithmetic::scale,
        "ShuffleChannel" => forks::shuffle_channel,
        "Sigmoid" => |io| Ok(vec![io.x().apply("Sigmoid")]),
        "Slice" => movement::slice,
        "Softmax" => normalization::softmax,
        "Split" => |io| Ok(vec![io.x(); io.top_shapes.len()]),
        "SPP" => pooling::pyramid,
        "Swish" => arithmetic::swish,
        "TanH" => |io| Ok(vec![io.x().apply("Tanh")]),
        "Threshold" => arithmetic::threshold,
        "Tile" => movement::tile,
        "Upsample" => forks::upsample,
        "AutoCrop" => movement::crop,
        "BN" => forks::bn,
        "ChannelNorm" => |io| Ok(vec![io.x().reduce("ReduceL2", [1], true)]),
        "Convolution3D" => |io| products::convolution(io, "Conv"),
        "Correlation" => flow::correlation,
        "CTCGreedyDecoder" => forks::ctc_decoder,
        "DenseBlock" => forks::dense_block,
        "Downsample" | "Resample" => flow::resample,
        "ExpMax" => |io| Ok(vec![(io.x() - io.x().reduce("ReduceMax", [1], true)).apply("Exp")]),
        "Flip" => forks::flip,
        "FlowWarp" | "Warp" => flow::warp,
        "Grid" => flow::grid,
        "Lstm" => recurrent::plain_lstm,
        "NegSquare" => |io| Ok(vec![io.x().power(2.0).apply("Neg")]),
        "Pooling3D" => forks::pooling_3d,
        "Proposal" => regions::proposal,
        "PSROIPooling" => regions::psroi_pooling,
        "Python" if Script::of(layer) == Some(Script::Ctpn) => regions::text_proposal,
        "Python" if Script::of(layer).is_some() => regions::proposal,
        "Python" if registry::in_place_of_python(layer).is_some() => return Err("scores a net's boxes, for training"),
        "Reorg" => forks::reorg,
        "Reverse" => forks::reverse,
        "Transpose" => forks::transpose,
        "Yolov3DetectionOutput" => regions::yolo,
        "MultiStageMeanfield" => return Err("filters on a lattice, which ONNX cannot express"),
        "DummyData" => return Err("draws random numbers"),
        "HDF5Output" => return Err("writes a file"),
        kind if kind.ends_with("Data") => return Err("reads data"),
        kind if kind.ends_with("Loss") || matches!(kind, "Accuracy" | "DetectionEvaluate") => {
            return Err("scores a net instead of running it");
        }
        "LabelSpecificAdd" | "MarginInnerProduct" => return Err("scores a net by its labels, for training"),
        _ => return Err("has no translation to ONNX"),
    })
}

fn has_constant_fillers(layer: &LayerParameter) -> bool {
    layer.dummy_data_param.iter().flat_map(|param| &param.data_filler).all(|filler| filler.r#type() == "constant")
}

/// `eta` acts only on a threshold above 0.5.
fn has_adaptive_suppression(layer: &LayerParameter) -> bool {
    let suppression = layer.detection_output_param.as_ref().and_then(|param| param.nms_param);
    suppression.is_some_and(|nms| nms.eta() < 1.0 && nms.nms_threshold() > 0.5)
}

/// The axis of a layer's tops whose size depends on values, if there is one.
pub fn computed_axis(layer: &NetLayer) -> Option<usize> {
    match layer.type_name() {
        "Filter" => Some(0),
        "DetectionOutput" | "Yolov3DetectionOutput" => Some(2),
        "Proposal" | "Python" if layer.is_on_host() => Some(0),
        _ => None,
    }
}

pub fn warn_of_differences(layer: &NetLayer) {
    let is_recurrent = matches!(layer.type_name(), "LSTM" | "RNN");
    if is_recurrent && !recurrent::exposes_states(layer) {
        let name = layer.name();
        log::warn!("Layer '{name}' starts each run from a state of zeros. To carry it over, set expose_hidden: true.");
    }
}

/// `axis`, or else the older field, or else 1.
fn either(axis: Option<i32>, old: Option<u32>) -> i32 {
    axis.or(old.map(|old| old as i32)).unwrap_or(1)
}
