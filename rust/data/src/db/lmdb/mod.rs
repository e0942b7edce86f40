mod lock_file;
mod meta;
mod reader;
mod tree;
mod writer;

pub use reader::Reader;
pub use writer::Writer;

pub const DATA_FILE: &str = "data.mdb";

/// Starts the lock file and both meta pages.
const MAGIC: u64 = 0xBEEF_C0DE;
