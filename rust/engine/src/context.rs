//! The calling thread's mode, device and random state.
//!
//! A thread that never chose a mode or a device follows the latest choice of any thread, so work that a pool or a
//! lazy pipeline moves to another thread stays on the device that the program asked for.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use once_cell::sync::{Lazy, OnceCell};
use parking_lot::Mutex;

use crate::backend::{Backend, Device};
use crate::images::Decoder;
use crate::provider::{Need, Provider};
use crate::random::Rng;
use crate::{Error, Result, error, fork, settings};

/// Caffe's mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Cpu,
    Gpu,
}

/// The backends of this build. The engine cannot name them itself, because they depend on it.
struct Registry {
    cpu: fn() -> Result<Arc<dyn Backend>>,
    gpus: &'static [&'static dyn Provider],
}

static REGISTRY: OnceCell<Registry> = OnceCell::new();
static BACKENDS: Lazy<Mutex<HashMap<Device, Arc<dyn Backend>>>> = Lazy::new(Mutex::default);
static LATEST_MODE: Mutex<Mode> = Mutex::new(Mode::Cpu);
static LATEST_ORDINAL: Mutex<usize> = Mutex::new(0);

/// What belongs to one thread. A binding whose own threads move between the system's carries it along.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadState {
    pub mode: Option<Mode>,
    pub ordinal: Option<usize>,
    pub seed: Option<u64>,
    /// The generators that were forked since the seed was set.
    pub forks: u64,
}

thread_local! {
    static THREAD: Cell<ThreadState> =
        const { Cell::new(ThreadState { mode: None, ordinal: None, seed: None, forks: 0 }) };
}

pub fn thread_state() -> ThreadState {
    THREAD.get()
}

pub fn set_thread_state(state: ThreadState) {
    THREAD.set(state);
}

/// Registers the CPU's backend and the providers of GPUs, the preferred first. Later calls change nothing.
pub fn install(cpu: fn() -> Result<Arc<dyn Backend>>, gpus: &'static [&'static dyn Provider]) {
    REGISTRY.get_or_init(|| Registry { cpu, gpus });
}

/// Lets go of the backends. Each ends, with its threads, once its nets have.
pub fn release_backends() {
    let backends = std::mem::take(&mut *BACKENDS.lock());
    drop(backends);
}

fn registry() -> Result<&'static Registry> {
    REGISTRY.get().ok_or_else(|| error!(Internal, "no backend is installed: call ferrocaffe::init() first"))
}

/// All providers of GPUs in this build. It loads nothing.
pub fn gpu_providers() -> &'static [&'static dyn Provider] {
    REGISTRY.get().map_or(&[], |registry| registry.gpus)
}

/// The provider whose devices [`Device::Gpu`] counts.
pub fn gpu_provider() -> Result<&'static dyn Provider> {
    Ok(gpu_candidates()?[0])
}

/// The provider that the user named, or else the first that has a driver here. If none has, all of them.
pub fn gpu_candidates() -> Result<&'static [&'static dyn Provider]> {
    choose(registry()?.gpus, settings::gpu_backend()?)
}

