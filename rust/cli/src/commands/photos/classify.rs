use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Result, ensure};
use ferrocaffe_proto::headroom;

use super::preparation::{CROP, HEIGHT, MEAN, RESIZE_HEIGHT, RESIZE_WIDTH, RGB, SCALE, WIDTH};
use super::{LABELS, OUTPUT, Request, Run, json};
use crate::commands::options::{GPU, MODEL, WEIGHTS};
use crate::commands::{Command, Work};
use crate::flags::{Arguments, Flag};

const TOP_K: Flag = Flag::new("top_k", "N", "5", "How many classes to print for each image.");
const JSON: Flag = Flag::switch("json", "Print JSON instead of text.");

pub(in crate::commands) const COMMAND: Command = Command {
    name: "classify",
    synopsis: "-model FILE -weights FILE [FLAGS] IMAGE|FOLDER...",
    summary: "Print the likeliest classes of images.",
    details: "The model is a deploy net with one input. A folder stands for the images in it and beneath it.",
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

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let (request, count) = (Request::new(arguments)?, arguments.number(&TOP_K)?);
    ensure!(count > 0, InvalidArgument, "-top_k must be at least 1");
    Ok(Box::new(move |_| classify(&request.open()?, count, arguments.is_on(&JSON))))
}

fn classify(run: &Run<'_>, count: usize, as_json: bool) -> Result<()> {
    let (name, scores) = run.output(|name, _| name.starts_with("prob"))?;
    let (shape, classes) = (scores.shape(), scores.count());
    let is_list = shape.iter().filter(|&&size| size != 1).count() <= 1;
    ensure!(is_list, Shape, "'{name}' has shape {}, not one score for each class", describe(&shape));
    let names = run.labels.as_ref().map_or(classes, Vec::len);
    ensure!(names == classes, InvalidArgument, "-labels names {names} classes, but '{name}' has {classes}");

    run.each_photo(as_json, |photo, _| {
        let _room = headroom::claim(2 * scores.count() * size_of::<(usize, f32)>(), 2)?;
        let mut ranked: Vec<(usize, f32)> = scores.data().to_vec()?.into_iter().enumerate().collect();
        ranked.sort_by(|(_, a), (_, b)| a.is_nan().cmp(&b.is_nan()).then(b.total_cmp(a)));
        let best = ranked.into_iter().take(count).map(|(class, score)| (class, run.label(class), score));
        Ok(if as_json {
            let classes = best.map(|(class, label, score)| json::object(&json::class_fields(class, &label, score)));
            json::object(&[("image", json::quoted(&photo.name())), ("classes", json::results(classes))])
        } else {
            let lines: String = best.map(|(_, label, score)| format!("  {score:.4}  {label}\n")).collect();
            format!("{}\n{lines}", photo.name())
        })
    })
}
