//! Averages gradients across GPUs with NCCL, while the backward pass is still running.
//!
//! Each bucket is packed into a buffer of our own, averaged there in one call, and unpacked. Those three run on a stream
//! each, so NCCL never touches a blob's memory, and a kernel that waits for a lost peer holds up nothing else.

mod communicator;

use std::sync::Arc;
use std::time::Duration;

use communicator::Communicator;
pub(crate) use communicator::installed;
use ferrocaffe_engine::memory::{DeviceMemory, DeviceView};
use ferrocaffe_engine::solver::{AllReduce, Barrier, Bucket};
use ferrocaffe_engine::{Access, Address, Backend, Device, Result, ensure, error};
use parking_lot::Mutex;

use crate::driver::{Context, Event, Stream, gate, gated};
use crate::overlap::{self, BucketMemory};

const FLOAT: usize = size_of::<f32>();
/// In elements. NCCL is fastest on aligned memory.
const BUCKET_ALIGNMENT: usize = 64;

/// What all the ranks of a group must agree on.
#[derive(Clone)]
pub struct Group {
    /// From [`new_id`], in a process that lives until all have joined.
    pub id: [u8; 128],
    pub size: usize,
    /// How long a rank waits for the others.
    pub timeout: Duration,
}

/// Starts listening for the ranks of a new group.
pub fn new_id() -> Result<[u8; 128]> {
    Ok(communicator::unique_id()?.0)
}

impl Group {
    /// Returns when all have joined. The barrier is that of the ranks in this process; aborting it ends any wait.
    pub fn join(&self, rank: usize, backend: &dyn Backend, barrier: Arc<Barrier>) -> Result<Box<dyn AllReduce>> {
        ensure!(rank < self.size, InvalidArgument, "a group of {} has no rank {rank}", self.size);
        let (Device::Gpu(ordinal), Some(memory)) = (backend.device(), backend.memory()) else {
            return Err(error!(Device, "NCCL needs a GPU, but the net runs on the CPU"));
        };
        let context = Context::new(ordinal)?;
        context.bind()?;
        let stream = || Stream::high_priority(context);
        let link = Link {
            streams: [stream()?, stream()?, stream()?],
            events: Vec::new(),
            staging: None,
            communicator: Communicator::new(self, rank, context, barrier)?,
            context,
        };
        Ok(Box::new(Nccl { link: Arc::new(Mutex::new(link)), memory }))
    }
}

struct Nccl {
    link: Arc<Mutex<Link>>,
    memory: Arc<dyn DeviceMemory>,
}

impl AllReduce for Nccl {
    fn average(&mut self, buckets: &[Bucket]) -> Result<()> {
        let (mut views, mut memories) = (Vec::new(), Vec::new());
        for bucket in buckets {
            let mut parts = Vec::new();
            for (_, values) in &bucket.0 {
                let view = DeviceView::new(values, &self.memory, Access::Write)?;
                parts.push((view.address()?, values.len()));
                views.push(view);
            }
            memories.push(BucketMemory { events: Vec::new(), parts });
        }
        self.link.lock().average(&memories)
    }

    fn average_during(&mut self, pass: &dyn Fn() -> Result<f32>, buckets: &[Bucket]) -> Result<f32> {
        let link = self.link.clone();
        match overlap::offer(buckets, Box::new(move |memories| link.lock().average(memories)), pass)? {
            (loss, true) => Ok(loss),
            (loss, false) => self.average(buckets).map(|()| loss),
        }
    }
}

struct Link {
    /// It ends first, while its stream and its memory are still there.
    communicator: Communicator,
    /// For packing, averaging and unpacking.
    streams: [Stream; 3],
    /// For each bucket: it is packed, and it is averaged.
    events: Vec<[Event; 2]>,
    staging: Option<Staging>,
    context: Context,
}

