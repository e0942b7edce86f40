use std::path::Path;

use ferrocaffe::evaluation::{Evaluation, Samples};
use ferrocaffe::vision::{self, Classifier, Detector};
use ferrocaffe_data::voc;
use ferrocaffe_engine::{Result, ensure, error};
use ferrocaffe_inspect::evaluation::{page, text};
use ferrocaffe_proto::files;

use super::preprocessing::{CROP, HEIGHT, MEAN, RESIZE_HEIGHT, RESIZE_WIDTH, RGB, SCALE, WIDTH};
use super::{LABELS, OUTPUT, Request};
use crate::commands::options::{GPU, MODEL, WEIGHTS};
use crate::commands::{Command, Work};
use crate::console::{self, Progress};
use crate::flags::{Arguments, Flag, output_path};

const TOP_K: Flag = Flag::new("top_k", "N", "5", "Also count how often the class is among so many likeliest.");
pub(super) const JSON: Flag = Flag::switch("json", "Print JSON instead of text.");
const REPORT: Flag = Flag::new("report", "FILE", "", "Write a page (.html) that also shows the worst mistakes.");
pub(super) const ROOT_FOLDER: Flag = Flag::new("root_folder", "FOLDER", "", "Where the images of a list are.");

pub(in crate::commands) const COMMAND: Command = Command {
    name: "evaluate",
    synopsis: "-model FILE -weights FILE [FLAGS] [DATA]",
    summary: "Measure a classifier or a detector in one pass over labelled images.",
    details: "For a classifier, DATA is a folder with a subfolder for each class, a list or a database; by default it \
              is what a training net tests on.\n\
              For a detector it is a folder of images and their VOC annotations, or a list of such pairs.",
    flags: &[
        MODEL,
        WEIGHTS,
        LABELS,
        TOP_K,
        JSON,
        REPORT,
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
        GPU,
    ],
    examples: &[
        (
            "Folders, with a page",
            "-model deploy.prototxt -weights net.caffemodel -labels labels.txt -report out.html photos/",
        ),
        ("A training net on its own test data", "-model train_val.prototxt -weights net_iter_5000.caffemodel"),
    ],
    prepare,
};

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let (request, top_k) = (Request::of_model(arguments)?, arguments.number(&TOP_K)?);
    ensure!(top_k > 0, InvalidArgument, "-top_k must be at least 1");
    ensure!(arguments.positional.len() < 2, InvalidArgument, "name one data set, not {:?}", arguments.positional);
    let report = arguments.optional(&REPORT).map(|name| output_path(name, "html")).transpose()?;
    Ok(Box::new(move |_| {
        report.map(files::check_writable).transpose()?;
        let (evaluation, data) = evaluate(request, top_k)?;
        console::print_output(&if arguments.is_on(&JSON) { evaluation.to_json()? + "\n" } else { text(&evaluation) });
        if let Some(path) = report {
            let title = format!("{} on {data}", arguments.required(&WEIGHTS)?);
            files::write_atomically(path, page(&evaluation, &title).as_bytes())?;
        }
        let failures = evaluation.failures.len();
        ensure!(failures == 0, File, "{failures} of {} images failed", failures + evaluation.images);
        Ok(())
    }))
}

/// It also returns the name of the data.
fn evaluate(mut request: Request<'_>, top_k: usize) -> Result<(Evaluation, String)> {
    let arguments = request.arguments;
    request.preprocessing.is_for_own_data = arguments.positional.is_empty();
    let loaded = request.load()?;
    let own = loaded.data_layer.as_ref().filter(|_| arguments.positional.is_empty());
    let data = arguments.positional.first().or(own.and_then(|layer| layer.source.as_ref())).cloned();
    let data = data.ok_or_else(|| error!(InvalidArgument, "name the data: the net has no Data or ImageData layer"))?;
    let root_folder = arguments.optional(&ROOT_FOLDER).or(own.map(|layer| &*layer.root_folder)).unwrap_or_default();
    let show = |total: u64| {
        let mut progress = Progress::new(0, total);
        move |done: usize| {
            progress.update(done as u64);
            Ok(())
        }
    };
    let evaluation = if vision::is_detector(&loaded.net) {
        let path = Path::new(&data);
        let images = if path.is_file() { voc::read_list(path, root_folder) } else { voc::read_folder(path) }?;
        Evaluation::of_detector(&loaded.build(Detector::new)?, &images, &mut show(images.len() as u64))?
    } else {
        let samples = Samples::open(Path::new(&data), root_folder)?;
        let mut on_progress = show(samples.count().unwrap_or(0));
        Evaluation::of_classifier(&loaded.build(Classifier::new)?, samples, top_k, &mut on_progress)?
    };
    Ok((evaluation, data))
}
