use std::time::{Duration, Instant};

use ferrocaffe_engine::{Net, Result, six_digits};

use super::options::{self, GPU, Gpus, ITERATIONS, LEVEL, MODEL, STAGE, WEIGHTS};
use super::{Command, Work};
use crate::console::Progress;
use crate::flags::{Arguments, Flag};

const PHASE: Flag = Flag { default: "TRAIN", ..options::PHASE };

pub const COMMAND: Command = Command {
    name: "time",
    synopsis: "-model FILE [FLAGS]",
    summary: "Time a model, layer by layer and as a whole.",
    details: "The averages at the end are of whole passes, in which layers are fused: they are what a program gets.\n\
              The lines for each layer time it alone, so they add up to more. Weights are optional.",
    flags: &[MODEL, PHASE, ITERATIONS, GPU, WEIGHTS, LEVEL, STAGE],
    examples: &[
        ("A training step's passes, on the first GPU", "-model train_val.prototxt -gpu 0"),
        ("Inference on the CPU", "-model deploy.prototxt -phase TEST -iterations 10"),
    ],
    prepare,
};

/// Untimed passes, in which plans are made, tuned and captured.
const WARM_UP: u32 = 3;

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let [] = arguments.exactly()?;
    let (model, phase) = (arguments.required(&MODEL)?, options::phase(arguments, &PHASE)?);
    let (state, gpus) = (options::state_from_flags(arguments, Some(phase))?, Gpus::from_flag(arguments)?);
    let iterations = options::iterations(arguments)?;
    Ok(Box::new(move |_| {
        benchmark(&options::open_net(model, state, &arguments.list(&WEIGHTS), gpus.first()?)?, iterations)
    }))
}

fn benchmark(net: &Net, iterations: u32) -> Result<()> {
    log::info!("Performing Forward");
    log::info!("Initial loss: {}", six_digits(net.forward()?));
    let has_backward = net.layers().iter().any(|layer| layer.needs_backward);
    if !has_backward {
        log::warn!(
            "No layer needs a backward pass, so none is timed; a loss or `force_backward: true` would give one."
        );
    }
    log::info!("*** Benchmark begins ***");
    log::info!("Testing for {iterations} iterations.");
    let rounds = u64::from(iterations);
    let mut progress = Progress::new(0, 3 * rounds);

    // Whole passes come first: once layers have run alone, the net keeps their blobs and fuses less.
    let forward = average(iterations, || net.forward(), |done, _| progress.update(done.into()))?;
    let report = |done: u32, time: Duration| {
        progress.update(rounds + u64::from(done));
        log::info!("Iteration: {done} forward-backward time: {} ms.", milliseconds(time));
    };
    let both = average(iterations, || net.forward_backward(), report)?;
    let backward = if has_backward { both.saturating_sub(forward) } else { Duration::ZERO };
    let layers = time_layers(net, iterations, |done| progress.update(2 * rounds + u64::from(done)))?;

    log::info!("Average time per layer: ");
    for (layer, [forward, backward]) in net.layers().iter().zip(&layers) {
        log::info!("{:>10}\tforward: {} ms.", layer.name(), milliseconds(*forward));
        log::info!("{:>10}\tbackward: {} ms.", layer.name(), milliseconds(*backward));
    }
    log::info!("Sum of the layers alone: {} ms. Whole passes, fused:", milliseconds(layers.iter().flatten().sum()));
    log::info!("Average Forward pass: {} ms.", milliseconds(forward));
    log::info!("Average Backward pass: {} ms.", milliseconds(backward));
    log::info!("Average Forward-Backward: {} ms.", milliseconds(both));
    log::info!("Total Time: {} ms.", milliseconds(both * iterations));
    log::info!("*** Benchmark ends ***");
    Ok(())
}

/// The mean time of a warm `pass`. `report` gets the number of passes done and the latest one's time.
fn average(iterations: u32, pass: impl Fn() -> Result<f32>, mut report: impl FnMut(u32, Duration)) -> Result<Duration> {
    (0..WARM_UP).try_for_each(|_| pass().map(drop))?;
    let mut total = Duration::ZERO;
    for done in 1..=iterations {
        let time = timed(&pass)?;
        total += time;
        report(done, time);
    }
    Ok(total / iterations)
}

/// The mean forward and backward time of each layer alone.
fn time_layers(net: &Net, iterations: u32, mut report: impl FnMut(u32)) -> Result<Vec<[Duration; 2]>> {
    let sweep = |times: &mut [[Duration; 2]]| -> Result<()> {
        for (index, [forward, _]) in times.iter_mut().enumerate() {
            *forward += timed(|| net.forward_range(index..index + 1))?;
        }
        for (index, [_, backward]) in times.iter_mut().enumerate().rev() {
            *backward += timed(|| net.backward_range(index..index + 1))?;
        }
        Ok(())
    };
    let mut times = vec![[Duration::ZERO; 2]; net.layers().len()];
    (0..WARM_UP).try_for_each(|_| sweep(&mut times.clone()))?;
    for done in 1..=iterations {
        sweep(&mut times)?;
        report(done);
    }
    Ok(times.into_iter().map(|totals| totals.map(|total| total / iterations)).collect())
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|_| start.elapsed())
}

fn milliseconds(time: Duration) -> String {
    six_digits(time.as_secs_f32() * 1000.0)
}
