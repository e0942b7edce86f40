//! Streams, events and captured graphs. The caller binds the context; only `drop` does so itself.

use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use cudarc::driver::sys;
use ferrocaffe_engine::{Address, Result};
use parking_lot::RwLock;

use super::{Context, Function, call, check, functions, gate, owner};

owner!(Stream(sys::CUstream), call!(cuStreamDestroy_v2));
owner!(Event(sys::CUevent), call!(cuEventDestroy_v2));
owner!(
    /// Captured work, ready to be replayed.
    Graph(sys::CUgraphExec), call!(cuGraphExecDestroy)
);

// SAFETY: the driver serialises calls on a stream.
unsafe impl Sync for Stream {}

/// Captures share it.
static CAPTURES: RwLock<()> = RwLock::new(());

/// Runs a call that waits for the whole card, as the destruction of a library's handle does. CUDA forbids that during any
/// thread's capture: both would fail, and cuDNN would report the error again in a later call.
pub(crate) fn between_captures<T>(call: impl FnOnce() -> T) -> T {
    let (_pass, _alone) = (gate::pass(), CAPTURES.write());
    call()
}

/// How a kernel is launched.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: [u32; 2],
    /// So many neighbouring rows of blocks form a cluster.
    pub cluster: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// It may start before the kernels that it depends on have finished, and waits for them by itself.
    pub starts_early: bool,
    /// It runs with all the shared memory that a multiprocessor can have, and so with little cache.
    pub gives_up_cache: bool,
}

impl Grid {
    pub const ONE_THREAD: Self =
        Self { blocks: [1, 1], cluster: 1, threads: 1, shared_bytes: 0, starts_early: false, gives_up_cache: false };

    /// The attributes of a launch that differ from the usual.
    fn attributes(&self) -> Vec<sys::CUlaunchAttribute> {
        use sys::CUlaunchAttributeID::*;
        let attribute = |id, words: [u32; 3]| {
            // SAFETY: a value is a union of plain data, and that of each attribute here starts with up to three words.
            unsafe {
                let mut value: sys::CUlaunchAttributeValue = std::mem::zeroed();
                (&raw mut value).cast::<[u32; 3]>().write(words);
                sys::CUlaunchAttribute { id, pad: [0; 4], value }
            }
        };
        let wanted = [
            self.starts_early.then(|| attribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, [1, 0, 0])),
            (self.cluster > 1).then(|| attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [1, self.cluster, 1])),
            self.gives_up_cache.then(|| attribute(CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, [100, 0, 0])),
        ];
        wanted.into_iter().flatten().collect()
    }
}

impl Event {
    pub fn new(context: Context) -> Result<Self> {
        Self::with(context, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn with(context: Context, flags: sys::CUevent_flags) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuEventCreate(&mut raw, flags as u32))? };
        Ok(Self { raw, context })
    }

    /// Waits for all that preceded its latest recording.
    pub fn synchronise(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.raw)) }
    }

    /// Whether all that preceded its latest recording has finished.
    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { (functions().cuEventQuery)(self.raw) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check(status, "cuEventQuery").map(|()| true),
        }
    }
}

/// Times work by the card's clock, which leaves out the wait for a turn on a card that others use too.
pub(crate) struct Stopwatch([Event; 2]);

impl Stopwatch {
    pub fn new(context: Context) -> Result<Self> {
        let event = || Event::with(context, sys::CUevent_flags::CU_EVENT_DEFAULT);
        Ok(Self([event()?, event()?]))
    }

    /// Waits for what `enqueue` gives the stream.
    pub fn time(&self, stream: &Stream, enqueue: &dyn Fn() -> Result<()>) -> Result<Duration> {
        let ([start, end], mut milliseconds) = (&self.0, 0.0);
        stream.record(start).and_then(|()| enqueue()).and_then(|()| stream.record(end))?;
        stream.synchronise()?;
        // SAFETY: both events are alive, and the pointer is to a local.
        unsafe { call!(cuEventElapsedTime(&mut milliseconds, start.raw, end.raw))? };
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Stream {
    pub fn new(context: Context) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Self { raw, context })
    }

