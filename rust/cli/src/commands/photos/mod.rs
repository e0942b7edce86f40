//! `classify` and `detect`, and what they share: running a model on photos, one by one.

pub mod classify;
pub mod detect;
mod json;
mod preparation;
mod sources;

use std::path::Path;
use std::thread;

use ferrocaffe::Model;
use ferrocaffe_data::labels;
use ferrocaffe_engine::{Blob, Error, Net, Phase, Result, ensure, error, settings};
use ferrocaffe_proto::files;

use super::options::{self, Gpus, MODEL, WEIGHTS};
use crate::console;
use crate::flags::{Arguments, Flag};
use preparation::{Input, Preparation, Recipe};
use sources::Photo;

const LABELS: Flag = Flag::new("labels", "FILE", "", "The classes' names: one a line, or SSD's label map.");
const OUTPUT: Flag = Flag::new("output", "BLOB", "", "The blob to read, if the net has several that could be meant.");

/// A decoded photo can take a hundred megabytes, so only a few are in the works at once.
const MAX_DECODERS: usize = 8;

/// What the flags ask for. No file has been read yet.
struct Request<'a> {
    arguments: &'a Arguments,
    recipe: Recipe<'a>,
    gpus: Gpus,
}

impl<'a> Request<'a> {
    fn new(arguments: &'a Arguments) -> Result<Self> {
        arguments.required(&MODEL)?;
        arguments.required(&WEIGHTS)?;
        ensure!(!arguments.positional.is_empty(), InvalidArgument, "name at least one image or folder");
        Ok(Self { arguments, recipe: Recipe::from_flags(arguments)?, gpus: Gpus::from_flag(arguments)? })
    }

    fn open(self) -> Result<Run<'a>> {
        let Self { arguments, recipe, gpus } = self;
        let (model, photos) = (arguments.required(&MODEL)?, sources::find(&arguments.positional)?);
        let read_labels = |path| labels::parse(&files::read_bytes(Path::new(path))?, path);
        let labels = arguments.optional(&LABELS).map(read_labels).transpose()?;
        let mut definition = files::read_net(Path::new(model))?;
        ferrocaffe::definition::merge_state(
            &mut definition.state,
            options::state_from_flags(arguments, Some(Phase::Test))?,
        );
        let loaded = options::open_model(model, &definition, &arguments.list(&WEIGHTS), gpus.first()?)?;
        let (net, shape) = shape_for_photos(&loaded, recipe.size()).map_err(|error| error.within(model))?;
        let (preparation, input) = (recipe.for_input(shape)?, net.blobs()[net.input_indices()[0]].blob.clone());
        Ok(Run { net, input, preparation, labels, photos, named_output: arguments.optional(&OUTPUT) })
    }
}

