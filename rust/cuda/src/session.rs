//! What one executing net has to itself: streams, library handles and scratch memory.

use std::sync::Arc;

use ferrocaffe_engine::memory::{Buffer, DeviceMemory};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::{Address, Precision, Program, Result, Session};
use once_cell::unsync::OnceCell;
use parking_lot::Mutex;

use crate::driver::{Allocation, Event, Mailbox, Stream};
use crate::gpu::Gpu;
use crate::kernels::ARRIVAL_COUNTERS;
use crate::program::GpuProgram;
use crate::{cublas, cudnn};

/// The streams of a session.
pub(crate) const LANES: usize = 4;

/// How many closed sessions' resources a card keeps. Making handles takes milliseconds, and destroying them waits for
/// the whole card.
const MAX_IDLE: usize = 16;

pub(crate) struct GpuSession(pub Arc<Mutex<Resources>>);

impl GpuSession {
    pub fn new(gpu: Arc<Gpu>, precision: Precision) -> Result<Self> {
        gpu.context.bind()?;
        // One that a program still holds is not idle yet.
        let idle = gpu.idle.lock().extract_if(.., |resources| Arc::strong_count(resources) == 1).next();
        if let Some(resources) = idle {
            resources.lock().precision = precision;
            return Ok(Self(resources));
        }
        let resources = Resources {
            lanes: (0..LANES).map(|_| Lane::new(&gpu)).collect::<Result<_>>()?,
            events: Vec::new(),
            fence: Event::new(gpu.context)?,
            mailbox: Mailbox::new(gpu.context)?,
            cublas: OnceCell::new(),
            transfers_seen: 0,
            gpu,
            precision,
        };
        Ok(Self(Arc::new(Mutex::new(resources))))
    }
}

impl Drop for GpuSession {
    fn drop(&mut self) {
        let gpu = {
            let mut resources = self.0.lock();
            resources.lanes.iter_mut().for_each(|lane| lane.workspace = None);
            resources.gpu.clone()
        };
        let mut idle = gpu.idle.lock();
        if idle.len() < MAX_IDLE {
            idle.push(self.0.clone());
        }
    }
}

impl Session for GpuSession {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        Ok(Box::new(GpuProgram::new(plan, self.0.clone())?))
    }
}

/// A stream, with the scratch memory of whichever step is running on it.
pub(crate) struct Lane {
    // The handle is dropped before its stream.
    cudnn: OnceCell<cudnn::Handle>,
    pub stream: Stream,
    pub arrivals: Allocation,
    workspace: Option<Buffer>,
}

impl Lane {
    fn new(gpu: &Gpu) -> Result<Self> {
        let arrivals = Allocation::zeroed(&gpu.memory, ARRIVAL_COUNTERS * size_of::<u32>())?;
        Ok(Self { cudnn: OnceCell::new(), stream: Stream::new(gpu.context)?, arrivals, workspace: None })
    }

    pub fn workspace(&self) -> Address {
        self.workspace.as_ref().map_or(0, Buffer::address)
    }
}

pub(crate) struct Resources {
    pub gpu: Arc<Gpu>,
    pub precision: Precision,
    pub lanes: Vec<Lane>,
    /// For steps that other lanes wait for.
    pub events: Vec<Event>,
    /// For waits that are enqueued as soon as it is recorded.
    pub fence: Event,
    pub mailbox: Mailbox,
    cublas: OnceCell<cublas::Handle>,
    transfers_seen: u64,
}

impl Resources {
    pub fn cudnn(&self, lane: usize) -> Result<&cudnn::Handle> {
        let lane = &self.lanes[lane];
        lane.cudnn.get_or_try_init(|| {
            self.gpu.memory.make_headroom()?;
            cudnn::Handle::new(self.gpu.libraries.cudnn, &lane.stream)
        })
    }

    pub fn cublas(&self) -> Result<&cublas::Handle> {
        self.cublas.get_or_try_init(|| {
            self.gpu.memory.make_headroom()?;
            cublas::Handle::new(self.gpu.libraries.cublas)
        })
    }

    /// Makes a lane's workspace at least this large, which may move it. Nothing may be running.
    pub fn reserve_workspace(&mut self, lane: usize, bytes: usize) -> Result<()> {
        let workspace = &mut self.lanes[lane].workspace;
        let floats = bytes.div_ceil(size_of::<f32>());
        if floats > workspace.as_ref().map_or(0, Buffer::capacity) {
            let memory: Arc<dyn DeviceMemory> = self.gpu.memory.clone();
            *workspace = None;
            *workspace = Some(Buffer::new(Some(&memory), floats)?);
        }
        Ok(())
    }

    pub fn reserve_events(&mut self, count: usize) -> Result<()> {
        while self.events.len() < count {
            self.events.push(Event::new(self.gpu.context)?);
        }
        Ok(())
    }

    /// Makes the first lane, from which the others fork, wait for allocations and uploads.
    pub fn await_transfers(&mut self) -> Result<()> {
        self.gpu.memory.order_before(&self.lanes[0].stream, &self.fence, &mut self.transfers_seen)
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        // The libraries destroy their handles in whichever context is current.
        let _ = self.gpu.context.bind();
    }
}
