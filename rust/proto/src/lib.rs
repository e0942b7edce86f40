//! Caffe's schema and file formats.

mod binary;
mod descriptor;
mod draft;
pub mod encoding;
mod error;
pub mod files;
pub mod hdf5;
pub mod headroom;
pub mod limits;
mod platform;
pub mod snapshot;
mod sniff;
pub mod text;
pub mod upgrade;
pub mod weights;
mod wire;

pub use binary::{decode, encode, serialize, validate};
pub use error::{Error, Result};

/// The messages of `caffe.proto`, `forks.proto` and `labels.proto`. Defaults live in the getters: `bias_term` is
/// `None`, `bias_term()` is true.
pub mod schema {
    include!(concat!(env!("OUT_DIR"), "/caffe.rs"));
}

/// All of [`schema`] as one encoded `FileDescriptorProto`, from which other languages can make its messages.
pub const DESCRIPTOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptor.bin"));

/// Any message of [`schema`].
pub trait SchemaMessage: prost::Message + prost::Name + Default {}

impl<M: prost::Message + prost::Name + Default> SchemaMessage for M {}
