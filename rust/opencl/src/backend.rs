//! A device as the engine sees it.

use std::sync::Arc;

use ferrocaffe_engine::memory::DeviceMemory;
use ferrocaffe_engine::plan::{Limits, Plan, Target};
use ferrocaffe_engine::{Backend, Device, Precision, Program, Properties, Result, Session, ensure, error};
use parking_lot::Mutex;

use crate::algo::Preference;
use crate::driver::{self, DeviceInfo};
use crate::gpu::{self, Gpu};
use crate::kernels::{self, Hardware};
use crate::platform::SignalGuard;
use crate::program::OpenClProgram;
use crate::routine::{Resources, Routine};

/// What tests and the doctor change, to be sure to reach each kernel.
#[derive(Clone, Copy)]
pub struct Options {
    pub preferred: Option<Preference>,
    /// What to take the device for. It may only understate the device's limits.
    pub hardware: fn(Hardware) -> Hardware,
}

impl Default for Options {
    fn default() -> Self {
        Self { preferred: None, hardware: |hardware| hardware }
    }
}

/// One device. All that it took there is given back when it and its nets are gone.
pub struct OpenClBackend {
    gpu: Arc<Gpu>,
}

impl OpenClBackend {
    /// Initialises a device and tries it, so that a fault shows where the device is chosen and not in some later pass.
    pub fn new(ordinal: usize, options: Options) -> Result<Self> {
        let devices = driver::devices()?;
        let count = devices.len();
        ensure!(ordinal < count, Device, "there is no GPU {ordinal}: this host has {count}, numbered from 0");
        let _signals = SignalGuard::new();
        let open = |device| {
            let hardware = (options.hardware)(gpu::hardware_of(device));
            let gpu = Arc::new(Gpu::open(ordinal, device, hardware, options.preferred)?);
            smoke_test(&gpu).map(|()| Self { gpu })
        };
        let device = devices[ordinal];
        open(device).map_err(|error| error.within(format_args!("GPU {ordinal} ({}) cannot be used", device.name)))
    }

    /// How many steps have been compiled to an algorithm of the preferred family.
    pub fn preferred_steps(&self) -> usize {
        self.gpu.turns.count()
    }

    fn info(&self) -> &DeviceInfo {
        self.gpu.memory.device
    }
}

/// A kernel must compile, run and report.
fn smoke_test(gpu: &Arc<Gpu>) -> Result<()> {
    const ANSWER: f32 = 42.0;
    let resources = Resources::new(gpu.clone())?;
    let routine = Routine::new(gpu, gpu.hardware, |hardware| Some(vec![kernels::trial(hardware, ANSWER)]))?;
    let mut routine = routine.ok_or_else(|| error!(Device, "a trial kernel fits no work-group"))?;
    gpu.memory.finish()?;
    // SAFETY: the kernel touches only the mailbox.
    unsafe { routine.enqueue(&resources, &|_| resources.mailbox.handle.at(0))? };
    let answer = resources.status()?.loss;
    ensure!(answer == ANSWER, Device, "a trial kernel gave {answer} instead of {ANSWER}");
    Ok(())
}

// SAFETY: the target and the memory are fixed, and sessions run on the device that has that memory.
unsafe impl Backend for OpenClBackend {
    fn device(&self) -> Device {
        Device::Gpu(self.gpu.memory.ordinal)
    }

    fn description(&self) -> String {
        let kind = if self.info().is_gpu { "OpenCL" } else { "OpenCL, not a real GPU" };
        format!("{}: {} ({kind})", self.device(), self.info().name)
    }

    fn check(&self) -> Result<()> {
        self.gpu.memory.check_alive()
    }

    fn free_and_total_bytes(&self) -> Result<Option<(usize, usize)>> {
        Ok(Some((self.gpu.memory.free_bytes(), self.info().global_bytes)))
    }

    fn properties(&self) -> Result<Properties> {
        let info = self.info();
        let version = format!("{}.{}", info.version.major, info.version.minor);
        let yes_or_no = |holds| if holds { "Yes" } else { "No" }.to_owned();
        let listing = vec![
            ("Name", info.name.clone()),
            ("Vendor", info.vendor.clone()),
            ("Platform", info.platform.clone()),
            ("OpenCL version", version.clone()),
            ("Driver version", info.driver_version.clone()),
            ("Is a GPU", yes_or_no(info.is_gpu)),
            ("Total global memory", info.global_bytes.to_string()),
            ("Largest allocation", info.allocation_bytes.to_string()),
            ("Shares the host's memory", yes_or_no(info.shares_host_memory)),
            ("Local memory per work-group", info.local_bytes.to_string()),
            ("Largest work-group", info.max_group.to_string()),
            ("Compute units", info.compute_units.to_string()),
            ("Clock rate in MHz", info.megahertz.to_string()),
            ("Subgroups", yes_or_no(self.gpu.hardware.has_subgroups)),
            ("Denormal numbers", yes_or_no(info.has_denormals)),
            ("Takes cached kernels", yes_or_no(!self.gpu.binaries.has_crashed())),
        ];
        Ok(Properties { name: info.name.clone(), version_label: "OpenCL", version, listing })
    }

    /// Every device can store halves, even one that cannot compute with them.
    fn precision(&self, requested: Option<Precision>) -> Precision {
        requested.filter(|&precision| precision == Precision::Fp16).unwrap_or(Precision::Fp32)
    }

    fn target(&self) -> Target {
        Target { limits: Limits { allocation_bytes: self.info().allocation_bytes, ..Limits::DEFAULT }, ..crate::TARGET }
    }

    fn memory(&self) -> Option<Arc<dyn DeviceMemory>> {
        Some(self.gpu.memory.clone())
    }

    fn open(&self, _: Precision) -> Result<Box<dyn Session>> {
        Ok(Box::new(OpenClSession(Arc::new(Mutex::new(Resources::new(self.gpu.clone())?)))))
    }
}

struct OpenClSession(Arc<Mutex<Resources>>);

// SAFETY: the program holds the plan that it was made from.
unsafe impl Session for OpenClSession {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        Ok(Box::new(OpenClProgram::new(plan, self.0.clone())?))
    }
}
