//! What one executing net has to itself: streams, library handles and scratch memory.

use std::ops::Range;
use std::sync::Arc;

use ferrocaffe_engine::memory::{Buffer, DeviceMemory, Place};
use ferrocaffe_engine::{Address, Precision, Result};
use once_cell::unsync::OnceCell;

use crate::driver::{Allocation, Event, Mailbox, Stream};
use crate::gpu::Gpu;
use crate::kernels::ARRIVAL_COUNTERS;
use crate::{cublas, cudnn};

/// The streams of a session.
pub(crate) const STREAMS: usize = 4;

/// A stream, with the scratch memory of whichever step is running on it.
pub(crate) struct StreamState {
    // The handle is dropped before its stream.
    cudnn: OnceCell<cudnn::Handle>,
    pub stream: Stream,
    pub arrivals: Allocation,
    workspace: Option<Buffer>,
}

impl StreamState {
    fn new(gpu: &Gpu) -> Result<Self> {
        let arrivals = Allocation::zeroed(&gpu.memory, ARRIVAL_COUNTERS * size_of::<u32>())?;
        Ok(Self { cudnn: OnceCell::new(), stream: Stream::new(gpu.context)?, arrivals, workspace: None })
    }

    pub fn workspace(&self) -> Range<Address> {
        self.workspace.as_ref().map_or(0..0, |buffer| buffer.handle().raw()..buffer.handle().raw() + buffer.bytes())
    }
}

/// What a session's plans have cost, which tells whether its shapes keep changing.
#[derive(Default)]
pub(crate) struct History {
    /// Whether a plan has had convolutions or matrix products.
    pub has_products: bool,
    /// The plans that were autotuned.
    pub tunings: usize,
}

pub(crate) struct Resources {
    pub gpu: Arc<Gpu>,
    pub precision: Precision,
    /// Whether every run must give the same bits, so that nothing is autotuned.
    pub is_repeatable: bool,
    pub streams: Vec<StreamState>,
    /// For steps that other streams wait for.
    pub events: Vec<Event>,
    /// For waits that are enqueued as soon as it is recorded.
    pub fence: Event,
    pub mailbox: Mailbox,
    pub history: History,
    cublas: OnceCell<cublas::Handle>,
    transfers_seen: u64,
}

impl Resources {
    /// The context must be bound.
    pub fn new(gpu: Arc<Gpu>, precision: Precision) -> Result<Self> {
        Ok(Self {
            streams: (0..STREAMS).map(|_| StreamState::new(&gpu)).collect::<Result<_>>()?,
            events: Vec::new(),
            fence: Event::new(gpu.context)?,
            mailbox: Mailbox::new(gpu.context)?,
            history: History::default(),
            cublas: OnceCell::new(),
            transfers_seen: 0,
            gpu,
            precision,
            is_repeatable: true,
        })
    }

    /// The stream from which the others fork, and which they join again.
    pub fn main_stream(&self) -> &Stream {
        &self.streams[0].stream
    }

    pub fn cudnn(&self, stream: usize) -> Result<&cudnn::Handle> {
        let state = &self.streams[stream];
        state.cudnn.get_or_try_init(|| {
            self.gpu.memory.make_headroom()?;
            cudnn::Handle::new(self.gpu.libraries.cudnn, &state.stream)
        })
    }

    pub fn cublas(&self) -> Result<&cublas::Handle> {
        self.cublas.get_or_try_init(|| {
            self.gpu.memory.make_headroom()?;
            cublas::Handle::new(self.gpu.libraries.cublas)
        })
    }

    /// Makes a stream's workspace at least this large, which may move it. Nothing may be running.
    pub fn reserve_workspace(&mut self, stream: usize, bytes: usize) -> Result<()> {
        let workspace = &mut self.streams[stream].workspace;
        let bytes = bytes.next_multiple_of(size_of::<f32>());
        if bytes > workspace.as_ref().map_or(0, Buffer::bytes) {
            let memory: Arc<dyn DeviceMemory> = self.gpu.memory.clone();
            *workspace = None;
            *workspace = Some(Buffer::with_bytes(Place::Device(&memory), bytes)?);
        }
        Ok(())
    }

    pub fn free_workspaces(&mut self) {
        self.streams.iter_mut().for_each(|state| state.workspace = None);
    }

    pub fn reserve_events(&mut self, count: usize) -> Result<()> {
        while self.events.len() < count {
            self.events.push(Event::new(self.gpu.context)?);
        }
        Ok(())
    }

    /// Makes the main stream wait for allocations and uploads.
    pub fn await_transfers(&mut self) -> Result<()> {
        self.gpu.memory.order_before(&self.streams[0].stream, &self.fence, &mut self.transfers_seen)
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        // The libraries destroy their handles in whichever context is current.
        let _ = self.gpu.context.bind();
    }
}
