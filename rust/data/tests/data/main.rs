//! Databases, images, lists and the data layers.

mod databases;
mod images;
mod layers;
mod lists;
#[path = "../../../proto/tests/formats/support.rs"]
mod support;
