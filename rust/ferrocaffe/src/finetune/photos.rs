//! The photos to train and to validate on.

use std::path::{Path, PathBuf};

use ferrocaffe_data::folders::ClassFolders;
use ferrocaffe_data::lists::ListedImage;
use ferrocaffe_data::pipeline::Pipeline;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{ErrorKind, Result, ensure, settings};
use ferrocaffe_proto::{Error, files};

use crate::vision::{Photo, Preprocessor};

pub struct Split {
    /// The classes that have a photo.
    pub labels: Vec<String>,
    /// Their names are absolute.
    pub training: Vec<ListedImage>,
    pub validation: Vec<ListedImage>,
}

impl Split {
    /// Each class gives the share to validation: at least one photo if it has two, and never all.
    pub fn of(folder: &Path, preprocessor: &Preprocessor, share: f64, seed: u64) -> Result<Self> {
        let mut folders = ClassFolders::read(&std::path::absolute(folder).map_err(Error::io(folder))?)?;
        let mut images = readable(std::mem::take(&mut folders.images), preprocessor)?;
        let mut split = Self { labels: Vec::new(), training: Vec::new(), validation: Vec::new() };
        let mut rng = Rng::new(seed);
        for class in images.chunk_by_mut(|a, b| a.label == b.label) {
            let label = split.labels.len() as i32;
            split.labels.push(folders.name(class[0].label as usize)?);
            class.iter_mut().for_each(|image| image.label = label);
            ferrocaffe_data::shuffle(class, &mut rng);
            let wanted = ((class.len() as f64 * share).round() as usize).max(usize::from(share > 0.0));
            let (validation, training) = class.split_at(wanted.min(class.len() - 1));
            split.validation.extend_from_slice(validation);
            split.training.extend_from_slice(training);
        }
        let (classes, empty) = (split.labels.len(), folders.classes.len() - split.labels.len());
        ensure!(classes > 1, File, "{}: a classifier needs images of two classes, not {classes}", folder.display());
        if empty > 0 {
            log::warn!("Passing over {empty} subfolders that hold no readable image");
        }
        Ok(split)
    }
}

/// A bad photo would otherwise end the training when its turn comes.
fn readable(images: Vec<ListedImage>, preprocessor: &Preprocessor) -> Result<Vec<ListedImage>> {
    let (preprocessor, threads) = (preprocessor.clone(), settings::usable_threads()?);
    let mut pipeline = Pipeline::new(threads, threads, move |photo| preprocessor.prepare(photo));
    let mut photos = images.iter().map(|image| Photo::File(image.name.clone()));
    let errors = pipeline.take(images.len(), &mut || Ok(photos.next()), |_, prepared| match prepared {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(error),
        other => Ok(other.err()),
    })?;
    let keep = |(image, error): (ListedImage, Option<_>)| {
        match error {
            Some(error) => log::warn!("Left out: {error}"),
            None if bytes_of(&image.name).iter().any(u8::is_ascii_control) => {
                log::warn!("Left out: {:?} has a name that no list can hold", image.name)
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

/// Writes what an ImageData layer reads.
pub fn write_list(images: &[ListedImage], path: PathBuf) -> Result<PathBuf> {
    files::write_atomically_with(&path, |out| {
        images.iter().try_for_each(|image| {
            out.write_all(bytes_of(&image.name))?;
            writeln!(out, " {}", image.label)
        })
    })?;
    Ok(path)
}
