use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::{Net, Result, ensure};
use ferrocaffe_proto::headroom;

use super::{Classification, Found, ImageModel, Photo, Preprocessor, default_output, input_shapes};
use crate::{Predictor, Tensor};

/// Names the likeliest classes of photos. Any thread may use it.
pub struct Classifier(ImageModel);

impl Classifier {
    /// `labels` has a name for every class, or none at all. The scores are in the blob `output`, or else in the only
    /// output, or else in the one whose name starts with "prob".
    pub fn new(
        predictor: Predictor,
        preprocessor: Preprocessor,
        labels: Vec<String>,
        output: Option<&str>,
    ) -> Result<Self> {
        let model = ImageModel::new(predictor, preprocessor, labels, None, |net| match output {
            Some(name) => Ok(vec![name.to_owned()]),
            None => Ok(vec![scores_output(net)?]),
        });
        model.map(Self)
    }

    /// Fails now, if the net's shapes would fail every photo.
    pub fn check(&self) -> Result<()> {
        self.class_count().map(drop)
    }

    pub(crate) fn labels(&self) -> &[String] {
        &self.0.labels
    }

    pub(crate) fn class_count(&self) -> Result<usize> {
        let (predictor, shapes) = (&self.0.predictor, input_shapes(&self.0.preprocessor, 1));
        let net = predictor.net_for(&shapes)?;
        net.exclusively(|| {
            predictor.prepare(&shapes)?;
            net.reshape()?;
            let shape = predictor.output(&self.0.outputs[0])?.shape();
            self.check_scores(&shape).map(|()| count(&shape))
        })
    }

    /// Reports, for each photo in turn, its `top_k` likeliest classes or why it cannot be used. The likeliest comes
    /// first, and any with a score of NaN last. An error of `photos`, of the net or of `report` ends the call.
    pub fn classify(
        &self,
        photos: impl IntoIterator<Item = Result<Photo>>,
        top_k: usize,
        report: impl FnMut(Result<Found<Classification>>) -> Result<()>,
    ) -> Result<()> {
        self.0.run(photos, |outputs, _| self.likeliest(&outputs[0], top_k), report)
    }

    pub(crate) fn model(&self) -> &ImageModel {
        &self.0
    }

    pub(crate) fn likeliest(
        &self,
        Tensor { shape, values: scores }: &Tensor,
        top_k: usize,
    ) -> Result<Vec<Classification>> {
        self.check_scores(shape)?;
        let top_k = top_k.min(scores.len());
        let result_bytes = top_k * (size_of::<Classification>() + self.0.label_bytes);
        let _room = headroom::claim(scores.len() * size_of::<usize>() + result_bytes, 3 + top_k)?;
        let order = |&a: &usize, &b: &usize| match (scores[a].is_nan(), scores[b].is_nan()) {
            (false, false) => scores[b].total_cmp(&scores[a]).then(a.cmp(&b)),
            (a_is_nan, b_is_nan) => (a_is_nan, a).cmp(&(b_is_nan, b)),
        };
        let mut ranked: Vec<usize> = (0..scores.len()).collect();
        if top_k < ranked.len() {
            ranked.select_nth_unstable_by(top_k, order);
        }
        ranked[..top_k].sort_unstable_by(order);
        Ok(ranked[..top_k].iter().map(|&class| self.0.classification(class as i32, scores[class])).collect())
    }

    fn check_scores(&self, shape: &[usize]) -> Result<()> {
        let name = &self.0.outputs[0];
        let is_list = shape.iter().filter(|&&size| size != 1).count() <= 1;
        ensure!(is_list, Shape, "'{name}' has shape {}, not one score for each class", describe(shape));
        let (labels, classes) = (self.0.labels.len(), count(shape));
        ensure!(
            labels == 0 || labels == classes,
            Shape,
            "there are {labels} labels, but '{name}' has {classes} classes"
        );
        Ok(())
    }
}

/// The blob that a classifier reads unless it is told.
pub(crate) fn scores_output(net: &Net) -> Result<String> {
    default_output(net, "scores", |output| output.name.starts_with("prob"))
}
