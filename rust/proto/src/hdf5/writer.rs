use std::path::Path;

use super::headers::{self, Array, Element, MAX_NAME_BYTES, Member, Members};
use crate::{
    Error, Result, encoding, files,
    headroom::{self, Claim},
    limits,
};

/// Collects datasets under slash-separated names, then writes them atomically, without a copy of their values.
pub struct Writer<'a> {
    path: &'a Path,
    root: Members,
    /// In the order of the file.
    contents: Vec<Content<'a>>,
    value_bytes: u64,
}

enum Content<'a> {
    Floats(&'a [f32]),
    Bytes(Vec<u8>),
}

const MAX_NAME_PARTS: usize = 32;

impl<'a> Writer<'a> {
    pub fn new(path: &'a Path) -> Self {
        Writer { path, root: Members::new(), contents: Vec::new(), value_bytes: 0 }
    }

    /// Claims room for the names and headers of so many groups and datasets. Their values are not copied.
    pub(crate) fn claim_for(members: usize) -> Result<Claim> {
        headroom::claim(members * 2048, members * 4)
    }

    pub fn add_floats(&mut self, name: &str, shape: &'a [usize], values: &'a [f32]) -> Result<()> {
        if limits::element_count(shape) != Ok(values.len()) {
            let cause = format!("\"{name}\" has {} values for the shape {shape:?}", values.len());
            return Err(Error::format(self.path.display(), cause));
        }
        self.add_dataset(name, Element::Float, shape, Content::Floats(values))
    }

    pub(crate) fn add_integer(&mut self, name: &str, value: i32) -> Result<()> {
        self.add_dataset(name, Element::Integer, &[1], Content::Bytes(value.to_le_bytes().into()))
    }

    pub(crate) fn add_string(&mut self, name: &str, value: &'a str) -> Result<()> {
        // Caffe reads the stored bytes as a C string, so the terminator must be among them.
        let bytes = [&encoding::bytes(value)[..], &[0]].concat();
        self.add_dataset(name, Element::String { bytes: bytes.len() as u32 }, &[], Content::Bytes(bytes))
    }

    pub(crate) fn add_group(&mut self, name: &str) -> Result<()> {
        let path = self.path;
        self.group(name.split('/')).map(drop).ok_or_else(|| unusable(path, name))
    }

    fn add_dataset(&mut self, name: &str, element: Element, shape: &[usize], content: Content<'a>) -> Result<()> {
        let (path, array) = (self.path, Array { element, shape: shape.to_vec(), offset: self.value_bytes });
        let mut parts = name.split('/');
        let leaf = parts.next_back().unwrap_or_default();
        let group = self.group(parts).filter(|group| is_usable(leaf) && !group.contains_key(leaf));
        group.ok_or_else(|| unusable(path, name))?.insert(leaf.into(), Member::Dataset(array));
        self.value_bytes += match &content {
            Content::Floats(values) => size_of_val(*values) as u64,
            Content::Bytes(bytes) => bytes.len() as u64,
        };
        self.contents.push(content);
        Ok(())
    }

    fn group<'p>(&mut self, parts: impl Iterator<Item = &'p str>) -> Option<&mut Members> {
        let mut members = &mut self.root;
        for (depth, part) in parts.enumerate() {
            if !is_usable(part) || depth >= MAX_NAME_PARTS {
                return None;
            }
            match members.entry(part.into()).or_insert_with(|| Member::Group(Members::new())) {
                Member::Group(nested) => members = nested,
                Member::Dataset(_) => return None,
            }
        }
        Some(members)
    }

    pub fn finish(self) -> Result<()> {
        files::write_atomically_with(self.path, |out| {
            out.write_all(&headers::encode(&self.root, self.value_bytes))?;
            self.contents.iter().try_for_each(|content| match content {
                Content::Floats(values) => headers::write_floats(values, out),
                Content::Bytes(bytes) => out.write_all(bytes),
            })
        })
    }
}

fn is_usable(part: &str) -> bool {
    !matches!(part, "" | ".") && !part.contains('\0') && part.len() <= MAX_NAME_BYTES
}

fn unusable(path: &Path, name: &str) -> Error {
    Error::format(path.display(), format_args!("the name \"{name}\" is taken, or is not valid in HDF5"))
}
