//! The calling thread's mode, device and random state.
//!
//! A thread that never chose a mode or a device follows the latest choice of any thread, so work that a pool or a
//! lazy pipeline moves to another thread stays on the device that the program asked for.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use once_cell::sync::{Lazy, OnceCell};
use parking_lot::Mutex;

use crate::backend::{Backend, Device};
use crate::random::Rng;
use crate::{Result, error, settings};

/// Caffe's mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Cpu,
    Gpu,
}

/// The backends of this build. The engine cannot name them itself, because they depend on it.
#[derive(Clone, Copy)]
pub struct Providers {
    pub cpu: fn() -> Result<Arc<dyn Backend>>,
    /// The number of GPUs, at least 1, or why none is usable. It takes nothing on any card.
    pub gpu_count: fn() -> Result<usize>,
    pub gpu: fn(usize) -> Result<Arc<dyn Backend>>,
}

static PROVIDERS: OnceCell<Providers> = OnceCell::new();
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

/// Installs the backends. Later calls change nothing.
pub fn install(providers: Providers) {
    PROVIDERS.get_or_init(|| providers);
}

/// Lets go of the backends. Each ends, with its threads, once its nets have.
pub fn release_backends() {
    let backends = std::mem::take(&mut *BACKENDS.lock());
    drop(backends);
}

fn providers() -> Result<&'static Providers> {
    PROVIDERS.get().ok_or_else(|| error!(Internal, "no backend is installed: call ferrocaffe::init() first"))
}

/// The number of usable GPUs, or an error that says what is missing.
pub fn gpu_count() -> Result<usize> {
    (providers()?.gpu_count)()
}

/// The backend of a device, which is initialised and checked on the first call. After a fatal error it is refused.
pub fn backend(device: Device) -> Result<Arc<dyn Backend>> {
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
        Device::Cpu => (providers()?.cpu)()?,
        Device::Gpu(ordinal) => (providers()?.gpu)(ordinal)?,
    };
    Ok(BACKENDS.lock().entry(device).or_insert(backend).clone())
}

/// The backend of a device, or the CPU's if that fails and the user allowed falling back.
pub fn backend_or_fallback(device: Device) -> Result<Arc<dyn Backend>> {
    unless_falling_back(backend(device))?.map_or_else(|| backend(Device::Cpu), Ok)
}

fn unless_falling_back<T>(attempt: Result<T>) -> Result<Option<T>> {
    match attempt {
        Err(cause) if settings::cpu_fallback()? => {
            log::warn!("Running on the CPU, as FERROCAFFE_CPU_FALLBACK allows: {cause}");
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

/// A new generator, seeded from this thread's.
pub fn fork_rng() -> Rng {
    let state = THREAD.get();
    let seed = state.seed.unwrap_or_else(|| Rng::from_entropy().next_u64());
    THREAD.set(ThreadState { seed: Some(seed), forks: state.forks + 1, ..state });
    Rng::new(Rng::new(seed).after(state.forks).next_u64())
}
