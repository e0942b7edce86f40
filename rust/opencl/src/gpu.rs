//! One device, and what all the nets on it share: its memory, its programs and its autotuning results.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use ferrocaffe_engine::{Result, error, settings};
use ferrocaffe_gpu::autotune::{TuneCache, Turns};
use ferrocaffe_gpu::binaries::Binaries;
use itertools::Itertools;
use parking_lot::Mutex;

use crate::algo::{AlgoFamily, Preference};
use crate::driver::{DeviceInfo, Kernel, Program};
use crate::kernels::{self, Hardware, Launch, Source};
use crate::memory::Memory;
use crate::platform::SignalGuard;

const COMPILER_STACK_BYTES: usize = 32 << 20;
const MAX_COMPILER_THREADS: usize = 8;

/// The longest that a compiler keeps the host's signal handlers from it.
const SIGNAL_CHECK: Duration = Duration::from_millis(2);

pub(crate) struct Gpu {
    pub memory: Arc<Memory>,
    pub hardware: Hardware,
    pub tune_cache: TuneCache<AlgoFamily>,
    pub binaries: Binaries,
    pub preferred: Option<Preference>,
    /// Those of the steps that were given to the preferred family.
    pub turns: Turns,
    programs: Mutex<HashMap<Source, Program>>,
}

/// What launches must know of a device.
pub(crate) fn hardware_of(device: &DeviceInfo) -> Hardware {
    // A tenth of a second, if a compute unit does as few as 16 multiply-adds in a cycle. Watchdogs allow one or two.
    let launch_products = device.compute_units * device.megahertz.max(500) * 1_600_000;
    Hardware {
        compute_units: device.compute_units,
        group: 1 << device.max_group.min(kernels::MAX_GROUP).ilog2(),
        local_bytes: device.local_bytes,
        workspace_bytes: (device.allocation_bytes / 8).min(256 << 20),
        launch_products,
        interpreted_elements: 1 << 18,
        has_subgroups: device.version.major >= 2 && device.has_extension("cl_khr_subgroups"),
        is_gpu: device.is_gpu,
    }
}

impl Gpu {
    pub fn open(
        ordinal: usize,
        device: &'static DeviceInfo,
        hardware: Hardware,
        preferred: Option<Preference>,
    ) -> Result<Self> {
        let binaries = Binaries::open(settings::cache_dir(), device.identity());
        if binaries.has_crashed() {
            log::warn!(
                "A process died while the OpenCL driver of {} was loading a cached kernel, so kernels are compiled at \
                 every start. A new driver, or `ferrocaffe cache clear`, ends that",
                device.name
            );
        }
        // An algorithm is known by its position among the variants.
        let environment = (device.identity(), hardware, env!("CARGO_PKG_VERSION"), kernels::TILES);
        Ok(Self {
            memory: Arc::new(Memory::new(ordinal, device)?),
            hardware,
            tune_cache: TuneCache::new(&AlgoFamily::ALL, environment),
            binaries,
            preferred,
            turns: Turns::default(),
            programs: Mutex::default(),
        })
    }

    /// Loads the programs of these launches, compiling side by side those that no cache has.
    pub fn load<'a>(&self, launches: impl IntoIterator<Item = &'a Launch>) -> Result<()> {
        let is_missing = |launch: &&Launch| !self.programs.lock().contains_key(&launch.source);
        let missing = launches.into_iter().filter(is_missing).unique_by(|launch| &launch.source).collect_vec();
        if missing.is_empty() {
            return Ok(());
        }
        // OpenCL lets threads compile at once, but some drivers crash. Only those of graphics cards are trusted to.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let is_trusted = self.memory.device.is_gpu && !self.memory.device.shares_host_memory;
        let _turn = (!is_trusted).then(|| ONE_AT_A_TIME.lock());
        let threads = if is_trusted { thread::available_parallelism().map_or(1, usize::from) } else { 1 };
        let (threads, queue) = (threads.min(MAX_COMPILER_THREADS).min(missing.len()), Mutex::new(missing));
        on_compiler_threads(threads, || {
            std::iter::from_fn(|| queue.lock().pop()).filter(is_missing).try_for_each(|launch| {
                let program =
                    self.program(launch).map_err(|cause| cause.within(format_args!("kernel {}", launch.entry)));
                let program = program.map_err(|cause| self.memory.blame(cause))?;
                self.programs.lock().entry(launch.source.clone()).or_insert(program);
                Ok(())
            })
        })
    }

    /// A launch's program from the cache, or else from the compiler.
    fn program(&self, launch: &Launch) -> Result<Program> {
        let (context, text, options) = (&self.memory.context, launch.source.text(), self.options(&launch.source));
        let key = format!("{options}\n{text}");
        let load = |binary: &[u8]| {
            // SAFETY: the binary's checksum has held, and its key names this device and driver.
            let program = unsafe { context.load(binary, &options) };
            // Some drivers look at a binary only when they are asked for a kernel.
            let program = program.and_then(|program| program.kernel(launch.entry).map(|_| program));
            program.inspect_err(|cause| log::debug!("A cached kernel was rejected: {cause}")).ok()
        };
        if let Some(program) = self.binaries.load(&key, load) {
            return Ok(program);
        }
        let start = Instant::now();
        let program = context.compile(&text, &options)?;
        self.binaries.store(&key, || program.binary());
        log::debug!("Compiled {} for {} in {:.2?}", launch.entry, launch.source, start.elapsed());
        Ok(program)
    }

    fn options(&self, source: &Source) -> String {
        let device = self.memory.device;
        let mut options = vec!["-w".to_owned()];
        if device.rounds_quotients {
            options.push("-cl-fp32-correctly-rounded-divide-sqrt".to_owned());
        }
        if !device.has_denormals {
            options.push("-DFLUSHES_DENORMALS".to_owned());
        }
        if source.uses_subgroups {
            options.push(format!("-cl-std=CL{}.0", device.version.major));
        }
        if device.has_extension("cl_nv_compiler_options") {
            options.extend(source.registers.map(|most| format!("-cl-nv-maxrregcount={most}")));
        }
        options.join(" ")
    }

    /// A new kernel for a launch, with no arguments yet.
    pub fn kernel(&self, launch: &Launch) -> Result<Kernel> {
        self.load([launch])?;
        self.programs.lock()[&launch.source].kernel(launch.entry).map_err(|cause| self.memory.blame(cause))
    }
}

/// Runs the work on each of so many new threads, whose stacks are large enough for a driver's compiler.
fn on_compiler_threads(threads: usize, work: impl Fn() -> Result<()> + Sync) -> Result<()> {
    let (signals, work) = (SignalGuard::new(), &work);
    thread::scope(|scope| {
        let (working, all_done) = mpsc::channel::<()>();
        let spawn = |working| {
            let builder = thread::Builder::new().name("opencl-compiler".into()).stack_size(COMPILER_STACK_BYTES);
            builder.spawn_scoped(scope, move || {
                let _working = working;
                work()
            })
        };
        let workers: Vec<_> = std::iter::repeat_n(working, threads).map(spawn).collect();
        while all_done.recv_timeout(SIGNAL_CHECK) == Err(RecvTimeoutError::Timeout) {
            signals.restore();
        }
        workers.into_iter().try_for_each(|worker| {
            let worker = worker
                .map_err(|cause| error!(OutOfMemory, "no thread could be started to compile kernels: {cause}"))?;
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}
