//! The photos that a command line names, directly or by their folders.

use std::fs;
use std::path::{Path, PathBuf};

use ferrocaffe_data::image::FORMATS;
use ferrocaffe_engine::{Result, ensure};
use ferrocaffe_proto::Error;

const EXTENSIONS: [&str; 14] =
    ["bmp", "gif", "jfif", "jpe", "jpeg", "jpg", "pbm", "pgm", "png", "pnm", "ppm", "tif", "tiff", "webp"];

pub struct Photo {
    pub path: PathBuf,
    /// Its path from the folder that was named, or else its file name.
    pub relative: PathBuf,
}

impl Photo {
    pub fn name(&self) -> String {
        self.path.display().to_string()
    }
}

/// A folder stands for the images in it and beneath it, in the order of their names.
pub fn find(arguments: &[String]) -> Result<Vec<Photo>> {
    let mut photos = Vec::new();
    for path in arguments.iter().map(Path::new) {
        if !path.is_dir() {
            photos.push(Photo { path: path.to_owned(), relative: path.file_name().unwrap_or_default().into() });
            continue;
        }
        let (mut images, others): (Vec<_>, Vec<_>) = files_beneath(path)?.into_iter().partition(|file| is_image(file));
        ensure!(!images.is_empty(), File, "{} holds no {FORMATS} file", path.display());
        if let Some(example) = others.iter().min() {
            log::warn!(
                "Passing over {} files that are not named like images, such as {}",
                others.len(),
                example.display()
            );
        }
        images.sort();
        photos.extend(
            images
                .into_iter()
                .map(|image| Photo { relative: image.strip_prefix(path).unwrap_or(&image).into(), path: image }),
        );
    }
    Ok(photos)
}

fn is_image(file: &Path) -> bool {
    file.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

/// It leaves out what is hidden, and follows no link to a folder, which could lead in a circle.
fn files_beneath(root: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut folders) = (Vec::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder).map_err(Error::io(&folder))? {
            let entry = entry.map_err(Error::io(&folder))?;
            if !entry.file_name().as_encoded_bytes().starts_with(b".") {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) { &mut folders } else { &mut files }
                    .push(entry.path());
            }
        }
    }
    Ok(files)
}
