//! What a child of `fork` inherits but cannot use: its parent's threads, and a GPU driver that was started there.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::{Result, ensure};

static GENERATION: AtomicUsize = AtomicUsize::new(0);
static GPU_IS_STARTED: AtomicBool = AtomicBool::new(false);
static GPU_IS_INHERITED: AtomicBool = AtomicBool::new(false);

/// A front end whose host may fork calls this in each child. It is async-signal-safe.
pub fn note_child() {
    GENERATION.fetch_add(1, Relaxed);
    GPU_IS_INHERITED.store(GPU_IS_STARTED.load(Relaxed), Relaxed);
}

/// How many forks lie behind this process. Threads that were started in another generation are gone.
pub fn generation() -> usize {
    GENERATION.load(Relaxed)
}

pub(crate) fn note_gpu_start() {
    GPU_IS_STARTED.store(true, Relaxed);
}

/// Fails if the driver was started before a fork.
pub fn check_gpu() -> Result<()> {
    ensure!(
        !GPU_IS_INHERITED.load(Relaxed),
        Device,
        "this process was forked after its parent had started the GPU's driver, so it can use neither a GPU nor \
         what the parent kept on one; fork before choosing a GPU, or use multiprocessing's start method 'spawn'"
    );
    Ok(())
}
