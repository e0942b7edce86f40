//! The loops of a kernel that crops, pads or transposes.

use ferrocaffe_engine::ir::Tensor;

#[derive(Clone, Copy, Debug)]
pub struct CopyAxis {
    /// In the output.
    pub size: usize,
    /// Where the output starts in the input, and the input's size and stride.
    pub offset: isize,
    pub limit: usize,
    pub stride: usize,
}

impl CopyAxis {
    pub const UNIT: Self = Self { size: 1, offset: 0, limit: 1, stride: 1 };

    pub fn is_whole(&self) -> bool {
        self.offset == 0 && self.size == self.limit
    }

    /// One axis for this one and the next outer one, if the input has them side by side as the output does.
    fn joined(&self, outer: &Self) -> Option<Self> {
        let offset = outer.offset * self.size as isize;
        let joinable = self.is_whole() && outer.stride == self.stride * self.size && i32::try_from(offset).is_ok();
        let (size, limit) = (outer.size * self.size, outer.limit * self.size);
        joinable.then_some(Self { size, offset, limit, ..*self })
    }
}

/// The fewest axes, innermost first, that make the output a window of an input with these sizes and strides.
pub fn axes(output: &Tensor, sizes: &[usize], strides: &[usize], offsets: &[isize]) -> Vec<CopyAxis> {
    let mut axes: Vec<CopyAxis> = Vec::new();
    for at in output.axis_order().into_iter().rev() {
        let axis = CopyAxis { size: output.shape[at], offset: offsets[at], limit: sizes[at], stride: strides[at] };
        match axes.last_mut().and_then(|inner| Some((inner.joined(&axis)?, inner))) {
            _ if axis.is_whole() && axis.size == 1 => {}
            Some((joined, inner)) => *inner = joined,
            None => axes.push(axis),
        }
    }
    axes
}
