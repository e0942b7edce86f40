//! Databases, images, lists and the data layers.

mod databases;
mod images;
mod labels;
mod layers;
mod lists;
#[path = "../../../proto/tests/formats/support.rs"]
mod support;
