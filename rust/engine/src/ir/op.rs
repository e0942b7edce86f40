//! The operations. Each variant's comment is its contract with the backends.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use super::{Binary, Formula, Matching, Node, Regions, Resampling, Selection, Term};
use crate::shape::{self, Shape};
use crate::{Error, Result, error};

/// How a window moves along one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub pad: usize,
    pub dilation: usize,
}

impl Axis {
    /// An axis of size 1, which lifts a problem to more axes.
    pub const UNIT: Self = Self { input: 1, output: 1, kernel: 1, stride: 1, pad: 0, dilation: 1 };

    /// Whether each output position sees the same input position, and no other.
    pub fn is_pointwise(&self) -> bool {
        (self.kernel, self.stride, self.pad) == (1, 1, 0)
    }

    /// The input position under a tap of the window at an output position; `None` in the padding.
    #[inline]
    pub fn source(&self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation).checked_sub(self.pad).filter(|&position| position < self.input)
    }

    /// The input positions under an undilated window. Caffe's rounding can leave the last window empty.
    #[inline]
    pub fn covered(&self, output: usize) -> Range<usize> {
        let start = output * self.stride;
        let clip = |position: usize| position.saturating_sub(self.pad).min(self.input);
        clip(start)..clip(start + self.kernel)
    }

    /// This axis's factor in the divisor of average pooling: padding counts, what lies beyond it does not.
    #[inline]
    pub fn averaged(&self, output: usize) -> usize {
        (self.input + 2 * self.pad).saturating_sub(output * self.stride).clamp(1, self.kernel)
    }
}

/// A convolution with two or more spatial axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub batch: usize,
    /// Input channels, over all groups.
    pub channels: usize,
    /// Output channels, over all groups.
    pub filters: usize,
    pub groups: usize,
    pub axes: Vec<Axis>,
}

impl Convolution {
    fn shape(&self, first: usize, second: usize, size: fn(&Axis) -> usize) -> Shape {
        [first, second].into_iter().chain(self.axes.iter().map(size)).collect()
    }

    pub fn input_shape(&self) -> Shape {
        self.shape(self.batch, self.channels, |axis| axis.input)
    }

    pub fn output_shape(&self) -> Shape {
        self.shape(self.batch, self.filters, |axis| axis.output)
    }

    pub fn filter_shape(&self) -> Shape {
        self.shape(self.filters, self.channels / self.groups, |axis| axis.kernel)
    }

    /// The shape of the unfolded input: one channel for each input channel and tap.
    pub fn columns_shape(&self) -> Shape {
        self.shape(self.batch, self.channels.saturating_mul(self.taps()), |axis| axis.output)
    }

    /// The number of positions in the window.
    pub fn taps(&self) -> usize {
        self.axes.iter().fold(1, |taps, axis| axis.kernel.saturating_mul(taps))
    }

    /// The multiply-adds of the forward pass, and of each gradient.
    pub fn products(&self) -> usize {
        shape::count(&[shape::count(&self.output_shape()), self.channels / self.groups, self.taps()])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolMethod {
    /// The first greatest element above `f32::MIN`, in row-major order.
    Max,
    /// The sum over the product of both [`Axis::averaged`].
    Average,
    /// The first element at which the running sum reaches a given fraction of the window's sum.
    Stochastic,
}

/// Pooling over the last two of four axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pooling {
    pub method: PoolMethod,
    pub batch: usize,
    pub channels: usize,
    pub rows: Axis,
    pub columns: Axis,
}

impl Pooling {
    pub fn input_shape(&self) -> Shape {
        vec![self.batch, self.channels, self.rows.input, self.columns.input]
    }

    pub fn output_shape(&self) -> Shape {
        vec![self.batch, self.channels, self.rows.output, self.columns.output]
    }

    /// The number of positions in the window. As an argmax, it means that there is none.
    pub fn taps(&self) -> usize {
        self.rows.kernel.saturating_mul(self.columns.kernel)
    }
}

/// A product of a `rows` x `depth` and a `depth` x `columns` matrix. Either may be stored transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatMul {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub left_transposed: bool,
    pub right_transposed: bool,
}

/// Normalisation across channels: `x * (k + alpha / size * sum of x² over size channels) ^ -beta`. `size` is odd.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lrn {
    pub size: usize,
    pub alpha: f32,
    pub beta: f32,
    pub k: f32,
}

impl Hash for Lrn {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Self { size, alpha, beta, k } = *self;
        (size, [alpha, beta, k].map(f32::to_bits)).hash(state);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    /// The greatest element, passing over NaN; minus infinity if there is none.
    Max,
}

