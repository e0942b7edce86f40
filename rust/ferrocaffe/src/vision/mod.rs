//! Classification and detection in photos.
//!
//! A photo goes through the model's [`Preprocessor`] first. That step takes no lock, so threads can decode and
//! preprocess while the net runs.

mod classifier;
mod detector;

pub use classifier::Classifier;
pub use detector::{Detection, Detector};
pub use ferrocaffe_data::preprocess::{Crop, Mean, Preprocessed, Preprocessor};
use ferrocaffe_engine::{Net, NetBlob, Result, Shape, ensure, error};

use crate::{Predictor, Tensor};

/// A class, and its score for a photo or a box.
#[derive(Clone, Debug, PartialEq)]
pub struct Classification {
    pub index: i32,
    /// The name of the class, or its number if it has none.
    pub label: String,
    pub score: f32,
}

/// What a classifier and a detector share: a predictor with one input, the one blob to read, and the classes' names.
struct ImageModel {
    predictor: Predictor,
    preprocessor: Preprocessor,
    labels: Vec<String>,
    /// The most that one [`Classification`] needs for its label.
    label_bytes: usize,
    output: String,
}

impl ImageModel {
    /// `choose_output` names the blob to read.
    fn new(
        predictor: Predictor,
        preprocessor: Preprocessor,
        labels: Vec<String>,
        choose_output: impl FnOnce(&Net) -> Result<String>,
    ) -> Result<Self> {
        let inputs = predictor.input_names();
        ensure!(inputs.len() == 1, InvalidArgument, "the model must have one input, not [{}]", inputs.join(", "));
        let output = choose_output(&predictor.net_for(&input_shapes(&preprocessor))?)?;
        predictor.output(&output)?;
        let label_bytes = labels.iter().map(String::len).fold(32, usize::max);
        Ok(Self { predictor, preprocessor, labels, label_bytes, output })
    }

    fn predict(&self, input: &Preprocessed) -> Result<Tensor> {
        Ok(self.predictor.predict(&[&input.values], &input_shapes(&self.preprocessor), &[&self.output])?.remove(0))
    }

    fn classification(&self, index: i32, score: f32) -> Classification {
        let name = usize::try_from(index).ok().and_then(|index| self.labels.get(index));
        let label = name.filter(|name| !name.is_empty()).map_or_else(|| index.to_string(), String::clone);
        Classification { index, label, score }
    }
}

/// One input, with a batch of one.
fn input_shapes(preprocessor: &Preprocessor) -> [Shape; 1] {
    let [channels, height, width] = preprocessor.shape();
    [vec![1, channels, height, width]]
}

/// The only output, or else the only one that is likely to hold what is `wanted`.
fn default_output(net: &Net, wanted: &str, is_likely: impl Fn(&NetBlob) -> bool) -> Result<String> {
    let mut candidates = net.outputs().filter(|output| net.outputs().len() == 1 || is_likely(output));
    match (candidates.next(), candidates.next()) {
        (Some(only), None) => Ok(only.name.clone()),
        _ => Err(error!(InvalidArgument, "name the blob with {wanted}: the model's outputs are {}", output_names(net))),
    }
}

fn output_names(net: &Net) -> String {
    format!("[{}]", net.outputs().map(|output| &*output.name).collect::<Vec<_>>().join(", "))
}
