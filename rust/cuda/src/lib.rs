//! Executes plans on NVIDIA GPUs: cuDNN's graph API and cuBLASLt for the products, our own kernels for the rest, and a
//! CUDA graph for each warm plan.
//!
//! Nothing is linked against CUDA. Its libraries are found and loaded when a GPU is first asked for.
//!
//! Each module uses only those after it: `backend`, `images`, `session`, `program`, `autotune`, `routine`,
//! `resources`, `gpu`, `compiler`, `algo`, `kernels`.

mod algo;
mod autotune;
mod backend;
mod compiler;
mod cublas;
mod cudnn;
mod driver;
mod gpu;
mod images;
pub mod kernels;
mod libraries;
pub mod nccl;
mod nvjpeg;
mod nvrtc;
mod overlap;
mod platform;
mod program;
mod provider;
mod resources;
mod routine;
mod rules;
mod session;
mod signals;
mod smoke_test;

use std::sync::Arc;

pub use algo::AlgoFamily;
pub use backend::GpuBackend;
use ferrocaffe_engine::ir::{DType, Layout, Op};
use ferrocaffe_engine::plan::{Fusions, Limits, Rewrites, Target};
use ferrocaffe_engine::{Backend, Result};
pub use nvrtc::{Code, Nvrtc};
pub use provider::Cuda;

/// How plans for a GPU are made.
pub const TARGET: Target = Target {
    rewrites: Rewrites::ALL,
    takes_moments: true,
    takes_joint_reductions: true,
    takes_convolve_planes: kernels::can_convolve_planes,
    takes_lrn_pool: kernels::can_join_lrn,
    takes_pointwise_depthwise: kernels::pointwise_depthwise::can_join,
    takes_box_matching: true,
    takes_box_suppression: true,
    takes_epilogue: |op| {
        use Op::*;
        // A filter gradient is added to its diff by the copy that restores Caffe's layout.
        op.convolution().is_some() && !matches!(op, ConvolveFilterGradient(_))
            || matches!(
                op,
                MatMul(_)
                    | ConvolvePlanes(_)
                    | Reduce { .. }
                    | Copy { .. }
                    | RepackGradient(_)
                    | Pool(_)
                    | PoolGradient(_)
                    | Lrn(_)
                    | LrnGradient(_)
            )
    },
    takes_view: Some(rules::takes_view),
    fusions: Some(rules::FUSIONS),
    image_layout: Layout::ChannelsLast,
    filter_layout: Layout::ChannelsLast,
    packs_filters: false,
    mixed_precision: None,
    channel_multiple: 4,
    argmax_dtype: DType::U8,
    image_dtype: DType::F32,
    limits: Limits::DEFAULT,
    microbatch: None,
    depth_first: None,
    recompute_bytes: Some(128 << 20),
    streams: resources::STREAMS,
};

/// For tests, whose images are too small for a fusion or a recomputation to pay.
pub const TEST_TARGET: Target =
    Target { fusions: Some(Fusions { least_count: 0, ..rules::FUSIONS }), recompute_bytes: Some(0), ..TARGET };

/// The number of GPUs, or what is missing for any to be used. No card is touched.
pub fn gpu_count() -> Result<usize> {
    Ok(libraries::load()?.gpu_count)
}

/// Initialises a GPU.
pub fn backend(ordinal: usize) -> Result<Arc<dyn Backend>> {
    backend_preferring(ordinal, None)
}

/// A backend of its own that prefers one family of algorithms; see [`GpuBackend::new`].
pub fn backend_preferring(ordinal: usize, preferred: Option<AlgoFamily>) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(GpuBackend::new(ordinal, preferred)?))
}
