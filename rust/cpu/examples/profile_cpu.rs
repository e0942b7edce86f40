//! Shows where a net's time goes: the median time of each step over some passes, and the rate of its arithmetic.
//!
//!     cargo run --release -p ferrocaffe-cpu --example profile_cpu -- NET.prototxt forward|backward|solve THREADS SECONDS
//!
//! With one thread it measures processor time, which other programs on the machine hardly disturb. `FERROCAFFE_PRECISION`
//! applies, and int8 gets a made-up calibration. A further argument such as `avx2` or `avx512+vnni` limits the instructions.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Debug;
use std::time::Instant;

use ferrocaffe_cpu::{Extension, InstructionSet, backend_with_extension};
use ferrocaffe_engine::ir::{Op, Quantization};
use ferrocaffe_engine::plan::Plan;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, NetOptions, Phase, Precision, Solver, memory, settings};
use ferrocaffe_proto::schema::SolverParameter;
use parking_lot::Mutex;

/// Takes the time between the backend's trace records, of which each ends a step.
struct Stopwatch {
    /// `None` measures the processor time of the calling thread.
    clock: Option<Instant>,
    latest: Mutex<f64>,
    times: Mutex<BTreeMap<usize, Vec<f64>>>,
}

impl Stopwatch {
    /// In milliseconds.
    fn now(&self) -> f64 {
        let time = self.clock.map_or_else(|| cpu_time::ThreadTime::now().as_duration(), |start| start.elapsed());
        time.as_secs_f64() * 1e3
    }
}

impl log::Log for Stopwatch {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("ferrocaffe_cpu")
    }

    fn log(&self, record: &log::Record<'_>) {
        let elapsed = self.now() - *self.latest.lock();
        let step = record.args().to_string().split(' ').nth(1).and_then(|index| index.parse().ok());
        if let Some(step) = step.filter(|_| self.enabled(record.metadata())) {
            self.times.lock().entry(step).or_default().push(elapsed);
        }
        *self.latest.lock() = self.now();
    }

    fn flush(&self) {}
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, mode, threads, seconds, limit @ ..] = &arguments[..] else {
        return Err("usage: profile_cpu NET.prototxt forward|backward|solve THREADS SECONDS [INSTRUCTIONS]".into());
    };
    let (threads, seconds): (usize, f64) = (threads.parse()?, seconds.parse()?);
    let is_named = |choice: &dyn Debug| {
        limit.iter().any(|names| names.split('+').any(|name| name.eq_ignore_ascii_case(&format!("{choice:?}"))))
    };
    let set = InstructionSet::ALL.into_iter().find(|set| is_named(set)).unwrap_or_else(InstructionSet::best);
    let backend =
        backend_with_extension(set, Extension::ALL.into_iter().find(|extension| is_named(extension)), threads)?;
    let options = NetOptions { backend: Some(backend.clone()), ..NetOptions::default() };
    let mut definition = ferrocaffe_proto::files::read_net(path.as_ref())?;
    definition.state.get_or_insert_default().set_phase(if mode == "forward" { Phase::Test } else { Phase::Train });
    let solver = SolverParameter {
        net_param: Some(definition.clone()),
        base_lr: Some(1e-4),
        momentum: Some(0.9),
        weight_decay: Some(5e-4),
        lr_policy: Some("fixed".into()),
        ..SolverParameter::default()
    };
    let solver = (mode == "solve").then(|| Solver::new(&solver, options.clone())).transpose()?;
    let net = solver.as_ref().map_or_else(|| Net::new(&definition, options), |solver| Ok(solver.net().clone()))?;
    let mut rng = Rng::new(1);
    for input in net.inputs() {
        input.blob.data().write(|values| values.fill_with(|| rng.uniform()))?;
    }
    // An untrained BatchNorm has the variance 0, which would overflow.
    for layer in net.layers().iter().filter(|layer| layer.type_name() == "BatchNorm") {
        layer.params()[1..].iter().try_for_each(|statistic| statistic.data().fill(1.0))?;
    }
    if settings::precision()? == Some(Precision::Int8) {
        net.calibrate(net.layers().iter().map(|layer| (layer.name(), Some(Quantization::covering(0.0, 6.0)))))?;
    }
    let pass = || match &solver {
        Some(solver) => solver.step(1),
        None if mode == "forward" => net.forward(),
        None => net.forward_backward(),
    };

    let clock = (threads != 1).then(Instant::now);
    let stopwatch = Box::leak(Box::new(Stopwatch { clock, latest: Mutex::default(), times: Mutex::default() }));
    log::set_logger(stopwatch).map_err(|error| error.to_string())?;
    (0..2).try_for_each(|_| pass().map(drop))?;
    let (start, mut passes) = (Instant::now(), Vec::new());
    while passes.len() < 2 || start.elapsed().as_secs_f64() < seconds {
        let before = stopwatch.now();
        pass()?;
        passes.push(stopwatch.now() - before);
        log::set_max_level(log::LevelFilter::Trace);
        *stopwatch.latest.lock() = stopwatch.now();
        pass()?;
        log::set_max_level(log::LevelFilter::Off);
    }
    let plan = net.latest_plan()?.ok_or("no pass has run")?;
    let times: BTreeMap<usize, f64> =
        stopwatch.times.lock().iter_mut().map(|(&step, times)| (step, median(times))).collect();
    match times.keys().all(|&index| index < plan.steps.len()) {
        true => report(&plan, &times),
        false => println!("Host layers cut this net into several plans, whose steps cannot be told apart."),
    }
    let (median, least, megabytes) = (median(&mut passes), passes[0], memory::live_host_bytes() >> 20);
    println!(
        "{}, {}: least {least:.3} ms, median {median:.3} ms, {megabytes} MiB",
        backend.description(),
        net.precision()?
    );
    Ok(())
}

/// It sorts them.
fn median(times: &mut [f64]) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn report(plan: &Plan, times: &BTreeMap<usize, f64>) {
    let mut totals: BTreeMap<&str, f64> = BTreeMap::new();
    for (&index, &time) in times {
        let node = &plan.steps[index].node;
        let bytes: usize = node.operands().chain(node.outputs.iter().copied()).map(|v| plan.tensor(v).bytes()).sum();
        let rate = match (&node.op, node.op.convolution()) {
            (_, Some(geometry)) => format!("{:.0} GFLOP/s", 2e-6 * geometry.products() as f64 / time),
            (Op::MatMul(m), _) => format!("{:.0} GFLOP/s", 2e-6 * (m.rows * m.columns * m.depth) as f64 / time),
            _ => format!("{:.1} GB/s", 1e-6 * bytes as f64 / time),
        };
        let tensors = node.inputs.iter().chain(node.outputs.first()).map(|&value| plan.tensor(value).to_string());
        let tensors = tensors.collect::<Vec<_>>().join(", ");
        println!("{index:4} {time:8.3} ms {rate:>12} {} {} ({tensors})", node.layer, node.summary());
        *totals.entry(node.op.name()).or_default() += time;
    }
    totals.iter().for_each(|(name, time)| println!("total {time:8.3} ms {name}"));
    println!("total {:8.3} ms", totals.values().sum::<f64>());
}
