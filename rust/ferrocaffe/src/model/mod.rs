//! A definition with its trained weights, for prediction.
//!
//! The shapes of a net's parameters follow from those of its inputs. So where the definition has only a placeholder for
//! those, the weights wait as they were read until a caller has real ones.

mod inputs;

use std::collections::HashSet;
use std::path::Path;

use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Device, Error, ErrorKind, Net, NetOptions, Precision, Result, Shape};
use ferrocaffe_engine::{context, ensure, error, output_names, settings};
use ferrocaffe_proto::schema::{LayerParameter, NetParameter, ParamSpec};
use ferrocaffe_proto::weights::StoredLayer;
use ferrocaffe_proto::{headroom, upgrade, weights};
pub use inputs::ModelInput;
use parking_lot::Mutex;

use crate::definition::{copy_of, filter_by_state, set_input_shapes, video_data_to_inputs};
use crate::vision::Preprocessor;

/// A decoded `.caffemodel`.
pub struct WeightsFile {
    /// Its name in messages.
    source: String,
    layers: Vec<StoredLayer>,
}

impl WeightsFile {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { source: path.display().to_string(), layers: weights::read(path)? })
    }

    pub fn decode(bytes: &[u8], source: &str) -> Result<Self> {
        Ok(Self { source: source.to_owned(), layers: weights::decode(bytes, source)? })
    }
}

/// Any thread may use it.
pub struct Model {
    inputs: Vec<ModelInput>,
    outputs: Vec<String>,
    device: Device,
    precision: Precision,
    options: NetOptions,
    state: Mutex<State>,
}

struct State {
    layers_without_weights: Vec<String>,
    weights: Weights,
}

enum Weights {
    /// The definition has only the layers of its state, and `misfit` says why its own shapes do not do.
    Waiting {
        definition: Box<NetParameter>,
        files: Vec<WeightsFile>,
        misfit: Error,
    },
    Loaded(Net),
}

impl Model {
    /// Later files win over earlier ones. `source` names the definition in messages.
    pub fn new(
        definition: &NetParameter,
        source: Option<&str>,
        files: impl IntoIterator<Item = Result<WeightsFile>>,
        options: NetOptions,
    ) -> Result<Self> {
        let backend = match options.backend {
            Some(backend) => backend,
            None => context::backend_or_fallback(options.device.unwrap_or_else(context::device))?,
        };
        let asked = options.precision.map_or_else(settings::precision, |precision| Ok(Some(precision)))?;
        let options = NetOptions { backend: Some(backend.clone()), ..options };

        let blame = |error: Error| source.map_or(error.clone(), |source| error.within(source));
        let (definition, outputs) = outline(definition).map_err(blame)?;
        let inputs = ModelInput::all_of(&definition.layer);
        let is_open = inputs.iter().any(ModelInput::is_open);
        let may_be_the_placeholder =
            |error: &Error| is_open && matches!(error.kind(), ErrorKind::Shape | ErrorKind::Definition);
        let built = match Net::new(&definition, options.clone()) {
            Err(error) if !may_be_the_placeholder(&error) => return Err(blame(error)),
            built => built,
        };
        let mut files = files.into_iter().collect::<Result<Vec<_>>>()?;
        let state = match built.and_then(|net| check_fit(&net, &mut files).map(|()| net)) {
            Ok(net) => {
                let load = |WeightsFile { source, layers }| net.load_stored(layers, &source);
                let untouched = files.into_iter().map(load).collect::<Result<_>>()?;
                State::loaded(net, untouched)
            }
            Err(misfit) if may_be_the_placeholder(&misfit) => State {
                layers_without_weights: absent_from(&files, &definition.layer),
                weights: Weights::Waiting { definition: Box::new(definition), files, misfit },
            },
            Err(error) => return Err(error),
        };
        let is_calibrated = match &state.weights {
            Weights::Loaded(net) => !net.calibration().is_empty(),
            Weights::Waiting { files, .. } => {
                files.iter().flat_map(|file| &file.layers).any(|layer| layer.input.is_some())
            }
        };
        let (device, precision) = (backend.device(), Precision::granted(&*backend, asked, is_calibrated)?);
        Ok(Self { inputs, outputs, device, precision, options, state: Mutex::new(state) })
    }

    pub fn inputs(&self) -> &[ModelInput] {
        &self.inputs
    }

