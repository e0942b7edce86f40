//! `classify` and `detect`, and what they share: running a model on photos, one by one.

pub mod classify;
pub mod detect;
mod json;
mod preparation;
mod sources;

use std::path::Path;
use std::thread;

use ferrocaffe_data::labels;
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Blob, Net, Phase, Result, ensure, error, settings};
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
        let state = options::state_from_flags(arguments, Some(Phase::Test))?;
        let net = options::open_net(model, state, &arguments.list(&WEIGHTS), gpus.first()?)?;

        let inputs: Vec<_> = net.inputs().collect();
        let [input] = inputs[..] else {
            let names: Vec<_> = inputs.iter().map(|input| &input.name).collect();
            return Err(error!(
                Definition,
                "{model}: expected a deploy net with one input, but its inputs are {names:?}"
            ));
        };
        let &[_, channels @ (1 | 3), height, width] = &input.blob.shape()[..] else {
            let shape = describe(&input.blob.shape());
            return Err(error!(Shape, "{model}: its input has shape {shape}, not that of grey or colour images"));
        };
        let (preparation, input) = (recipe.for_input([channels, height, width])?, input.blob.clone());
        input.reshape(&[&[1], &preparation.shape()[..]].concat())?;
        net.reshape()?;
        Ok(Run { net, input, preparation, labels, photos, named_output: arguments.optional(&OUTPUT) })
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
        let mut outputs: Vec<_> = self.net.outputs().map(|output| (output.name.clone(), output.blob.clone())).collect();
        let names = outputs.iter().map(|(name, _)| format!("'{name}'")).collect::<Vec<_>>().join(", ");
        if let Some(name) = self.named_output {
            let missing = || error!(InvalidArgument, "the net has no blob '{name}'; its outputs are {names}");
            return Ok((name.to_owned(), self.net.blob(name).ok_or_else(missing)?));
        }
        if outputs.len() > 1 {
            outputs.retain(|(name, blob)| likely(name, blob));
        }
        ensure!(outputs.len() == 1, InvalidArgument, "the net's outputs are {names}; choose one with -output");
        Ok(outputs.remove(0))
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
