//! A list of tests, some of which need what the host may lack.

use std::env;
use std::process::ExitCode;
use std::sync::{Arc, LazyLock};

use ferrocaffe_cpu::{InstructionSet, backend_with};
use ferrocaffe_engine::provider::Provider;
use ferrocaffe_engine::reference::Reference;
use ferrocaffe_engine::{Backend, Device, NetOptions, Precision, context};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::environment;
use crate::retargeted::Retargeted;
use crate::simulated::Simulated;

/// The result of a test, or of a part of one.
pub type Outcome<T = ()> = Result<T, Failed>;

/// What runs a test's nets. Only tests on a real GPU have `gpu` in their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Executor {
    /// Plain loops on the unfused graph: the oracle.
    Reference,
    /// Plain loops on plans and a memory like a GPU's, which tests the planner and the storage on any host.
    Fused,
    /// With the processor's best instructions.
    Cpu,
    /// With lesser instructions, and an odd number of threads.
    Avx2,
    Portable,
    /// The CPU, taking every batch item by item, as it does large ones in parts.
    Parted,
    /// The first GPU of the back end that the settings choose.
    Gpu,
    /// The same, for what only CUDA has.
    Cuda,
    GpuTf32,
}

impl Executor {
    /// All that compute in full f32.
    pub const EXACT: [Self; 4] = [Self::Reference, Self::Fused, Self::Cpu, Self::Gpu];
    /// Those that optimise, in full f32.
    pub const OPTIMISED: [Self; 3] = [Self::Fused, Self::Cpu, Self::Gpu];
    /// Those that users have, in full f32.
    pub const DEVICES: [Self; 2] = [Self::Cpu, Self::Gpu];
    /// What the CPU does only on other hosts, or with large batches.
    pub const OTHER_CPUS: [Self; 3] = [Self::Avx2, Self::Portable, Self::Parted];

    pub fn name(self) -> &'static str {
        match self {
            Self::Reference => "reference",
            Self::Fused => "fused",
            Self::Cpu => "cpu",
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
            Self::Parted => "parted",
            Self::Gpu | Self::Cuda => "gpu",
            Self::GpuTf32 => "gpu_tf32",
        }
    }

    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Gpu | Self::Cuda | Self::GpuTf32)
    }

    pub fn options(self) -> NetOptions {
        fn cpu(instructions: InstructionSet) -> Arc<dyn Backend> {
            backend_with(instructions, 3).expect("the processor should have the instructions")
        }
        static AVX2: LazyLock<Arc<dyn Backend>> = LazyLock::new(|| cpu(InstructionSet::Avx2));
        static PORTABLE: LazyLock<Arc<dyn Backend>> = LazyLock::new(|| cpu(InstructionSet::Portable));
        static PARTED: LazyLock<Arc<dyn Backend>> = LazyLock::new(|| Retargeted::parting_at(1));
        let on = |device, precision| NetOptions { device: Some(device), precision: Some(precision), backend: None };
        let on_backend = |backend: Arc<dyn Backend>| NetOptions { backend: Some(backend), ..NetOptions::default() };
        match self {
            Self::Reference => on_backend(Arc::new(Reference::default())),
            Self::Fused => on_backend(Arc::new(Simulated)),
            Self::Cpu => on(Device::Cpu, Precision::Fp32),
            Self::Avx2 => on_backend(AVX2.clone()),
            Self::Portable => on_backend(PORTABLE.clone()),
            Self::Parted => on_backend(PARTED.clone()),
            Self::Gpu | Self::Cuda => on(Device::Gpu(0), Precision::Fp32),
            Self::GpuTf32 => on(Device::Gpu(0), Precision::Tf32),
        }
    }
}

/// Something without which a test is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Avx2,
    Gpu,
    /// A GPU whose back end is CUDA.
    Cuda,
    /// A device of OpenCL, whichever back end is chosen, and even a CPU if the settings admit those.
    OpenCl,
    /// A GPU that nothing else uses, not even other tests.
    GpuAlone,
    NoGpu,
    /// A host without NVIDIA's driver.
    NoCuda,
    /// Two cores, and leave to give a child process mounts of its own.
    PrivateMounts,
    /// The sources, which a bundle lacks, and so a C compiler.
    Checkout,
    Shared,
    RealCaffe,
    OnnxRuntime,
    OpenNsfw,
}

