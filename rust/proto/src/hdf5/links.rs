//! Finds objects by their paths, through hard, soft and external links.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use hdf5_pure::Source;

use super::container::{Bytes, Container, Parsed};
use super::object::{self, Link, Object};
use crate::{Error, Result, encoding, headroom, sniff};

/// Soft and external links on the way to one object: the HDF5 library's limit.
const MAX_LINKS: usize = 16;

pub struct OpenFile {
    container: Container,
    /// `None` for bytes in memory.
    path: Option<PathBuf>,
    /// What has been read, by address.
    objects: Mutex<HashMap<u64, Arc<Object>>>,
    /// The files that external links have led to, by their names in the links.
    linked: Mutex<HashMap<PathBuf, Arc<OpenFile>>>,
}

/// An object in its file.
#[derive(Clone)]
pub struct Node {
    file: Arc<OpenFile>,
    address: u64,
    pub object: Arc<Object>,
}

pub fn damaged(cause: impl Display) -> String {
    format!("truncated, damaged or unsupported HDF5: {cause}")
}

impl OpenFile {
    pub fn open(path: &Path) -> Result<Arc<OpenFile>> {
        let file = File::open(path).map_err(Error::io(path))?;
        let metadata = file.metadata().map_err(Error::io(path))?;
        if metadata.is_dir() {
            return Err(Error::io(path)(std::io::ErrorKind::IsADirectory.into()));
        }
        let bytes = Bytes::File { file: Mutex::new(file), size: metadata.len() };
        OpenFile::new(bytes, Some(path.to_owned()), &path.to_string_lossy())
    }

    pub fn from_bytes(bytes: &[u8], source: &str) -> Result<Arc<OpenFile>> {
        OpenFile::new(Bytes::Memory(headroom::try_copy(bytes)?), None, source)
    }

    fn new(bytes: Bytes, path: Option<PathBuf>, source: &str) -> Result<Arc<OpenFile>> {
        let bytes = Arc::new(bytes);
        let container = Container::open(bytes.clone()).map_err(|cause| {
            let head = bytes.read(0, bytes.len().min(sniff::HEAD_BYTES as u64)).ok();
            match head.filter(|head| !super::is_hdf5(head)).and_then(|head| sniff::identify(&head)) {
                Some(actual) => sniff::mistaken(source, "HDF5", actual),
                None => Error::format(source, damaged(cause)),
            }
        })?;
        Ok(Arc::new(OpenFile { container, path, objects: Mutex::default(), linked: Mutex::default() }))
    }

    pub fn root(self: &Arc<Self>) -> Parsed<Node> {
        let root = self.node(self.container.root)?;
        if matches!(*root.object, Object::Group(_)) { Ok(root) } else { Err(damaged("its root is no group")) }
    }

    fn node(self: &Arc<Self>, address: u64) -> Parsed<Node> {
        let mut objects = self.objects.lock().unwrap_or_else(PoisonError::into_inner);
        let object = match objects.get(&address) {
            Some(object) => object.clone(),
            None => Arc::new(object::read(&self.container, address).map_err(damaged)?),
        };
        objects.insert(address, object.clone());
        Ok(Node { file: self.clone(), address, object })
    }

    /// Looks where the HDF5 library does: at an absolute name, and then, since files move together, beside this file
    /// and in the working directory.
    fn linked(&self, name: &Path) -> Parsed<Arc<OpenFile>> {
        let mut linked = self.linked.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(file) = linked.get(name) {
            return Ok(file.clone());
        }
        let own = self.path.as_ref().ok_or("only a file that is opened by its name can link to another")?;
        let relative = name.file_name().filter(|_| name.has_root()).map_or(name, Path::new);
        let candidates = [
            name.has_root().then(|| name.to_owned()),
            Some(own.with_file_name(relative)),
            Some(relative.to_owned()),
            own.canonicalize().ok().map(|own| own.with_file_name(relative)),
        ];
        let path = candidates.into_iter().flatten().find(|path| path.is_file());
        let path = path.ok_or("there is no such file, beside this one or in the working directory")?;
        let file = OpenFile::open(&path).map_err(|cause| cause.to_string())?;
        linked.insert(name.to_owned(), file.clone());
        Ok(file)
    }
}

impl Node {
    /// The names of a group's links.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        let links = if let Object::Group(links) = &*self.object { Some(links.keys()) } else { None };
        links.into_iter().flatten()
    }

    /// The file, with this object as its root.
    pub fn as_root(&self) -> Container {
        self.file.container.rooted_at(self.address)
    }

    /// `None` if `path` names no link. A link that leads nowhere is an error.
    pub fn find(&self, path: &str) -> Parsed<Option<Node>> {
        self.walk(path, &mut 0)
    }

    fn walk(&self, path: &str, followed: &mut usize) -> Parsed<Option<Node>> {
        let mut node = if path.starts_with('/') { self.file.root()? } else { self.clone() };
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let Object::Group(links) = &*node.object else { return Ok(None) };
            let Some(link) = links.get(name) else { return Ok(None) };
            node = node.follow(link, followed)?;
        }
        Ok(Some(node))
    }

    fn follow(&self, link: &Link, followed: &mut usize) -> Parsed<Node> {
        let (start, path, description) = match link {
            Link::Hard { address } => return self.file.node(*address),
            Link::Soft { path } => (self.clone(), path, format!("the soft link to \"{path}\"")),
            Link::External { file, path } => {
                let description = format!("the external link to \"{path}\" in \"{}\"", encoding::string(file));
                let root = self.file.linked(&encoding::path(file)).and_then(|file| file.root());
                (root.map_err(|cause| format!("{description} cannot be followed: {cause}"))?, path, description)
            }
        };
        *followed += 1;
        if *followed > MAX_LINKS {
            return Err(format!("{description} is part of a cycle, or of a chain of over {MAX_LINKS} links"));
        }
        start.walk(path, followed)?.ok_or_else(|| format!("{description} is dangling: there is no such object"))
    }
}
