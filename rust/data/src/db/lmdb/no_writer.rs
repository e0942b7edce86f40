//! A build without LMDB's C library.

use std::path::Path;

use crate::db::Record;
use crate::{Error, Result};

pub enum Writer {}

impl Writer {
    pub fn open(path: &Path) -> Result<Writer> {
        let cause = "this build, like the one for Android, lacks the feature `lmdb`: it reads LMDBs but cannot write \
                     them. Write a LevelDB";
        Err(Error::format(path.display(), cause))
    }

    pub fn commit(&mut self, _: &[Record]) -> Result<()> {
        match *self {}
    }
}
