//! Shows where a net's time goes on a GPU: its plan, the autotuning, the time of each step alone, and the whole pass.
//! Without a GPU it prints the plan.
//!
//!     cargo run --release -p ferrocaffe-cuda --example profile -- NET.prototxt forward|backward PRECISION info|debug|trace

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrocaffe_engine::plan::{Plan, Stage, Target};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Backend, Bindings, Device, Net, NetOptions, Phase, Precision, Program, Session, memory};

const MEASUREMENT: Duration = Duration::from_millis(400);
const WARM_UP: usize = 4;

struct Printer;

impl log::Log for Printer {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        println!("{}", record.args());
    }

    fn flush(&self) {}
}

/// Plans as a GPU does, and runs nothing.
struct Planner;

// SAFETY: its programs touch no memory.
unsafe impl Backend for Planner {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn description(&self) -> String {
        "no device".into()
    }

    fn precision(&self, requested: Option<Precision>) -> Precision {
        requested.unwrap_or(Precision::Tf32)
    }

    fn target(&self) -> Target {
        ferrocaffe_cuda::TARGET
    }

    fn open(&self, _: Precision) -> ferrocaffe_engine::Result<Box<dyn Session>> {
        Ok(Box::new(Self))
    }
}

// SAFETY: as above.
unsafe impl Session for Planner {
    fn compile(&mut self, _: Arc<Plan>) -> ferrocaffe_engine::Result<Box<dyn Program>> {
        Ok(Box::new(Self))
    }
}

// SAFETY: it touches no memory.
unsafe impl Program for Planner {
    unsafe fn run(&mut self, _: Stage, _: &Bindings) -> ferrocaffe_engine::Result<f32> {
        Ok(0.0)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, mode, precision, level] = &arguments[..] else {
        return Err("usage: profile NET.prototxt forward|backward PRECISION info|debug|trace".into());
    };
    log::set_logger(&Printer).map_err(|error| error.to_string())?;
    log::set_max_level(level.parse().map_err(|_| format!("{level} is not a level of logging"))?);

    let gpu = ferrocaffe_cuda::backend(0).inspect_err(|cause| log::info!("{cause}")).ok();
    let backend = Some(gpu.clone().unwrap_or_else(|| Arc::new(Planner)));
    let mut definition = ferrocaffe_proto::files::read_net(path.as_ref())?;
    definition.state.get_or_insert_default().set_phase(if mode == "forward" { Phase::Test } else { Phase::Train });
    let net = Net::new(&definition, NetOptions { backend, precision: Some(precision.parse()?), device: None })?;
    let mut rng = Rng::new(1);
    let statistics = net.params().iter().filter(|param| param.lr_mult == 0.0).map(|param| &param.blob);
    for blob in net.inputs().map(|input| &input.blob).chain(statistics) {
        blob.data().write(|values| values.fill_with(|| 0.5 + rng.uniform()))?;
    }
    let pass = || {
        let start = Instant::now();
        let loss = if mode == "forward" { net.forward() } else { net.forward_backward() };
        loss.map(|loss| (start.elapsed(), loss))
    };

    let warm_up = (0..WARM_UP).map(|_| Ok(pass()?.0)).collect::<ferrocaffe_engine::Result<Vec<_>>>()?;
    if gpu.is_some() {
        let (start, mut passes) = (Instant::now(), Vec::new());
        while start.elapsed() < MEASUREMENT {
            passes.push(pass()?);
        }
        passes.sort_by_key(|&(time, _)| time);
        let ((median, loss), mib) = (passes[passes.len() / 2], memory::live_device_bytes() >> 20);
        println!("{path} {mode} {precision}: {median:.3?} a pass, loss {loss}, {mib} MiB, after {warm_up:.1?}");
    }
    Ok(())
}
