//! The commands that run a model on photos, and what they share: loading it, and printing what it finds.

pub mod classify;
pub mod detect;
pub mod evaluate;
pub mod finetune;
mod json;
mod preprocessing;
pub mod quantize;
mod sources;

use std::path::Path;

use ferrocaffe::definition::{DataLayer, Deployed, deploy};
use ferrocaffe::vision::{self, Found, Preprocessor};
use ferrocaffe::{Model, Predictor};
use ferrocaffe_data::labels;
use ferrocaffe_engine::{Error, ErrorKind, Net, NetOptions, Precision, Result, ensure, error};
use ferrocaffe_proto::files;
use ferrocaffe_proto::schema::NetParameter;

use super::options::{self, Gpus, MODEL, WEIGHTS};
use crate::console::{self, Progress};
use crate::flags::{Arguments, Flag};
use preprocessing::Preprocessing;
use sources::Photo;

const LABELS: Flag = Flag::new("labels", "FILE", "", "The classes' names: one a line, or SSD's label map.");
const OUTPUT: Flag = Flag::new("output", "BLOB", "", "The blob to read, if the net has several that could be meant.");

/// The shorter and the longer side to which Faster R-CNN's scripts scale photos.
const TWO_STAGE_SIZE: [Option<usize>; 2] = [Some(600), Some(1000)];

/// What the flags ask for. No file has been read yet.
struct Request<'a> {
    arguments: &'a Arguments,
    preprocessing: Preprocessing<'a>,
    gpus: Gpus,
    /// In place of the setting.
    precision: Option<Precision>,
}

/// A model for photos.
struct Loaded<'a> {
    /// For prediction, as is its net.
    definition: NetParameter,
    net: Net,
    data_layer: Option<DataLayer>,
    preprocessor: Preprocessor,
    labels: Vec<String>,
    output: Option<&'a str>,
}

impl<'a> Request<'a> {
    fn of_model(arguments: &'a Arguments) -> Result<Self> {
        arguments.required(&MODEL)?;
        arguments.required(&WEIGHTS)?;
        Ok(Self {
            arguments,
            preprocessing: Preprocessing::from_flags(arguments)?,
            gpus: Gpus::from_flag(arguments)?,
            precision: None,
        })
    }

    /// For a command whose other arguments are photos.
    fn new(arguments: &'a Arguments) -> Result<Self> {
        let request = Self::of_model(arguments)?;
        ensure!(!arguments.positional.is_empty(), InvalidArgument, "name at least one image or folder");
        Ok(request)
    }

    /// The photos, and the classifier or detector that `build` makes.
    fn open<T>(self, build: Build<T>) -> Result<(T, Vec<Photo>)> {
        let photos = sources::find(&self.arguments.positional)?;
        Ok((self.load()?.build(build)?, photos))
    }

    fn load(self) -> Result<Loaded<'a>> {
        let Self { arguments, preprocessing, gpus, precision } = self;
        let (model, output) = (arguments.required(&MODEL)?, arguments.optional(&OUTPUT));
        let read_labels = |path| labels::parse(&files::read_bytes(Path::new(path))?, path);
        let labels = arguments.optional(&LABELS).map(read_labels).transpose()?.unwrap_or_default();
        let Deployed { net: definition, data_layer } =
            deploy(files::read_net(Path::new(model))?, output).map_err(|error| error.within(model))?;
        let loaded = options::open_model(
            model,
            &definition,
            &arguments.list(&WEIGHTS),
            NetOptions { precision, ..gpus.first()? },
        )?;
        let (net, shape) = shape_for_photos(&loaded, preprocessing.size).map_err(|error| error.within(model))?;
        let preprocessor = preprocessing.preprocessor(shape, data_layer.as_ref())?;
        Ok(Loaded { definition, net, data_layer, preprocessor, labels, output })
    }
}

type Build<T> = fn(Predictor, Preprocessor, Vec<String>, Option<&str>) -> Result<T>;

