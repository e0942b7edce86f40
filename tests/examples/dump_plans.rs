//! Writes the plans and the GPU kernels of nets into a folder, without running them or needing a GPU.
//!
//! A change that should alter neither is checked by comparing the folders from before and after it:
//!
//!     cargo run --example dump_plans -- FOLDER NET.prototxt...

use std::collections::BTreeSet;
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;
use std::{env, fs};

use ferrocaffe_cuda::kernels::{self, Card};
use ferrocaffe_engine::plan::{Plan, Target};
use ferrocaffe_engine::{
    Backend, Bindings, Device, Net, NetOptions, Phase, Precision, Program, Result, Session, Solver,
};
use ferrocaffe_proto::files;
use ferrocaffe_proto::schema::{NetParameter, SolverParameter};
use parking_lot::Mutex;

/// A backend that keeps the plans that it is given, and runs none.
#[derive(Clone)]
struct Recorder {
    target: Target,
    plans: Arc<Mutex<Vec<Arc<Plan>>>>,
}

// SAFETY: its programs touch no memory.
unsafe impl Backend for Recorder {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn description(&self) -> String {
        "no device".to_owned()
    }

    fn precision(&self, requested: Option<Precision>) -> Precision {
        requested.unwrap_or(Precision::Fp32)
    }

    fn target(&self) -> Target {
        self.target
    }

    fn open(&self, _: Precision) -> Result<Box<dyn Session>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: as above.
unsafe impl Session for Recorder {
    fn compile(&mut self, plan: Arc<Plan>) -> Result<Box<dyn Program>> {
        self.plans.lock().push(plan);
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: it touches no memory.
unsafe impl Program for Recorder {
    unsafe fn run(&mut self, _: ferrocaffe_engine::plan::Stage, _: &Bindings) -> Result<f32> {
        Ok(0.0)
    }
}

/// Inference, both passes as two calls and as one, and a solver's step.
fn run_passes(definition: &NetParameter, options: &NetOptions) -> Result<()> {
    Net::new(definition, options.clone())?.forward()?;
    let mut net_param = definition.clone();
    net_param.state.get_or_insert_default().set_phase(Phase::Train);
    let (lr_policy, momentum) = (Some("fixed".to_owned()), Some(0.9));
    let param = SolverParameter { net_param: Some(net_param), lr_policy, momentum, ..SolverParameter::default() };
    let solver = Solver::new(&param, options.clone())?;
    solver.net().forward()?;
    solver.net().forward_backward()?;
    solver.step(1).map(drop)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    ferrocaffe::init();
    let mut arguments = env::args().skip(1);
    let folder = arguments.next().ok_or("usage: dump_plans FOLDER NET.prototxt...")?;
    let (cpu, gpu) =
        (ferrocaffe_cpu::backend_with(ferrocaffe_cpu::InstructionSet::Portable, 2)?.target(), ferrocaffe_cuda::TARGET);
    let (mut plans, mut sources) = (String::new(), BTreeSet::new());
    for path in arguments {
        let definition = files::read_net(Path::new(&path))?;
        let on_gpu = [Precision::Fp32, Precision::Tf32, Precision::Bf16].map(|precision| ("gpu", gpu, precision));
        for (device, target, precision) in [("cpu", cpu, Precision::Fp32)].into_iter().chain(on_gpu) {
            let recorder = Recorder { target, plans: Arc::default() };
            let options =
                NetOptions { backend: Some(Arc::new(recorder.clone())), precision: Some(precision), device: None };
            let ending = if run_passes(&definition, &options).is_ok() { "" } else { ", until an error" };
            writeln!(plans, "== {path} on the {device} in {precision}{ending}")?;
            for plan in recorder.plans.lock().iter() {
                write!(plans, "{plan}")?;
                for step in (0..plan.steps.len()).filter(|_| device == "gpu") {
                    for launch in kernels::launches(plan, step, &Card::H100).unwrap_or_default() {
                        // Only what is generated: the rest of the text is in `kernels/cuda`.
                        let (generated, mut hasher) = (launch.source.generated().to_owned(), DefaultHasher::new());
                        generated.hash(&mut hasher);
                        writeln!(plans, "  step {step}: {} {:016x}", launch.entry, hasher.finish())?;
                        sources.insert(generated);
                    }
                }
            }
        }
    }
    fs::create_dir_all(&folder)?;
    fs::write(Path::new(&folder).join("plans.txt"), plans)?;
    Ok(fs::write(Path::new(&folder).join("kernels.txt"), Vec::from_iter(sources).join("\n"))?)
}
