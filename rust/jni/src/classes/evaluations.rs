//! `Evaluations`: evaluating, fine-tuning, and the report of a solver.

use std::path::Path;
use std::sync::Arc;

use ferrocaffe::evaluation::{Evaluation, Samples};
use ferrocaffe::finetune::{Base, FineTuning, Settings};
use ferrocaffe::vision::{Classifier, Detector, Preprocessor};
use ferrocaffe_data::voc;
use ferrocaffe_engine::{Result, Solver, error};
use ferrocaffe_inspect::evaluation::{page, text};
use ferrocaffe_inspect::finetune;
use ferrocaffe_inspect::report::Report;
use ferrocaffe_proto::headroom;
use jni::{jni_sig, jni_str};

use super::image_model::Table;
use super::observer::observed;
use crate::callback::JavaObject;
use crate::convert::Stateless;
use crate::options::NativeOptions;

/// In the order in which `Evaluation` reads them. NaN stands for a value that there is not.
fn table(evaluation: Evaluation, title: &str) -> Result<Table> {
    let (classes, failures) = (evaluation.classes.len(), evaluation.failures.len());
    let cells = evaluation.confusion.as_ref().map_or(0, |rows| rows.len().pow(2));
    let _room = headroom::claim(48 * cells + 2048 * (classes + failures) + (8 << 20), 16 * (classes + failures))?;
    let accuracy = evaluation.accuracy;
    let mut numbers = vec![
        Some(evaluation.images as f64),
        accuracy.map(|accuracy| accuracy.top_1),
        accuracy.map(|accuracy| accuracy.top_k_accuracy),
        evaluation.mean_average_precision,
        Some(classes as f64),
    ];
    let mut texts = vec![text(&evaluation), evaluation.to_json()?, page(&evaluation, title)];
    for class in evaluation.classes {
        let counts = [class.index, class.count].map(|count| Some(count as f64));
        numbers.extend(counts.into_iter().chain([class.precision, class.recall, class.average_precision]));
        texts.push(class.label);
    }
    numbers.extend(evaluation.confusion.into_iter().flatten().flatten().map(|count| Some(count as f64)));
    texts.extend(evaluation.failures.into_iter().map(|failure| failure.error));
    Ok((numbers.into_iter().map(|number| number.unwrap_or(f64::NAN)).collect(), texts))
}

/// Runs a `Runnable`, which throws to end the work.
pub(super) fn asking(check: &JavaObject) -> impl FnMut(usize) -> Result<()> {
    |_| check.call(|env, this| Ok(env.call_method(this, jni_str!("run"), jni_sig!("()V"), &[]).map(drop)?))
}

natives! {
    "Evaluations":

    fn ofClassifier(_this: Stateless, classifier: Arc<Classifier>, data: String, top_k: usize, check: JavaObject) -> Table {
        let samples = Samples::open(Path::new(&data), "")?;
        table(Evaluation::of_classifier(&classifier, samples, top_k, &mut asking(&check))?, &data)
    }

    fn ofDetector(_this: Stateless, detector: Arc<Detector>, folder: String, check: JavaObject) -> Table {
        let images = voc::read_folder(Path::new(&folder))?;
        table(Evaluation::of_detector(&detector, &images, &mut asking(&check))?, &folder)
    }

    fn fineTune(
        _this: Stateless,
        paths: Vec<String>,
        preprocessor: Arc<Preprocessor>,
        output: Option<String>,
        options: NativeOptions,
        epochs: usize,
        batch_size: usize,
        rate_factor: f32,
        share: f64,
        mirror: bool,
        freeze: bool,
        seed: i32,
        observer: JavaObject
    ) -> Table {
        let [definition, weights, photos, folder] = &paths[..] else { return Err(error!(Internal, "expected four paths")) };
        let defaults = Settings::default();
        let settings = Settings {
            epochs: (epochs > 0).then_some(epochs),
            batch_size: if batch_size > 0 { batch_size } else { defaults.batch_size },
            rate_factor: if rate_factor > 0.0 { rate_factor } else { defaults.rate_factor },
            validation_share: if share >= 0.0 { share } else { defaults.validation_share },
            mirror,
            freeze,
            seed: seed.cast_unsigned(),
        };
        let preprocessor = Arc::unwrap_or_clone(preprocessor);
        let base = Base::open(Path::new(definition), Path::new(weights), preprocessor, output, options.open()?)?;
        let tuning = FineTuning::new(base, Path::new(photos), Path::new(folder), &settings)?;
        let evaluation = observed(observer, false, |observer| finetune::run(tuning, observer))?;
        evaluation.map_or(Ok(Table::default()), |evaluation| table(evaluation, folder))
    }

    fn newReport(_this: Stateless, solver: Arc<Solver>, page: String) -> Arc<Report> {
        Report::start(Path::new(&page), &solver, 1).map(Arc::new)
    }
}
