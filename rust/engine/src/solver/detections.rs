//! The mean average precision of what a DetectionEvaluate layer gives over a test.

use std::collections::BTreeMap;

use ferrocaffe_proto::headroom;

use crate::Result;
use crate::boxes::{AveragePrecision, Verdict};
use crate::layers::forks::detection_evaluate::ROW;

#[derive(Default)]
pub(super) struct Detections(BTreeMap<usize, Class>);

#[derive(Default)]
struct Class {
    objects: usize,
    verdicts: Vec<Verdict>,
}

impl Detections {
    pub fn add(&mut self, rows: &[f32]) -> Result<()> {
        for &[image, class, value, right, wrong] in rows.as_chunks::<ROW>().0 {
            let class = self.0.entry(class as usize).or_default();
            if image < 0.0 {
                class.objects += value as usize;
            } else if right + wrong > 0.0 {
                headroom::try_reserve(&mut class.verdicts, 1)?;
                class.verdicts.push(Verdict { score: value, is_right: right > 0.0 });
            }
        }
        Ok(())
    }

    /// Each class and its average precision.
    pub fn by_class(&self, method: AveragePrecision) -> impl Iterator<Item = (usize, f64)> {
        self.0.iter().map(move |(&label, Class { objects, verdicts })| {
            let mut verdicts = verdicts.clone();
            verdicts.sort_by(|a, b| b.score.total_cmp(&a.score));
            (label, method.of(&verdicts, *objects))
        })
    }

    /// As in SSD's fork, a class without objects counts as 0.
    pub fn mean(&self, method: AveragePrecision) -> f32 {
        (self.by_class(method).map(|(_, precision)| precision).sum::<f64>() / self.0.len().max(1) as f64) as f32
    }
}
