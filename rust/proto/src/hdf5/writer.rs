use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use hdf5_pure::{CharacterSet, DatasetBuilder, Datatype, FileBuilder, GroupBuilder, LibVer, StringPadding};

use crate::{Error, Result, files, limits};

/// Collects datasets under slash-separated names, then writes them atomically in the format of HDF5 1.8.
pub struct Writer<'a> {
    path: &'a Path,
    root: Members<'a>,
}

type Members<'a> = BTreeMap<String, Member<'a>>;

enum Member<'a> {
    Group(Members<'a>),
    Dataset(Content<'a>),
}

enum Content<'a> {
    Floats { shape: &'a [usize], values: &'a [f32] },
    Integer(i32),
    String(&'a str),
}

const MAX_NAME_PARTS: usize = 32;

impl<'a> Writer<'a> {
    pub fn new(path: &'a Path) -> Self {
        Writer { path, root: Members::new() }
    }

    pub fn add_floats(&mut self, name: &str, shape: &'a [usize], values: &'a [f32]) -> Result<()> {
        if limits::element_count(shape) != Ok(values.len()) {
            let cause = format!("\"{name}\" has {} values for the shape {shape:?}", values.len());
            return Err(Error::format(self.path.display(), cause));
        }
        self.add_dataset(name, Content::Floats { shape, values })
    }

    pub(crate) fn add_integer(&mut self, name: &str, value: i32) -> Result<()> {
        self.add_dataset(name, Content::Integer(value))
    }

    pub(crate) fn add_string(&mut self, name: &str, value: &'a str) -> Result<()> {
        self.add_dataset(name, Content::String(value))
    }

    pub(crate) fn add_group(&mut self, name: &str) -> Result<()> {
        let path = self.path;
        self.group(name.split('/')).map(drop).ok_or_else(|| unusable(path, name))
    }

    fn add_dataset(&mut self, name: &str, content: Content<'a>) -> Result<()> {
        let path = self.path;
        let mut parts = name.split('/');
        let leaf = parts.next_back().unwrap_or_default();
        let group = self.group(parts).filter(|group| is_usable(leaf) && !group.contains_key(leaf));
        group.ok_or_else(|| unusable(path, name))?.insert(leaf.into(), Member::Dataset(content));
        Ok(())
    }

    fn group<'p>(&mut self, parts: impl Iterator<Item = &'p str>) -> Option<&mut Members<'a>> {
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
        let mut file = FileBuilder::new();
        file.with_libver_bounds(LibVer::Earliest, LibVer::V18);
        for (name, member) in &self.root {
            match member {
                Member::Dataset(content) => fill(file.create_dataset(name), content),
                Member::Group(members) => {
                    let group = fill_group(file.create_group(name), members);
                    file.add_group(group.finish());
                }
            }
        }
        files::write_atomically_with(self.path, |out| file.finish_to(out).map_err(io::Error::other))
    }
}

fn is_usable(part: &str) -> bool {
    !matches!(part, "" | ".") && !part.contains('\0')
}

fn unusable(path: &Path, name: &str) -> Error {
    Error::format(path.display(), format_args!("the name \"{name}\" is taken, or is not valid in HDF5"))
}

fn fill_group(mut group: GroupBuilder, members: &Members) -> GroupBuilder {
    for (name, member) in members {
        match member {
            Member::Dataset(content) => fill(group.create_dataset(name), content),
            Member::Group(members) => {
                let nested = fill_group(group.create_group(name), members);
                group.add_group(nested.finish());
            }
        }
    }
    group
}

fn fill(dataset: &mut DatasetBuilder, content: &Content) {
    match *content {
        Content::Floats { shape, values } => {
            dataset.with_f32_data(values).with_shape(&shape.iter().map(|&size| size as u64).collect::<Vec<_>>())
        }
        Content::Integer(value) => dataset.with_i32_data(&[value]),
        Content::String(text) => {
            // Caffe reads the stored bytes as a C string, so the terminator must be among them.
            let bytes = [text.as_bytes(), &[0]].concat();
            let (padding, charset) = (StringPadding::NullTerminate, CharacterSet::Ascii);
            let datatype = Datatype::String { size: bytes.len() as u32, padding, charset };
            dataset.with_raw_data(datatype, bytes, 1).with_shape(&[])
        }
    };
}
