//! Databases, images, lists and the data layers.

mod annotated;
mod appending;
mod databases;
mod images;
mod labels;
mod layers;
mod lists;
mod pipeline;
mod preprocess;
#[path = "../../../proto/tests/formats/support.rs"]
mod support;
