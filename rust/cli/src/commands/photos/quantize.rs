use std::path::Path;

use ferrocaffe::quantize::{Data, Settings, quantize};
use ferrocaffe_engine::{Precision, Result, ensure, error};
use ferrocaffe_inspect::quantization::text;

use super::evaluate::{JSON, ROOT_FOLDER};
use super::preprocessing::{CROP, HEIGHT, MEAN, RESIZE_HEIGHT, RESIZE_WIDTH, RGB, SCALE, WIDTH};
use super::{OUTPUT, Request};
use crate::commands::options::{MODEL, WEIGHTS};
use crate::commands::{Command, Work};
use crate::console::{self, Progress};
use crate::flags::{Arguments, Flag, output_path};

const IMAGES: Flag = Flag::new("images", "N", "100", "The most images to calibrate on.");
const MAX_ERROR: Flag =
    Flag::new("max_error", "SHARE", "0.05", "A layer whose relative error is greater stays in fp32.");
const KEEP: Flag = Flag::new("keep", "LAYERS", "", "Further layers to keep in fp32, separated by commas.");

pub(in crate::commands) const COMMAND: Command = Command {
    name: "quantize",
    synopsis: "-model FILE -weights FILE [FLAGS] [DATA] INT8_WEIGHTS",
    summary: "Calibrate a model on images, and write its weights in int8 for the CPU.",
    details: "DATA is a folder of images, a list or a database; by default it is what a training net tests on. Preprocess\n\
              it as you will when predicting. The result takes the place of -weights, with the same definition.",
    flags: &[
        MODEL,
        WEIGHTS,
        IMAGES,
        MAX_ERROR,
        KEEP,
        JSON,
        ROOT_FOLDER,
        MEAN,
        SCALE,
        RGB,
        CROP,
        RESIZE_HEIGHT,
        RESIZE_WIDTH,
        HEIGHT,
        WIDTH,
        OUTPUT,
    ],
    examples: &[
        ("On a folder", "-model deploy.prototxt -weights net.caffemodel -mean 104,117,123 photos/ net-int8.caffemodel"),
        (
            "A training net on its own test data",
            "-model train_val.prototxt -weights net.caffemodel net-int8.caffemodel",
        ),
    ],
    prepare,
};

/// The steps of the progress bar.
const STEPS: u64 = 100;

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let request = Request { precision: Some(Precision::Fp32), ..Request::of_model(arguments)? };
    let (data, file) = match &arguments.positional[..] {
        [file] => (None, file),
        [data, file] => (Some(data), file),
        others => return Err(error!(InvalidArgument, "name the data and the file to write, not {others:?}")),
    };
    let file = output_path(file, "caffemodel")?;
    let max_error = arguments.required(&MAX_ERROR)?;
    let settings = Settings {
        images: arguments.number(&IMAGES)?,
        max_error: max_error
            .parse()
            .map_err(|_| error!(InvalidArgument, "-max_error takes a number, not \"{max_error}\""))?,
        keep: arguments.list(&KEEP),
        output: arguments.optional(&OUTPUT).map(String::from),
    };
    let is_overwritten = |weights: &String| {
        file.canonicalize().is_ok_and(|file| Path::new(weights).canonicalize().is_ok_and(|weights| weights == file))
    };
    ensure!(
        !arguments.list(&WEIGHTS).iter().any(is_overwritten),
        InvalidArgument,
        "{} would replace the weights in fp32",
        file.display()
    );
    Ok(Box::new(move |_| {
        let loaded = request.load()?;
        let own = loaded.data_layer.as_ref().filter(|_| data.is_none());
        let path = data.or(own.and_then(|layer| layer.source.as_ref()));
        let path =
            path.ok_or_else(|| error!(InvalidArgument, "name the data: the net has no Data or ImageData layer"))?;
        let root_folder = arguments.optional(&ROOT_FOLDER).or(own.map(|layer| &*layer.root_folder)).unwrap_or_default();
        let mut progress = Progress::new(0, STEPS);
        let mut on_progress = |share: f64| {
            progress.update((share * STEPS as f64) as u64);
            Ok(())
        };
        let report = quantize(
            &loaded.net,
            &loaded.preprocessor,
            Data { path: Path::new(path), root_folder },
            &settings,
            file,
            &mut on_progress,
        )?;
        console::print_output(&if arguments.is_on(&JSON) { report.to_json()? + "\n" } else { text(&report) });
        log::info!("Wrote {}", file.display());
        Ok(())
    }))
}
