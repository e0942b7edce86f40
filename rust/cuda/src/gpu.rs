//! One card, and what all the nets on it share.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::thread;

use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::Target;
use ferrocaffe_engine::{Backend, Device, Precision, Result, Session, error, settings};
use parking_lot::Mutex;

use crate::cache::Cache;
use crate::driver::{self, Context, Function, Memory, Module};
use crate::kernels::{Launch, Source};
use crate::libraries::Libraries;
use crate::nvrtc::Nvrtc;
use crate::session::{GpuSession, Resources};
use crate::tuning::Verdicts;
use crate::ways::Kind;

/// The first compute capability whose tensor cores take TF32 and bf16.
const TF32_ARCHITECTURE: usize = 80;

const COMPILER_STACK_BYTES: usize = 32 << 20;
const MAX_COMPILER_THREADS: usize = 8;

pub(crate) struct Gpu {
    pub context: Context,
    pub libraries: &'static Libraries,
    pub memory: Arc<Memory>,
    pub multiprocessors: usize,
    pub verdicts: Verdicts,
    pub preferred: Option<Kind>,
    /// What closed sessions left for later ones.
    pub idle: Mutex<Vec<Arc<Mutex<Resources>>>>,
    name: String,
    architecture: usize,
    modules: Mutex<HashMap<Source, Module>>,
}

impl Gpu {
    pub fn open(ordinal: usize, libraries: &'static Libraries, preferred: Option<Kind>) -> Result<Self> {
        let open = || {
            let context = Context::new(ordinal)?;
            context.bind()?;
            let (name, cudnn, cublas) = (context.name()?, &libraries.cudnn.origin, libraries.cublas.version());
            let setting = format!("{name}, {cudnn}, cuBLASLt {cublas}, Ferrocaffe {}", env!("CARGO_PKG_VERSION"));
            Ok(Self {
                context,
                libraries,
                memory: Arc::new(Memory::new(context)?),
                multiprocessors: context.multiprocessors()?,
                verdicts: Verdicts::new(setting),
                preferred,
                idle: Mutex::default(),
                name,
                architecture: context.architecture()?,
                modules: Mutex::default(),
            })
        };
        open().map_err(|error: ferrocaffe_engine::Error| error.within(format_args!("GPU {ordinal} cannot be used")))
    }

    /// Loads the kernels of these launches, compiling side by side those that no cache has.
    pub fn load<'a>(&self, launches: impl Iterator<Item = &'a Launch>) -> Result<()> {
        let sources: HashSet<&Source> = launches.map(|launch| &launch.source).collect();
        let missing: Vec<&Source> =
            sources.into_iter().filter(|source| !self.modules.lock().contains_key(source)).collect();
        let threads =
            thread::available_parallelism().map_or(1, usize::from).min(MAX_COMPILER_THREADS).min(missing.len());
        let queue = Mutex::new(missing);
        let work = || std::iter::from_fn(|| queue.lock().pop()).try_for_each(|source| self.load_module(source));
        thread::scope(|scope| {
            let spawn = |_| {
                thread::Builder::new()
                    .name("ferrocaffe-nvrtc".into())
                    .stack_size(COMPILER_STACK_BYTES)
                    .spawn_scoped(scope, work)
            };
            (0..threads).map(spawn).collect::<Vec<_>>().into_iter().try_for_each(|worker| {
                let worker = worker
                    .map_err(|cause| error!(OutOfMemory, "no thread could be started to compile kernels: {cause}"))?;
                worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }

    fn load_module(&self, source: &Source) -> Result<()> {
        self.context.bind()?;
        let (nvrtc, text, cache) = (&self.libraries.nvrtc, source.text(), Cache::new(settings::cache_dir(), "kernels"));
        let key = format!("NVRTC {} {:?}\n{text}", nvrtc.version, Nvrtc::options(self.architecture));
        // SAFETY: an image comes straight from the compiler, or from a cache entry whose checksum held.
        let load = |image: &[u8]| unsafe { Module::load(image) };
        let module = match cache.get(&key).and_then(|image| load(&image).ok()) {
            Some(module) => module,
            None => {
                let image = nvrtc.compile(&text, self.architecture)?;
                cache.put(&key, &image);
                let driver = driver::describe_version(self.libraries.driver_version);
                load(&image).map_err(|error| {
                    error.within(format_args!("a kernel from NVRTC {}, on a driver for CUDA {driver}", nvrtc.version))
                })?
            }
        };
        self.modules.lock().entry(source.clone()).or_insert(module);
        Ok(())
    }

    pub fn function(&self, launch: &Launch) -> Result<Function> {
        self.load([launch].into_iter())?;
        self.modules.lock()[&launch.source].function(&launch.entry)
    }
}

pub(crate) struct GpuBackend(pub Arc<Gpu>);

impl Backend for GpuBackend {
    fn device(&self) -> Device {
        Device::Gpu(self.0.context.ordinal)
    }

    fn description(&self) -> String {
        format!("{}: {}", self.device(), self.0.name)
    }

    fn properties(&self) -> Result<Vec<(&'static str, String)>> {
        let mut properties = self.0.context.properties()?;
        properties.push(("CUDA version of the driver", driver::describe_version(self.0.libraries.driver_version)));
        Ok(properties)
    }

    fn precision(&self, requested: Option<Precision>) -> Precision {
        if self.0.architecture >= TF32_ARCHITECTURE { requested.unwrap_or(Precision::Tf32) } else { Precision::Fp32 }
    }

    fn target(&self) -> Target {
        crate::TARGET
    }

    fn memory(&self) -> Option<Arc<dyn DeviceMemory>> {
        Some(self.0.memory.clone())
    }

    fn open(&self, precision: Precision) -> Result<Box<dyn Session>> {
        Ok(Box::new(GpuSession::new(self.0.clone(), precision)?))
    }
}
