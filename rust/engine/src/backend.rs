//! What the engine asks of a device.

use std::sync::Arc;

use strum::{Display, EnumString};

use crate::images::ImageWriter;
use crate::ir::ValueId;
use crate::memory::{BufferHandle, BufferOffset, DeviceMemory, Lineage};
use crate::plan::{Location, Plan, Stage, Target};
use crate::{Error, Result, ensure, error};

/// Where a net runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display)]
pub enum Device {
    #[strum(to_string = "CPU")]
    Cpu,
    /// A GPU, by its ordinal among those of the [provider in use](crate::context::gpu_provider).
    #[strum(to_string = "GPU {0}")]
    Gpu(usize),
}

/// The arithmetic of convolutions and matrix products. All other arithmetic is f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "lowercase", parse_err_ty = Error, parse_err_fn = unknown_precision)]
pub enum Precision {
    /// Exact f32.
    Fp32,
    /// Tensor cores may round the operands to 10 bits of mantissa.
    Tf32,
    /// As `Bf16`, with 10 bits of mantissa and values up to 65504. It is for inference on a GPU.
    Fp16,
    /// Two-dimensional convolutions, and the images between them, have 7 bits of mantissa. Their sums, the weights and
    /// the solver stay f32, and other products are as in `Tf32`; on the CPU, InnerProduct is bf16 in inference.
    Bf16,
    /// The layers that have a calibration multiply bytes. It is for inference on the CPU.
    Int8,
}

impl Precision {
    /// Those that any net can ask for. The others are for inference.
    pub const ALL: &[Self] = &[Self::Fp32, Self::Tf32, Self::Bf16];

    /// What a net gets on a backend. Loading quantised weights is a way of asking for int8.
    pub fn granted(backend: &dyn Backend, requested: Option<Self>, is_calibrated: bool) -> Result<Self> {
        ensure!(
            is_calibrated || requested != Some(Self::Int8),
            InvalidArgument,
            "int8 needs a calibration, and these weights have none: make them with `ferrocaffe quantize`, and load \
             them in the TEST phase"
        );
        if is_calibrated && matches!(requested, None | Some(Self::Int8)) && backend.target().mixed_precision.is_some() {
            return Ok(Self::Int8);
        }
        Ok(backend.precision(requested.filter(|&precision| precision != Self::Int8)))
    }
}

fn unknown_precision(name: &str) -> Error {
    error!(InvalidArgument, "unknown precision '{name}'; expected fp32, tf32, bf16, fp16 or int8")
}

/// What a GPU says of itself.
#[derive(Clone, Debug, Default)]
pub struct Properties {
    pub name: String,
    /// What the vendor calls [`Properties::version`], such as `compute capability`.
    pub version_label: &'static str,
    /// The device's feature level, such as `9.0`.
    pub version: String,
    /// The labels and values that `device_query` prints.
    pub listing: Vec<(&'static str, String)>,
}

/// A device that executes plans. One value serves every net of the process.
///
/// # Safety
/// The engine plans for [`Backend::target`], allocates from [`Backend::memory`], and gives both to the sessions that
/// [`Backend::open`] makes. So those must be able to run every plan for that target, in that memory, and neither answer
/// may change.
pub unsafe trait Backend: Send + Sync {
    fn device(&self) -> Device;

    /// The device for a person, such as `GPU 0: NVIDIA H200`.
    fn description(&self) -> String;

    /// The threads of the host that a pass keeps busy, if it has a pool of them.
    fn threads(&self) -> Option<usize> {
        None
    }

    /// Copies between slices of one length, with the help of those threads. It does not log.
    fn copy_on_host(&self, to: &mut [f32], from: &[f32]) {
        to.copy_from_slice(from);
    }

    /// Fails, with the first cause, once the device has had a fatal error.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// The sizes of the device's own memory now, if it has any.
    fn free_and_total_bytes(&self) -> Result<Option<(usize, usize)>> {
        Ok(None)
    }

    fn properties(&self) -> Result<Properties> {
        Ok(Properties::default())
    }

    /// The precision in effect when this one, or none, is asked for. [`Precision::granted`] deals with int8.
    fn precision(&self, _requested: Option<Precision>) -> Precision {
        Precision::Fp32
    }

    /// How plans for this backend are to be made.
    fn target(&self) -> Target;

    /// The device's own memory, or `None` if it works in host memory.
    fn memory(&self) -> Option<Arc<dyn DeviceMemory>> {
        None
    }

    /// What makes inputs of images in that memory, if the device does that better than the host.
    fn image_writer(&self) -> Option<&dyn ImageWriter> {
        None
    }

    /// Makes what one executing net needs for itself, such as streams and library handles.
    fn open(&self, precision: Precision) -> Result<Box<dyn Session>>;
}

/// One net's use of a backend. Its programs never run at the same time.
///
/// # Safety
/// The program that [`Session::compile`] returns must be for the plan that it was given, in its backend's memory.
pub unsafe trait Session: Send {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>>;

    /// Lets results in fp32 differ by rounding from run to run, if that is faster. It goes before the first plan.
    fn waive_repeatability(&mut self) {}
}

/// The buffers of one run. Equal bindings are the same memory, so a backend may replay what it recorded for them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bindings {
    /// One for each of the plan's `slots`; those that the stage does not touch are [`BufferHandle::NONE`].
    pub slots: Vec<BufferHandle>,
    /// Values between steps. It is kept from the main stage to the deferred one, and no longer.
    pub arena: BufferHandle,
    /// The results of the set-up stage. Other programs may be reading them too.
    pub constants: BufferHandle,
}

impl Bindings {
    /// Where a value is during a run. `loss` is the backend's own buffer for [`Location::Loss`].
    pub fn locate(&self, plan: &Plan, value: ValueId, loss: BufferHandle) -> BufferOffset {
        match plan.values[value].location {
            Location::Nowhere | Location::OnDemand(_) => BufferHandle::NONE.at(0),
            Location::Slot(index) => self.slots[index].at(0),
            Location::Arena(offset) => self.arena.at(offset),
            Location::Constants(offset) => self.constants.at(offset),
            Location::Loss => loss.at(0),
        }
    }
}

/// A plan, ready to run.
///
/// # Safety
/// [`Program::run`] may touch only the planned ranges of the bound buffers, and write only the stage's outputs.
/// It must have finished with them when it returns, even with an error. Their contents may be anything, and may change
/// during the run, since a binding can write to a blob at any time: no value may become an offset unchecked.
pub unsafe trait Program: Send {
    /// Gives the lineages of the stable values, by their ids, before the first run and whenever one has changed.
    /// Under those a backend may keep what it derives from them.
    fn note_lineages(&mut self, _lineages: &[Lineage]) {}

    /// Runs one stage to its end, and returns the loss that it wrote, or 0.
    ///
    /// The set-up stage runs when the constants are out of date. That may be never, if another program computes them.
    ///
    /// # Safety
    /// The plan must be as [`Plan::new`] made it for the backend's target. Every buffer that the stage touches must be
    /// allocated, in the backend's memory, with the size that the plan gives.
    unsafe fn run(&mut self, stage: Stage, bindings: &Bindings) -> Result<f32>;
}