/// The net for one photo, and its channels, height and width. `size` is what the flags say of the last two.
fn shape_for_photos(model: &Model, size: [Option<usize>; 2]) -> Result<(Net, [usize; 3])> {
    let [input] = model.inputs() else {
        let names: Vec<_> = model.inputs().iter().map(|input| &input.name).collect();
        return Err(error!(Definition, "expected a deploy net with one input, but its inputs are {names:?}"));
    };
    let [channels, height, width] = match input.sizes[..] {
        [None] => [None; 3],
        [_, channels @ (None | Some(1 | 3)), height, width] => [channels, height, width],
        _ => return Err(error!(Shape, "its input has shape {input}, not that of grey or colour images")),
    };
    let (Some(height), Some(width)) = (size[0].or(height), size[1].or(width)) else {
        return Err(error!(Shape, "it does not tell the size of '{}'; give -height and -width", input.name));
    };
    let attempt = |channels| -> Result<_> {
        let shape = vec![1, channels, height, width];
        model.fit_to(std::slice::from_ref(&shape))?;
        let net = model.net()?;
        net.inputs().try_for_each(|input| input.blob.reshape(&shape))?;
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

/// A model that is ready, and the photos that wait for it.
struct Run<'a> {
    net: Net,
    input: Blob,
    preparation: Preparation,
    labels: Option<Vec<String>>,
    photos: Vec<Photo>,
    named_output: Option<&'a str>,
}

impl Run<'_> {
    /// The blob that `-output` names, or the only output, or the only one that is `likely`.
    fn output(&self, likely: impl Fn(&str, &Blob) -> bool) -> Result<(String, Blob)> {
        let (net, mut outputs) = (&self.net, self.net.output_indices().to_vec());
        let names = net.outputs().map(|output| format!("'{}'", output.name)).collect::<Vec<_>>().join(", ");
        if let Some(name) = self.named_output {
            let missing = || error!(InvalidArgument, "the net has no blob '{name}'; its outputs are {names}");
            outputs = vec![net.blob_index(name).ok_or_else(missing)?];
        }
        if outputs.len() > 1 {
            outputs.retain(|&index| likely(&net.blobs()[index].name, &net.blobs()[index].blob));
        }
        ensure!(outputs.len() == 1, InvalidArgument, "the net's outputs are {names}; choose one with -output");
        net.require_weights_for(&outputs)?;
        let output = &net.blobs()[outputs[0]];
        Ok((output.name.clone(), output.blob.clone()))
    }

    /// The name of a class, or its number.
    fn label(&self, class: usize) -> String {
        let name = self.labels.as_ref().and_then(|labels| labels.get(class)).filter(|name| !name.is_empty());
        name.map_or_else(|| class.to_string(), String::clone)
    }

    /// Runs the net on each photo, and prints what `describe` then makes of it. A photo that fails does not stop the
    /// others; it fails the command at the end.
    fn each_photo(&self, as_json: bool, describe: impl Fn(&Photo, &Input) -> Result<String>) -> Result<()> {
        let cores = || thread::available_parallelism().map_or(1, usize::from);
        let decoders = settings::threads()?.unwrap_or_else(cores).clamp(1, MAX_DECODERS);
        let (mut failures, mut separator) = (0, "[\n  ");
        let outcome = self.photos.chunks(decoders).try_for_each(|photos| -> Result<()> {
            for (photo, input) in photos.iter().zip(self.prepare(photos)) {
                if let Ok(input) = &input {
                    self.input.data().set(&input.values)?;
                    self.net.forward()?;
                }
                let text = input.and_then(|input| describe(photo, &input)).unwrap_or_else(|error| {
                    log::error!("{error}");
                    failures += 1;
                    if as_json {
                        json::object(&[
                            ("image", json::quoted(&photo.name())),
                            ("error", json::quoted(&error.to_string())),
                        ])
                    } else {
                        String::new()
                    }
                });
                console::print_output(if as_json { std::mem::replace(&mut separator, ",\n  ") } else { "" });
                console::print_output(&text);
            }
            Ok(())
        });
        if separator.starts_with(',') {
            console::print_output("\n]\n");
        }
        outcome?;
        ensure!(failures == 0, File, "{failures} of {} images failed", self.photos.len());
        Ok(())
    }

    /// Decodes photos side by side, which takes longer than most nets do.
    fn prepare(&self, photos: &[Photo]) -> Vec<Result<Input>> {
        let preparation = &self.preparation;
        thread::scope(|scope| {
            let spawn = |photo: &Photo| {
                let path = photo.path.clone();
                thread::Builder::new().spawn_scoped(scope, move || preparation.apply(&path))
            };
            let workers: Vec<_> = photos.iter().map(spawn).collect();
            let finish = |(worker, photo): (std::io::Result<thread::ScopedJoinHandle<'_, _>>, &Photo)| match worker {
                Ok(worker) => worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                Err(_) => preparation.apply(&photo.path),
            };
            workers.into_iter().zip(photos).map(finish).collect()
        })
    }
}
