//! Writes through `rusty-leveldb`, on a thread of its own because its handle cannot move between threads.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use ferrocaffe_proto::headroom;
use rusty_leveldb::compressor::NoneCompressor;
use rusty_leveldb::{CompressorId, DB, Options, Status, WriteBatch};

use super::LOCK_FILE;
use crate::db::Record;
use crate::db::platform::{self, Lock};
use crate::{Error, Result};

/// Larger than the default, so that a big data set becomes hundreds of tables, not tens of thousands.
const TABLE_SIZE: usize = 32 << 20;

pub struct Writer {
    path: PathBuf,
    outcomes: Receiver<Result<()>>,
    /// Taken when the writer is dropped.
    owner: Option<(Sender<WriteBatch>, JoinHandle<()>)>,
}

impl Writer {
    pub fn open(path: &Path) -> Result<Writer> {
        let ((batches, batch_queue), (outcome_queue, outcomes)) = (channel(), channel());
        // Opening replays a log of up to this size into a table in memory.
        let replayed = if path.join(super::CURRENT_FILE).exists() { 2 * TABLE_SIZE } else { 0 };
        let _room = headroom::claim(replayed, replayed / 64)?;
        let directory = path.to_owned();
        let serve = move || {
            if let Err(error) = serve(&directory, &batch_queue, &outcome_queue) {
                let _ = outcome_queue.send(Err(error));
            }
        };
        let thread = thread::Builder::new().name("ferrocaffe-leveldb".into()).spawn(serve);
        let thread =
            thread.map_err(|cause| Error::OutOfMemory(format!("cannot start a thread for LevelDB: {cause}")))?;
        let writer = Writer { path: path.to_owned(), outcomes, owner: Some((batches, thread)) };
        writer.outcome().map(|()| writer)
    }

    pub fn commit(&mut self, records: &[Record]) -> Result<()> {
        let mut batch = WriteBatch::default();
        for record in records {
            batch.put(&record.key, &record.value);
        }
        if let Some((batches, _)) = &self.owner {
            // If the thread has ended, `outcome` says so.
            let _ = batches.send(batch);
        }
        self.outcome()
    }

    fn outcome(&self) -> Result<()> {
        let stopped = |_| Err(Error::format(self.path.display(), "cannot be written after an earlier failure"));
        self.outcomes.recv().unwrap_or_else(stopped)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some((batches, thread)) = self.owner.take() {
            drop(batches);
            let _ = thread.join();
        }
    }
}

/// Reports success once for opening and once for each batch, and ends at the first failure.
fn serve(directory: &Path, batches: &Receiver<WriteBatch>, outcomes: &Sender<Result<()>>) -> Result<()> {
    let fail = |status: Status| Error::format(directory.display(), status);
    let options = Options {
        // Some builds of Caffe link a LevelDB without Snappy.
        compressor: NoneCompressor::ID,
        write_buffer_size: TABLE_SIZE,
        max_file_size: TABLE_SIZE,
        reuse_logs: false,
        reuse_manifest: false,
        ..Options::default()
    };
    let _lock = lock(directory)?;
    let mut database = DB::open(directory, options).map_err(fail)?;
    let mut synced = HashMap::new();
    loop {
        sync_changed_files(directory, &mut synced).map_err(Error::io(directory))?;
        let _ = outcomes.send(Ok(()));
        let Ok(batch) = batches.recv() else { return database.close().map_err(fail) };
        database.write(batch, true).map_err(fail)?;
    }
}

/// Takes the lock that LevelDB itself takes and that readers look for. On Linux the library's is of another kind.
fn lock(directory: &Path) -> Result<File> {
    let path = directory.join(LOCK_FILE);
    let file = File::options().read(true).append(true).create(true).open(&path).map_err(Error::io(&path))?;
    // Where the file system has no such locks, neither call succeeds.
    if !platform::try_lock(&file, 0, Lock::Exclusive) && platform::is_locked(&file) {
        return Err(Error::format(directory.display(), "is locked by another writer, or by Caffe"));
    }
    Ok(file)
}

/// The library flushes its buffers but never syncs. Its files only grow, so a size tells whether one has changed.
fn sync_changed_files(directory: &Path, synced: &mut HashMap<PathBuf, u64>) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        // Windows lists an old size for an open file, and lets only a writer sync.
        let path = entry?.path();
        let size = fs::metadata(&path)?.len();
        if size > 0 && synced.insert(path.clone(), size) != Some(size) {
            File::options().read(true).write(cfg!(windows)).open(path)?.sync_all()?;
        }
    }
    Ok(())
}
