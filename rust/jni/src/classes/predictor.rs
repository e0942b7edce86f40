//! `NativePredictor` and `NativeImageModel`.

use std::sync::Arc;

use ferrocaffe::Predictor;
use ferrocaffe::vision::{Classifier, Detection, Detector};
use ferrocaffe_data::image::Image;
use ferrocaffe_engine::{Blob, Result, Shape};
use ferrocaffe_proto::headroom::try_with_capacity;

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

/// The numbers of all results, `N` for each, and their labels.
fn table<T, const N: usize>(results: Vec<T>, row: impl Fn(T) -> ([f64; N], String)) -> Result<(Vec<f64>, Vec<String>)> {
    let mut numbers = try_with_capacity(N * results.len())?;
    let mut labels = try_with_capacity(results.len())?;
    for (own, label) in results.into_iter().map(row) {
        numbers.extend(own);
        labels.push(label);
    }
    Ok((numbers, labels))
}

natives! {
    "NativeImageModel":

    fn findClasses(classifier: Arc<Classifier>, photo: Arc<Image>, count: usize) -> (Vec<f64>, Vec<String>) {
        let best = classifier.classify(&classifier.preprocessor().apply(&photo)?, count)?;
        table(best, |class| ([class.index.into(), class.score.into()], class.label))
    }

    fn findObjects(detector: Arc<Detector>, photo: Arc<Image>, threshold: f32) -> (Vec<f64>, Vec<String>) {
        let found = detector.detect(&detector.preprocessor().apply(&photo)?, threshold)?;
        table(found, |Detection { class, corners }| {
            let [left, top, right, bottom] = corners.map(f64::from);
            ([class.index.into(), class.score.into(), left, top, right, bottom], class.label)
        })
    }
}
