use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::{Result, ensure};
use ferrocaffe_proto::headroom;

use super::{Classification, ImageModel, Preprocessed, Preprocessor, default_output, input_shapes};
use crate::Predictor;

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
        let model = ImageModel::new(predictor, preprocessor, labels, |net| match output {
            Some(name) => Ok(name.to_owned()),
            None => default_output(net, "scores", |output| output.name.starts_with("prob")),
        });
        model.map(Self)
    }

    pub fn preprocessor(&self) -> &Preprocessor {
        &self.0.preprocessor
    }

    /// Fails now, if the net's shapes would fail every photo.
    pub fn check(&self) -> Result<()> {
        let (predictor, shapes) = (&self.0.predictor, input_shapes(self.preprocessor()));
        let net = predictor.net_for(&shapes)?;
        net.exclusively(|| {
            predictor.prepare(&shapes)?;
            net.reshape()?;
            self.check_scores(&predictor.output(&self.0.output)?.shape())
        })
    }

    /// The `top_k` likeliest classes, the likeliest first and any with a score of NaN last.
    pub fn classify(&self, input: &Preprocessed, top_k: usize) -> Result<Vec<Classification>> {
        let scores = self.0.predict(input)?;
        self.check_scores(&scores.shape)?;
        let top_k = top_k.min(scores.values.len());
        let result_bytes = top_k * (size_of::<Classification>() + self.0.label_bytes);
        let _room = headroom::claim(2 * scores.values.len() * size_of::<(usize, f32)>() + result_bytes, 3 + top_k)?;
        let mut ranked: Vec<(usize, f32)> = scores.values.into_iter().enumerate().collect();
        ranked.sort_by(|(_, a), (_, b)| match (a.is_nan(), b.is_nan()) {
            (false, false) => b.total_cmp(a),
            (a_is_nan, b_is_nan) => a_is_nan.cmp(&b_is_nan),
        });
        Ok(ranked[..top_k].iter().map(|&(index, score)| self.0.classification(index as i32, score)).collect())
    }

    fn check_scores(&self, shape: &[usize]) -> Result<()> {
        let name = &self.0.output;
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
