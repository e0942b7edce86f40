use ferrocaffe_engine::six_digits;
use ferrocaffe_engine::solver::Means;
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
    let mut means = Means::default();
    for batch in 0..iterations {
        progress.update(batch.into());
        for score in means.run_pass(net)? {
            for &value in &score.values {
                log::info!("Batch {batch}, {} = {}", score.name, six_digits(value));
            }
        }
    }
    log::info!("Loss: {}", six_digits(means.loss()));
    for mean in means.scores() {
        for &value in &mean.values {
            log::info!("{}", mean.describe(value));
        }
    }
    Ok(())
}
