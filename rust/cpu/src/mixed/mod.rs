//! Kernels for steps with int8 or bf16 tensors. Formulas convert their own operands.

mod affine;
mod depthwise;
#[cfg(target_arch = "x86_64")]
mod depthwise_bf16;
#[cfg(target_arch = "x86_64")]
mod depthwise_vnni;
mod format;
mod geometry;
mod implicit_gemm;
mod microkernels;
mod movement;
mod packing;
mod partition;
mod pooling;
mod requantize;
#[cfg(target_arch = "x86_64")]
mod small_groups;
mod staging;
mod wgrad;
mod winograd;

use ferrocaffe_engine::ir::{Op, PoolMethod};

use crate::kernel::{Kernel, Site};
use crate::simd::Vector;
pub use affine::compile as affine;
pub use format::{Conversion, Format, Storage};
use geometry::Product;
pub use requantize::{Requantizer, Writer};

/// `None` leaves the step to the reference loops.
pub fn compile<V: Vector>(site: Site<'_>) -> Option<Box<dyn Kernel>> {
    match &site.node.op {
        Op::Convolve(_) if depthwise::suits(site) => depthwise::compile::<V>(site),
        #[cfg(target_arch = "x86_64")]
        Op::Convolve(_) if let Some(kernel) = small_groups::compile(site) => Some(kernel),
        Op::Convolve(_) if let Some(kernel) = crate::conv::winograd_of_bf16::<V>(site) => Some(kernel),
        Op::Convolve(_) if let Some(kernel) = winograd::compile::<V>(site) => Some(kernel),
        Op::Convolve(_) | Op::ConvolveInputGradient(_) | Op::MatMul(_) => {
            Some(implicit_gemm::compile::<V>(site, Product::of(&site.node.op)?))
        }
        Op::ConvolveFilterGradient(geometry) => wgrad::compile::<V>(site, geometry),
        Op::Pool(geometry) if geometry.method != PoolMethod::Stochastic => Some(pooling::compile::<V>(site, *geometry)),
        Op::Concat { axis } => Some(movement::concat::<V>(site, *axis)),
        Op::Copy { offsets } => movement::to_channels_last::<V>(site, offsets),
        _ => None,
    }
}
