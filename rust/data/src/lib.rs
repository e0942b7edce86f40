//! Where training data comes from: databases, images and lists, and Caffe's data layers on top of them.

pub mod annotated;
mod augment;
mod blobs;
pub mod datum;
pub mod db;
pub mod folders;
pub mod image;
pub mod labels;
mod layers;
pub mod lists;
pub mod mean;
pub mod pipeline;
pub mod preprocess;
mod transformer;
pub mod voc;

pub use ferrocaffe_proto::{Error, Result};
pub use layers::register_layers;
pub use transformer::{Transformer, read_mean};

use ferrocaffe_engine::random::Rng;

/// Puts `items` in a random order.
pub fn shuffle<T>(items: &mut [T], rng: &mut Rng) {
    for last in (1..items.len()).rev() {
        items.swap(last, rng.below(last + 1));
    }
}
