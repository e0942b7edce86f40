//! How far a quantised model's answers are those of f32.

use ferrocaffe_data::preprocess::Prepared;
use ferrocaffe_engine::boxes::overlap;
use ferrocaffe_engine::{Net, Result, shape};

use crate::Tensor;
use crate::vision::{Classifier, Detector, ImageModel, Preprocessor, is_detector, scores_output};

/// A detection of f32's with this score is found again if int8 has its class there with half of that score.
const SURE: f32 = 0.5;
const SAME_PLACE: f32 = 0.5;

/// Sums of squares: of exact values, and of the errors of others.
#[derive(Default)]
pub(super) struct Squares {
    values: f64,
    errors: f64,
}

impl Squares {
    pub fn add(&mut self, exact: &[f32], rough: &[f32]) {
        for (&exact, &rough) in exact.iter().zip(rough) {
            self.values += f64::from(exact).powi(2);
            self.errors += f64::from(exact - rough).powi(2);
        }
    }

    pub fn relative_error(&self) -> f64 {
        if self.errors == 0.0 { 0.0 } else { (self.errors / self.values).sqrt() }
    }
}

/// A net, and what makes sense of its outputs.
pub(super) struct Reader {
    net: Net,
    kind: Kind,
}

enum Kind {
    Classifier(Classifier),
    Detector(Detector),
}

impl Reader {
    pub fn new(net: Net, preprocessor: &Preprocessor, output: Option<&str>) -> Result<Self> {
        let (predictor, preprocessor) = (net.clone().into(), preprocessor.clone());
        if is_detector(&net) {
            return Ok(Self { kind: Kind::Detector(Detector::new(predictor, preprocessor, Vec::new(), output)?), net });
        }
        let usual = scores_output(&net).ok().or_else(|| net.outputs().next().map(|first| first.name.clone()));
        Ok(Self {
            kind: Kind::Classifier(Classifier::new(predictor, preprocessor, Vec::new(), output.or(usual.as_deref()))?),
            net,
        })
    }

    pub fn net(&self) -> &Net {
        &self.net
    }

    pub fn model(&self) -> &ImageModel {
        match &self.kind {
            Kind::Classifier(classifier) => classifier.model(),
            Kind::Detector(detector) => detector.model(),
        }
    }
}

pub(super) struct Agreement {
    pub share: Option<f64>,
    pub error: Option<f64>,
}

pub(super) fn measure(
    exact: &Reader,
    quantized: &Reader,
    photos: &[Prepared],
    tick: &mut dyn FnMut() -> Result<()>,
) -> Result<Agreement> {
    let (mut squares, mut same, mut all) = (None::<Squares>, 0, 0);
    for photo in photos {
        let (expected, found) = (exact.model().predict_alone(photo)?, quantized.model().predict_alone(photo)?);
        if let Kind::Detector(detector) = &exact.kind {
            let found = detector.objects(&found, photo, SURE / 2.0)?;
            for object in detector.objects(&expected, photo, SURE)? {
                let mut of_class = found.iter().filter(|other| other.class.index == object.class.index);
                same += usize::from(of_class.any(|other| overlap(&other.corners, &object.corners, 0.0) >= SAME_PLACE));
                all += 1;
            }
        } else {
            squares.get_or_insert_default().add(&expected[0].values, &found[0].values);
            for (expected, found) in likeliest(&expected[0]).zip(likeliest(&found[0])) {
                (same, all) = (same + usize::from(expected == found), all + 1);
            }
        }
        tick()?;
    }
    Ok(Agreement {
        share: (all > 0).then(|| same as f64 / all as f64),
        error: squares.map(|squares| squares.relative_error()),
    })
}

/// The best position along axis 1, for each position along the others, as in a segmentation.
fn likeliest(scores: &Tensor) -> impl Iterator<Item = Option<usize>> {
    let has_classes = scores.shape.get(1).is_some_and(|&classes| classes > 1);
    let [outer, classes, inner] = if has_classes { shape::around(&scores.shape, 1) } else { [0; 3] };
    (0..outer * inner).map(move |place| {
        let score = |class: usize| scores.values[(place / inner * classes + class) * inner + place % inner];
        (0..classes).max_by(|&a, &b| score(a).total_cmp(&score(b)))
    })
}
