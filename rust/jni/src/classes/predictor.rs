//! `NativePredictor`.

use std::sync::Arc;

use ferrocaffe::Predictor;
use ferrocaffe_engine::{Blob, Shape};

use super::net::handles;

natives! {
    "NativePredictor":

    fn prepareSizes(predictor: Arc<Predictor>, axes: Vec<usize>, sizes: Vec<usize>) {
        let mut sizes = sizes.into_iter();
        predictor.prepare(&axes.into_iter().map(|count| sizes.by_ref().take(count).collect()).collect::<Vec<Shape>>())
    }

    fn fetchInputs(predictor: Arc<Predictor>) -> Vec<Arc<Blob>> {
        handles(predictor.inputs()?.iter())
    }

    fn forward(predictor: Arc<Predictor>) {
        predictor.forward()
    }

    fn fetchOutput(predictor: Arc<Predictor>, name: String) -> Arc<Blob> {
        predictor.output(&name).map(Arc::new)
    }
}
