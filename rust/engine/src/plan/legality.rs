//! The operations, layouts and dtypes that a target's kernels take: what the passes establish and the verifier checks.

use super::Target;
use crate::ir::{Axis, CHANNELS_FIRST, CHANNELS_LAST, DType, Layout, Node, Op, Parts, Tensor, ValueId};
use crate::{Result, ensure, error};

/// How far a graph has been made to suit its target. Each level includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Legality {
    Unchecked,
    /// The target takes every operation and epilogue, and no value is empty.
    Ops,
    Layouts,
    DTypes,
}

/// The layouts of an operation that has no choice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Layouts {
    first_input: Layout,
    other_inputs: Layout,
    pub outputs: Layout,
}

impl Layouts {
    pub const ROW_MAJOR: Self = Self::new(Layout::RowMajor, Layout::RowMajor);

    const fn new(inputs: Layout, outputs: Layout) -> Self {
        Self { first_input: inputs, other_inputs: inputs, outputs }
    }

    pub fn input(self, index: usize) -> Layout {
        if index == 0 { self.first_input } else { self.other_inputs }
    }
}

impl Target {
    /// `None` for an operation that takes any layout.
    pub(crate) fn layouts(&self, op: &Op) -> Option<Layouts> {
        let (image, filter) = (self.image_layout, self.filter_layout);
        Some(match op {
            Op::Map(_) | Op::Reduce { .. } | Op::Copy { .. } | Op::Concat { .. } | Op::CheckIndices(_) => return None,
            Op::Slice { .. } | Op::Join => return None,
            _ if op.convolution().is_some_and(|geometry| geometry.axes.len() != 2) => Layouts::ROW_MAJOR,
            Op::Convolve(_) | Op::ConvolveInputGradient(_) => {
                Layouts { other_inputs: filter, ..Layouts::new(image, image) }
            }
            Op::ConvolveFilterGradient(_) => Layouts::new(image, filter),
            Op::Moments | Op::RepackGradient(_) => Layouts::new(image, Layout::RowMajor),
            Op::Repack(_) | Op::ConvolvePlanes(_) => Layouts::new(Layout::RowMajor, image),
            Op::Pool(_) | Op::PoolGradient(_) | Op::Lrn(_) | Op::LrnGradient(_) => Layouts::new(image, image),
            Op::LrnPool(..) | Op::LrnPoolGradient(..) => Layouts::new(image, image),
            Op::Permute { order } if *order == CHANNELS_LAST => Layouts::new(image, Layout::RowMajor),
            Op::Permute { order } if *order == CHANNELS_FIRST => Layouts::new(Layout::RowMajor, image),
            _ => Layouts::ROW_MAJOR,
        })
    }

    /// The dtype of an operation's operands and results, or `None` if each may be f32 or the image dtype.
    pub(crate) fn dtype(&self, op: &Op) -> Option<DType> {
        match op {
            _ if op.convolution().is_some_and(|geometry| geometry.axes.len() == 2) => Some(self.image_dtype),
            Op::Map(_) | Op::Reduce { .. } | Op::Moments | Op::Copy { .. } | Op::Concat { .. } => None,
            Op::Pool(_) | Op::PoolGradient(_) | Op::Lrn(_) | Op::LrnGradient(_) => None,
            Op::Repack(_) | Op::RepackGradient(_) | Op::LrnPool(..) | Op::LrnPoolGradient(..) => None,
            Op::Slice { .. } | Op::Join => None,
            _ => Some(DType::F32),
        }
    }

