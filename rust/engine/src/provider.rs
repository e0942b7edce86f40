//! A family of GPUs, such as CUDA's: how to find and open them, and what the doctor needs to examine them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::solver::{AllReduce, Barrier, Connect};
use crate::{Backend, Error, Precision, Result, error};

/// The source of one family's backends. [`context::install`](crate::context::install) registers it.
pub trait Provider: Send + Sync {
    /// In lower case, such as `cuda`.
    fn name(&self) -> &'static str;

    /// Whether the family's driver is here. A broken one counts, so that its fault is reported.
    fn is_installed(&self) -> bool {
        let mut drivers = self.components().iter().filter(|component| component.need == Need::Driver);
        !drivers.any(|driver| (driver.inspect)().is_err_and(|obstacle| obstacle.is_absence))
    }

    /// The number of devices, at least 1, or why none is usable. It takes nothing on any device.
    fn device_count(&self) -> Result<usize>;

    /// Initialises a device, and checks that it works.
    fn open(&self, ordinal: usize) -> Result<Arc<dyn Backend>>;

    /// The driver and the libraries, in the order of loading.
    fn components(&self) -> &[Component];

    fn advice(&self) -> &Advice;

    /// The setting that names the folders to search first for the libraries.
    fn path_setting(&self) -> Option<&'static str> {
        None
    }

    /// Backends that force the product kernels which autotuning may never choose; or, with `all`, every one.
    fn variants(&self, _ordinal: usize, _all: bool) -> Result<Vec<KernelVariant>> {
        Ok(Vec::new())
    }

    /// An all-reduce between distinct devices of this process, one for each rank, if there is one that avoids the host.
    fn connect(&self, _backends: &[Arc<dyn Backend>]) -> Result<Option<Connect>> {
        Ok(None)
    }

    /// Starts listening for the ranks of a new [`ProcessGroup`], and returns its id.
    fn new_group_id(&self) -> Result<Vec<u8>> {
        Err(error!(Device, "the {} back end has no all-reduce between processes", self.name()))
    }

    /// Returns when all ranks have joined. Aborting the barrier ends any wait.
    fn join(&self, _: ProcessGroup<'_>, _rank: usize, _: &dyn Backend, _: Arc<Barrier>) -> Result<Box<dyn AllReduce>> {
        Err(error!(InvalidArgument, "that is not the id of a group"))
    }
}

/// What the ranks of an all-reduce between processes must agree on.
pub struct ProcessGroup<'a> {
    pub id: &'a [u8],
    pub size: usize,
    /// How long a rank waits for the others.
    pub timeout: Duration,
}

/// A driver or a library that a provider loads.
#[derive(Clone, Copy, Debug)]
pub struct Component {
    pub name: &'static str,
    pub need: Need,
    /// Loads it, and checks its version. No device is touched.
    pub inspect: fn() -> Result<Installed, Obstacle>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// The other components cannot be loaded without it.
    Driver,
    /// No device is usable without it.
    Library,
    /// Only some jobs need it.
    Optional,
    /// Only the setting `decoder` needs it.
    Decoder,
}

/// A component that is loaded and fit for use.
#[derive(Clone, Debug)]
pub struct Installed {
    pub version: String,
    pub path: PathBuf,
}

/// Why a component cannot be used, and what to do about it.
#[derive(Clone, Debug)]
pub struct Obstacle {
    pub cause: String,
    pub remedy: String,
    /// Nothing is broken: this process is shown no device.
    pub is_absence: bool,
}

impl From<Obstacle> for Error {
    fn from(Obstacle { cause, remedy, .. }: Obstacle) -> Self {
        error!(Device, "no usable GPU: {cause}; {remedy}")
    }
}

/// The parts of the doctor's messages that name a vendor's tools.
#[derive(Clone, Copy, Debug)]
pub struct Advice {
    /// The libraries that opening a device starts.
    pub started_with: &'static str,
    /// The remedy for a device that cannot be opened.
    pub failed_start: &'static str,
    /// The remedy for a full device.
    pub out_of_memory: &'static str,
    /// The remedy for a device that changes data or computes wrongly.
    pub wrong_results: &'static str,
}

/// A backend that runs convolutions and matrix products with one family of kernels wherever it can.
pub struct KernelVariant {
    pub name: String,
    pub backend: Arc<dyn Backend>,
    /// Those that are worth testing.
    pub precisions: &'static [Precision],
}
