//! Post-training quantisation: calibrates a model on photos, and writes its weights in int8.
//!
//! The names of the report's fields are those of the JSON, which is a stable interface.

mod agreement;
mod biases;
mod layers;
mod photos;
mod ranges;

use std::path::Path;

use agreement::Reader;
use ferrocaffe_engine::ir::Calibration;
use ferrocaffe_engine::{Device, Net, NetOptions, Precision, Result, ensure, error};
use ferrocaffe_proto::files;
use ferrocaffe_proto::schema::{LayerParameter, NetParameter};
use ferrocaffe_proto::weights::{self, QuantizedWeights};
use layers::Stepper;
use serde::Serialize;

use crate::vision::Preprocessor;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The most photos to calibrate on.
    pub images: usize,
    /// A layer with a greater [`LayerError::error`] stays in f32.
    pub max_error: f64,
    /// So do these.
    pub keep: Vec<String>,
    /// The blob to judge the agreement by, if several could be meant.
    pub output: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { images: 100, max_error: 0.05, keep: Vec::new(), output: None }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub images: usize,
    /// The share of f32's likeliest classes, or of its detections, that int8 has too. `None` if there are none.
    pub agreement: Option<f64>,
    /// As a layer's error, for the output. A detector has none.
    pub output_error: Option<f64>,
    /// The size of the weights in f32, and of the file.
    pub f32_bytes: usize,
    pub bytes: usize,
    /// Those that can run in int8.
    pub layers: Vec<LayerError>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LayerError {
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    /// The norm of what int8 changes in its output, over that output's norm, given the input of f32. A BatchNorm and
    /// a Scale after it count as its own.
    pub error: f64,
    pub int8: bool,
}

impl Report {
    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string_pretty(self).map_err(|cause| error!(Internal, "cannot write JSON: {cause}"))
    }
}

/// Where the photos are: a folder, a list of names that go after `root_folder`, an LMDB or a LevelDB.
pub struct Data<'a> {
    pub path: &'a Path,
    pub root_folder: &'a str,
}

/// Writes the weights of `trained` to `file`, atomically. It works on the CPU, and leaves the net as it is.
/// `on_progress` gets the share that is done, and its error ends the work.
pub fn quantize(
    trained: &Net,
    preprocessor: &Preprocessor,
    data: Data<'_>,
    settings: &Settings,
    file: &Path,
    on_progress: &mut dyn FnMut(f64) -> Result<()>,
) -> Result<Report> {
    check(trained, settings)?;
    files::check_writable(file)?;
    let backend = Some(trained.backend()?).filter(|backend| backend.device() == Device::Cpu);
    let replica = |precision| {
        trained.replica(NetOptions { device: Some(Device::Cpu), precision: Some(precision), backend: backend.clone() })
    };
    let open = |precision| Reader::new(replica(precision)?, preprocessor, settings.output.as_deref());
    let exact = open(Precision::Fp32)?;
    let photos = photos::read(data, settings.images, exact.model())?;

    const ROUNDS: usize = 4;
    let mut done = 0;
    let mut tick = || {
        done += 1;
        on_progress(done as f64 / (ROUNDS * photos.len()) as f64)
    };
    let stepper = Stepper::new(replica(Precision::Fp32)?, exact.model(), &photos);
    let mut calibration = stepper.calibrate(&mut tick)?;
    let (mut layers, shifts) = stepper.errors(replica(Precision::Int8)?, &calibration, &mut tick)?;
    drop(stepper);
    for layer in &mut layers {
        layer.int8 = layer.error <= settings.max_error && !settings.keep.contains(&layer.name);
        if !layer.int8 {
            calibration.remove(&layer.name);
        }
    }
    let least = layers.iter().map(|layer| layer.error).fold(f64::INFINITY, f64::min);
    ensure!(
        !calibration.is_empty(),
        InvalidArgument,
        "every layer would stay in f32: the least error is {least:.4}, and the limit {}",
        settings.max_error
    );

    let quantized = open(Precision::Int8)?;
    apply(&calibration, quantized.net())?;
    let mut corrected = shifts.iter().filter(|(name, _)| calibration.contains_key(*name));
    corrected.try_for_each(|(_, shifts)| shifts.correct(quantized.net()))?;
    let agreement = agreement::measure(&exact, &quantized, &photos, &mut tick)?;
    let bytes = encode(quantized.net(), &calibration)?;
    files::write_atomically(file, &bytes)?;
    let f32_bytes = trained.params().iter().map(|param| param.blob.count() * size_of::<f32>()).sum();
    Ok(Report {
        images: photos.len(),
        agreement: agreement.share,
        output_error: agreement.error,
        f32_bytes,
        bytes: bytes.len(),
        layers,
    })
}

fn check(net: &Net, settings: &Settings) -> Result<()> {
    ensure!(settings.images > 0, InvalidArgument, "calibration needs at least 1 image");
    ensure!(
        settings.max_error >= 0.0,
        InvalidArgument,
        "the greatest error is {}, but must be at least 0",
        settings.max_error
    );
    ensure!(
        net.calibration().is_empty(),
        InvalidArgument,
        "these weights are quantised already; start from those in f32"
    );
    let names: Vec<&str> =
        net.layers().iter().filter(|layer| layer.int8_axis().is_some()).map(|layer| layer.name()).collect();
    ensure!(
        !names.is_empty(),
        Definition,
        "the net has no Convolution, Deconvolution or InnerProduct that can run in int8"
    );
    for name in &settings.keep {
        ensure!(
            names.contains(&name.as_str()),
            InvalidArgument,
            "'{name}' is not among the layers that can run in int8: {}",
            names.join(", ")
        );
    }
    net.require_weights_for(net.output_indices())
}

/// Makes these the net's int8 layers.
fn apply(calibration: &Calibration, net: &Net) -> Result<()> {
    net.calibrate(net.layers().iter().map(|layer| (layer.name(), calibration.get(layer.name()).copied())))
}

fn encode(net: &Net, calibration: &Calibration) -> Result<Vec<u8>> {
    let mut file =
        ferrocaffe_proto::encode(&NetParameter { name: Some(net.name().to_owned()), ..NetParameter::default() })?;
    for layer in net.layers().iter().filter(|layer| !layer.params().is_empty()) {
        let stored = layer.params().iter().map(|blob| blob.to_stored(false)).collect::<Result<Vec<_>>>()?;
        let int8 = match calibration.get(layer.name()).zip(layer.int8_axis()) {
            Some((&input, axis)) => Some((input, QuantizedWeights::new(&stored[0].shape, &stored[0].data, axis)?)),
            None => None,
        };
        let (name, r#type) = (Some(layer.name().to_owned()), Some(layer.type_name().to_owned()));
        let blobs = stored.into_iter().map(|blob| blob.into_proto()).collect();
        weights::append_layer(&mut file, LayerParameter { name, r#type, blobs, ..LayerParameter::default() }, int8)?;
    }
    Ok(file)
}
