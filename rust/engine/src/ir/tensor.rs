//! The shape of a value and its arrangement in memory.

use std::fmt;

use super::Quantization;
use crate::shape::{self, Shape};
use crate::{Error, error};

/// The order of elements in memory. Shapes are always given in Caffe's order, whatever the layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// Row-major: NCHW.
    RowMajor,
    /// Axis 1 varies fastest: NHWC. Only for four axes.
    ChannelsLast,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    /// The upper half of an f32, rounded to the nearest.
    Bf16,
    /// IEEE's half precision. Storing a value that is not finite in it fails the pass, with [`fp16_overflow`].
    F16,
    /// Only for the argmax of pooling windows.
    U8,
    /// A byte that stands for a number. Only a target with mixed precision gets it.
    Quantized(Quantization),
}

pub fn fp16_overflow(layer: &str) -> Error {
    error!(
        InvalidArgument,
        "layer '{layer}' has a value that fp16 cannot hold: it is beyond 65504, or not a number. Scale the input, or \
         choose another precision"
    )
}

impl DType {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::U8 | Self::Quantized(_) => 1,
        }
    }

    /// Whether it holds rounded numbers.
    pub fn is_narrow(self) -> bool {
        !matches!(self, Self::F32 | Self::U8)
    }
}

/// The type of a value. Its elements are dense, unless it is a view.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    pub shape: Shape,
    pub layout: Layout,
    pub dtype: DType,
    /// In a channels-last view, the other channels that lie between one pixel's and the next's.
    pub gap: usize,
}

impl Tensor {
    pub fn row_major(shape: Shape) -> Self {
        Self { shape, layout: Layout::RowMajor, dtype: DType::F32, gap: 0 }
    }

    /// Whether the two differ at most in that one is a view.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.shape, self.layout, self.dtype) == (&other.shape, other.layout, other.dtype)
    }

    /// The elements from one pixel of a channels-last image to the next.
    pub fn pitch(&self) -> usize {
        self.shape[1] + self.gap
    }

    /// The same values in another layout. A shape for which the layouts coincide is always called row-major.
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { layout: if self.layouts_differ() { layout } else { Layout::RowMajor }, ..self.clone() }
    }

    /// Whether the elements lie in memory as that layout would have them.
    pub fn is(&self, layout: Layout) -> bool {
        self.layout == layout || !self.layouts_differ()
    }

    fn layouts_differ(&self) -> bool {
        matches!(self.shape[..], [_, channels, height, width] if channels > 1 && (height > 1 || width > 1))
    }

    pub fn count(&self) -> usize {
        shape::count(&self.shape)
    }

    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.bytes()
    }

    /// With the gaps of a view.
    pub fn extent_bytes(&self) -> usize {
        if self.gap == 0 { self.bytes() } else { self.bytes() / self.shape[1] * self.pitch() }
    }

    /// The axes from the slowest to the fastest in memory.
    pub fn axis_order(&self) -> Vec<usize> {
        match self.layout {
            Layout::RowMajor => (0..self.shape.len()).collect(),
            Layout::ChannelsLast => vec![0, 2, 3, 1],
        }
    }

    /// The distance, in elements, between neighbours along each axis.
    pub fn strides(&self) -> Vec<usize> {
        let mut strides = vec![0; self.shape.len()];
        let mut stride = 1;
        for axis in self.axis_order().into_iter().rev() {
            strides[axis] = stride;
            stride *= self.shape[axis] + if axis == 1 { self.gap } else { 0 };
        }
        strides
    }

    /// The strides of the axes in this order.
    pub fn permuted_strides(&self, order: &[usize]) -> Vec<usize> {
        let strides = self.strides();
        order.iter().map(|&axis| strides[axis]).collect()
    }

    /// The strides when broadcast to a shape with that many axes: 0 along each axis of size 1.
    pub fn broadcast_strides(&self, axes: usize) -> Vec<usize> {
        if self.shape.len() != axes {
            return vec![0; axes];
        }
        self.strides().into_iter().zip(&self.shape).map(|(stride, &size)| if size == 1 { 0 } else { stride }).collect()
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = if self.layout == Layout::ChannelsLast { " nhwc" } else { "" };
        let dtype = match self.dtype {
            DType::F32 => "",
            DType::Bf16 => " bf16",
            DType::F16 => " fp16",
            DType::U8 => " u8",
            DType::Quantized(_) => " int8",
        };
        let view = if self.gap > 0 { " view" } else { "" };
        write!(f, "{}{layout}{dtype}{view}", shape::describe(&self.shape))
    }
}