    /// Checks a node that has passed [`Node::verify`].
    pub(crate) fn verify<'a>(
        &self,
        node: &Node,
        tensor: impl Fn(ValueId) -> &'a Tensor,
        legality: Legality,
    ) -> Result<()> {
        let is_taken = node.all_parts().len() == 1 || self.fusions.is_some();
        ensure!(is_taken, Internal, "the target does not take fusions");
        let Parts { pointwise, main, .. } = node.parts();
        if let Some((first, second)) = pointwise.and_then(|first| first.op.convolution().zip(main.op.convolution())) {
            let is_taken = (self.takes_pointwise_depthwise)(first, second, tensor(main.inputs[0]).dtype);
            ensure!(is_taken, Internal, "the target does not join these convolutions");
        }
        node.all_parts().iter().try_for_each(|part| self.verify_part(part, &tensor, legality))
    }

    fn verify_part<'a>(&self, node: &Node, tensor: &dyn Fn(ValueId) -> &'a Tensor, legality: Legality) -> Result<()> {
        let takes_view = |value| {
            matches!(node.op, Op::Slice { .. } | Op::Join) || self.takes_view.is_some_and(|takes| takes(node, value))
        };
        if let Some(view) = node.values().find(|&value| tensor(value).gap > 0 && !takes_view(value)) {
            return Err(error!(Internal, "the target does not take %{view} as a view"));
        }
        if legality >= Legality::Ops {
            ensure!(self.takes_op(node, tensor), Internal, "the target does not take this operation");
            ensure!(self.takes_epilogue_of(node), Internal, "the target does not take this epilogue");
            let empty = node.values().find(|&value| tensor(value).count() == 0);
            ensure!(empty.is_none(), Internal, "%{} is empty", empty.unwrap_or_default());
        }
        if legality >= Legality::Layouts && !self.takes_layouts(node, tensor) {
            return Err(node.misfit("layouts for the target", tensor));
        }
        if legality >= Legality::DTypes && !self.takes_dtypes(node, tensor) {
            return Err(node.misfit("dtypes for the target", tensor));
        }
        Ok(())
    }

    fn takes_op<'a>(&self, node: &Node, tensor: impl Fn(ValueId) -> &'a Tensor) -> bool {
        match &node.op {
            Op::Reduce { .. } => node.outputs.len() == 1 || self.takes_joint_reductions,
            Op::Moments => self.takes_moments && matches!(tensor(node.inputs[0]).shape.len(), 2 | 4),
            Op::Convolve(_) => node.outputs.len() == 1 || self.takes_moments,
            Op::ConvolvePlanes(geometry) => (self.takes_convolve_planes)(geometry),
            Op::Repack(_) | Op::RepackGradient(_) => self.rewrites.space_to_depth,
            Op::LrnPool(lrn, pooling) | Op::LrnPoolGradient(lrn, pooling) => (self.takes_lrn_pool)(lrn, pooling),
            Op::MatchBoxes(_) | Op::MarkGreatest => self.takes_box_matching,
            Op::SuppressBoxes(_) => self.takes_box_suppression,
            _ => true,
        }
    }

    fn takes_epilogue_of(&self, node: &Node) -> bool {
        match node.op {
            _ if node.epilogue.is_empty() => true,
            Op::MatMul(_) | Op::Convolve(_) | Op::ConvolveInputGradient(_) | Op::ConvolvePlanes(_) => {
                node.epilogue.is_at_most_a_bias() || (self.takes_epilogue)(&node.op)
            }
            _ if node.epilogue.bias.is_some() => false,
            // A joint step has the epilogue of its second half.
            Op::LrnPool(_, pooling) => (self.takes_epilogue)(&Op::Pool(pooling)),
            Op::LrnPoolGradient(lrn, _) => (self.takes_epilogue)(&Op::LrnGradient(lrn)),
            _ => (self.takes_epilogue)(&node.op),
        }
    }

    fn takes_layouts<'a>(&self, node: &Node, tensor: impl Fn(ValueId) -> &'a Tensor) -> bool {
        // A reshape may stand for a permutation between two layouts.
        let Some(layouts) = self.layouts(&node.op).filter(|_| node.op != Op::Reshape) else { return true };
        node.inputs.iter().enumerate().all(|(index, &value)| tensor(value).is(layouts.input(index)))
            && node.outputs.iter().all(|&value| tensor(value).is(layouts.outputs))
    }

    fn takes_dtypes<'a>(&self, node: &Node, tensor: impl Fn(ValueId) -> &'a Tensor) -> bool {
        if self.narrows_products() && node.values().any(|value| tensor(value).dtype.is_narrow()) {
            return takes_narrow_values(node, |value| tensor(value).dtype);
        }
        let fixed = self.dtype(&node.op);
        node.values().all(|value| {
            let is_moment = node.moments().is_some_and(|[_, moments @ ..]| moments.contains(&value));
            let is_wide_bias = node.epilogue.bias == Some(value) && fixed == Some(DType::Bf16);
            match (tensor(value).dtype, fixed) {
                (DType::U8, _) => self.argmax_dtype == DType::U8,
                (dtype, Some(fixed)) => dtype == fixed || (dtype == DType::F32 && (is_moment || is_wide_bias)),
                (dtype, None) => dtype == DType::F32 || dtype == self.image_dtype,
            }
        })
    }
}

/// Whether a target with mixed precision has this product for images of this dtype.
pub(crate) fn can_narrow(op: &Op, dtype: DType) -> bool {
    // Kernels make a padded copy of their rows.
    const MAX_STRIDE: usize = 64;
    const MAX_PAD: usize = 256;
    // The most products of 255 and 127 that an i32 holds.
    const MAX_INT8_TERMS: usize = i32::MAX as usize / (255 * 127);
    let is_plain = |axis: &Axis| axis.stride <= MAX_STRIDE && axis.pad <= MAX_PAD;
    let terms = match op {
        Op::MatMul(product) if !product.left_transposed => product.depth,
        _ if op
            .convolution()
            .is_none_or(|geometry| geometry.axes.len() != 2 || !geometry.axes.iter().all(is_plain)) =>
        {
            return false;
        }
        Op::Convolve(geometry) => geometry.taps().saturating_mul(geometry.channels / geometry.groups),
        Op::ConvolveInputGradient(geometry) => geometry.taps().saturating_mul(geometry.filters / geometry.groups),
        _ => usize::MAX,
    };
    dtype == DType::Bf16 || dtype.is_narrow() && terms <= MAX_INT8_TERMS
}

/// For a target with mixed precision.
fn takes_narrow_values(node: &Node, dtype: impl Fn(ValueId) -> DType) -> bool {
    let is_f32 = |value| dtype(value) == DType::F32;
    match (&node.op, &node.inputs[..]) {
        (Op::Map(_) | Op::Concat { .. } | Op::Reshape, _) => true,
        (Op::Reduce { .. }, _) => node.values().skip(node.inputs.len()).all(is_f32),
        (Op::Pool(_) | Op::Copy { .. }, _) => node.values().count() == 2,
        (Op::ConvolveFilterGradient(_), &[image, gradient]) => {
            [image, gradient].iter().all(|&value| can_narrow(&node.op, dtype(value)))
                && node.values().skip(2).all(is_f32)
        }
        (op, &[image, filter]) => {
            can_narrow(op, dtype(image)) && is_f32(filter) && node.epilogue.bias.is_none_or(is_f32)
        }
        _ => false,
    }
}
