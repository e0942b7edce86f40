//! `NativeModel`.

use std::path::Path;
use std::sync::Arc;

use ferrocaffe::vision::{Classifier, Detector, Preprocessor};
use ferrocaffe::{Model, Predictor, WeightsFile};
use ferrocaffe_engine::{Phase, Result, error};
use ferrocaffe_proto::schema::NetParameter;

use super::engine::decode;
use crate::convert::Stateless;
use crate::options::{NativeOptions, device_code};

fn open(wire: &[u8], weights: impl FnOnce() -> Result<WeightsFile>, options: NativeOptions) -> Result<Arc<Model>> {
    let mut definition: NetParameter = decode(wire)?;
    let state = definition.state.get_or_insert_default();
    (state.phase, state.level) = (Some(Phase::Test.into()), Some(0));
    Model::new(&definition, None, std::iter::once_with(weights), options.open()?).map(Arc::new)
}

natives! {
    "Services":

    fn loadModel(_this: Stateless, wire: Vec<u8>, path: String, options: NativeOptions) -> Arc<Model> {
        open(&wire, || WeightsFile::read(Path::new(&path)), options)
    }

    fn loadModelFrom(
        _this: Stateless, wire: Vec<u8>, caffemodel: Vec<u8>, source: String, options: NativeOptions
    ) -> Arc<Model> {
        open(&wire, move || WeightsFile::decode(&caffemodel, &source), options)
    }
}

natives! {
    "NativeModel":

    fn inputNames(model: Arc<Model>) -> Vec<String> {
        Ok(model.inputs().iter().map(|input| input.name.clone()).collect())
    }

    fn outputNames(model: Arc<Model>) -> Vec<String> {
        Ok(model.outputs().to_vec())
    }

    fn statedShape(model: Arc<Model>, index: usize) -> Vec<usize> {
        let input = model.inputs().get(index).ok_or_else(|| error!(InvalidArgument, "the model has no input {index}"))?;
        Ok(input.sizes.iter().map(|size| size.unwrap_or(0)).collect())
    }

    fn shape(model: Arc<Model>, name: String) -> Vec<usize> {
        model.shape(&name)
    }

    fn layersWithoutWeights(model: Arc<Model>) -> Vec<String> {
        Ok(model.layers_without_weights())
    }

    fn device(model: Arc<Model>) -> i32 {
        Ok(device_code(model.device()))
    }

    fn precision(model: Arc<Model>) -> String {
        Ok(model.precision().to_string().to_uppercase())
    }

    fn buildPredictor(model: Arc<Model>, options: NativeOptions) -> Arc<Predictor> {
        Predictor::new(model, options.open()?).map(Arc::new)
    }

    fn buildClassifier(
        model: Arc<Model>, options: NativeOptions, steps: Arc<Preprocessor>, labels: Vec<String>, output: Option<String>
    ) -> Arc<Classifier> {
        let predictor = Predictor::new(model, options.open()?)?;
        Classifier::new(predictor, Arc::unwrap_or_clone(steps), labels, output.as_deref()).map(Arc::new)
    }

    fn buildDetector(
        model: Arc<Model>, options: NativeOptions, steps: Arc<Preprocessor>, labels: Vec<String>, output: Option<String>
    ) -> Arc<Detector> {
        let predictor = Predictor::new(model, options.open()?)?;
        Detector::new(predictor, Arc::unwrap_or_clone(steps), labels, output.as_deref()).map(Arc::new)
    }
}
