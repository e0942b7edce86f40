//! The CPU backend: SIMD kernels on one bounded thread pool.
//!
//! Every kernel is written once, over `simd::Vector`, and compiled for each instruction set. A kernel cuts its work
//! into tasks by shape and thread count alone, so results do not depend on which thread ran which task.

// Loops over a constant range become registers. Iterator adapters would put closures between a kernel and its
// instruction set.
#![allow(clippy::needless_range_loop)]

mod conv;
mod copy;
mod depth_first;
mod epilogue;
mod float_mode;
mod folded;
mod formula;
mod gemm;
mod indexing;
mod kernel;
mod lrn;
mod mixed;
mod platform;
mod pooling;
mod program;
mod sampling;
mod simd;
mod softmax;
mod step;
mod threads;
mod transpose;

use std::sync::{Arc, Weak};

use ferrocaffe_engine::ir::{DType, Layout, Op};
use ferrocaffe_engine::plan::{Microbatch, Rewrites, Target};
use ferrocaffe_engine::{Backend, Device, Precision, Result, Session, ensure, settings};
use parking_lot::Mutex;

pub use simd::{Extension, InstructionSet};
use threads::Pool;

const MAX_THREADS: usize = 4096;

/// The assumed size of the last-level cache: a minimum, and a share for each thread. It is not queried, so that a
/// result does not depend on the processor's model.
const LEAST_CACHED_BYTES: usize = 16 << 20;
const CACHED_BYTES_PER_THREAD: usize = 4 << 20;

/// With this, the work that each part repeats on the weights is a few percent of the part's time.
const LEAST_MICROBATCH_GAIN: usize = 4;

/// The process's CPU backend. Its thread count is fixed for as long as anyone holds it.
pub fn backend() -> Result<Arc<dyn Backend>> {
    static SHARED: Mutex<Option<Weak<dyn Backend>>> = Mutex::new(None);
    let mut shared = SHARED.lock();
    if let Some(backend) = shared.as_ref().and_then(Weak::upgrade) {
        return Ok(backend);
    }
    let backend = backend_with(InstructionSet::best(), settings::usable_threads()?)?;
    *shared = Some(Arc::downgrade(&backend));
    Ok(backend)
}

/// A backend with a pool of its own, for tests and benchmarks.
pub fn backend_with(instructions: InstructionSet, threads: usize) -> Result<Arc<dyn Backend>> {
    backend_with_extension(instructions, None, threads)
}

/// The same with this extension, instead of the best.
pub fn backend_with_extension(
    instructions: InstructionSet,
    extension: Option<Extension>,
    threads: usize,
) -> Result<Arc<dyn Backend>> {
    ensure!(instructions.is_available(), Device, "this processor lacks {instructions}");
    if let Some(extension) = extension {
        ensure!(extension.is_available(instructions), Device, "this processor lacks {extension:?} for {instructions}");
    }
    ensure!((1..=MAX_THREADS).contains(&threads), InvalidArgument, "{threads} threads; expected 1 to {MAX_THREADS}");
    Ok(Arc::new(Cpu { instructions, extension, pool: Arc::new(Pool::new(threads)) }))
}

struct Cpu {
    instructions: InstructionSet,
    extension: Option<Extension>,
    pool: Arc<Pool>,
}

impl Cpu {
    /// It is chosen late, so that a process that keeps to f32 never asks for AMX.
    fn extension(&self) -> Extension {
        self.extension.unwrap_or_else(|| Extension::best(self.instructions))
    }
}

// SAFETY: the target is fixed, and each of its operations has a kernel or runs in the reference, in host memory.
unsafe impl Backend for Cpu {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn description(&self) -> String {
        let threads = self.pool.threads();
        format!("CPU: {threads} thread{}, {}", if threads == 1 { "" } else { "s" }, self.instructions)
    }

    fn threads(&self) -> Option<usize> {
        Some(self.pool.threads())
    }

    fn copy_on_host(&self, to: &mut [f32], from: &[f32]) {
        self.pool.copy(to, from);
    }

    fn precision(&self, requested: Option<Precision>) -> Precision {
        requested
            .filter(|&precision| precision == Precision::Bf16 && self.extension().has_bf16())
            .unwrap_or(Precision::Fp32)
    }

    fn target(&self) -> Target {
        Target {
            rewrites: Rewrites {
                fuse_elementwise: true,
                fold_batch_norm: true,
                pool_gradients: true,
                propagate_strides: true,
                ..Rewrites::NONE
            },
            takes_joint_reductions: true,
            takes_box_matching: true,
            takes_epilogue,
            image_layout: Layout::ChannelsLast,
            packs_filters: true,
            mixed_precision: Some(Precision::Fp32),
            argmax_dtype: DType::U8,
            depth_first: Some(depth_first::depth_first(self.pool.threads())),
            microbatch: Some(Microbatch {
                cached_bytes: LEAST_CACHED_BYTES.max(self.pool.threads() * CACHED_BYTES_PER_THREAD),
                least_gain: LEAST_MICROBATCH_GAIN,
            }),
            ..Target::UNFUSED
        }
    }

    fn open(&self, precision: Precision) -> Result<Box<dyn Session>> {
        let extension = if precision == Precision::Fp32 { Extension::None } else { self.extension() };
        Ok(Box::new(program::CpuSession::new(self.instructions, extension, self.pool.clone())))
    }
}

fn takes_epilogue(op: &Op) -> bool {
    op.convolution().is_some()
        || matches!(
            op,
            Op::MatMul(_)
                | Op::Reduce { .. }
                | Op::Pool(_)
                | Op::PoolGradient(_)
                | Op::Lrn(_)
                | Op::LrnGradient(_)
                | Op::Copy { .. }
        )
}
