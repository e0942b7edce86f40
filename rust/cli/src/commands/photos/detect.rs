use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use ferrocaffe::vision::{Detection, Detector, Found};
use ferrocaffe_data::image::{ColorMode, Encoding, Image, Mark};
use ferrocaffe_engine::{Result, ensure, error};
use ferrocaffe_proto::{Error, files};
use serde::Serialize;

use super::preprocessing::{HEIGHT, MEAN, RESIZE_HEIGHT, RESIZE_WIDTH, RGB, SCALE, WIDTH};
use super::sources::Photo;
use super::{LABELS, OUTPUT, Request, each_photo, json};
use crate::commands::options::{GPU, MODEL, WEIGHTS};
use crate::commands::{Command, Work};
use crate::flags::{Arguments, Flag};

const THRESHOLD: Flag = Flag::new("threshold", "SCORE", "0.5", "The least score to report.");
const DRAW: Flag =
    Flag::new("draw", "FILE|FOLDER", "", "Write the picture with its boxes here; several need a folder.");
/// It prints JSON anyway, but takes the switch that `classify` has.
const JSON: Flag = Flag::switch("json", "");

pub(in crate::commands) const COMMAND: Command = Command {
    name: "detect",
    synopsis: "-model FILE -weights FILE [FLAGS] IMAGE|FOLDER...",
    summary: "Find objects in images, and print their boxes as JSON.",
    details: "The model is a deploy net that ends in a DetectionOutput layer, as SSD does, or in YOLO's, or one with \
              an input im_info, as Faster R-CNN and R-FCN have. Boxes are in pixels of the upright image.",
    flags: &[
        MODEL,
        WEIGHTS,
        LABELS,
        THRESHOLD,
        DRAW,
        JSON,
        MEAN,
        SCALE,
        RGB,
        HEIGHT,
        WIDTH,
        RESIZE_HEIGHT,
        RESIZE_WIDTH,
        OUTPUT,
        GPU,
    ],
    examples: &[
        (
            "Faces, drawn",
            "-model deploy.prototxt -weights res10.caffemodel -mean 104,177,123 -draw faces.jpg photo.jpg",
        ),
        (
            "QR codes in a folder",
            "-model detect.prototxt -weights detect.caffemodel -scale 1/255 -draw marked/ photos/",
        ),
    ],
    prepare,
};

#[derive(Serialize)]
struct Entry<'a> {
    image: String,
    width: usize,
    height: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    picture: Option<String>,
    detections: Vec<Object<'a>>,
}

#[derive(Serialize)]
struct Object<'a> {
    #[serde(flatten)]
    class: json::Class<'a>,
    left: f32,
    top: f32,
    right: f32,
    bottom: f32,
}

impl<'a> From<&'a Detection> for Object<'a> {
    fn from(Detection { class, corners }: &'a Detection) -> Self {
        let [left, top, right, bottom] = corners.map(|place| (place * 100.0).round() / 100.0);
        Self { class: class.into(), left, top, right, bottom }
    }
}

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let (request, given) = (Request::new(arguments)?, arguments.required(&THRESHOLD)?);
    let threshold = given.trim().parse().ok().filter(|threshold: &f32| threshold.is_finite());
    let threshold = threshold.ok_or_else(|| error!(InvalidArgument, "-threshold takes a number, not \"{given}\""))?;
    Ok(Box::new(move |_| detect(request, threshold, arguments.optional(&DRAW))))
}

fn detect(request: Request<'_>, threshold: f32, destination: Option<&str>) -> Result<()> {
    let (detector, photos) = request.open(Detector::new)?;
    let pictures = destination.map(|destination| picture_paths(&photos, destination)).transpose()?.unwrap_or_default();
    let describe = |photo: &Photo, Found { results: found, height, width }: Found<Detection>| {
        let picture = pictures.get(photo.path.as_path());
        if let Some(picture) = picture {
            draw(&photo.path, &found, picture)?;
        }
        json::to_string(&Entry {
            image: photo.name(),
            width,
            height,
            picture: picture.map(|path| path.display().to_string()),
            detections: found.iter().map(Into::into).collect(),
        })
    };
    each_photo(&photos, true, |photos, report| detector.detect(photos, threshold, report), describe)
}

fn encoding_of(picture: &Path) -> Result<Encoding> {
    Ok(Encoding::named(&picture.extension().unwrap_or_default().to_string_lossy())?)
}

/// Where each photo's picture goes. None may replace a photo, or another picture.
fn picture_paths<'a>(photos: &'a [Photo], destination: &str) -> Result<HashMap<&'a Path, PathBuf>> {
    let target = Path::new(destination);
    let is_folder = destination.ends_with(std::path::is_separator) || target.is_dir() || target.extension().is_none();
    ensure!(is_folder || photos.len() == 1, InvalidArgument, "-draw needs a folder for {} images", photos.len());
    let originals: HashSet<PathBuf> = photos.iter().filter_map(|photo| fs::canonicalize(&photo.path).ok()).collect();
    let (mut pictures, mut owners) = (HashMap::new(), HashMap::new());
    for Photo { path, relative } in photos {
        let mut picture = if is_folder { target.join(relative) } else { target.to_owned() };
        if is_folder && encoding_of(&picture).is_err() {
            picture.as_mut_os_string().push(".png");
        }
        encoding_of(&picture)?;
        let is_original = fs::canonicalize(&picture).is_ok_and(|existing| originals.contains(&existing));
        ensure!(!is_original, InvalidArgument, "-draw would overwrite the image {}", picture.display());
        let [first, second] =
            [*owners.entry(picture.clone()).or_insert(path), path].map(|path| path.display().to_string());
        ensure!(first == second, InvalidArgument, "{first} and {second} would both be drawn to {}", picture.display());
        pictures.insert(path.as_path(), picture);
    }
    Ok(pictures)
}

fn draw(photo: &Path, found: &[Detection], picture: &Path) -> Result<()> {
    let mark = |Detection { class, corners }: &Detection| Mark {
        corners: corners.map(|place| place.round() as usize),
        class: class.index.try_into().unwrap_or_default(),
        caption: format!("{} {:.2}", class.label, class.score),
    };
    let mut image = Image::read(photo, ColorMode::Color)?;
    image.mark(&found.iter().map(mark).collect::<Vec<_>>());
    if let Some(folder) = picture.parent() {
        fs::create_dir_all(folder).map_err(Error::io(folder))?;
    }
    Ok(files::write_atomically(picture, &image.encode(encoding_of(picture)?)?)?)
}
