//! Boxes in PASCAL VOC's annotations.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use ferrocaffe_proto::{encoding, files, headroom};
use roxmltree::{Document, Node};

use crate::folders::{files_beneath, is_image};
use crate::{Error, Result};

/// Enough for tens of thousands of objects in one image.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// More than the parser's tree takes for a byte of its text.
const TREE_BYTES: usize = 64;
/// Folders whose images are VOC's masks, which have the names of their photos.
const MASKS: [&str; 2] = ["SegmentationClass", "SegmentationObject"];

#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub name: String,
    /// Left, top, right and bottom, as distances in pixels from the image's corner.
    pub corners: [f32; 4],
    /// It counts neither for a detector nor against it.
    pub is_difficult: bool,
}

#[derive(Clone, Debug)]
pub struct AnnotatedImage {
    pub image: PathBuf,
    pub annotation: PathBuf,
    pub objects: Vec<Object>,
}

/// Every `NAME.xml` beneath a folder, with the image `NAME` that lies beside it, or else anywhere beneath the folder.
pub fn read_folder(root: &Path) -> Result<Vec<AnnotatedImage>> {
    let files = files_beneath(root)?;
    let _room = headroom::claim(files.len() * 512, files.len() * 3)?;
    let mut images: HashMap<Option<&OsStr>, Vec<&PathBuf>> = HashMap::new();
    let is_mask = |file: &Path| file.parent().is_some_and(|folder| MASKS.iter().any(|name| folder.ends_with(name)));
    for image in files.iter().filter(|file| is_image(file) && !is_mask(file)) {
        images.entry(image.file_stem()).or_default().push(image);
    }
    let annotated = |annotation: &PathBuf| {
        let named = images.get(&annotation.file_stem()).map_or(&[][..], Vec::as_slice);
        let beside: Vec<_> = named.iter().copied().filter(|image| image.parent() == annotation.parent()).collect();
        let cause = match if beside.is_empty() { named } else { &beside } {
            [] => format!("there is no image of its name beneath {}", root.display()),
            [first, second, ..] => format!("it could mean {} or {}", first.display(), second.display()),
            &[image] => {
                let (image, annotation) = (image.clone(), annotation.clone());
                return Ok(AnnotatedImage { objects: read(&annotation)?, image, annotation });
            }
        };
        Err(Error::format(annotation.display(), cause))
    };
    let is_annotation =
        |file: &&PathBuf| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("xml"));
    let found = files.iter().filter(is_annotation).map(annotated).collect::<Result<Vec<_>>>()?;
    if found.is_empty() {
        return Err(Error::format(root.display(), "it holds no annotation (.xml) in the format of PASCAL VOC"));
    }
    Ok(found)
}

/// From lines of an image and its annotation, which go after `root`.
pub fn read_list(path: &Path, root: &str) -> Result<Vec<AnnotatedImage>> {
    let pairs = crate::lists::read_pairs(path, root, "an image and its annotation")?;
    let _room = headroom::claim(2 * pairs.len() * size_of::<AnnotatedImage>(), 1)?;
    let annotated =
        |[image, annotation]: [PathBuf; 2]| Ok(AnnotatedImage { objects: read(&annotation)?, image, annotation });
    pairs.into_iter().map(annotated).collect()
}

pub fn read(path: &Path) -> Result<Vec<Object>> {
    let bytes = files::read_at_most(path, MAX_FILE_BYTES)?;
    let text = encoding::decode(&bytes, &path.to_string_lossy())?;
    let _room = headroom::claim(TREE_BYTES * text.len(), text.len() / 8)?;
    encoding::valid(&text).and_then(objects).map_err(|cause| Error::format(path.display(), cause))
}

fn objects(text: &str) -> Result<Vec<Object>, String> {
    let document = Document::parse(text.trim_start()).map_err(|cause| format!("it is not XML: {cause}"))?;
    let root = document.root_element();
    if !root.has_tag_name("annotation") {
        return Err(format!("expected <annotation>, found <{}>", root.tag_name().name()));
    }
    let numbered = (1..).zip(root.children().filter(|node| node.has_tag_name("object")));
    numbered.map(|(number, node)| object(node).map_err(|cause| format!("object {number} {cause}"))).collect()
}

fn object(node: Node<'_, '_>) -> Result<Object, String> {
    let bounds = child(node, "bndbox")?;
    let edge = |name: &str| {
        let text = text_of(child(bounds, name)?);
        text.parse().ok().filter(|value: &f32| value.is_finite()).ok_or(format!("has \"{text}\" for <{name}>"))
    };
    // VOC counts pixels from 1, and a box includes its last ones.
    let corners @ [left, top, right, bottom] = [edge("xmin")? - 1.0, edge("ymin")? - 1.0, edge("xmax")?, edge("ymax")?];
    if right <= left || bottom <= top {
        return Err("has a box that ends before it starts".to_owned());
    }
    let is_difficult = child(node, "difficult").is_ok_and(|flag| matches!(text_of(flag), "1" | "true" | "True"));
    Ok(Object { name: text_of(child(node, "name")?).to_owned(), corners, is_difficult })
}

fn child<'a, 'i>(node: Node<'a, 'i>, name: &str) -> Result<Node<'a, 'i>, String> {
    node.children().find(|child| child.has_tag_name(name)).ok_or_else(|| format!("has no <{name}>"))
}

fn text_of<'a>(node: Node<'a, '_>) -> &'a str {
    node.text().unwrap_or_default().trim()
}
