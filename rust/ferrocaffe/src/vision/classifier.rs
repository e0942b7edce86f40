use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::{Net, Result, ensure};
use ferrocaffe_proto::headroom;
use itertools::Itertools;

use super::{Classification, Found, ImageModel, Photo, Preprocessor, default_output, input_shapes};
use crate::{Predictor, Tensor};

/// Names the likeliest classes of photos. Any thread may use it.
pub struct Classifier(ImageModel);

/// Orders classes from the likeliest on, and those whose score is NaN last. Whole numbers compare fastest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    negated_score: i32,
    class: i32,
}

impl Rank {
    fn new(score: f32, class: i32) -> Self {
        let magnitude = score.abs().to_bits() as i32;
        let negated_score = match score {
            _ if score.is_nan() => i32::MAX,
            _ if score.is_sign_negative() => magnitude,
            _ => !magnitude,
        };
        Self { negated_score, class }
    }
}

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
        let _room = headroom::claim(top_k * size_of::<Rank>() + result_bytes, 3 + top_k)?;
        let best = scores.iter().zip(0..).map(|(&score, class)| Rank::new(score, class)).k_smallest(top_k);
        Ok(best.map(|Rank { class, .. }| self.0.classification(class, scores[class as usize])).collect())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_follow_the_scores_and_then_the_classes() {
        let scores = [f32::INFINITY, 2.0, 2.0, 1e-45, 0.0, -0.0, -1e-45, -3.0, f32::NEG_INFINITY, -f32::NAN, f32::NAN];
        assert!(scores.into_iter().zip(0..).map(|(score, class)| Rank::new(score, class)).is_sorted());
        assert!(Rank::new(1.0, 9) < Rank::new(0.5, 0) && Rank::new(-0.5, 9) < Rank::new(-1.0, 0));
    }
}
