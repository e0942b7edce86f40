//! A step's kernels, ready to launch, and the queue and scratch memory of a net that launches them.

use std::sync::Arc;

use ferrocaffe_engine::ir::ValueId;
use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::ALIGNMENT;
use ferrocaffe_engine::{BufferOffset, Result};

use crate::driver::{Kernel, Mem, Queue};
use crate::gpu::Gpu;
use crate::kernels::{Argument, Fault, Hardware, Launch, Operand};
use crate::memory::Scratch;

/// Where the mailbox has the code of a fault, and a refused index. The loss is at its start.
const FAULT_OFFSET: usize = ALIGNMENT;
const MAILBOX_WORDS: usize = FAULT_OFFSET / size_of::<u32>() + 2;

/// What one executing net has for itself.
pub(crate) struct Resources {
    pub gpu: Arc<Gpu>,
    pub queue: Queue,
    pub mailbox: Scratch,
    workspace: Option<Scratch>,
}

/// What a run has left in the mailbox.
pub(crate) struct Status {
    pub loss: f32,
    pub fault: Option<Fault>,
    pub refused: f32,
}

impl Resources {
    pub fn new(gpu: Arc<Gpu>) -> Result<Self> {
        let queue = gpu.memory.context.queue().map_err(|cause| gpu.memory.blame(cause))?;
        let mailbox = Scratch::new(&gpu.memory, MAILBOX_WORDS * size_of::<u32>())?;
        let resources = Self { gpu, queue, mailbox, workspace: None };
        resources.clear_mailbox().map(|()| resources)
    }

    pub fn clear_mailbox(&self) -> Result<()> {
        // SAFETY: that is the buffer's size.
        unsafe { self.gpu.memory.clear(self.mailbox.handle, self.mailbox.bytes) }
    }

    pub fn reserve_workspace(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.workspace.as_ref().map_or(0, |workspace| workspace.bytes) {
            // The old one goes first: both may not fit.
            self.workspace = None;
            self.workspace = Some(Scratch::new(&self.gpu.memory, bytes)?);
        }
        Ok(())
    }

    pub fn free_workspace(&mut self) {
        self.workspace = None;
    }

    pub fn finish(&self) -> Result<()> {
        self.gpu.memory.awaited(self.queue.finish())
    }

    /// Waits for the queue, and reads the mailbox.
    pub fn status(&self) -> Result<Status> {
        let (memory, mut words) = (&self.gpu.memory, [0_u32; MAILBOX_WORDS]);
        let mailbox = memory.buffer(self.mailbox.handle)?;
        // SAFETY: the array has the mailbox's size.
        memory.awaited(unsafe { self.queue.read(words.as_mut_ptr().cast(), &mailbox, 0, self.mailbox.bytes) })?;
        let [loss, .., code, refused] = words;
        Ok(Status { loss: f32::from_bits(loss), fault: Fault::from_code(code), refused: f32::from_bits(refused) })
    }
}

/// Each launch has a kernel of its own, which keeps its arguments. A warm pass thus only enqueues.
#[derive(Default)]
pub(crate) struct Routine {
    instances: Vec<Instance>,
    pub workspace_bytes: usize,
}

struct Instance {
    kernel: Kernel,
    buffers: Vec<BufferArgument>,
    _tables: Vec<Mem>,
    group: usize,
    groups: usize,
    /// The most work-groups that run without a pause for the watchdog.
    groups_at_once: usize,
}

struct BufferArgument {
    /// Of the buffer among the parameters. Its offset follows.
    index: u32,
    operand: Operand,
    is_half: bool,
    bound: Option<BufferOffset>,
}

