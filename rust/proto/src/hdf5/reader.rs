use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use hdf5_pure::{Datatype, DatatypeByteOrder, Layout, Source};

use super::links::{self, Node, OpenFile};
use super::object::Object;
use crate::{
    Error, Result,
    headroom::{self, Claim},
    limits, wire,
};

/// How deep groups may nest. Links can form a cycle, which this ends.
const MAX_DEPTH: usize = 32;
/// Deflate, the strongest filter that Caffe's files use, shrinks nothing further than this.
const MAX_COMPRESSION: u64 = 1100;
/// Below this many bytes, a dataset may be larger than its file explains: unwritten parts take no room.
const SMALL_DATASET: u64 = 64 << 20;
/// What an open group or dataset holds, at most.
const MEMBER_BYTES: usize = 4096;

/// An HDF5 file open for reading. Datasets are read on demand.
pub struct Reader {
    root: Group,
}

#[derive(Clone)]
pub struct Group {
    node: Node,
    place: Place,
}

pub struct Dataset {
    dataset: hdf5_pure::Dataset,
    /// Of the file that holds it, to which a link may have led.
    file_size: u64,
    place: Place,
}

/// Where an object is, for errors.
#[derive(Clone)]
struct Place {
    source: Arc<str>,
    path: String,
}

impl Place {
    fn child(&self, name: &str) -> Place {
        Place { path: format!("{}/{name}", self.path), ..self.clone() }
    }

    fn error(&self, cause: impl Display) -> Error {
        match self.path.as_str() {
            "" => Error::format(&self.source, cause),
            path => Error::format(&self.source, format_args!("{path}: {cause}")),
        }
    }

    /// Calls the library, which is young: should a damaged file make it panic, that is an error too.
    fn call<T>(&self, call: impl FnOnce() -> Result<T, hdf5_pure::Error>) -> Result<T> {
        match catch_unwind(AssertUnwindSafe(call)) {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(cause)) => Err(self.error(links::damaged(cause))),
            Err(_) => Err(self.error("damaged HDF5")),
        }
    }
}

impl Reader {
    pub fn open(path: &Path) -> Result<Reader> {
        headroom::check(MEMBER_BYTES, 256)?;
        Reader::new(OpenFile::open(path)?, &path.to_string_lossy())
    }

    pub(crate) fn from_bytes(bytes: &[u8], source: &str) -> Result<Reader> {
        Reader::new(OpenFile::from_bytes(bytes, source)?, source)
    }

    fn new(file: Arc<OpenFile>, source: &str) -> Result<Reader> {
        let place = Place { source: source.into(), path: String::new() };
        Ok(Reader { root: Group { node: file.root().map_err(|cause| place.error(cause))?, place } })
    }

    /// The file's name.
    pub fn source(&self) -> &str {
        &self.root.place.source
    }

    pub fn root(&self) -> Group {
        self.root.clone()
    }
}

/// Every kind of link is followed. A name may be a path.
impl Group {
    pub fn groups(&self) -> Result<Vec<(String, Group)>> {
        if self.place.path.matches('/').count() > MAX_DEPTH {
            let cause = format!("groups nest beyond the limit of {MAX_DEPTH}, or their links form a cycle");
            return Err(self.place.error(cause));
        }
        self.members(Group::group)
    }

    pub fn datasets(&self) -> Result<Vec<(String, Dataset)>> {
        self.members(Group::dataset)
    }

    fn members<T>(&self, open: fn(&Group, &str) -> Result<Option<T>>) -> Result<Vec<(String, T)>> {
        let count = self.node.names().count();
        let _room = headroom::claim(count * MEMBER_BYTES, count * 16)?;
        let member = |name: &String| Ok(open(self, name)?.map(|member| (name.clone(), member)));
        self.node.names().map(member).filter_map(Result::transpose).collect()
    }

    pub fn group(&self, name: &str) -> Result<Option<Group>> {
        let node = self.find(name)?.filter(|node| matches!(*node.object, Object::Group(_)));
        Ok(node.map(|node| Group { node, place: self.place.child(name) }))
    }

    pub fn dataset(&self, name: &str) -> Result<Option<Dataset>> {
        let Some(node) = self.find(name)?.filter(|node| matches!(*node.object, Object::Dataset)) else {
            return Ok(None);
        };
        let (file, place) = (node.as_root(), self.place.child(name));
        let file_size = file.len();
        let dataset = place.call(|| hdf5_pure::File::from_source(file)?.dataset("/"))?;
        Ok(Some(Dataset { dataset, file_size, place }))
    }

