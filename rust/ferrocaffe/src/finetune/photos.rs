//! The photos to train and to validate on.

use std::path::{Path, PathBuf};

use ferrocaffe_data::folders::ClassFolders;
use ferrocaffe_data::pipeline::Pipeline;
use ferrocaffe_data::{annotated, voc};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{ErrorKind, Result, ensure, settings};
use ferrocaffe_proto::{Error, files};

use crate::vision::{Photo, Preprocessor};

pub struct Split {
    /// The classes that have a photo, or the background and those that have an object.
    pub labels: Vec<String>,
    pub training: Vec<Entry>,
    pub validation: Vec<Entry>,
}

/// A line of a list. Its paths are absolute.
#[derive(Clone)]
pub struct Entry {
    pub photo: PathBuf,
    truth: Truth,
}

#[derive(Clone)]
enum Truth {
    Class(usize),
    Annotation(PathBuf),
}

impl Split {
    /// From a subfolder for each class. Each gives the share to validation.
    pub fn of_classes(folder: &Path, preprocessor: &Preprocessor, share: f64, seed: u64) -> Result<Self> {
        let mut folders = ClassFolders::read(&std::path::absolute(folder).map_err(Error::io(folder))?)?;
        let images = readable(std::mem::take(&mut folders.images), |image| &image.name, preprocessor)?;
        let mut split = Self { labels: Vec::new(), training: Vec::new(), validation: Vec::new() };
        let mut rng = Rng::new(seed);
        for class in images.chunk_by(|a, b| a.label == b.label) {
            let truth = Truth::Class(split.labels.len());
            split.labels.push(folders.name(class[0].label as usize)?);
            let entries = class.iter().map(|image| Entry { photo: image.name.clone(), truth: truth.clone() });
            split.add(entries.collect(), share, &mut rng);
        }
        let (classes, empty) = (split.labels.len(), folders.classes.len() - split.labels.len());
        ensure!(classes > 1, File, "{}: a classifier needs images of two classes, not {classes}", folder.display());
        if empty > 0 {
            log::warn!("Passing over {empty} subfolders that hold no readable image");
        }
        Ok(split)
    }

    /// From a folder with VOC's annotations.
    pub fn of_objects(folder: &Path, preprocessor: &Preprocessor, share: f64, seed: u64) -> Result<Self> {
        let images = voc::read_folder(&std::path::absolute(folder).map_err(Error::io(folder))?)?;
        let images = readable(images, |image| &image.image, preprocessor)?;
        let labels = annotated::names_in(&images);
        ensure!(labels.len() > 1, File, "{}: no readable image has an object", folder.display());
        let is_unusable = |name: &&String| name.is_empty() || name.contains(char::is_control) || **name == labels[0];
        let unusable = labels[1..].iter().find(is_unusable);
        ensure!(
            unusable.is_none(),
            File,
            "{}: {:?} cannot name objects",
            folder.display(),
            unusable.unwrap_or(&labels[0])
        );
        let mut split = Self { labels, training: Vec::new(), validation: Vec::new() };
        let entries =
            images.into_iter().map(|own| Entry { photo: own.image, truth: Truth::Annotation(own.annotation) });
        split.add(entries.collect(), share, &mut Rng::new(seed));
        Ok(split)
    }

    /// Gives the share of these to validation: at least one if there are two, and never all.
    fn add(&mut self, mut entries: Vec<Entry>, share: f64, rng: &mut Rng) {
        ferrocaffe_data::shuffle(&mut entries, rng);
        let wanted = ((entries.len() as f64 * share).round() as usize).max(usize::from(share > 0.0));
        self.training.extend(entries.drain(wanted.min(entries.len() - 1)..));
        self.validation.append(&mut entries);
    }
}

/// A bad photo would otherwise end the training when its turn comes.
fn readable<T>(images: Vec<T>, path: fn(&T) -> &PathBuf, preprocessor: &Preprocessor) -> Result<Vec<T>> {
    let (preprocessor, threads) = (preprocessor.clone(), settings::usable_threads()?);
    let mut pipeline = Pipeline::new(threads, threads, move |photo| preprocessor.prepare(photo));
    let mut photos = images.iter().map(|image| Photo::File(path(image).clone()));
    let errors = pipeline.take(images.len(), &mut || Ok(photos.next()), |_, prepared| match prepared {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(error),
        other => Ok(other.err()),
    })?;
    let keep = |(image, error): (T, Option<_>)| {
        match error {
            Some(error) => log::warn!("Left out: {error}"),
            None if bytes_of(path(&image)).iter().any(u8::is_ascii_control) => {
                log::warn!("Left out: {:?} has a name that no list can hold", path(&image))
            }
            None => return Some(image),
        }
        None
    };
    Ok(images.into_iter().zip(errors).filter_map(keep).collect())
}

fn bytes_of(path: &Path) -> &[u8] {
    path.as_os_str().as_encoded_bytes()
}

/// Writes what an ImageData or an AnnotatedData layer reads.
pub fn write_list(entries: &[Entry], path: PathBuf) -> Result<PathBuf> {
    files::write_atomically_with(&path, |out| {
        entries.iter().try_for_each(|Entry { photo, truth }| {
            out.write_all(bytes_of(photo))?;
            match truth {
                Truth::Class(label) => writeln!(out, " {label}"),
                Truth::Annotation(file) => out.write_all(&[b"\t", bytes_of(file), b"\n"].concat()),
            }
        })
    })?;
    Ok(path)
}
