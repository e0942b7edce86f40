//! Caffe's schema and file formats.

/// The messages of `caffe.proto`. Defaults live in the getters: `bias_term` is `None`, `bias_term()` is true.
pub mod schema {
    include!(concat!(env!("OUT_DIR"), "/caffe.rs"));
}
