#[cfg_attr(not(target_os = "linux"), path = "no_lock_file.rs")]
mod lock_file;
mod meta;
mod reader;
mod tree;
#[cfg_attr(not(feature = "lmdb"), path = "no_writer.rs")]
mod writer;

pub use reader::Reader;
pub use writer::Writer;

pub const DATA_FILE: &str = "data.mdb";

/// Starts the lock file and both meta pages.
const MAGIC: u64 = 0xBEEF_C0DE;
