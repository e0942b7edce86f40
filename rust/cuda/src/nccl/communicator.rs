//! NCCL's functions, and a communicator on which no call waits for ever.
//!
//! The communicator is of NCCL's non-blocking kind: calls return at once, and we poll, with a deadline.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use cudarc::driver::sys::CUstream;
use ferrocaffe_engine::provider::Installed;
use ferrocaffe_engine::solver::Barrier;
use ferrocaffe_engine::{Address, Result, ensure, error};
use once_cell::sync::Lazy;

use super::Group;
use crate::driver::{Context, Stream};
use crate::libraries::{describe_version, function_table, search};
use crate::platform;

const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const FLOAT32: c_int = 7;
const AVERAGE: c_int = 4;

/// 2.19.1, the first in which another thread can abort a call that is under way.
const OLDEST_VERSION: usize = 21901;
/// [`Config`] has the fields of 2.17.
const CONFIG_VERSION: c_uint = 21700;

/// A wait keeps its core for so long, which is longer than most passes, and then sleeps between looks.
const SPIN: Duration = Duration::from_millis(500);
/// How long ending a communicator may take.
const GRACE: Duration = Duration::from_secs(5);

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct UniqueId(pub [u8; 128]);

#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// The cluster size, and the least and most blocks.
    tuning: [c_int; 3],
    network: *const c_char,
}

function_table!(Functions {
    fn ncclGetVersion(*mut c_int) -> c_int;
    fn ncclGetErrorString(c_int) -> *const c_char;
    fn ncclGetLastError(*mut c_void) -> *const c_char;
    fn ncclGetUniqueId(*mut UniqueId) -> c_int;
    fn ncclCommInitRankConfig(*mut *mut c_void, c_int, UniqueId, c_int, *mut Config) -> c_int;
    fn ncclCommGetAsyncError(*mut c_void, *mut c_int) -> c_int;
    fn ncclCommFinalize(*mut c_void) -> c_int;
    fn ncclCommDestroy(*mut c_void) -> c_int;
    fn ncclCommAbort(*mut c_void) -> c_int;
    fn ncclAllReduce(*const c_void, *mut c_void, usize, c_int, c_int, *mut c_void, CUstream) -> c_int;
});

fn functions() -> Result<&'static Functions> {
    Ok(&library()?.0)
}

pub(crate) fn installed() -> Result<Installed> {
    Ok(library()?.1.clone())
}

fn library() -> Result<&'static (Functions, Installed)> {
    static LIBRARY: Lazy<Result<(Functions, Installed)>> = Lazy::new(|| {
        crate::libraries::load()?;
        let need = "training on several GPUs needs NCCL, such as pip's nvidia-nccl-cu13 or nvidia-nccl-cu12";
        let name = platform::NCCL.ok_or_else(|| error!(Device, "training on several GPUs needs NCCL, and so Linux"))?;
        let library = search::load(name, &[]).map_err(|error| error.within(need))?;
        let functions = Functions::resolve(&library)?;
        let path = library.file("ncclGetVersion");
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { (functions.ncclGetVersion)(&mut version) };
        let is_fit = version as usize >= OLDEST_VERSION;
        let oldest = describe_version(OLDEST_VERSION);
        let version = describe_version(version as usize);
        ensure!(is_fit, Device, "{} is NCCL {version}, but {oldest} or later is needed", path.display());
        log::info!("Using NCCL {version} from {}", path.display());
        Ok((functions, Installed { version, path }))
    });
    LIBRARY.as_ref().map_err(Clone::clone)
}

impl Functions {
    /// Whether the call has finished.
    fn check(&self, status: c_int, doing: &str) -> Result<bool> {
        if status == SUCCESS || status == IN_PROGRESS {
            return Ok(status == SUCCESS);
        }
        // SAFETY: both return static strings, and the second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(ptr::null_mut())]
                .map(|text| if text.is_null() { "".into() } else { CStr::from_ptr(text).to_string_lossy() })
        };
        Err(error!(Device, "NCCL failed while {doing}: {kind}; {}", detail.trim()))
    }
}

pub(super) fn unique_id() -> Result<UniqueId> {
    let (nccl, mut id) = (functions()?, UniqueId([0; 128]));
    // SAFETY: the pointer is to a local.
    nccl.check(unsafe { (nccl.ncclGetUniqueId)(&mut id) }, "opening a group").map(|_| id)
}

