use std::path::{Path, PathBuf};

use heed::types::Bytes;
use heed::{CommitOrAbort, Env, EnvOpenOptions, MdbError, WithoutTls};

use crate::db::Record;
use crate::{Error, Result};

/// The map grows by doubling from here, so that the file opens under a limit on address space too.
const FIRST_MAP_SIZE: usize = 16 << 20;

pub struct Writer {
    environment: Env<WithoutTls>,
    path: PathBuf,
}

impl Writer {
    pub fn open(path: &Path) -> Result<Writer> {
        let mut options = EnvOpenOptions::new().read_txn_without_tls();
        options.map_size(FIRST_MAP_SIZE);
        // SAFETY: the file is new or has just been read through, LMDB's own locking is on, and heed refuses a second
        // opening within this process.
        let environment = unsafe { options.open(path) }.map_err(|cause| error(path, cause))?;
        Ok(Writer { environment, path: path.to_owned() })
    }

    pub fn commit(&mut self, records: &[Record]) -> Result<()> {
        let longest = self.environment.max_key_size();
        if let Some(record) = records.iter().find(|record| !(1..=longest).contains(&record.key.len())) {
            let cause = format!("a key takes 1 to {longest} bytes, unlike \"{}\"", record.key.escape_ascii());
            return Err(Error::format(self.path.display(), cause));
        }
        loop {
            match self.try_commit(records) {
                Err(heed::Error::Mdb(MdbError::MapFull | MdbError::MapResized)) => {
                    let size = (2 * self.environment.info().map_size).next_multiple_of(FIRST_MAP_SIZE);
                    // SAFETY: transactions live only inside `try_commit`, which `&mut self` keeps from running now.
                    unsafe { self.environment.resize(size) }.map_err(|cause| error(&self.path, cause))?;
                }
                outcome => return outcome.map_err(|cause| error(&self.path, cause)),
            }
        }
    }

    fn try_commit(&self, records: &[Record]) -> heed::Result<()> {
        let transaction = self.environment.write_txn()?;
        let opened = self.environment.create_databases_and_commit(transaction, |opener, transaction| {
            opener.create_database::<Bytes, Bytes>(transaction, None).map(CommitOrAbort::<_, ()>::Commit)
        });
        let database = opened?.unwrap_commit();
        let mut transaction = self.environment.write_txn()?;
        for record in records {
            database.put(&mut transaction, &record.key, &record.value)?;
        }
        transaction.commit()
    }
}

fn error(path: &Path, cause: heed::Error) -> Error {
    match cause {
        heed::Error::Io(source) => Error::io(path)(source),
        other => Error::format(path.display(), other),
    }
}
