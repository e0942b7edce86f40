//! Only on Linux do readers join the table in `lock.mdb`. Elsewhere the library guards it with named objects.

use std::path::Path;

pub enum Slot {}

impl Slot {
    pub fn take(_data_file: &Path, _latest: impl Fn() -> Option<u64>) -> Option<Slot> {
        None
    }

    pub fn is_heeded_by(&self, _transaction: u64) -> bool {
        match *self {}
    }
}