/// The values that may serve as labels or indices, once truncated.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct IndexRange {
    /// What they are called in an error, such as `label`.
    pub noun: &'static str,
    pub limit: usize,
    pub ignored: Option<i32>,
}

impl IndexRange {
    pub fn admits(&self, value: f32) -> bool {
        let index = value.trunc();
        (index >= 0.0 && (index as usize) < self.limit) || self.ignored.is_some_and(|ignored| index == ignored as f32)
    }

    /// Fails on the first value that is not admitted.
    pub fn check(&self, layer: &str, values: &[f32]) -> Result<()> {
        values.iter().find(|&&value| !self.admits(value)).map_or(Ok(()), |&value| Err(self.refusal(layer, value)))
    }

    /// The error for a value that is not admitted.
    pub fn refusal(&self, layer: &str, value: f32) -> Error {
        let Self { noun, limit, .. } = self;
        let last = *limit as i64 - 1;
        error!(InvalidArgument, "layer '{layer}': {noun} {value} is outside the range 0 to {last} ({limit} values)")
    }
}

/// An operation. No input or output of a planned step is empty. Unless a variant says otherwise, all are row-major, and
/// no output overlaps an input.
///
/// "Spatial layout" means channels-last if the target asks for it and there are two spatial axes, else row-major.
///
/// With [mixed precision](crate::plan::Target::mixed_precision), a product whose first input is narrow rounds its f32
/// second input to match: to bf16, or to int8 with a [`WeightScale`](super::WeightScale) for each output channel.
/// A kernel may leave out the rounding to bf16.
///
/// Its hash covers every field, floats by their bits, and so can key a cache.
#[derive(Clone, Debug, PartialEq, Hash, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Op {
    /// A formula for each element. The outputs have one shape and layout. An input has any layout, and is broadcast
    /// along its axes of size 1. An output may be the very memory of an input of the same shape and layout, so all of
    /// an element's inputs must be read before any of its outputs is written.
    Map(Formula),
    /// Folds a formula, whose inputs are as for `Map`, over the axes of `domain` where the output has size 1.
    /// The output has the axes of `domain` and any layout. If the target joins reductions, each of the formula's
    /// results has its own output, all of one shape and layout.
    Reduce { reduction: Reduction, formula: Formula, domain: Shape },
    /// (input) -> (mean, variance) of each channel, with the input's axes. Only a target that takes moments gets it,
    /// and then with two axes, or with four in the spatial layout.
    Moments,
    /// (left, right) -> product.
    #[strum(serialize = "matmul")]
    MatMul(MatMul),
    /// (input, filter) -> output, in the spatial layout. The filter has the target's filter layout. If the target takes
    /// moments and the epilogue is at most a bias, the output's mean and variance may be two further outputs.
    Convolve(Convolution),
    /// (output gradient, filter) -> input gradient. Layouts as for `Convolve`.
    ConvolveInputGradient(Convolution),
    /// (input, output gradient) -> filter gradient. Layouts as for `Convolve`.
    ConvolveFilterGradient(Convolution),
    /// As `Convolve` with two spatial axes and one group, but the input and the filter are row-major. Only a
    /// target that takes it gets it.
    ConvolvePlanes(Convolution),
    /// (input) -> unfolded input, with zeros for padding. `filters` and `groups` play no part.
    Unfold(Convolution),
    /// (unfolded gradient) -> input gradient: the transpose of `Unfold`.
    Fold(Convolution),
    /// (row-major input) -> `Unfold`'s result in the spatial layout, with zero channels after it up to `filters`.
    /// It has two spatial axes, and only a target that asks for space to depth gets it.
    Repack(Convolution),
    /// The transpose of a `Repack` with no padding, whose windows tile the input.
    RepackGradient(Convolution),
    /// (input, and fractions if stochastic) -> (output, and argmax if wanted), in the spatial layout.
    /// An argmax is the tap `row * kernel columns + column` within the unclipped window, as f32 or u8.
    /// A window with no argmax gives [`Pooling::taps`], and the output `f32::MIN` for `Max` and 0 otherwise.
    Pool(Pooling),
    /// (output gradient, and argmax unless averaging) -> input gradient, in the spatial layout.
    /// Argmax may hold any value; one that names no position in the input passes nothing on.
    PoolGradient(Pooling),
    /// (input) -> output, with four axes, in the spatial layout.
    Lrn(Lrn),
    /// (input, output gradient) -> input gradient, in the spatial layout.
    LrnGradient(Lrn),
    /// `Pool` of `Lrn`, with argmax as bytes. Only a target that joins the two gets it.
    LrnPool(Lrn, Pooling),
    /// (output gradient, input, argmax) -> input gradient, for `LrnPool`.
    LrnPoolGradient(Lrn, Pooling),
    /// (input) -> probabilities along an axis.
    Softmax { axis: usize },
    /// (input) -> (values, positions) of the greatest elements along an axis, best first. Of equal elements the later
    /// comes first, and NaN ranks as minus infinity.
    TopK { axis: usize },
    /// `output[i] = input[i + offsets]`, or 0 outside the input. It crops, pads and changes the layout.
    Copy { offsets: Vec<isize> },
    /// Joins inputs along an axis. They and the output have one layout.
    Concat { axis: usize },
    /// (table of rows, indices) -> the rows that the truncated indices name; zeros for one out of range.
    Gather,
    /// (rows, indices) -> table: the transpose of `Gather`.
    Scatter,
    /// (input) -> the same elements, with the input's axis `order[i]` as axis `i`.
    Permute { order: Vec<usize> },
    /// (input) -> output, which differs in size along one axis.
    Resample(Resampling),
    /// (matrix, positions) -> what each truncated position names in its own row of the matrix; 0 for one out of range.
    Pick,
    /// (values, positions) -> a matrix of zeros, with each value at its position in its own row. Values that meet are
    /// summed, in the same order on every run, or else the last stays. One whose position is out of range is left out.
    Place { sums: bool },
    /// (images, regions) -> (the first greatest element above `f32::MIN` in each bin, the index of its pixel among all
    /// pixels). Images and results have their channels as the last axis. An empty bin gives 0, and the index -1.
    PoolRegions(Regions),
    /// (4 x images or 1 x boxes, each object's image, 4 x objects) -> (each box's object or -1, its greatest overlap
    /// with any), both images x boxes. An object whose truncated image is out of range takes no part. Only a target
    /// that matches boxes gets it.
    MatchBoxes(Matching),
    /// (matrix, a count for each row) -> 1 at so many of the row's greatest elements, and else 0. Only elements of at
    /// least 0 compete, and of equal ones the earlier wins. Only a target that matches boxes gets it.
    MarkGreatest,
    /// (4 x images x boxes x classes or 1, scores as images x boxes x classes) -> images x rows x [`Selection::ROW`],
    /// best first and then zeros. Only a target that suppresses boxes gets it.
    SuppressBoxes(Selection),
    /// (key) -> [`crate::random::uniform_at`] of each element's row-major index.
    Random { stream: u32 },
    /// (indices, in any layout) -> nothing. The run fails with [`IndexRange::refusal`] if one is not admitted.
    CheckIndices(IndexRange),
    /// The same memory under another shape. It never becomes a step.
    Reshape,
    /// (whole) -> a view of its channels from this one on. It never becomes a step.
    Slice { first: usize },
    /// (views) -> the whole whose channels they are, in this order. It never becomes a step.
    Join,
    /// Its parts in order, as one step. The inputs are what they read from other steps, and the outputs what they give
    /// to others; any other result has no place in the plan. Only a target with [fusions](crate::plan::Fusions) gets it.
    Fusion(Vec<Node>),
}

