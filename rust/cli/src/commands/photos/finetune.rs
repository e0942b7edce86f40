use std::path::Path;

use ferrocaffe::finetune::{Base, FineTuning, Settings};
use ferrocaffe_engine::Result;
use ferrocaffe_engine::solver::Action;
use ferrocaffe_inspect::{evaluation, finetune};

use super::preprocessing::{HEIGHT, MEAN, RGB, SCALE, WIDTH};
use super::{Loaded, OUTPUT, Request};
use crate::commands::options::{GPU, MODEL, WEIGHTS};
use crate::commands::train::Supervisor;
use crate::commands::{Command, Work};
use crate::console;
use crate::flags::{Arguments, Flag};

const EPOCHS: Flag =
    Flag::new("epochs", "N", "", "Passes over the images. Without it 10, or 30 for an SSD; more if they are few.");
const BATCH_SIZE: Flag = Flag::new("batch_size", "N", "", "Images in each iteration, instead of 16.");
const RATE_FACTOR: Flag = Flag::new("rate_factor", "X", "", "Multiply the learning rates that are chosen by this.");
const VALIDATION: Flag = Flag::new("validation", "SHARE", "", "The share of each class to hold out, instead of 0.2.");
const MIRROR: Flag = Flag::switch("mirror", "Also train on mirror images, if left and right do not matter.");
const FREEZE: Flag = Flag::switch("freeze", "Train only the new last layer, which is quicker.");
const SEED: Flag = Flag::new("seed", "N", "", "Choose another split, order and crops.");

pub(in crate::commands) const COMMAND: Command = Command {
    name: "finetune",
    synopsis: "-model FILE -weights FILE [FLAGS] IMAGES NEW_FOLDER",
    summary: "Retrain a classifier or an SSD on one's own images.",
    details: "IMAGES has a subfolder for each class, or for an SSD the images' VOC annotations.\nThe model is a deploy \
              or a training net, and the mean and the scale are those that it was trained with.\nNEW_FOLDER gets \
              deploy.prototxt, weights.caffemodel and labels.txt. They include the mean and the scale, so `classify` \
              or `detect` needs no other flag.",
    flags: &[
        MODEL,
        WEIGHTS,
        MEAN,
        SCALE,
        RGB,
        HEIGHT,
        WIDTH,
        OUTPUT,
        EPOCHS,
        BATCH_SIZE,
        RATE_FACTOR,
        VALIDATION,
        MIRROR,
        FREEZE,
        SEED,
        GPU,
    ],
    examples: &[(
        "From an ImageNet model",
        "-model deploy.prototxt -weights net.caffemodel -mean 104,117,123 -mirror pets/ model/",
    )],
    prepare,
};

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let (request, [photos, folder], defaults) =
        (Request::of_model(arguments)?, arguments.exactly()?, Settings::default());
    let settings = Settings {
        epochs: arguments.optional_number(&EPOCHS)?,
        batch_size: arguments.optional_number(&BATCH_SIZE)?.unwrap_or(defaults.batch_size),
        rate_factor: arguments.optional_number(&RATE_FACTOR)?.unwrap_or(defaults.rate_factor),
        validation_share: arguments.optional_number(&VALIDATION)?.unwrap_or(defaults.validation_share),
        mirror: arguments.is_on(&MIRROR),
        freeze: arguments.is_on(&FREEZE),
        seed: arguments.optional_number(&SEED)?.unwrap_or(defaults.seed),
    };
    settings.check()?;
    Ok(Box::new(move |watch_signals| {
        let Loaded { definition, net, preprocessor, output, .. } = request.load()?;
        let base = Base { definition, net, preprocessor, output: output.map(str::to_owned) };
        let tuning = FineTuning::new(base, Path::new(photos), Path::new(folder), &settings)?;
        let mut supervisor = Supervisor::new(tuning.solver(), watch_signals, Action::Stop, Action::Stop);
        let evaluation = finetune::run(tuning, &mut supervisor)?;
        drop(supervisor);
        log::info!("The model is in {folder}");
        console::print_output(&evaluation.as_ref().map(evaluation::text).unwrap_or_default());
        Ok(())
    }))
}
