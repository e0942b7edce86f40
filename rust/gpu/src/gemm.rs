//! The steps that are plain matrix products: `MatMul`, and channels-last 1x1 convolutions with their gradients.

use ferrocaffe_engine::ir::{Axis, MatMul, Op};
use ferrocaffe_engine::shape;

/// A step as a GEMM.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub shape: MatMul,
    /// The step's second input is the left matrix.
    pub swapped: bool,
}

impl Gemm {
    pub fn of(op: &Op) -> Option<Self> {
        if let &Op::MatMul(shape) = op {
            return Some(Self { shape, swapped: false });
        }
        let is_pointwise = |axis: &Axis| axis.kernel == 1 && axis.input == axis.output && axis.pad == 0;
        let geometry = op.convolution().filter(|geometry| geometry.groups == 1 && geometry.axes.len() == 2)?;
        let (channels, filters) = (geometry.channels, geometry.filters);
        let pixels = shape::count(&geometry.output_shape()) / filters;
        let product =
            |rows, columns, depth| MatMul { rows, columns, depth, left_transposed: false, right_transposed: false };
        let shape = match op {
            Op::Convolve(_) => MatMul { right_transposed: true, ..product(pixels, filters, channels) },
            Op::ConvolveInputGradient(_) => product(pixels, channels, filters),
            _ => MatMul { left_transposed: true, ..product(filters, channels, pixels) },
        };
        let swapped = matches!(op, Op::ConvolveFilterGradient(_));
        geometry.axes.iter().all(is_pointwise).then_some(Self { shape, swapped })
    }
}
