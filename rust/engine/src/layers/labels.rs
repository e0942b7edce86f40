//! Class labels beside scores, and the normalisation of losses over them.

use ferrocaffe_proto::schema::LossParameter;
use ferrocaffe_proto::schema::loss_parameter::NormalizationMode;

use super::{LayerIo, Setup, axes};
use crate::ir::{Axis, Convolution, IndexRange, Var};
use crate::shape::{self, describe};
use crate::{Result, ensure};

/// Caffe raises a probability to this before taking its logarithm.
pub(super) const LEAST_PROBABILITY: f32 = 1e-20;

/// One label for each line of scores along the class axis.
///
/// No label is ever used as an address: it is compared with each class, so a wrong one cannot reach wrong memory.
pub(super) struct Labels<'g> {
    /// Outer items, classes, inner items.
    pub shape: [usize; 3],
    raw: Var<'g>,
    ignored: Option<i32>,
}

impl<'g> Labels<'g> {
    pub fn new(labels: Var<'g>, scores: &[usize], axis: i32, ignored: Option<i32>) -> Result<Self> {
        let shape @ [outer, _, inner] = shape::around(scores, shape::axis_index(scores, axis)?);
        ensure!(
            labels.count() == outer * inner,
            Shape,
            "scores of shape {} need {} labels, but the label blob has shape {labels}",
            describe(scores),
            outer * inner
        );
        Ok(Self { shape, raw: labels.reshape(&[outer, 1, inner]), ignored })
    }

    /// The second bottom as one label for each item of the first, all of whose other axes count classes.
    pub fn for_each_item(io: &LayerIo<'_, 'g>) -> Result<Self> {
        Self::new(io.bottom(1), &axes::as_rows(&io.bottom(0).shape())?, 1, None)
    }

    /// The batch size as a divisor.
    pub fn items(&self) -> f32 {
        self.shape[0].max(1) as f32
    }

    /// Makes the pass fail on a label that is neither a class nor ignored.
    pub fn check(&self) {
        self.raw.check_indices(IndexRange { noun: "label", limit: self.shape[1], ignored: self.ignored });
    }

    /// 1 at each label's class, and 0 at the others.
    pub fn one_hot(&self) -> Var<'g> {
        self.raw.trunc().equal(self.raw.builder().coordinate(&self.shape, 1))
    }

    /// The score of each label's class.
    pub fn pick(&self, scores: Var<'g>) -> Var<'g> {
        self.one_hot().select(scores.reshape(&self.shape), 0.0).sum_along(&[1])
    }

    /// The row of a square matrix that each label names, along the class axis.
    pub fn rows_of(&self, matrix: Var<'g>) -> Var<'g> {
        let [batch, classes, inner] = self.shape;
        if inner == 1 {
            return matrix.reshape(&[classes; 2]).gather(self.raw).reshape(&self.shape);
        }
        // A 1x1 convolution is the product that leaves the classes in the middle.
        let axes = vec![Axis::UNIT, Axis { input: inner, output: inner, ..Axis::UNIT }];
        let geometry = Convolution { batch, channels: classes, filters: classes, groups: 1, axes };
        let (one_hot, filter) =
            (self.one_hot().reshape(&geometry.output_shape()), matrix.reshape(&geometry.filter_shape()));
        one_hot.convolve_input_gradient(filter, None, &geometry).reshape(&self.shape)
    }

    /// The values, with 0 wherever the label is ignored.
    pub fn unless_ignored(&self, values: Var<'g>) -> Var<'g> {
        self.ignored.map_or(values, |ignored| self.raw.trunc().equal(ignored as f32).select(0.0, values))
    }

    /// The number of labels that are not ignored.
    pub fn counted(&self) -> Var<'g> {
        let builder = self.raw.builder();
        match self.ignored {
            Some(_) => self.unless_ignored(builder.constant(1.0)).sum(),
            None => builder.constant(self.raw.count() as f32),
        }
    }

    /// What a summed loss is divided by; at least 1.
    pub fn normalizer(&self, param: &LossParameter, default: NormalizationMode) -> Var<'g> {
        let fixed = |count: usize| self.raw.builder().constant(count as f32);
        let normalizer = match normalization(param, default) {
            NormalizationMode::Valid => self.counted(),
            NormalizationMode::Full => fixed(self.raw.count()),
            NormalizationMode::BatchSize => fixed(self.shape[0]),
            NormalizationMode::None => fixed(1),
        };
        normalizer.max(1.0)
    }
}

/// What `normalization` says, or else the older `normalize`, or else the layer's default.
pub(super) fn normalization(param: &LossParameter, default: NormalizationMode) -> NormalizationMode {
    let older = |normalize| if normalize { NormalizationMode::Valid } else { NormalizationMode::BatchSize };
    param.normalization.map(|_| param.normalization()).or(param.normalize.map(older)).unwrap_or(default)
}

/// The `loss_param` of a loss that cannot weigh classes.
pub(super) fn unweighted(setup: &Setup<'_>) -> Result<LossParameter> {
    let param = setup.definition.loss_param.clone().unwrap_or_default();
    ensure!(!param.weight_by_label_freqs(), Definition, "only SoftmaxWithLoss takes weight_by_label_freqs");
    Ok(param)
}

/// The batch size and the size of an item, which the first two bottoms must share.
pub(super) fn paired_rows(io: &LayerIo<'_, '_>) -> Result<[usize; 2]> {
    let (first, second) = (io.bottom(0), io.bottom(1));
    let rows = axes::as_rows(&first.shape())?;
    let agree = rows == axes::as_rows(&second.shape())?;
    ensure!(agree, Shape, "bottoms of shapes {first} and {second} differ in the number or the size of their items");
    Ok(rows)
}
