//! Writes through LMDB 0.9. Builds from LMDB's other branches cannot share a lock file with Caffe or py-lmdb.

use std::io;
use std::path::{Path, PathBuf};

use ferrocaffe_proto::headroom;
use lmdb::{DatabaseFlags, Environment, EnvironmentFlags, Transaction, WriteFlags};

use super::DATA_FILE;
use crate::db::Record;
use crate::{Error, Result};

/// The map grows by doubling from here, so that the file opens under a limit on address space too.
const FIRST_MAP_SIZE: usize = 16 << 20;

const MAX_KEY_BYTES: usize = 511;

/// Less the umask.
const PERMISSIONS: u16 = 0o666;

pub struct Writer {
    /// `None` once its map could not grow: the library has unmapped the file then, and would crash.
    environment: Option<Environment>,
    #[cfg(target_os = "linux")]
    _table: Option<super::lock_file::Table>,
    path: PathBuf,
}

impl Writer {
    /// The library trusts the file, so it must be new or have just been read through.
    pub fn open(path: &Path) -> Result<Writer> {
        // The whole file is mapped.
        let size = path.join(DATA_FILE).metadata().map_or(0, |file| file.len() as usize);
        let _room = headroom::claim(size.max(FIRST_MAP_SIZE), 16)?;
        let mut options = Environment::new();
        options.set_flags(EnvironmentFlags::NO_TLS).set_map_size(FIRST_MAP_SIZE);
        let environment = options.open_with_permissions(path, PERMISSIONS as _).map_err(|cause| error(path, cause))?;
        Ok(Writer {
            environment: Some(environment),
            #[cfg(target_os = "linux")]
            _table: super::lock_file::Table::keep(&path.join(DATA_FILE)),
            path: path.to_owned(),
        })
    }

    pub fn commit(&mut self, records: &[Record]) -> Result<()> {
        if let Some(record) = records.iter().find(|record| !(1..=MAX_KEY_BYTES).contains(&record.key.len())) {
            let cause = format!("a key takes 1 to {MAX_KEY_BYTES} bytes, unlike \"{}\"", record.key.escape_ascii());
            return Err(Error::format(self.path.display(), cause));
        }
        loop {
            let stopped = || Error::format(self.path.display(), "cannot be written after an earlier failure");
            let environment = self.environment.as_ref().ok_or_else(stopped)?;
            match try_commit(environment, records) {
                Err(lmdb::Error::MapFull | lmdb::Error::MapResized) => {
                    let mapped = environment.info().map_err(|cause| error(&self.path, cause))?.map_size();
                    let size = (2 * mapped).next_multiple_of(FIRST_MAP_SIZE);
                    let _room = headroom::claim(size - mapped, 0)?;
                    environment
                        .set_map_size(size)
                        .inspect_err(|_| self.environment = None)
                        .map_err(|cause| error(&self.path, cause))?;
                }
                outcome => return outcome.map_err(|cause| error(&self.path, cause)),
            }
        }
    }
}

fn try_commit(environment: &Environment, records: &[Record]) -> lmdb::Result<()> {
    let database = environment.create_db(None, DatabaseFlags::empty())?;
    let mut transaction = environment.begin_rw_txn()?;
    for record in records {
        transaction.put(database, &record.key, &record.value, WriteFlags::empty())?;
    }
    transaction.commit()
}

fn error(path: &Path, cause: lmdb::Error) -> Error {
    match cause {
        lmdb::Error::Other(code) => Error::io(path)(io::Error::from_raw_os_error(code)),
        other => Error::format(path.display(), other),
    }
}
