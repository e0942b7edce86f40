//! A test net's loss and outputs, averaged over its passes.

use ferrocaffe_proto::headroom;

use super::detections::Detections;
use super::report::{Score, scores};
use crate::boxes::AveragePrecision;
use crate::{Net, Result, six_digits};

/// Each pass counts once, as in Caffe, except in the tops of Accuracy: there a class counts as often as it occurred,
/// and a pass whose labels were all ignored does not count. A value that never counted has the mean 0. The top of
/// DetectionEvaluate becomes one value, the mean average precision.
#[derive(Default)]
pub struct Means {
    loss: Mean,
    outputs: Vec<Output>,
    method: AveragePrecision,
}

struct Output {
    name: String,
    loss_weight: f32,
    values: Vec<Mean>,
    detections: Option<Detections>,
}

#[derive(Clone, Copy, Default)]
struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    fn add(&mut self, value: f32, weight: f32) {
        self.sum += f64::from(value) * f64::from(weight);
        self.weight += f64::from(weight);
    }

    fn value(&self) -> f32 {
        if self.weight == 0.0 { 0.0 } else { (self.sum / self.weight) as f32 }
    }
}

impl Means {
    pub fn new(method: AveragePrecision) -> Self {
        Self { method, ..Self::default() }
    }

    /// Runs the net forward, takes that pass in, and returns its outputs. Those of DetectionEvaluate are empty.
    pub fn run_pass(&mut self, net: &Net) -> Result<Vec<Score>> {
        net.exclusively(|| {
            self.loss.add(net.forward()?, 1.0);
            let mut scores = scores(net)?;
            if self.outputs.is_empty() {
                let count: usize = scores.iter().map(|score| score.values.len()).sum();
                let _room = headroom::claim(count * size_of::<Mean>(), 2 * scores.len())?;
                let evaluating = || net.layers().iter().filter(|layer| layer.type_name() == "DetectionEvaluate");
                self.outputs.extend(scores.iter().zip(net.output_indices()).map(|(score, blob)| Output {
                    name: score.name.clone(),
                    loss_weight: score.loss_weight,
                    values: vec![Mean::default(); score.values.len()],
                    detections: evaluating().any(|layer| layer.tops.contains(blob)).then(Detections::default),
                }));
            }
            for ((output, score), &blob) in self.outputs.iter_mut().zip(&mut scores).zip(net.output_indices()) {
                if let Some(detections) = &mut output.detections {
                    detections.add(&std::mem::take(&mut score.values))?;
                    continue;
                }
                let weights = net.weights_in_mean(blob)?.unwrap_or_default();
                for (index, mean) in output.values.iter_mut().enumerate() {
                    mean.add(*score.values.get(index).unwrap_or(&0.0), *weights.get(index).unwrap_or(&1.0));
                }
            }
            Ok(scores)
        })
    }

    pub fn loss(&self) -> f32 {
        self.loss.value()
    }

    /// Logs each class's average precision, in the words of SSD's fork.
    pub(super) fn log_classes(&self) {
        for detections in self.outputs.iter().filter_map(|output| output.detections.as_ref()) {
            for (class, precision) in detections.by_class(self.method) {
                log::info!("class{class}: {}", six_digits(precision as f32));
            }
        }
    }

    pub fn scores(&self) -> Vec<Score> {
        let score = |Output { name, loss_weight, values, detections }: &Output| Score {
            name: name.clone(),
            loss_weight: *loss_weight,
            values: match detections {
                Some(detections) => vec![detections.mean(self.method)],
                None => values.iter().map(Mean::value).collect(),
            },
        };
        self.outputs.iter().map(score).collect()
    }
}