impl Need {
    fn absence(self) -> Option<String> {
        static NO_GPU: LazyLock<Option<String>> =
            LazyLock::new(|| context::gpu_count().err().map(|cause| cause.to_string()));
        match self {
            Self::Avx2 => (!InstructionSet::Avx2.is_available()).then(|| "the processor lacks AVX2".to_owned()),
            Self::Gpu => NO_GPU.clone(),
            Self::Cuda => NO_GPU.clone().or_else(|| (!is_cuda()).then(|| "the GPU's back end is not CUDA".to_owned())),
            Self::OpenCl => ferrocaffe_opencl::OpenCl.device_count().err().map(|cause| cause.to_string()),
            Self::GpuAlone if !self.is_required() => Some("FERROCAFFE_GPU_ALONE is not 1".to_owned()),
            Self::GpuAlone => NO_GPU.clone(),
            Self::NoGpu => NO_GPU.is_none().then(|| "this host has a GPU".to_owned()),
            Self::NoCuda => ferrocaffe_cuda::Cuda.is_installed().then(|| "this host has CUDA's driver".to_owned()),
            Self::PrivateMounts => environment::private_mounts().err(),
            Self::Checkout => environment::checkout().err(),
            Self::Shared => environment::shared().err(),
            Self::RealCaffe => environment::real_caffe().err(),
            Self::OpenNsfw => environment::open_nsfw().err(),
            Self::OnnxRuntime => environment::onnx_python().err(),
        }
    }

    fn is_required(self) -> bool {
        let is = |variable, value| env::var(variable).is_ok_and(|given| given == value);
        match self {
            Self::Gpu => is("FERROCAFFE_REQUIRE_GPU", "1"),
            Self::NoCuda => false,
            Self::Cuda => Self::Gpu.is_required() && is_cuda(),
            Self::OpenCl => is("FERROCAFFE_REQUIRE_OPENCL", "1"),
            Self::GpuAlone => is("FERROCAFFE_GPU_ALONE", "1"),
            Self::Avx2 | Self::NoGpu | Self::PrivateMounts | Self::Checkout | Self::OpenNsfw => false,
            Self::Shared | Self::RealCaffe | Self::OnnxRuntime => is("CI", "true"),
        }
    }
}

fn is_cuda() -> bool {
    context::gpu_provider().is_ok_and(|provider| provider.name() == "cuda")
}

/// The tests of one executable.
pub struct Suite {
    trials: Vec<Trial>,
}

impl Default for Suite {
    fn default() -> Self {
        ferrocaffe::init();
        Self { trials: Vec::new() }
    }
}

impl Suite {
    pub fn add(&mut self, name: &str, test: impl FnOnce() -> Outcome + Send + 'static) {
        self.add_needing(&[], name, test);
    }

    pub fn add_needing(&mut self, needs: &[Need], name: &str, test: impl FnOnce() -> Outcome + Send + 'static) {
        self.add_skippable(needs, name, || test().map(|()| Completion::Completed));
    }

    /// Adds a test that may find only as it runs that it must be skipped.
    pub fn add_skippable(
        &mut self,
        needs: &[Need],
        name: &str,
        test: impl FnOnce() -> Outcome<Completion> + Send + 'static,
    ) {
        let absent = needs.iter().filter_map(|need| Some((need.is_required(), need.absence()?))).max();
        self.trials.push(match absent {
            None => Trial::ignorable_test(name, test),
            Some((required, cause)) => Trial::test(name, move || Err(cause.into())).with_ignored_flag(!required),
        });
    }

    /// Adds `name::executor` for each executor.
    pub fn add_on(
        &mut self,
        executors: &[Executor],
        name: &str,
        test: impl Fn(Executor) -> Outcome + Clone + Send + 'static,
    ) {
        for &executor in executors {
            let needs: &[Need] = match executor {
                Executor::Avx2 => &[Need::Avx2],
                Executor::Cuda | Executor::GpuTf32 => &[Need::Cuda],
                _ if executor.is_gpu() => &[Need::Gpu],
                _ => &[],
            };
            let test = test.clone();
            self.add_needing(needs, &format!("{name}::{}", executor.name()), move || test(executor));
        }
    }

    /// Runs the tests that the command line selects.
    pub fn run(self) -> ExitCode {
        libtest_mimic::run(&Arguments::from_args(), self.trials).exit_code()
    }
}
