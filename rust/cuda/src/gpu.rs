//! One card, and what all the nets on it share.

use std::collections::HashMap;
use std::sync::{Arc, Once};

use ferrocaffe_engine::Result;
use ferrocaffe_gpu::autotune::{TuneCache, Turns};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::algo::AlgoFamily;
use crate::compiler::{self, Compiler, on_compiler_threads};
use crate::driver::{self, Context, Function, Memory, Module};
use crate::kernels::{Card, Launch, Source};
use crate::libraries::Libraries;
use crate::nvrtc::{Code, WGMMA_ARCHITECTURE};

/// The first compute capability, and the first driver, with programmatic dependent launches in graphs.
const EARLY_START_ARCHITECTURE: usize = 90;
const EARLY_START_DRIVER: usize = 12_040;

/// The first compute capability whose tensor cores take TF32 and bf16.
const TF32_ARCHITECTURE: usize = 80;

/// The first driver with which each launch can choose between cache and shared memory.
const CACHE_CHOICE_DRIVER: usize = 12_050;

/// For compute-sanitizer's racecheck, under which some of cuDNN's engines for Hopper fault.
const OWN_KERNELS_VARIABLE: &str = "FERROCAFFE_TEST_OWN_KERNELS";

/// Names an older compute capability, such as 75, whose kernels are to run instead of the card's own.
const ARCHITECTURE_VARIABLE: &str = "FERROCAFFE_TEST_ARCHITECTURE";

/// The shared memory that a block can have on every card from sm_70 on, and from sm_80 on.
const LEAST_SHARED_BYTES: [usize; 2] = [64 << 10, 99 << 10];

pub(crate) struct Gpu {
    pub context: Context,
    pub libraries: &'static Libraries,
    pub memory: Arc<Memory>,
    pub card: Card,
    /// Whether a kernel in a graph can start before those that it depends on have finished.
    pub starts_early: bool,
    /// Whether its launch can also choose between cache and shared memory.
    pub chooses_cache: bool,
    pub tune_cache: TuneCache<AlgoFamily>,
    /// Whether a step that we have a kernel for never goes to a library; see [`OWN_KERNELS_VARIABLE`].
    pub own_kernels_only: bool,
    pub preferred: Option<AlgoFamily>,
    /// Those of the steps that were given to the preferred family.
    pub turns: Turns,
    /// For the one warning that cuDNN has no engine for a convolution.
    pub lacks_engine: Once,
    pub name: String,
    pub architecture: usize,
    /// It compiles for an older architecture if NVRTC does not know the card's.
    compiler: Compiler,
    modules: Mutex<HashMap<Source, Module>>,
    /// Those in which a kernel failed to load. Their others may be in use.
    spoiled: Mutex<Vec<Module>>,
}