    /// The error for a missing dataset lists those that exist.
    pub fn required_dataset(&self, name: &str) -> Result<Dataset> {
        if let Some(dataset) = self.dataset(name)? {
            return Ok(dataset);
        }
        let is_dataset = |name: &&String| self.dataset(name).is_ok_and(|found| found.is_some());
        let names: Vec<&String> = self.node.names().filter(is_dataset).take(20).collect();
        Err(self.place.error(format_args!("there is no dataset \"{name}\", only {names:?}")))
    }

    fn find(&self, name: &str) -> Result<Option<Node>> {
        self.node.find(name).map_err(|cause| self.place.child(name).error(cause))
    }
}

impl Dataset {
    pub fn shape(&self) -> Result<Vec<usize>> {
        let shape = self.place.call(|| self.dataset.shape())?;
        Ok(shape.into_iter().map(|size| usize::try_from(size).unwrap_or(usize::MAX)).collect())
    }

    /// All values, of any numeric type.
    pub fn read(&self) -> Result<Vec<f32>> {
        let (count, _room) = self.check_size()?;
        let values = match self.place.call(|| self.dataset.datatype())? {
            // The library converts every number but a half.
            Datatype::FloatingPoint { size: 2, byte_order: DatatypeByteOrder::LittleEndian, layout }
                if layout.exponent_size == 5 =>
            {
                self.place.call(|| self.dataset.read_raw())?.as_chunks().0.iter().copied().map(wire::half).collect()
            }
            _ => self.place.call(|| self.dataset.read_f32())?,
        };
        self.check_count(values, count)
    }

    pub(crate) fn read_integer(&self) -> Result<i32> {
        let _room = self.check_size()?;
        Ok(self.check_count(self.place.call(|| self.dataset.read_i32())?, 1)?[0])
    }

    pub(crate) fn read_string(&self) -> Result<String> {
        let _room = self.check_size()?;
        Ok(self.check_count(self.place.call(|| self.dataset.read_string())?, 1)?.swap_remove(0))
    }

    /// Refuses a dataset that no blob can hold, that the file cannot, or that memory cannot. Returns the number of
    /// its values, and the room for reading them.
    fn check_size(&self) -> Result<(usize, Claim)> {
        let count = limits::element_count(&self.shape()?).map_err(|cause| self.place.error(cause))?;
        let element_size = self.place.call(|| self.dataset.element_size())?;
        let (chunk, compression) = match self.place.call(|| self.dataset.layout())? {
            Layout::Chunked { chunk_shape, .. } => {
                self.check_chunks()?;
                (chunk_shape.into_iter().fold(1, u64::saturating_mul), MAX_COMPRESSION)
            }
            _ => (0, 1),
        };
        let bytes = (count as u64).max(chunk).saturating_mul(element_size);
        if bytes > self.file_size.saturating_mul(compression).max(SMALL_DATASET) {
            let size = self.file_size;
            return Err(self.place.error(format_args!("claims {bytes} bytes, in a file of {size}: it is damaged")));
        }
        // The library holds the stored bytes and the floats, and a chunk before, within and after its filters.
        let chunk_bytes = chunk.saturating_mul(element_size);
        let wanted = bytes.saturating_add(chunk_bytes.saturating_mul(4)).saturating_add(4 * count as u64);
        let chunks = (count as u64).checked_div(chunk).unwrap_or(0) as usize;
        let wanted = usize::try_from(wanted).unwrap_or(usize::MAX).saturating_add(256 * chunks);
        Ok((count, headroom::claim(wanted, 16 + chunks)?))
    }

    /// The library makes room for a chunk before it looks whether the file has that many bytes.
    fn check_chunks(&self) -> Result<()> {
        let chunks = self.place.call(|| self.dataset.chunks())?;
        if chunks.iter().any(|chunk| chunk.address.saturating_add(chunk.storage_size) > self.file_size) {
            return Err(self.place.error("a chunk lies beyond the end of the file: it is truncated or damaged"));
        }
        Ok(())
    }

    fn check_count<T>(&self, values: Vec<T>, count: usize) -> Result<Vec<T>> {
        if values.len() != count {
            return Err(self.place.error(format_args!("holds {} values, not {count}", values.len())));
        }
        Ok(values)
    }
}
