use ferrocaffe::vision::{Classification, Classifier, Found};
use ferrocaffe_engine::{Result, ensure};
use serde::Serialize;

use super::preprocessing::{CROP, HEIGHT, MEAN, RESIZE_HEIGHT, RESIZE_WIDTH, RGB, SCALE, WIDTH};
use super::sources::Photo;
use super::{LABELS, OUTPUT, Request, each_photo, json};
use crate::commands::options::{GPU, MODEL, WEIGHTS};
use crate::commands::{Command, Work};
use crate::flags::{Arguments, Flag};

const TOP_K: Flag = Flag::new("top_k", "N", "5", "How many classes to print for each image.");
const JSON: Flag = Flag::switch("json", "Print JSON instead of text.");

pub(in crate::commands) const COMMAND: Command = Command {
    name: "classify",
    synopsis: "-model FILE -weights FILE [FLAGS] IMAGE|FOLDER...",
    summary: "Print the likeliest classes of images.",
    details: "The model is a deploy net with one input, or a training net, whose data layer gives the size, the mean \
              and the scale.\nA folder stands for the images in it and beneath it.",
    flags: &[
        MODEL,
        WEIGHTS,
        LABELS,
        TOP_K,
        JSON,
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
            "An ImageNet model",
            "-model deploy.prototxt -weights net.caffemodel -mean imagenet_mean.binaryproto -labels synset_words.txt cat.jpg",
        ),
        (
            "A folder, as JSON",
            "-model deploy.prototxt -weights net.caffemodel -mean 104,117,123 -top_k 1 -json photos/",
        ),
    ],
    prepare,
};

#[derive(Serialize)]
struct Entry<'a> {
    image: String,
    classes: Vec<json::Class<'a>>,
}

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let request = Request::new(arguments)?;
    let top_k = arguments.number(&TOP_K)?;
    ensure!(top_k > 0, InvalidArgument, "-top_k must be at least 1");
    Ok(Box::new(move |_| classify(request, top_k, arguments.is_on(&JSON))))
}

fn classify(request: Request<'_>, top_k: usize, as_json: bool) -> Result<()> {
    let (classifier, photos) = request.open(Classifier::new)?;
    classifier.check()?;
    let describe = |photo: &Photo, Found { results: best, .. }: Found<Classification>| {
        if as_json {
            return json::to_string(&Entry { image: photo.name(), classes: best.iter().map(Into::into).collect() });
        }
        let lines: String = best.iter().map(|class| format!("  {:.4}  {}\n", class.score, class.label)).collect();
        Ok(format!("{}\n{lines}", photo.name()))
    };
    each_photo(&photos, as_json, |photos, report| classifier.classify(photos, top_k, report), describe)
}