fn choose<'a>(providers: &'a [&'static dyn Provider], name: Option<&str>) -> Result<&'a [&'static dyn Provider]> {
    let is_chosen = |provider: &&&dyn Provider| name.map_or_else(|| provider.is_installed(), |n| n == provider.name());
    match (providers.iter().find(is_chosen), name) {
        (Some(provider), _) => Ok(std::slice::from_ref(provider)),
        (None, Some(name)) => Err(error!(Device, "no usable GPU: this build has no {name} back end")),
        (None, None) if providers.is_empty() => Err(error!(Device, "no usable GPU: this build has no GPU back end")),
        (None, None) => Ok(providers),
    }
}

/// Asks the provider in use. Where none has a driver, the error says what each one lacks.
fn ask_provider<T>(question: impl FnOnce(&dyn Provider) -> Result<T>) -> Result<T> {
    let candidates = gpu_candidates()?;
    let drivers = candidates[1..].iter().flat_map(|other| other.components()).filter(|part| part.need == Need::Driver);
    let add_causes = |first: Error| {
        let obstacles = drivers.filter_map(|driver| (driver.inspect)().err());
        obstacles.fold(first, |error, other| Error::new(error.kind(), format!("{error}. Also, {}", other.cause)))
    };
    question(candidates[0]).inspect(|_| fork::note_gpu_start()).map_err(add_causes)
}

/// The number of usable GPUs, or an error that says what is missing.
pub fn gpu_count() -> Result<usize> {
    fork::check_gpu()?;
    ask_provider(|provider| provider.device_count())
}

/// The backend of a device, which is initialised and checked on the first call. After a fatal error it is refused.
pub fn backend(device: Device) -> Result<Arc<dyn Backend>> {
    if device != Device::Cpu {
        fork::check_gpu()?;
    }
    if let Some(backend) = BACKENDS.lock().get(&device) {
        return backend.check().map(|()| backend.clone());
    }
    // Starting a GPU takes seconds, and nets on other devices should not wait for it.
    static STARTING: Mutex<()> = Mutex::new(());
    let _starting = matches!(device, Device::Gpu(_)).then(|| STARTING.lock());
    if let Some(backend) = BACKENDS.lock().get(&device) {
        return Ok(backend.clone());
    }
    let backend = match device {
        Device::Cpu => (registry()?.cpu)()?,
        Device::Gpu(ordinal) => ask_provider(|provider| provider.open(ordinal))?,
    };
    Ok(BACKENDS.lock().entry(device).or_insert(backend).clone())
}

/// The backend of a device, or the CPU's if that fails and the user allowed falling back.
pub fn backend_or_fallback(device: Device) -> Result<Arc<dyn Backend>> {
    unless_falling_back(backend(device))?.map_or_else(|| backend(Device::Cpu), Ok)
}

/// Whether a backend's own decoder is to take JPEG files. One that is asked for and missing is an error, unless the
/// user allowed falling back.
pub fn decodes_on(backend: &dyn Backend, decoder: Decoder) -> Result<bool> {
    let lacking = || {
        let device = backend.description();
        error!(Device, "FERROCAFFE_DECODER is gpu, which needs the net on an NVIDIA GPU, but it runs on {device}")
    };
    let check = || backend.image_writer().ok_or_else(lacking)?.check_decoder();
    Ok(decoder == Decoder::Gpu && unless_falling_back(check())?.is_some())
}

fn unless_falling_back<T>(attempt: Result<T>) -> Result<Option<T>> {
    // Programs choose the mode in every task, so each cause is logged once.
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    match attempt {
        Err(cause) if settings::cpu_fallback()? => {
            let is_new = LOGGED.lock().insert(cause.to_string());
            if is_new {
                log::warn!("Running on the CPU, as FERROCAFFE_CPU_FALLBACK allows: {cause}");
            }
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Chooses the mode. Choosing the GPU where none is usable is an error, and leaves the mode as it was.
///
/// No card is touched yet: the device may be chosen after the mode.
pub fn set_mode(mode: Mode) -> Result<()> {
    let usable = mode == Mode::Cpu || unless_falling_back(gpu_count())?.is_some();
    let mode = if usable { mode } else { Mode::Cpu };
    THREAD.set(ThreadState { mode: Some(mode), ..THREAD.get() });
    *LATEST_MODE.lock() = mode;
    Ok(())
}

/// Chooses the GPU that GPU mode uses, and initialises it. The mode does not change.
pub fn set_device(ordinal: usize) -> Result<()> {
    if unless_falling_back(backend(Device::Gpu(ordinal)))?.is_some() {
        THREAD.set(ThreadState { ordinal: Some(ordinal), ..THREAD.get() });
        *LATEST_ORDINAL.lock() = ordinal;
    }
    Ok(())
}

pub fn mode() -> Mode {
    THREAD.get().mode.unwrap_or_else(|| *LATEST_MODE.lock())
}

/// The GPU that GPU mode uses on this thread.
pub fn gpu_ordinal() -> usize {
    THREAD.get().ordinal.unwrap_or_else(|| *LATEST_ORDINAL.lock())
}

/// Where a net that follows the mode would run now.
pub fn device() -> Device {
    match mode() {
        Mode::Cpu => Device::Cpu,
        Mode::Gpu => Device::Gpu(gpu_ordinal()),
    }
}

/// Seeds this thread's fillers, random layers and shuffles.
pub fn set_random_seed(seed: u64) {
    THREAD.set(ThreadState { seed: Some(seed), forks: 0, ..THREAD.get() });
}

pub(crate) fn is_seeded() -> bool {
    THREAD.get().seed.is_some()
}

/// A new generator, seeded from this thread's seed if it has one.
pub fn fork_rng() -> Rng {
    let state = THREAD.get();
    let Some(seed) = state.seed else { return Rng::from_entropy() };
    THREAD.set(ThreadState { forks: state.forks + 1, ..state });
    Rng::new(Rng::new(seed).after(state.forks).next_u64())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::provider::{Advice, Component, Installed, Obstacle};

    struct Fake(&'static str, [Component; 1]);

    impl Provider for Fake {
        fn name(&self) -> &'static str {
            self.0
        }

        fn device_count(&self) -> Result<usize> {
            unreachable!("choosing should ask only for the driver")
        }

        fn open(&self, _: usize) -> Result<Arc<dyn Backend>> {
            unreachable!("choosing should ask only for the driver")
        }

        fn components(&self) -> &[Component] {
            &self.1
        }

        fn advice(&self) -> &Advice {
            unreachable!("choosing should ask only for the driver")
        }
    }

    const fn fake(name: &'static str, inspect: fn() -> Result<Installed, Obstacle>) -> Fake {
        Fake(name, [Component { name, need: Need::Driver, inspect }])
    }

    #[test]
    fn only_a_provider_without_a_driver_is_passed_over() {
        fn failure(is_absence: bool) -> Result<Installed, Obstacle> {
            Err(Obstacle { cause: String::new(), remedy: String::new(), is_absence })
        }
        static ABSENT: Fake = fake("absent", || failure(true));
        static BROKEN: Fake = fake("broken", || failure(false));
        static LAST: Fake = fake("last", || panic!("the last provider should not be loaded"));
        let chosen = |providers: &[&'static dyn Provider], name| {
            choose(providers, name).ok().map(|chosen| Vec::from_iter(chosen.iter().map(|provider| provider.name())))
        };
        assert_eq!(chosen(&[], None), None);
        assert_eq!(chosen(&[&ABSENT, &ABSENT], None), Some(vec!["absent"; 2]));
        assert_eq!(chosen(&[&ABSENT, &BROKEN, &LAST], None), Some(vec!["broken"]));
        assert_eq!(chosen(&[&BROKEN, &LAST], Some("last")), Some(vec!["last"]));
        assert_eq!(chosen(&[&BROKEN], Some("last")), None);
    }
}
