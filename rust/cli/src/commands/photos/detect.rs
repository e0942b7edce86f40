use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use ferrocaffe_data::image::{ColorMode, Encoding, Image, Mark};
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Blob, Result, ensure, error};
use ferrocaffe_proto::{Error, files};

use super::preparation::{HEIGHT, MEAN, RESIZE_HEIGHT, RESIZE_WIDTH, RGB, SCALE, WIDTH};
use super::sources::Photo;
use super::{LABELS, OUTPUT, Request, Run, json};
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
    details: "The model is a deploy net that ends in a DetectionOutput layer, as SSD does. Boxes are in pixels of the \
              upright image.",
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

struct Detection {
    class: usize,
    label: String,
    score: f32,
    /// Left, top, right and bottom.
    corners: [f32; 4],
}

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let (request, given) = (Request::new(arguments)?, arguments.required(&THRESHOLD)?);
    let threshold = given.trim().parse().ok().filter(|threshold: &f32| threshold.is_finite());
    let threshold = threshold.ok_or_else(|| error!(InvalidArgument, "-threshold takes a number, not \"{given}\""))?;
    Ok(Box::new(move |_| detect(&request.open()?, threshold, arguments.optional(&DRAW))))
}

fn holds_detections(blob: &Blob) -> bool {
    matches!(blob.shape()[..], [1, 1, _, 7])
}

fn detect(run: &Run<'_>, threshold: f32, destination: Option<&str>) -> Result<()> {
    let outputs: Vec<_> = run.net.outputs().map(|output| &output.name).collect();
    ensure!(
        run.named_output.is_some() || run.net.outputs().any(|output| holds_detections(&output.blob)),
        Definition,
        "none of the outputs {outputs:?} holds detections. A net that ends in offsets and scores needs PriorBox and \
         DetectionOutput layers added to its definition"
    );
    let (name, rows) = run.output(|_, blob| holds_detections(blob))?;
    let shape = describe(&rows.shape());
    ensure!(holds_detections(&rows), Shape, "'{name}' has shape {shape}, not that of DetectionOutput's rows");
    let pictures = destination.map(|destination| picture_paths(&run.photos, destination)).transpose()?;

    run.each_photo(true, |photo, input| {
        let detection = |&[_, class, score, left, top, right, bottom]: &[f32; 7]| {
            let places = [(1, left), (0, top), (1, right), (0, bottom)];
            let (corners, class) =
                (places.map(|(axis, place)| run.preparation.in_photo(input, axis, place)), class as usize);
            (score >= threshold).then(|| Detection { class, label: run.label(class), score, corners })
        };
        let found: Vec<Detection> = rows.data().to_vec()?.as_chunks().0.iter().filter_map(detection).collect();
        let [height, width] = input.original;
        let mut fields =
            vec![("image", json::quoted(&photo.name())), ("width", width.to_string()), ("height", height.to_string())];
        if let Some(picture) = pictures.as_ref().and_then(|pictures| pictures.get(photo.path.as_path())) {
            draw(&photo.path, &found, picture)?;
            fields.push(("picture", json::quoted(&picture.to_string_lossy())));
        }
        fields.push(("detections", json::results(found.iter().map(Detection::to_json))));
        Ok(json::object(&fields))
    })
}

impl Detection {
    fn to_json(&self) -> String {
        let [left, top, right, bottom] = self.corners.map(|place| json::number((place * 100.0).round() / 100.0));
        let sides = [("left", left), ("top", top), ("right", right), ("bottom", bottom)];
        json::object(&[&json::class_fields(self.class, &self.label, self.score)[..], &sides].concat())
    }
}

fn encoding_of(picture: &Path) -> Result<Encoding> {
    Ok(Encoding::named(&picture.extension().unwrap_or_default().to_string_lossy())?)
}

/// Where each photo's picture goes. None may replace a photo, or another picture.
fn picture_paths<'a>(photos: &'a [Photo], destination: &str) -> Result<HashMap<&'a Path, PathBuf>> {
    let target = Path::new(destination);
    let is_folder = destination.ends_with('/') || target.is_dir() || target.extension().is_none();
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
    let mark = |Detection { class, label, score, corners }: &Detection| Mark {
        corners: corners.map(|place| place.round() as usize),
        class: *class,
        caption: format!("{label} {score:.2}"),
    };
    let mut image = Image::read(photo, ColorMode::Color)?;
    image.mark(&found.iter().map(mark).collect::<Vec<_>>());
    if let Some(folder) = picture.parent() {
        fs::create_dir_all(folder).map_err(Error::io(folder))?;
    }
    Ok(files::write_atomically(picture, &image.encode(encoding_of(picture)?)?)?)
}