pub(super) struct Communicator {
    nccl: &'static Functions,
    /// The address of NCCL's object, or 0 once it has ended.
    handle: usize,
    context: Context,
    timeout: Duration,
    pub barrier: Arc<Barrier>,
}

impl Communicator {
    /// Returns when all ranks have joined.
    pub fn new(group: &Group, rank: usize, context: Context, barrier: Arc<Barrier>) -> Result<Self> {
        const DOING: &str = "joining the group";
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: CONFIG_VERSION,
            blocking: 0,
            tuning: [c_int::MIN; 3],
            network: ptr::null(),
        };
        let (nccl, mut handle, id) = (functions()?, ptr::null_mut(), UniqueId(group.id));
        context.bind()?;
        // SAFETY: the pointers are to locals, which NCCL is done with when it returns.
        let status =
            unsafe { (nccl.ncclCommInitRankConfig)(&mut handle, group.size as c_int, id, rank as c_int, &mut config) };
        nccl.check(status, DOING)?;
        let mut joined = Self { nccl, handle: handle as usize, context, timeout: group.timeout, barrier };
        joined.wait(DOING, &|| Ok(true))?;
        Ok(joined)
    }

    fn raw(&self) -> Result<*mut c_void> {
        ensure!(self.handle != 0, State, "the group of GPUs has ended after an earlier error");
        Ok(self.handle as *mut c_void)
    }

    /// Enqueues the replacement of the elements by their means.
    ///
    /// # Safety
    /// The memory must stay allocated until the stream is idle.
    pub unsafe fn average(&mut self, address: Address, count: usize, stream: &Stream) -> Result<()> {
        const DOING: &str = "sending gradients";
        let values = address as *mut c_void;
        // SAFETY: the communicator is alive and idle, and the caller vouches for the memory.
        let status =
            unsafe { (self.nccl.ncclAllReduce)(values, values, count, FLOAT32, AVERAGE, self.raw()?, stream.raw()) };
        self.nccl.check(status, DOING).inspect_err(|_| self.abort())?;
        // Only then is the kernel in the stream.
        self.wait(DOING, &|| Ok(true))
    }

    /// Waits until NCCL's latest call has finished and the condition holds. An error ends the communicator.
    pub fn wait(&mut self, doing: &str, condition: &dyn Fn() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        let poll = || loop {
            let mut status = SUCCESS;
            // SAFETY: the communicator is alive, and the pointer is to a local.
            self.nccl.check(unsafe { (self.nccl.ncclCommGetAsyncError)(self.raw()?, &mut status) }, doing)?;
            if self.nccl.check(status, doing)? && condition()? {
                return Ok(());
            }
            self.barrier.check()?;
            let (waited, seconds) = (start.elapsed(), self.timeout.as_secs());
            ensure!(waited < self.timeout, Device, "another worker did not answer within {seconds} s while {doing}");
            if waited < SPIN { thread::yield_now() } else { thread::sleep(Duration::from_millis(1)) }
        };
        poll().inspect_err(|_| self.abort())
    }

    /// Makes its kernels give up.
    pub fn abort(&mut self) {
        self.end(self.nccl.ncclCommAbort);
    }

    /// Even these calls can hang on a lost peer, so they get a thread that can be left behind.
    fn end(&mut self, function: unsafe extern "C" fn(*mut c_void) -> c_int) {
        let handle = std::mem::take(&mut self.handle);
        let context = self.context;
        let (done, ended) = mpsc::channel();
        // SAFETY: the communicator is alive, and this was its only handle.
        let end = move || done.send(context.bind().map(|()| unsafe { function(handle as *mut c_void) }));
        if handle != 0 && thread::Builder::new().name("ferrocaffe-nccl".into()).spawn(end).is_ok() {
            let _ = ended.recv_timeout(GRACE);
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let Ok(raw) = self.context.bind().and_then(|()| self.raw()) else { return };
        if self.barrier.check().is_err() {
            return self.abort();
        }
        // A peer may still need what this rank has sent, which an abort would throw away.
        self.timeout = GRACE;
        // SAFETY: the communicator is alive and idle.
        unsafe { (self.nccl.ncclCommFinalize)(raw) };
        if self.wait("leaving the group", &|| Ok(true)).is_ok() {
            self.end(self.nccl.ncclCommDestroy);
        }
    }
}
