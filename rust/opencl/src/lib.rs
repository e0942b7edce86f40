//! Executes plans on OpenCL 1.2 devices, with kernels of our own for every operation.
//!
//! Nothing is linked against OpenCL. Its library is found and loaded when a GPU is first asked for.
//!
//! Each module uses only those after it: `provider`, `backend`, `program`, `autotune`, `routine`, `gpu`, `memory`,
//! `driver`, `algo`, `kernels`.

mod algo;
mod autotune;
mod backend;
mod driver;
mod gpu;
mod kernels;
mod memory;
mod platform;
mod program;
mod provider;
mod routine;

pub use algo::{AlgoFamily, Preference, TILE_COUNT};
pub use backend::{OpenClBackend, Options};
use ferrocaffe_engine::ir::{DType, Layout, Op};
use ferrocaffe_engine::plan::{Rewrites, Target};
pub use kernels::Hardware;
pub use provider::OpenCl;

/// How plans are made, apart from a device's limit on allocations.
pub const TARGET: Target = Target {
    rewrites: Rewrites::ALL,
    takes_moments: true,
    takes_joint_reductions: true,
    takes_epilogue: |op| match op {
        // Any other filter gradient is added to its diff by the copy that restores Caffe's layout.
        Op::ConvolveFilterGradient(geometry) => geometry.taps() == 1,
        Op::Convolve(_) | Op::ConvolveInputGradient(_) | Op::MatMul(_) => true,
        Op::Reduce { .. } | Op::Copy { .. } | Op::RepackGradient(_) => true,
        Op::Pool(_) | Op::PoolGradient(_) | Op::Lrn(_) | Op::LrnGradient(_) => true,
        _ => false,
    },
    image_layout: Layout::ChannelsLast,
    filter_layout: Layout::ChannelsLast,
    argmax_dtype: DType::U8,
    ..Target::UNFUSED
};
