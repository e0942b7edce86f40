//! The text files that list images and HDF5 files, as editors really save them.

use std::path::{Path, PathBuf};

use ferrocaffe_proto::{encoding, files, headroom};

use crate::folders::ClassFolders;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct ListedImage {
    /// As the list spells it.
    pub name: PathBuf,
    pub label: i32,
}

/// Reads lines of `file label`. The label is the last word, so a name may hold spaces. A list without any labels
/// gives every image the label 0. A folder with a subfolder for each class stands for the list of its images.
pub fn read_image_list(path: &Path) -> Result<Vec<ListedImage>> {
    if path.is_dir() {
        let ClassFolders { classes, images } = ClassFolders::read(path)?;
        (0..).zip(classes).for_each(|(label, folder)| log::info!("Label {label} is {}", folder.display()));
        return Ok(images);
    }
    let mut images = Vec::new();
    let (mut has_labels, mut first_unlabelled) = (false, None);
    for_each_line(path, |number, line| {
        let (name, label) = split_label(line).inspect(|_| has_labels = true).unwrap_or_else(|| {
            first_unlabelled.get_or_insert_with(|| line_error(path, number, line, "a file name and an integer label"));
            (line, 0)
        });
        headroom::try_reserve(&mut images, 1)?;
        images.push(ListedImage { name: encoding::path(name), label });
        Ok(())
    })?;
    match first_unlabelled {
        Some(error) if has_labels => Err(error),
        _ if images.is_empty() => Err(Error::format(path.display(), "the list is empty")),
        _ => Ok(images),
    }
}

fn split_label(line: &[u8]) -> Option<(&[u8], i32)> {
    let (name, word) = line.split_at(line.iter().rposition(u8::is_ascii_whitespace)?);
    // Scripts often print `3.0` for 3. Caffe would cut 0.7 to 0 without a word.
    let value: f64 = std::str::from_utf8(word).ok()?.trim().parse().ok()?;
    (f64::from(value as i32) == value).then_some((name.trim_ascii_end(), value as i32))
}

/// Reads lines of two files, which go after `root`. A tab separates them, or else the last space.
pub(crate) fn read_pairs(path: &Path, root: &str, expected: &str) -> Result<Vec<[PathBuf; 2]>> {
    let mut pairs = Vec::new();
    for_each_line(path, |number, line| {
        let gap = [b'\t', b' '].iter().find_map(|gap| line.iter().rposition(|byte| byte == gap));
        let (first, second) = line.split_at(gap.ok_or_else(|| line_error(path, number, line, expected))?);
        headroom::try_reserve(&mut pairs, 1)?;
        pairs.push([first, second].map(|name| locate(root, &encoding::path(name.trim_ascii()))));
        Ok(())
    })?;
    if pairs.is_empty() { Err(Error::format(path.display(), "the list is empty")) } else { Ok(pairs) }
}

/// Reads file names: one a line or, as Caffe also allows, several that white space separates.
pub fn read_file_list(path: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for_each_line(path, |_, line| {
        let words = || line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).map(encoding::path);
        headroom::try_reserve(&mut paths, words().count())?;
        if words().all(|word| word.is_file()) {
            paths.extend(words())
        } else {
            paths.push(encoding::path(line))
        }
        Ok(())
    })?;
    if paths.is_empty() { Err(Error::format(path.display(), "the list is empty")) } else { Ok(paths) }
}

/// Where a listed file is. Caffe joins the two as strings, so `root` may end in the start of a name; a folder may
/// also come without its closing slash.
pub fn locate(root: &str, name: &Path) -> PathBuf {
    let mut joined = std::ffi::OsString::from(root);
    joined.push(name);
    let joined = PathBuf::from(joined);
    let lacks_slash = !root.is_empty() && !root.ends_with(std::path::is_separator) && name.is_relative();
    if lacks_slash && !joined.exists() && Path::new(root).is_dir() { Path::new(root).join(name) } else { joined }
}

/// Visits each line that is not blank, trimmed, with its number.
pub(crate) fn for_each_line(path: &Path, mut visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
    let bytes = files::read_bytes(path)?;
    let content = encoding::decode_list(&bytes, &path.to_string_lossy(), "a list")?;
    let lines = encoding::lines(&content).map(<[u8]>::trim_ascii).enumerate();
    lines.filter(|(_, line)| !line.is_empty()).try_for_each(|(index, line)| {
        headroom::check(line.len(), 1)?;
        visit(index + 1, line)
    })
}

pub(crate) fn line_error(path: &Path, number: usize, found: &[u8], expected: &str) -> Error {
    let found = encoding::string(&found[..found.len().min(200)]);
    Error::Format(format!("{}:{number}: expected {expected}, found \"{found}\"", path.display()))
}