    /// The blobs that no layer reads, sorted by name.
    pub fn outputs(&self) -> &[String] {
        &self.outputs
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    pub fn layers_without_weights(&self) -> Vec<String> {
        self.state.lock().layers_without_weights.clone()
    }

    /// Whether [`Model::fit_to`] must come before any net.
    pub fn needs_shapes(&self) -> bool {
        matches!(self.state.lock().weights, Weights::Waiting { .. })
    }

    /// Builds the net for these shapes of the inputs, unless it is built. After an error other shapes may be tried.
    pub fn fit_to(&self, shapes: &[Shape]) -> Result<()> {
        let state = &mut *self.state.lock();
        let Weights::Waiting { definition, files, .. } = &mut state.weights else { return Ok(()) };
        let (given, needed) = (shapes.len(), self.inputs.len());
        ensure!(given == needed, InvalidArgument, "{given} shapes were given, but the model has {needed} inputs");
        let mut definition = copy_of(definition)?;
        set_input_shapes(&mut definition.layer, shapes);
        let built = Net::new(&definition, self.options.clone()).and_then(|net| check_fit(&net, files).map(|()| net));
        let net = built.map_err(|error| {
            let given = self.inputs.iter().zip(shapes);
            let given: Vec<_> =
                given.map(|(input, shape)| format!("'{}' of shape {}", input.name, describe(shape))).collect();
            error.within(format_args!("with {}", given.join(" and ")))
        })?;
        // The files stay whole until all is loaded, in case memory runs out.
        let load = |file: &mut WeightsFile| net.copy_stored(&mut file.layers, &file.source);
        let untouched = files.iter_mut().map(load).collect::<Result<_>>()?;
        *state = State::loaded(net, untouched);
        Ok(())
    }

    /// The net that owns the weights.
    pub fn net(&self) -> Result<Net> {
        match &self.state.lock().weights {
            Weights::Loaded(net) => Ok(net.clone()),
            Weights::Waiting { misfit, .. } => {
                let open: Vec<_> =
                    self.inputs.iter().filter(|input| input.is_open()).map(|input| &*input.name).collect();
                let open = open.join("' and '");
                Err(error!(Shape, "the definition does not tell the size of '{open}' ({misfit})"))
            }
        }
    }

    /// That net, which is built for a preprocessor's images if the definition leaves their size open.
    pub fn net_for_photos(&self, preprocessor: &Preprocessor) -> Result<Net> {
        // A two-stage detector has a second input.
        let shapes = [[&[1], &preprocessor.shape()[..]].concat(), vec![1, 3]];
        self.fit_to(&shapes[..self.inputs.len().clamp(1, 2)])?;
        self.net()
    }

    /// The shape of any blob of that net.
    pub fn shape(&self, blob: &str) -> Result<Shape> {
        let net = self.net()?;
        Ok(net.blobs()[blob_index(&net, blob)?].blob.shape())
    }

    /// A further net, which shares the weights.
    pub fn new_net(&self, options: NetOptions) -> Result<Net> {
        self.net()?.replica(options)
    }
}

impl State {
    /// `untouched` has, for each file, the layers that it did not reach.
    fn loaded(net: Net, untouched: Vec<Vec<String>>) -> Self {
        let common = |mut names: Vec<String>, others: Vec<String>| {
            names.retain(|name| others.contains(name));
            names
        };
        let layers_without_weights = untouched.into_iter().reduce(common).unwrap_or_default();
        Self { layers_without_weights, weights: Weights::Loaded(net) }
    }
}

/// The definition with only the layers of its state, checked as far as that needs no shapes, and its outputs.
fn outline(definition: &NetParameter) -> Result<(NetParameter, Vec<String>)> {
    let _room = headroom::claim_for_net(definition, 5)?;
    let mut definition = definition.clone();
    upgrade::net(&mut definition).map_err(|cause| error!(Definition, "{cause}"))?;
    let mut definition = filter_by_state(definition)?;
    video_data_to_inputs(&mut definition.layer);
    let outputs = output_names(&definition)?;
    Ok((definition, outputs))
}

/// The error lists the names that there are.
pub(crate) fn blob_index(net: &Net, name: &str) -> Result<usize> {
    let names = || net.blobs().iter().map(|named| &*named.name).collect::<Vec<_>>().join(", ");
    net.blob_index(name).ok_or_else(|| error!(InvalidArgument, "the net has no blob '{name}'; it has [{}]", names()))
}

fn check_fit(net: &Net, files: &mut [WeightsFile]) -> Result<()> {
    files.iter_mut().try_for_each(|file| net.check_stored(&mut file.layers, &file.source))
}

/// The built-in layers that will get no weights, as far as names and types tell before there is a net.
fn absent_from(files: &[WeightsFile], layers: &[LayerParameter]) -> Vec<String> {
    let records = files.iter().flat_map(|file| &file.layers).filter(|record| !record.blobs.is_empty());
    let stored: HashSet<&str> = records.map(|record| &*record.name).collect();
    let loaded = layers.iter().filter(|layer| stored.contains(layer.name())).flat_map(|layer| &layer.param);
    let shared: HashSet<&str> = loaded.map(ParamSpec::name).filter(|name| !name.is_empty()).collect();
    let is_absent = |layer: &&LayerParameter| {
        let has_params = match layer.r#type() {
            "Bias" => layer.bottom.len() == 1,
            "Scale" => layer.bottom.len() == 1 || layer.scale_param.as_ref().is_some_and(|param| param.bias_term()),
            "BatchNorm" | "Embed" | "InnerProduct" | "LSTM" | "Parameter" | "PReLU" | "RNN" => true,
            "Convolution" | "ConvolutionDepthwise" | "Deconvolution" | "DepthwiseConvolution" => true,
            "BN" | "Convolution3D" | "DenseBlock" | "Lstm" | "MultiStageMeanfield" => true,
            "Normalize" | "NormalizeBBox" => layer.normalize_param.iter().all(|param| param.normalize_type.is_none()),
            _ => false,
        };
        let shares = !layer.param.is_empty() && layer.param.iter().all(|spec| shared.contains(spec.name()));
        has_params && !shares && !stored.contains(layer.name())
    };
    let mut seen = HashSet::new();
    let names = layers.iter().filter(is_absent).map(LayerParameter::name);
    names.filter(|name| seen.insert(*name)).map(str::to_owned).collect()
}
