//! A file of two datasets that grow by rows, and that is whole after each addition.
//!
//! The dataset with the smaller rows comes first, with room to spare, and the other grows at the file's end. New rows
//! are written and synced, and then one small write of the headers counts them in. When the room is used up, the file
//! is replaced by a copy with at least twice as much, so the total work is linear. No counted row is ever overwritten.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use same_file::Handle;

use super::headers::{self, Array, Element, Member};
use crate::draft::Draft;
use crate::{Error, Result, files, platform};

/// The first dataset's room is also at least this part of the second's size: beside wide rows it hardly ever runs out.
const SPARE_PART: u64 = 64;

/// What is added to one dataset. The first axis counts rows.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub shape: &'a [usize],
    pub values: &'a [f32],
}

pub struct Appender {
    path: PathBuf,
    names: [&'static str; 2],
    written: Option<Written>,
}

struct Written {
    file: Handle,
    layout: Layout,
}

#[derive(Clone)]
struct Layout {
    /// In the order of the file.
    datasets: [Dataset; 2],
    /// The bytes that the first dataset may fill.
    room: u64,
}

#[derive(Clone)]
struct Dataset {
    /// Its place among the caller's two.
    index: usize,
    shape: Vec<usize>,
}

impl Appender {
    /// Changes nothing yet: the first rows replace whatever is at `path`.
    pub fn new(path: &Path, names: [&'static str; 2]) -> Result<Appender> {
        // The working directory may change between additions.
        let path = std::path::absolute(path).map_err(Error::io(path))?;
        files::check_writable(&path)?;
        Ok(Appender { path, names, written: None })
    }

    /// The shapes of the datasets, once they have rows.
    pub fn shapes(&self) -> Option<[&[usize]; 2]> {
        let [first, second] = &self.written.as_ref()?.layout.datasets;
        Some(if first.index == 0 { [&first.shape, &second.shape] } else { [&second.shape, &first.shape] })
    }

    /// Adds to both datasets. After an error the file holds what it held, and a later call may succeed.
    ///
    /// # Panics
    /// If the values do not fill their shape, or the rows differ in shape from the earlier ones.
    pub fn append(&mut self, rows: [Rows; 2]) -> Result<()> {
        assert!(rows.iter().all(|rows| rows.values.len() == rows.shape.iter().product()));
        if platform::is_stream(&self.path) {
            // A device, such as /dev/null, keeps no earlier rows.
            let layout = Layout::of(rows);
            return files::write_atomically_with(&self.path, |out| {
                out.write_all(&layout.headers(self.names))?;
                layout.datasets.iter().try_for_each(|dataset| headers::write_floats(rows[dataset.index].values, out))
            });
        }
        let written = self.write(rows).map_err(Error::io(&self.path));
        self.written.take_if(|written| written.layout.datasets.iter().all(|dataset| dataset.shape[0] == 0));
        written
    }

    fn write(&mut self, rows: [Rows; 2]) -> io::Result<()> {
        let Some(old) = &mut self.written else { return self.replace(Layout::of(rows), rows) };
        let is_in_place = match Handle::from_path(&self.path) {
            Ok(found) if found == old.file && found.as_file().metadata()?.len() >= old.layout.end(self.names) => true,
            // The open file still has the rows.
            Err(error) if error.kind() == io::ErrorKind::NotFound => false,
            Ok(_) => return Err(io::Error::other("another writer has replaced it since the last rows were added")),
            Err(error) => return Err(error),
        };
        let layout = old.layout.grown_by(rows);
        if !is_in_place || layout.room != old.layout.room {
            return self.replace(layout, rows);
        }
        let (mut file, headers) = (old.file.as_file(), layout.headers(self.names));
        for (dataset, offset) in old.layout.datasets.iter().zip(layout.offsets()) {
            file.seek(SeekFrom::Start(headers.len() as u64 + offset + dataset.bytes()))?;
            headers::write_floats(rows[dataset.index].values, &mut file)?;
        }
        file.sync_data()?;
        file.rewind()?;
        file.write_all(&headers)?;
        old.layout = layout;
        Ok(())
    }

    /// Writes a new file, with the rows so far and `rows`.
    fn replace(&mut self, layout: Layout, rows: [Rows; 2]) -> io::Result<()> {
        let (draft, headers) = (Draft::beside(&self.path)?, layout.headers(self.names));
        let (mut out, start) = (&draft.file, headers.len() as u64);
        out.write_all(&headers)?;
        for (place, dataset) in layout.datasets.iter().enumerate() {
            out.seek(SeekFrom::Start(start + layout.offsets()[place]))?;
            if let Some(old) = &self.written {
                copy(old.file.as_file(), start + old.layout.offsets()[place], old.layout.datasets[place].bytes(), out)?;
            }
            headers::write_floats(rows[dataset.index].values, &mut out)?;
        }
        let file = Handle::from_file(draft.file.try_clone()?)?;
        // On some file systems Windows replaces no file that is open, even by us.
        let is_in_place = |old: &mut Written| Handle::from_path(&self.path).is_ok_and(|found| found == old.file);
        let closed = self.written.take_if(is_in_place).map(|old| old.layout);
        if let Err(error) = draft.publish() {
            if let Some(layout) = closed {
                // The draft's handle in its stead makes later additions fail, and so spares the rows.
                let reopened = File::options().read(true).write(true).open(&self.path).and_then(Handle::from_file);
                self.written = Some(Written { file: reopened.unwrap_or(file), layout });
            }
            return Err(error);
        }
        self.written = Some(Written { file, layout });
        Ok(())
    }
}

fn copy(mut from: &File, offset: u64, bytes: u64, mut to: &File) -> io::Result<()> {
    from.seek(SeekFrom::Start(offset))?;
    if io::copy(&mut from.take(bytes), &mut to)? == bytes { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

impl Layout {
    /// Of a file with only `rows`, and no room to spare.
    fn of(rows: [Rows; 2]) -> Layout {
        let mut datasets = [0, 1].map(|index| Dataset { index, shape: rows[index].shape.to_vec() });
        datasets.sort_by_key(Dataset::bytes);
        Layout { room: datasets[0].bytes(), datasets }
    }

    fn grown_by(&self, rows: [Rows; 2]) -> Layout {
        let mut grown = self.clone();
        for dataset in &mut grown.datasets {
            assert_eq!(dataset.shape[1..], rows[dataset.index].shape[1..]);
            dataset.shape[0] += rows[dataset.index].shape[0];
        }
        let [first, second] = grown.datasets.each_ref().map(Dataset::bytes);
        if first > grown.room {
            grown.room = (2 * first).max((second / SPARE_PART).next_multiple_of(4));
        }
        grown
    }

    fn offsets(&self) -> [u64; 2] {
        [0, self.room]
    }

    fn value_bytes(&self) -> u64 {
        self.room + self.datasets[1].bytes()
    }

    fn end(&self, names: [&str; 2]) -> u64 {
        self.headers(names).len() as u64 + self.value_bytes()
    }

    fn headers(&self, names: [&str; 2]) -> Vec<u8> {
        let member = |(dataset, offset): (&Dataset, u64)| {
            let array = Array { element: Element::Float, shape: dataset.shape.clone(), offset };
            (names[dataset.index].to_owned(), Member::Dataset(array))
        };
        headers::encode(&self.datasets.iter().zip(self.offsets()).map(member).collect(), self.value_bytes())
    }
}

impl Dataset {
    fn bytes(&self) -> u64 {
        self.shape.iter().fold(4, |bytes, &axis| bytes * axis as u64)
    }
}
