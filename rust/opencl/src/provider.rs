//! OpenCL as the engine, the doctor and the commands see it.

use std::sync::Arc;

use ferrocaffe_engine::provider::{Advice, Component, KernelVariant, Need, Provider};
use ferrocaffe_engine::{Backend, Precision, Result};

use crate::{AlgoFamily, OpenClBackend, Options, Preference, driver};

const COMPONENTS: [Component; 1] = [Component { name: "OpenCL driver", need: Need::Driver, inspect: driver::inspect }];

const ADVICE: Advice = Advice {
    started_with: "OpenCL's compiler",
    failed_start: "see that clinfo shows the device, run `ferrocaffe cache clear`, and install the newest driver",
    out_of_memory: "end other programs that use the GPU",
    wrong_results: "install the newest driver; if other devices agree, report it",
};

/// The provider of the devices that have an OpenCL driver.
pub struct OpenCl;

impl Provider for OpenCl {
    fn name(&self) -> &'static str {
        "opencl"
    }

    fn device_count(&self) -> Result<usize> {
        Ok(driver::devices()?.len())
    }

    fn open(&self, ordinal: usize) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(OpenClBackend::new(ordinal, Options::default())?))
    }

    fn components(&self) -> &[Component] {
        &COMPONENTS
    }

    fn advice(&self) -> &Advice {
        &ADVICE
    }

    fn path_setting(&self) -> Option<&'static str> {
        Some(driver::PATH_SETTING)
    }

    /// Every tile is a program of its own, and a phone takes long to compile them all.
    fn variants(&self, ordinal: usize, all: bool) -> Result<Vec<KernelVariant>> {
        let variant = |family| {
            let backend = OpenClBackend::new(
                ordinal,
                Options { preferred: Some(Preference { family, variant: None }), ..Options::default() },
            )?;
            Ok(KernelVariant {
                name: format!("{family:?}"),
                backend: Arc::new(backend),
                precisions: &[Precision::Fp32],
            })
        };
        AlgoFamily::ALL.into_iter().filter(|_| all).map(variant).collect()
    }
}
