mod reader;
mod writer;

pub use reader::Reader;
pub use writer::Writer;

pub const DATA_FILE: &str = "data.mdb";
