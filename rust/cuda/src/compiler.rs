//! Gives each source its image, from the cache or from NVRTC. Nothing here calls the driver.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;

use ferrocaffe_engine::{Result, error, settings};
use ferrocaffe_gpu::cache::Cache;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::kernels::Source;
use crate::nvrtc::{Code, Nvrtc};

const STACK_BYTES: usize = 32 << 20;
const MAX_THREADS: usize = 16;

type Image = Arc<OnceCell<Vec<u8>>>;

pub(crate) struct Compiler {
    nvrtc: &'static Nvrtc,
    code: Code,
    /// By their sources' text, the images that [`Compiler::ahead_of`] has promised.
    promised: Mutex<HashMap<String, Image>>,
}

fn cache() -> Cache {
    Cache::new(settings::cache_dir(), "kernels")
}

impl Compiler {
    pub fn new(nvrtc: &'static Nvrtc, code: Code) -> Self {
        Self { nvrtc, code, promised: Mutex::default() }
    }

    pub fn cached(&self, text: &str) -> Option<Vec<u8>> {
        cache().get(&self.nvrtc.cache_key(text, self.code))
    }

    /// Compiles a source, or waits for the thread that has begun to. Call it on a compiler thread.
    pub fn compile(&self, text: &str) -> Result<Vec<u8>> {
        let image = self.promised.lock().get(text).cloned().unwrap_or_default();
        let compile = || {
            let image = self.nvrtc.compile(text, self.code)?;
            cache().put(&self.nvrtc.cache_key(text, self.code), &image);
            Ok(image)
        };
        image.get_or_try_init(compile).cloned()
    }

    /// Does the work while other threads compile the sources that it will ask for, in their order.
    pub fn ahead_of<T>(&self, sources: &[&Source], work: impl FnOnce() -> T) -> T {
        let texts = Vec::from_iter(sources.iter().map(|source| source.text()));
        texts.iter().for_each(|text| _ = self.promised.lock().entry(text.clone()).or_default());
        let queue = Mutex::new(Vec::from_iter(texts.iter().rev()));
        let compile_next = || {
            let text = queue.lock().pop()?;
            // The work tries again, and reports a failure.
            let _ = self.cached(text).is_none().then(|| self.compile(text));
            Some(())
        };
        let result = thread::scope(|scope| {
            for _ in 0..threads_for(texts.len()) {
                // If none can start, the work compiles for itself.
                let _ = new_thread().spawn_scoped(scope, || while compile_next().is_some() {});
            }
            let result = work();
            queue.lock().clear();
            result
        });
        texts.iter().for_each(|text| _ = self.promised.lock().remove(text));
        result
    }
}

/// How many threads compile so many sources.
pub(crate) fn threads_for(sources: usize) -> usize {
    // Counting the cores reads files, and most calls have nothing to compile.
    if sources <= 1 {
        return sources;
    }
    thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(sources)
}

/// Its stack is large enough for NVIDIA's compilers.
fn new_thread() -> thread::Builder {
    thread::Builder::new().name("ferrocaffe-nvrtc".into()).stack_size(STACK_BYTES)
}

/// Runs the work on each of so many new threads.
pub(crate) fn on_compiler_threads(threads: usize, work: impl Fn() -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| new_thread().spawn_scoped(scope, &work)).collect();
        workers.into_iter().try_for_each(|worker| {
            let worker = worker
                .map_err(|cause| error!(OutOfMemory, "no thread could be started to compile kernels: {cause}"))?;
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}