impl Gpu {
    pub fn open(ordinal: usize, libraries: &'static Libraries, preferred: Option<AlgoFamily>) -> Result<Self> {
        let context = Context::new(ordinal)?;
        context.bind()?;
        let name = context.name()?;
        let own_kernels_only = std::env::var_os(OWN_KERNELS_VARIABLE).is_some_and(|value| value == "1");
        let library_versions = (!own_kernels_only).then(|| (&libraries.cudnn.origin, libraries.cublas.version()));
        // An algorithm of ours is known by its position among the variants.
        let variants = AlgoFamily::ALL.map(AlgoFamily::variants);
        let environment = (&name, library_versions, env!("CARGO_PKG_VERSION"), variants);
        let architecture = driver::architecture_of(ordinal)?;
        libraries.check_card(architecture)?;
        let older = std::env::var(ARCHITECTURE_VARIABLE).ok().and_then(|older| older.parse().ok());
        let older = older.filter(|&older| older < architecture);
        let compiled_for = libraries.nvrtc.architecture_for(older.unwrap_or(architecture))?;
        let (code, shared_bytes) = match older {
            None => (Code::Cubin(compiled_for), context.shared_bytes()?),
            Some(older) => (Code::Ptx(compiled_for), LEAST_SHARED_BYTES[usize::from(older >= TF32_ARCHITECTURE)]),
        };
        Ok(Self {
            context,
            libraries,
            compiler: Compiler::new(libraries.nvrtc, code),
            memory: Arc::new(Memory::new(context)?),
            card: Card {
                multiprocessors: context.multiprocessors()?,
                shared_bytes,
                has_tf32: compiled_for >= TF32_ARCHITECTURE,
                has_wgmma: compiled_for == WGMMA_ARCHITECTURE,
                is_under_test: preferred.is_some(),
            },
            starts_early: compiled_for >= EARLY_START_ARCHITECTURE && libraries.driver_version >= EARLY_START_DRIVER,
            chooses_cache: compiled_for >= EARLY_START_ARCHITECTURE && libraries.driver_version >= CACHE_CHOICE_DRIVER,
            tune_cache: TuneCache::new(&AlgoFamily::ALL, (environment, older)),
            own_kernels_only,
            preferred,
            turns: Turns::default(),
            lacks_engine: Once::new(),
            name,
            architecture,
            modules: Mutex::default(),
            spoiled: Mutex::default(),
        })
    }

    /// The sources of these launches that are not loaded, in their order.
    fn missing<'a>(&self, launches: impl Iterator<Item = &'a Launch>) -> Vec<&'a Source> {
        let sources = launches.map(|launch| &launch.source).unique();
        sources.filter(|source| !self.modules.lock().contains_key(source)).collect()
    }

    /// Does work that loads the kernels of these launches one by one, while other threads compile them.
    pub fn compiling_ahead<T>(&self, launches: &[Launch], work: impl FnOnce() -> T) -> T {
        self.compiler.ahead_of(&self.missing(launches.iter()), work)
    }

    /// Loads the kernels of these launches, compiling side by side those that no cache has.
    pub fn load<'a>(&self, launches: impl Iterator<Item = &'a Launch>) -> Result<()> {
        let missing = self.missing(launches);
        let threads = compiler::threads_for(missing.len());
        let queue = Mutex::new(missing);
        on_compiler_threads(threads, || {
            std::iter::from_fn(|| queue.lock().pop()).try_for_each(|source| {
                let module = self.module(&source.text())?;
                self.modules.lock().entry(source.clone()).or_insert(module);
                Ok(())
            })
        })
    }

    /// Loads a source's cubin from the cache, or else from the compiler. Call it on a compiler thread.
    pub fn module(&self, text: &str) -> Result<Module> {
        self.context.bind()?;
        // SAFETY: an image comes straight from the compiler, or from a cache entry whose checksum held.
        let load = |image: &[u8]| unsafe { Module::load(self.context, image) };
        if let Some(module) = self.compiler.cached(text).and_then(|image| load(&image).ok()) {
            return Ok(module);
        }
        let (image, version) = (self.compiler.compile(text)?, &self.libraries.nvrtc.version);
        let driver = driver::describe_version(self.libraries.driver_version);
        load(&image)
            .map_err(|error| error.within(format_args!("a kernel from NVRTC {version}, on a driver for CUDA {driver}")))
    }

    pub fn function(&self, launch: &Launch) -> Result<Function> {
        let function = loop {
            self.load([launch].into_iter())?;
            let mut modules = self.modules.lock();
            // Another thread may have set it aside.
            let Some(module) = modules.get(&launch.source) else { continue };
            // If the driver finds no room for a kernel, it gives that out later all the same, and it cannot be launched.
            let function = module.function(&launch.entry);
            break function.inspect_err(|_| self.spoiled.lock().extend(modules.remove(&launch.source)))?;
        };
        if launch.shared_bytes > 0 {
            function.allow_shared_bytes(self.card.shared_bytes)?;
        }
        if launch.cluster > 1 {
            function.allow_large_clusters()?;
        }
        Ok(function)
    }
}
