//! Where training data comes from: databases, images and lists, and Caffe's data layers on top of them.

pub mod datum;
pub mod db;
pub mod image;
pub mod lists;

pub use ferrocaffe_proto::{Error, Result};
