//! Layer types by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrocaffe_proto::schema::LayerParameter;
use ferrocaffe_proto::text;
use itertools::Itertools;
use once_cell::sync::Lazy;
use parking_lot::RwLock;

use super::{Logic, Setup, forks};
use crate::{Result, ensure, error};

/// Checks a definition and makes the layer.
pub type Constructor = Arc<dyn Fn(&mut Setup<'_>) -> Result<Logic> + Send + Sync>;

pub type BuiltIn = fn(&mut Setup<'_>) -> Result<Logic>;

const BUILT_IN: &[(&str, BuiltIn)] = &[
    ("AbsVal", super::activations::abs_val),
    ("Accuracy", super::accuracy::create),
    ("ArgMax", super::arg_max::create),
    ("BatchNorm", super::batch_norm::create),
    ("BatchReindex", super::batch_reindex::create),
    ("Bias", super::bias::create),
    ("BNLL", super::activations::bnll),
    ("Clip", super::activations::clip),
    ("Concat", super::concat::create),
    ("ContrastiveLoss", super::contrastive_loss::create),
    ("Convolution", super::convolution::create),
    ("Crop", super::crop::create),
    ("Deconvolution", super::convolution::create_transposed),
    ("Dropout", super::dropout::create),
    ("DummyData", super::dummy_data::create),
    ("Eltwise", super::eltwise::create),
    ("ELU", super::activations::elu),
    ("Embed", super::embed::create),
    ("EuclideanLoss", super::euclidean_loss::create),
    ("Exp", super::activations::exp),
    ("Filter", super::filter::create),
    ("Flatten", super::reshape::flatten),
    ("HingeLoss", super::hinge_loss::create),
    ("Im2col", super::im2col::create),
    ("InfogainLoss", super::infogain_loss::create),
    ("InnerProduct", super::inner_product::create),
    ("Input", super::input::create),
    ("Log", super::activations::log),
    ("LRN", super::lrn::create),
    ("LSTM", super::lstm::create),
    ("LSTMUnit", super::lstm_unit::create),
    ("MemoryData", super::memory_data::create),
    ("MultinomialLogisticLoss", super::multinomial_logistic_loss::create),
    ("MVN", super::mvn::create),
    ("Parameter", super::parameter::create),
    ("Pooling", super::pooling::create),
    ("Power", super::activations::power),
    ("PReLU", super::prelu::create),
    ("Reduction", super::reduction::create),
    ("ReLU", super::relu::create),
    ("Reshape", super::reshape::create),
    ("RNN", super::rnn::create),
    ("Scale", super::scale::create),
    ("Sigmoid", super::activations::sigmoid),
    ("SigmoidCrossEntropyLoss", super::sigmoid_cross_entropy_loss::create),
    ("Silence", super::silence::create),
    ("Slice", super::slice::create),
    ("Softmax", super::softmax::create),
    ("SoftmaxWithLoss", super::softmax_loss::create),
    ("Split", super::split::create),
    ("SPP", super::spp::create),
    ("Swish", super::activations::swish),
    ("TanH", super::activations::tanh),
    ("Threshold", super::activations::threshold),
    ("Tile", super::tile::create),
];

static TYPES: Lazy<RwLock<BTreeMap<String, Constructor>>> = Lazy::new(|| {
    let types = BUILT_IN.iter().chain(forks::TYPES);
    RwLock::new(types.map(|&(name, create)| (name.to_owned(), Arc::new(create) as Constructor)).collect())
});

/// Adds a layer type. A name can be taken only once.
pub fn register(name: &str, constructor: Constructor) -> Result<()> {
    let mut types = TYPES.write();
    ensure!(!types.contains_key(name), InvalidArgument, "the layer type '{name}' is already registered");
    types.insert(name.to_owned(), constructor);
    Ok(())
}

/// What makes a well-known Python layer without its module.
pub fn in_place_of_python(layer: &LayerParameter) -> Option<BuiltIn> {
    forks::in_place_of_python(layer)
}

/// The names of all layer types, sorted.
pub fn type_names() -> Vec<String> {
    TYPES.read().keys().cloned().collect()
}

/// Fails with one error that lists every layer whose type has no constructor.
pub(crate) fn check_types(layers: &[LayerParameter]) -> Result<()> {
    let complaints = layers.iter().filter_map(complaint).join("; ");
    ensure!(complaints.is_empty(), Definition, "{complaints}");
    Ok(())
}

/// Makes a layer that has passed [`check_types`].
pub(crate) fn create(setup: &mut Setup<'_>) -> Result<Logic> {
    // A constructor may register further types.
    let constructor = TYPES.read().get(setup.definition.r#type()).cloned();
    match (constructor, forks::in_place_of_python(setup.definition)) {
        (Some(constructor), _) => constructor(setup),
        (None, Some(constructor)) => constructor(setup),
        (None, None) => Err(error!(Internal, "its type has no constructor")),
    }
}

/// Why no layer of this one's type can be made, if none can.
pub fn complaint(layer: &LayerParameter) -> Option<String> {
    let (types, name, kind) = (TYPES.read(), layer.name(), layer.r#type());
    Some(match kind {
        _ if types.contains_key(kind) || forks::in_place_of_python(layer).is_some() => return None,
        "" => format!("layer '{name}' has no type"),
        "Python" => {
            let python = layer.python_param.clone().unwrap_or_default();
            let (module, class) = (python.module(), python.layer());
            format!("layer '{name}' is a Python layer (module '{module}', class '{class}'), which cannot run here")
        }
        "VideoData" => format!(
            "layer '{name}' (VideoData) reads videos, which cannot be decoded here; make it an Input layer of clips"
        ),
        _ => match text::intended(kind, types.keys().map(String::as_str)) {
            Some(intended) => format!("layer '{name}' has the unknown type '{kind}' (did you mean '{intended}'?)"),
            None => format!("layer '{name}' has the unknown type '{kind}'"),
        },
    })
}
