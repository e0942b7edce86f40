use ferrocaffe_engine::solver::{Score, scores, six_digits};
use ferrocaffe_engine::{Net, Phase, Result};

use super::options::{self, GPU, Gpus, ITERATIONS, LEVEL, MODEL, STAGE, WEIGHTS};
use super::{Command, Work};
use crate::console::Progress;
use crate::flags::Arguments;

pub const COMMAND: Command = Command {
    name: "test",
    synopsis: "-model FILE -weights FILE [FLAGS]",
    summary: "Score a trained model.",
    details: "It runs the net in the TEST phase and logs each output, for every batch and then on average.\n\
              To score each sample once, choose -iterations so that, times the batch size, it is their number.",
    flags: &[MODEL, WEIGHTS, ITERATIONS, GPU, LEVEL, STAGE],
    examples: &[("10,000 images in batches of 100", "-model lenet.prototxt -weights lenet.caffemodel -iterations 100")],
    prepare,
};

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let [] = arguments.exactly()?;
    let model = arguments.required(&MODEL)?;
    arguments.required(&WEIGHTS)?;
    let (state, gpus) = (options::state_from_flags(arguments, Some(Phase::Test))?, Gpus::from_flag(arguments)?);
    let iterations = options::iterations(arguments)?;
    Ok(Box::new(move |_| {
        score(&options::open_net(model, state, &arguments.list(&WEIGHTS), gpus.first()?)?, iterations)
    }))
}

fn score(net: &Net, iterations: u32) -> Result<()> {
    log::info!("Running for {iterations} iterations.");
    let mut progress = Progress::new(0, iterations.into());
    let (mut loss, mut totals) = (0.0, Vec::<Score>::new());
    for batch in 0..iterations {
        progress.update(batch.into());
        loss += net.forward()?;
        for (index, score) in scores(net)?.into_iter().enumerate() {
            for &value in &score.values {
                log::info!("Batch {batch}, {} = {}", score.name, six_digits(value));
            }
            match totals.get_mut(index) {
                Some(total) => total.values.iter_mut().zip(score.values).for_each(|(total, value)| *total += value),
                None => totals.push(score),
            }
        }
    }
    log::info!("Loss: {}", six_digits(loss / iterations as f32));
    for total in &totals {
        for value in &total.values {
            log::info!("{}", total.describe(value / iterations as f32));
        }
    }
    Ok(())
}
