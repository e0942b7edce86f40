use std::fmt::Display;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use hdf5_pure::{Datatype, DatatypeByteOrder, Layout};

use crate::{Error, Result, limits, sniff, wire};

/// How deep groups may nest. Links can form a cycle, which this ends.
const MAX_DEPTH: usize = 32;
/// Deflate, the strongest filter that Caffe's files use, shrinks nothing further than this.
const MAX_COMPRESSION: u64 = 1100;
/// Below this many bytes, a dataset may be larger than its file explains: unwritten parts take no room.
const SMALL_DATASET: u64 = 64 << 20;

/// An HDF5 file open for reading. Datasets are read on demand.
pub struct Reader {
    file: hdf5_pure::File,
    place: Place,
}

pub struct Group {
    group: hdf5_pure::Group,
    place: Place,
}

pub struct Dataset {
    dataset: hdf5_pure::Dataset,
    place: Place,
}

/// Where an object is, for errors.
#[derive(Clone)]
struct Place {
    source: Arc<str>,
    file_size: u64,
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
            Ok(Err(cause)) => Err(self.error(format_args!("truncated, damaged or unsupported HDF5: {cause}"))),
            Err(_) => Err(self.error("damaged HDF5")),
        }
    }
}

impl Reader {
    pub fn open(path: &Path) -> Result<Reader> {
        let file = std::fs::File::open(path).map_err(Error::io(path))?;
        let file_size = file.metadata().map_err(Error::io(path))?.len();
        let mut head = Vec::new();
        file.take(4096).read_to_end(&mut head).map_err(Error::io(path))?;
        let place = Place { source: path.to_string_lossy().into(), file_size, path: String::new() };
        match (place.call(|| hdf5_pure::File::open_streaming(path)), sniff::identify(&head)) {
            (Err(_), Some(actual)) if !super::is_hdf5(&head) => Err(sniff::mistaken(&place.source, "HDF5", actual)),
            (file, _) => Ok(Reader { file: file?, place }),
        }
    }

    pub(crate) fn from_bytes(bytes: &[u8], source: &str) -> Result<Reader> {
        let place = Place { source: source.into(), file_size: bytes.len() as u64, path: String::new() };
        let mut copy = limits::try_with_capacity(bytes.len()).map_err(|cause| place.error(cause))?;
        copy.extend_from_slice(bytes);
        Ok(Reader { file: place.call(|| hdf5_pure::File::from_bytes(copy))?, place })
    }

    /// The file's name.
    pub fn source(&self) -> &str {
        &self.place.source
    }

    pub fn root(&self) -> Group {
        Group { group: self.file.root(), place: self.place.clone() }
    }
}

impl Group {
    pub fn groups(&self) -> Result<Vec<(String, Group)>> {
        if self.place.path.matches('/').count() > MAX_DEPTH {
            return Err(self.place.error(format_args!("groups nest beyond the limit of {MAX_DEPTH}")));
        }
        let groups = self.place.call(|| self.group.iter_groups())?;
        Ok(groups.map(|(name, group)| (name.clone(), Group { group, place: self.place.child(&name) })).collect())
    }

    pub fn datasets(&self) -> Result<Vec<(String, Dataset)>> {
        let found = self.place.call(|| self.group.iter_datasets())?;
        Ok(found.map(|(name, dataset)| (name.clone(), Dataset { dataset, place: self.place.child(&name) })).collect())
    }

    pub fn group(&self, name: &str) -> Result<Option<Group>> {
        let group = self.place.call(|| if_present(self.group.group(name)))?;
        Ok(group.map(|group| Group { group, place: self.place.child(name) }))
    }

    pub fn dataset(&self, name: &str) -> Result<Option<Dataset>> {
        let dataset = self.place.call(|| if_present(self.group.dataset(name)))?;
        Ok(dataset.map(|dataset| Dataset { dataset, place: self.place.child(name) }))
    }

    /// The error for a missing dataset lists those that exist.
    pub fn required_dataset(&self, name: &str) -> Result<Dataset> {
        if let Some(dataset) = self.dataset(name)? {
            return Ok(dataset);
        }
        let names: Vec<String> = self.datasets()?.into_iter().take(20).map(|(name, _)| name).collect();
        Err(self.place.error(format_args!("there is no dataset \"{name}\", only {names:?}")))
    }
}

fn if_present<T>(found: Result<T, hdf5_pure::Error>) -> Result<Option<T>, hdf5_pure::Error> {
    use hdf5_pure::{Error, FormatError};
    match found {
        Err(Error::NotAGroup(_) | Error::NotADataset(_) | Error::Format(FormatError::PathNotFound(_))) => Ok(None),
        found => found.map(Some),
    }
}

impl Dataset {
    pub fn shape(&self) -> Result<Vec<usize>> {
        let shape = self.place.call(|| self.dataset.shape())?;
        Ok(shape.into_iter().map(|size| usize::try_from(size).unwrap_or(usize::MAX)).collect())
    }

    /// All values, of any numeric type.
    pub fn read(&self) -> Result<Vec<f32>> {
        let count = self.check_size()?;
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
        self.check_size()?;
        Ok(self.check_count(self.place.call(|| self.dataset.read_i32())?, 1)?[0])
    }

    pub(crate) fn read_string(&self) -> Result<String> {
        self.check_size()?;
        Ok(self.check_count(self.place.call(|| self.dataset.read_string())?, 1)?.swap_remove(0))
    }

    /// Refuses a dataset that no blob can hold, that the file cannot, or that memory cannot.
    fn check_size(&self) -> Result<usize> {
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
        if bytes > self.place.file_size.saturating_mul(compression).max(SMALL_DATASET) {
            let size = self.place.file_size;
            return Err(self.place.error(format_args!("claims {bytes} bytes, in a file of {size}: it is damaged")));
        }
        // The library allocates infallibly, so try the allocation first.
        let wanted = usize::try_from(bytes).unwrap_or(usize::MAX).saturating_add(4 * count);
        limits::try_with_capacity::<u8>(wanted).map_err(|cause| self.place.error(cause))?;
        Ok(count)
    }

    /// The library makes room for a chunk before it looks whether the file has that many bytes.
    fn check_chunks(&self) -> Result<()> {
        let chunks = self.place.call(|| self.dataset.chunks())?;
        if chunks.iter().any(|chunk| chunk.address.saturating_add(chunk.storage_size) > self.place.file_size) {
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
