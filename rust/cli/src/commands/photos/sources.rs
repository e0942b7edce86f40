//! The photos that a command line names, directly or by their folders.

use std::path::{Path, PathBuf};

use ferrocaffe_data::folders::images_beneath;
use ferrocaffe_engine::Result;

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
        let photo = |image: PathBuf| Photo { relative: image.strip_prefix(path).unwrap_or(&image).into(), path: image };
        photos.extend(images_beneath(path)?.into_iter().map(photo));
    }
    Ok(photos)
}
