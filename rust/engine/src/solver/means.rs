//! A test net's loss and outputs, averaged over its passes.

use ferrocaffe_proto::headroom;

use super::report::{Score, scores};
use crate::{Net, Result};

/// Each pass counts once, as in Caffe, except in the tops of Accuracy: there a class counts as often as it occurred,
/// and a pass whose labels were all ignored does not count. A value that never counted has the mean 0.
#[derive(Default)]
pub struct Means {
    loss: Mean,
    outputs: Vec<Output>,
}

struct Output {
    name: String,
    loss_weight: f32,
    values: Vec<Mean>,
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
    /// Runs the net forward, takes that pass in, and returns its outputs.
    pub fn run_pass(&mut self, net: &Net) -> Result<Vec<Score>> {
        net.exclusively(|| {
            self.loss.add(net.forward()?, 1.0);
            let scores = scores(net)?;
            if self.outputs.is_empty() {
                let count: usize = scores.iter().map(|score| score.values.len()).sum();
                let _room = headroom::claim(count * size_of::<Mean>(), 2 * scores.len())?;
                self.outputs.extend(scores.iter().map(|score| Output {
                    name: score.name.clone(),
                    loss_weight: score.loss_weight,
                    values: vec![Mean::default(); score.values.len()],
                }));
            }
            for ((output, score), &blob) in self.outputs.iter_mut().zip(&scores).zip(net.output_indices()) {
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

    pub fn scores(&self) -> Vec<Score> {
        let score = |Output { name, loss_weight, values }: &Output| Score {
            name: name.clone(),
            loss_weight: *loss_weight,
            values: values.iter().map(Mean::value).collect(),
        };
        self.outputs.iter().map(score).collect()
    }
}