impl Routine {
    /// The routine of the launches for the largest work-groups that all their kernels allow; `None` if there are none.
    pub fn new(
        gpu: &Gpu,
        mut hardware: Hardware,
        launches: impl Fn(&Hardware) -> Option<Vec<Launch>>,
    ) -> Result<Option<Self>> {
        while let Some(launches) = (hardware.group > 0).then(|| launches(&hardware)).flatten() {
            gpu.load(&launches)?;
            let instances = launches.iter().map(|launch| Instance::new(gpu, launch)).collect::<Result<Option<_>>>()?;
            if let Some(instances) = instances {
                let workspace_bytes = launches.iter().map(|launch| launch.workspace_bytes).max().unwrap_or(0);
                return Ok(Some(Self { instances, workspace_bytes }));
            }
            hardware.group /= 2;
        }
        Ok(None)
    }

    /// This routine, and then another that needs nothing of its workspace.
    pub fn then(mut self, next: Self) -> Self {
        self.instances.extend(next.instances);
        Self { workspace_bytes: self.workspace_bytes.max(next.workspace_bytes), ..self }
    }

    /// # Safety
    /// `locate` must give memory of the planned size for each of the step's values, and the workspace must be reserved.
    pub unsafe fn enqueue(&mut self, resources: &Resources, locate: &impl Fn(ValueId) -> BufferOffset) -> Result<()> {
        let (memory, mailbox) = (&resources.gpu.memory, resources.mailbox.handle);
        let place_of = |operand| match operand {
            Operand::Value(value) => locate(value),
            Operand::Workspace(offset) => {
                resources.workspace.as_ref().map(|own| own.handle).unwrap_or_default().at(offset)
            }
            Operand::Fault => mailbox.at(FAULT_OFFSET),
            // Not every driver takes a null buffer.
            Operand::Absent => mailbox.at(0),
        };
        for Instance { kernel, buffers, group, groups, groups_at_once, .. } in &mut self.instances {
            for BufferArgument { index, operand, is_half, bound } in buffers {
                let place = place_of(*operand);
                if bound.take() != Some(place) {
                    kernel.set_buffer(*index, &*memory.buffer(place.buffer)?)?;
                    let offset = (place.offset / ALIGNMENT) as u32 | u32::from(*is_half) << 31;
                    // SAFETY: an offset follows each buffer.
                    unsafe { kernel.set_words(*index + 1, &[offset])? };
                }
                *bound = Some(place);
            }
            for first in (0..*groups).step_by(*groups_at_once) {
                if first > 0 {
                    resources.queue.flush()?;
                }
                // SAFETY: the caller vouches for the buffers, which were just bound.
                unsafe { resources.queue.launch(kernel, first, (*groups - first).min(*groups_at_once), *group)? };
            }
        }
        Ok(())
    }
}

impl Instance {
    /// `None` if the kernel cannot run in work-groups of the launch's size.
    fn new(gpu: &Gpu, launch: &Launch) -> Result<Option<Self>> {
        let (mut kernel, group) = (gpu.kernel(launch)?, launch.source.group);
        if kernel.max_group()? < group {
            return Ok(None);
        }
        let (mut index, mut buffers, mut tables) = (0, Vec::new(), Vec::new());
        for argument in launch.arguments.iter() {
            match argument {
                &Argument::Buffer { operand, is_half } => {
                    buffers.push(BufferArgument { index, operand, is_half, bound: None })
                }
                // SAFETY: the arguments are those of the kernel's parameters.
                Argument::Struct(words) => unsafe { kernel.set_words(index, words)? },
                Argument::Table(words) => {
                    let table = gpu.memory.context.table(words).map_err(|cause| gpu.memory.blame(cause))?;
                    kernel.set_buffer(index, &table)?;
                    // SAFETY: as above.
                    unsafe { kernel.set_words(index + 1, &[0])? };
                    tables.push(table);
                }
            }
            index += if matches!(argument, Argument::Struct(_)) { 1 } else { 2 };
        }
        let slices = launch.products.div_ceil(gpu.hardware.launch_products).max(1);
        let groups_at_once = launch.groups.div_ceil(slices).max(1);
        Ok(Some(Self { kernel, buffers, _tables: tables, group, groups: launch.groups, groups_at_once }))
    }
}
