//! Folders of images, as people keep them.

use std::fs;
use std::path::{Path, PathBuf};

use ferrocaffe_proto::headroom;

use crate::image::FORMATS;
use crate::lists::ListedImage;
use crate::{Error, Result};

const EXTENSIONS: [&str; 14] =
    ["bmp", "gif", "jfif", "jpe", "jpeg", "jpg", "pbm", "pgm", "png", "pnm", "ppm", "tif", "tiff", "webp"];

/// What the parts of a data set are called.
const SPLITS: [&str; 7] = ["test", "testing", "train", "training", "val", "valid", "validation"];

/// A folder with one subfolder for each class.
pub struct ClassFolders {
    /// The subfolders, empty ones too, so that the parts of a data set agree. Numbers come first, by their values.
    pub classes: Vec<PathBuf>,
    /// Class by class. A label is a position in `classes`, and a name starts with the folder.
    pub images: Vec<ListedImage>,
}

impl ClassFolders {
    pub fn read(root: &Path) -> Result<Self> {
        let (mut classes, mut others): (Vec<_>, Vec<_>) = entries(root)?.into_iter().partition(|path| path.is_dir());
        let refusal = |cause: &str| Err(Error::format(root.display(), cause));
        let is_split = |path: &PathBuf| SPLITS.iter().any(|split| name_of(path).eq_ignore_ascii_case(split));
        if classes.is_empty() {
            return refusal("expected a subfolder of images for each class, but it has none");
        }
        if classes.iter().all(is_split) {
            return refusal("its subfolders are parts of a data set, not classes; name one of them");
        }
        classes.sort_by_cached_key(|path| (name_of(path).parse().unwrap_or(u64::MAX), path.clone()));
        let mut images = Vec::new();
        for (label, class) in (0..).zip(&classes) {
            let (own, rest): (Vec<_>, Vec<_>) = files_beneath(class)?.into_iter().partition(|file| is_image(file));
            headroom::try_reserve(&mut images, own.len())?;
            images.extend(own.into_iter().map(|name| ListedImage { name, label }));
            others.extend(rest);
        }
        if images.is_empty() {
            return refusal(&format!("its subfolders hold no {FORMATS} file"));
        }
        warn_of(&others, "are in no class or not named like images");
        Ok(Self { classes, images })
    }

    /// The name of a class, which must be text on one line.
    pub fn name(&self, class: usize) -> Result<String> {
        let folder = &self.classes[class];
        let name = folder.file_name().and_then(|name| name.to_str()).map(str::trim);
        let name = name.filter(|name| !name.is_empty() && !name.contains(char::is_control));
        name.map(str::to_owned)
            .ok_or_else(|| Error::format(folder.display(), "its name is no text, so it names no class"))
    }
}

/// The images in a folder and beneath it, in the order of their names.
pub fn images_beneath(root: &Path) -> Result<Vec<PathBuf>> {
    let (images, others): (Vec<_>, Vec<_>) = files_beneath(root)?.into_iter().partition(|file| is_image(file));
    if images.is_empty() {
        return Err(Error::Format(format!("{} holds no {FORMATS} file", root.display())));
    }
    warn_of(&others, "are not named like images");
    Ok(images)
}

fn warn_of(files: &[PathBuf], reason: &str) {
    if let Some(example) = files.iter().min() {
        log::warn!("Passing over {} files that {reason}, such as {}", files.len(), example.display());
    }
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub(crate) fn is_image(file: &Path) -> bool {
    file.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

/// Sorted. It follows no link to a folder, which could lead in a circle.
pub(crate) fn files_beneath(root: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut folders) = (Vec::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in entries(&folder)? {
            let is_folder = path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
            let list = if is_folder { &mut folders } else { &mut files };
            headroom::try_reserve(list, 1)?;
            list.push(path);
        }
    }
    files.sort_unstable();
    Ok(files)
}

/// Without what is hidden, and without the folder that macOS adds to archives.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).map_err(Error::io(folder))? {
        let path = entry.map_err(Error::io(folder))?.path();
        let name = name_of(&path);
        if !name.starts_with('.') && name != "__MACOSX" {
            headroom::check(path.as_os_str().len(), 1)?;
            headroom::try_reserve(&mut paths, 1)?;
            paths.push(path);
        }
    }
    Ok(paths)
}