impl Loaded<'_> {
    fn build<T>(self, build: Build<T>) -> Result<T> {
        let is_ambiguous = self.output.is_none() && self.net.outputs().len() > 1;
        build(self.net.into(), self.preprocessor, self.labels, self.output).map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument if is_ambiguous => error!(InvalidArgument, "{error}; -output names a blob"),
            _ => error,
        })
    }
}

/// The net for one photo, and its channels, height and width. `size` is what the flags say of the last two.
fn shape_for_photos(model: &Model, size: [Option<usize>; 2]) -> Result<(Net, [usize; 3])> {
    let names: Vec<_> = model.inputs().iter().map(|input| &input.name).collect();
    let is_two_stage = vision::is_two_stage(names.iter().copied());
    ensure!(
        names.len() == 1 || is_two_stage,
        Definition,
        "expected a deploy net with one input, but its inputs are {names:?}"
    );
    let input = &model.inputs()[0];
    let [channels, height, width] = match input.sizes[..] {
        [None] => [None; 3],
        [_, channels @ (None | Some(1 | 3)), height, width] => [channels, height, width],
        _ => return Err(error!(Shape, "its input has shape {input}, not that of grey or colour images")),
    };
    // Such a definition mostly has a size that its scripts never use.
    let is_too_small = is_two_stage && size == [None; 2] && height.min(width) < TWO_STAGE_SIZE[0];
    let size = if is_too_small { TWO_STAGE_SIZE } else { size };
    let (Some(height), Some(width)) = (size[0].or(height), size[1].or(width)) else {
        return Err(error!(Shape, "it does not tell the size of '{}'; give -height and -width", input.name));
    };
    let attempt = |channels| -> Result<_> {
        let shape = vec![1, channels, height, width];
        model.fit_to(&[shape.clone(), vec![1, 3]][..names.len()])?;
        let net = model.net()?;
        net.inputs().take(1).try_for_each(|input| input.blob.reshape(&shape))?;
        net.reshape()?;
        Ok((net, [channels, height, width]))
    };
    match channels {
        Some(channels) => attempt(channels),
        // The weights take only one of the two.
        None => attempt(3).or_else(|colour| {
            attempt(1).map_err(|grey| Error::new(grey.kind(), format!("in colour: {colour}; in grey: {grey}")))
        }),
    }
}

type Report<'a, T> = &'a mut dyn FnMut(Result<Found<T>>) -> Result<()>;

/// Has `predict` go through the photos, and prints what `describe` makes of each result. A photo that cannot be read
/// or described does not stop the others; it fails the command at the end.
fn each_photo<T>(
    photos: &[Photo],
    as_json: bool,
    predict: impl FnOnce(&mut dyn Iterator<Item = Result<vision::Photo>>, Report<'_, T>) -> Result<()>,
    describe: impl Fn(&Photo, Found<T>) -> Result<String>,
) -> Result<()> {
    let mut progress = Progress::new(0, if photos.len() > 1 { photos.len() as u64 } else { 0 });
    let (mut done, mut failures) = (0, 0);
    // The latest entry waits for its comma, because the bar takes a line that is left open.
    let mut latest_entry: Option<String> = None;
    let mut report = |found: Result<Found<T>>| {
        let photo = &photos[done];
        let text = found.and_then(|found| describe(photo, found)).or_else(|error| {
            log::error!("{error}");
            failures += 1;
            let failure = json::Failure { image: photo.name(), error: error.to_string() };
            if as_json { json::to_string(&failure) } else { Ok(String::new()) }
        })?;
        console::print_output(&match as_json {
            true => latest_entry.replace(text).map_or("[\n".to_owned(), |entry| format!("  {entry},\n")),
            false => text,
        });
        done += 1;
        progress.update(done as u64);
        Ok(())
    };
    let outcome = predict(&mut photos.iter().map(|photo| Ok(vision::Photo::File(photo.path.clone()))), &mut report);
    if let Some(entry) = latest_entry {
        console::print_output(&format!("  {entry}\n]\n"));
    }
    outcome?;
    ensure!(failures == 0, File, "{failures} of {} images failed", photos.len());
    Ok(())
}