impl Op {
    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// One function of two inputs, for each element.
    pub fn binary(function: Binary) -> Self {
        Self::Map(Formula::of_inputs(2, Term::Binary(function, 0, 1)))
    }

    /// The multiply-adds of a matrix product or a convolution; 0 for any other operation.
    pub fn products(&self) -> usize {
        match self {
            Self::MatMul(product) => shape::count(&[product.rows, product.columns, product.depth]),
            Self::Fusion(parts) => parts.iter().map(|part| part.op.products()).sum(),
            _ => self.convolution().map_or(0, Convolution::products),
        }
    }

    /// Whether it only names memory in another way, and so never becomes a step.
    pub fn is_alias(&self) -> bool {
        matches!(self, Self::Reshape | Self::Slice { .. } | Self::Join)
    }

    /// The geometry, if this is [`Op::Convolve`] or one of its gradients.
    pub fn convolution(&self) -> Option<&Convolution> {
        match self {
            Self::Convolve(geometry)
            | Self::ConvolveInputGradient(geometry)
            | Self::ConvolveFilterGradient(geometry) => Some(geometry),
            _ => None,
        }
    }

    /// Whether an epilogue with nothing but an addend may have it in the output's own memory.
    /// Parameter gradients accumulate this way.
    pub fn accumulates_in_place(&self) -> bool {
        matches!(
            self,
            Self::Reduce { .. }
                | Self::MatMul(_)
                | Self::ConvolveFilterGradient(_)
                | Self::RepackGradient(_)
                | Self::Copy { .. }
        )
    }
}