impl Link {
    /// The buckets' memory must be allocated. It is no longer in use when this returns, even with an error.
    fn average(&mut self, memories: &[BucketMemory<'_>]) -> Result<()> {
        self.context.bind()?;
        let barrier = self.communicator.barrier.clone();
        let places = self.reserve(memories).and_then(|places| barrier.wait().map(|()| places));
        // The ranks of this process have all stopped allocating, and the gate stops its other threads.
        let _closure = (places.is_ok() && barrier.size() > 1).then(gate::close);
        let outcome = places.and_then(|places| self.exchange(memories, &places));
        if let Err(cause) = &outcome {
            // The others keep the gate closed until they hear of it, and this rank has memory to free.
            barrier.abort(cause.clone());
            self.communicator.abort();
            // Should the abort have hung, a kernel still has this memory.
            std::mem::forget(self.staging.take());
        }
        let [packing, _, unpacking] = &self.streams;
        outcome.and(packing.synchronise()).and(unpacking.synchronise())
    }

    /// Nothing in here may need a pass of the gate.
    fn exchange(&mut self, memories: &[BucketMemory<'_>], places: &[(Address, usize)]) -> Result<()> {
        let [packing, averaging, unpacking] = &self.streams;
        let buckets = || memories.iter().zip(places).zip(&self.events);
        for ((memory, &(address, count)), [packed, averaged]) in buckets() {
            memory.events.iter().try_for_each(|ready| packing.wait(ready))?;
            // SAFETY: the caller vouches for the parts, and the place was reserved for them.
            unsafe {
                laid_out(memory, address).try_for_each(|(part, staged, bytes)| packing.copy(staged, part, bytes))?;
                averaging.follow(packing, packed)?;
                self.communicator.average(address, count, averaging)?;
            }
            averaging.record(averaged)?;
        }
        for ((memory, &(address, _)), [_, averaged]) in buckets() {
            self.communicator.wait("averaging gradients", &|| averaged.has_happened())?;
            for (part, staged, bytes) in laid_out(memory, address) {
                // SAFETY: as above.
                unsafe { unpacking.copy(part, staged, bytes)? };
            }
        }
        Ok(())
    }

    /// The address and the number of elements of each bucket in the staging buffer.
    fn reserve(&mut self, memories: &[BucketMemory<'_>]) -> Result<Vec<(Address, usize)>> {
        while self.events.len() < memories.len() {
            self.events.push([Event::new(self.context)?, Event::new(self.context)?]);
        }
        let counts = memories.iter().map(|memory| memory.parts.iter().map(|(_, count)| count).sum::<usize>());
        let room = |count: usize| count.next_multiple_of(BUCKET_ALIGNMENT) * FLOAT;
        let bytes = counts.clone().map(room).sum();
        let staging = self.staging.take().filter(|staging| staging.bytes >= bytes);
        let staging = staging.map_or_else(|| Staging::new(self.context, bytes), Ok)?;
        let mut next = self.staging.insert(staging).address;
        let place = |count| {
            next += room(count);
            (next - room(count), count)
        };
        Ok(counts.map(place).collect())
    }
}

/// Each part's own address, that in the staging buffer, and its bytes.
fn laid_out(memory: &BucketMemory<'_>, start: Address) -> impl Iterator<Item = (Address, Address, usize)> {
    let sizes = memory.parts.iter().map(|&(part, count)| (part, count * FLOAT));
    sizes.scan(start, |next, (part, bytes)| Some((part, std::mem::replace(next, *next + bytes), bytes)))
}

/// Plain device memory. Other GPUs of the process may write to it directly, which a pool's memory does not allow.
struct Staging {
    context: Context,
    address: Address,
    bytes: usize,
}

impl Staging {
    fn new(context: Context, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { gated!(cuMemAlloc_v2(&mut address, bytes.max(1))) }
            .map_err(|error| error.within(format_args!("a buffer of {bytes} bytes for averaging gradients")))?;
        Ok(Self { context, address: address as Address, bytes })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: it is ours, and every exchange has finished with it.
        let _ = self.context.bind().and_then(|()| unsafe { gated!(cuMemFree_v2(self.address as u64)) });
    }
}