    /// A stream whose kernels start before those that other streams have waiting.
    pub fn high_priority(context: Context) -> Result<Self> {
        /// The driver clamps it to the highest that the card has.
        const PRIORITY: i32 = -100;
        let (mut raw, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreateWithPriority(&mut raw, flags, PRIORITY))? };
        Ok(Self { raw, context })
    }

    pub fn raw(&self) -> sys::CUstream {
        self.raw
    }

    pub fn synchronise(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.raw)) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuEventRecord(event.raw, self.raw)) }
    }

    /// Records an event for streams outside a capture, too: every replay of the graph records it again.
    pub fn record_external(&self, event: &Event) -> Result<()> {
        const EXTERNAL: u32 = 1;
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: both are alive, and the pointer is to a local.
        unsafe {
            call!(cuStreamIsCapturing(self.raw, &mut status))?;
            let is_capturing = status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
            call!(cuEventRecordWithFlags(event.raw, self.raw, if is_capturing { EXTERNAL } else { 0 }))
        }
    }

    /// # Safety
    /// Both ranges must be device memory that outlasts the copy.
    pub unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to as u64, from as u64, bytes, self.raw)) }
    }

    /// # Safety
    /// The device's range must be allocated, and the bytes must stay as they are, until the copy has ended.
    pub unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: by the caller.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to as u64, bytes.as_ptr().cast(), bytes.len(), self.raw)) }
    }

    /// Makes later work wait for what preceded the event's latest recording.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    /// Makes later work wait for all that another stream has been given.
    pub fn follow(&self, other: &Self, event: &Event) -> Result<()> {
        other.record(event).and_then(|()| self.wait(event))
    }

    /// # Safety
    /// `params` must be the kernel's one argument, and the memory that it names must outlast the kernel.
    pub unsafe fn launch(&self, function: Function, grid: Grid, params: &mut [u8]) -> Result<()> {
        let mut arguments = [params.as_mut_ptr().cast::<c_void>()];
        let (Grid { blocks: [x, y], threads, shared_bytes, .. }, arguments) = (grid, arguments.as_mut_ptr());
        let mut attributes = grid.attributes();
        // SAFETY: the caller vouches for the argument, which the driver copies before it returns.
        unsafe {
            if attributes.is_empty() {
                let none = ptr::null_mut();
                return call!(cuLaunchKernel(
                    function.0,
                    x,
                    y,
                    1,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    self.raw,
                    arguments,
                    none
                ));
            }
            let configuration = sys::CUlaunchConfig {
                gridDimX: x,
                gridDimY: y,
                gridDimZ: 1,
                blockDimX: threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: shared_bytes,
                hStream: self.raw,
                attrs: attributes.as_mut_ptr(),
                numAttrs: attributes.len() as u32,
            };
            call!(cuLaunchKernelEx(&configuration, function.0, arguments, ptr::null_mut()))
        }
    }

    /// Records what `enqueue` gives this stream, and the streams that it forks, without running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let _shared = CAPTURES.read();
        let (mut graph, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the capture is ended whatever `enqueue` returns, and its graph is destroyed once instantiated.
        unsafe {
            // A relaxed capture forbids least to other threads, which may be running nets of their own.
            call!(cuStreamBeginCapture_v2(self.raw, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
            let enqueued = enqueue();
            let ended = call!(cuStreamEndCapture(self.raw, &mut graph));
            if let Err(cause) = ended {
                return enqueued.and(Err(cause));
            }
            let made = enqueued.and_then(|()| call!(cuGraphInstantiateWithFlags(&mut raw, graph, 0)));
            (functions().cuGraphDestroy)(graph);
            made.map(|()| Graph { raw, context: self.context })
        }
    }

    /// # Safety
    /// The memory that the graph was captured with must still be valid.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { call!(cuGraphLaunch(graph.raw, self.raw)) }
    }
}
