//! A database that a command fills. It appears under its name only when it is complete.

use std::fs;
use std::path::{Path, PathBuf};

use ferrocaffe_data::db::{self, Backend, Record, Writer};
use ferrocaffe_engine::{Result, ensure, error};
use ferrocaffe_proto::schema::Datum;
use ferrocaffe_proto::{SchemaMessage, headroom};

use crate::flags::Flag;

pub const BACKEND: Flag = Flag::new("backend", "NAME", "lmdb", "The kind of database: lmdb or leveldb.");

/// Records wait in memory until they have this many bytes.
const COMMIT_BYTES: usize = 16 << 20;

pub struct NewDatabase {
    // Fields are dropped in this order: the writer must be closed before its folder is removed.
    writer: Writer,
    draft: Draft,
    path: PathBuf,
    pending: Vec<Record>,
    pending_bytes: usize,
    count: usize,
}

/// The folder in which the database grows. It is removed unless it has been renamed.
struct Draft(PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

pub fn backend_named(name: &str) -> Result<Backend> {
    Ok(db::backend_named(name)?)
}

impl NewDatabase {
    pub fn create(path: &Path, backend: Backend) -> Result<NewDatabase> {
        let is_free = fs::read_dir(path).map_or(!path.exists(), |mut entries| entries.next().is_none());
        ensure!(is_free, File, "{} exists already; remove it or choose another name", path.display());
        let name = path.file_name().ok_or_else(|| error!(File, "\"{}\" cannot name a database", path.display()))?;
        let draft = path.with_file_name(format!("{}.partial-{}", name.display(), std::process::id()));
        let writer = Writer::create(&draft, backend)?;
        Ok(NewDatabase {
            writer,
            draft: Draft(draft),
            path: path.into(),
            pending: Vec::new(),
            pending_bytes: 0,
            count: 0,
        })
    }

    pub fn put(&mut self, key: impl Into<Vec<u8>>, datum: &impl SchemaMessage) -> Result<()> {
        let record = Record { key: key.into(), value: ferrocaffe_proto::encode(datum)? };
        self.pending_bytes += size_of::<Record>() + record.key.len() + record.value.len();
        headroom::try_reserve(&mut self.pending, 1)?;
        self.pending.push(record);
        self.count += 1;
        if self.pending_bytes >= COMMIT_BYTES { self.commit() } else { Ok(()) }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    fn commit(&mut self) -> Result<()> {
        self.pending_bytes = 0;
        Ok(self.writer.commit(&std::mem::take(&mut self.pending))?)
    }

    pub fn finish(mut self) -> Result<()> {
        self.commit()?;
        drop(self.writer);
        // Windows renames nothing over a folder, even an empty one.
        let _ = fs::remove_dir(&self.path);
        fs::rename(&self.draft.0, &self.path).map_err(|cause| error!(File, "{}: {cause}", self.path.display()))?;
        log::info!("Wrote {} records to {}", self.count, self.path.display());
        Ok(())
    }
}

/// A Datum of raw bytes.
pub fn raw_datum(shape: [usize; 3], pixels: &[u8], label: u8) -> Datum {
    let [channels, height, width] = shape.map(|size| Some(size as i32));
    Datum { channels, height, width, data: Some(pixels.to_vec()), label: Some(label.into()), ..Datum::default() }
}
