//! How good a classifier or a detector is, from one pass over labelled photos.
//!
//! The names of the fields are those of the JSON, which is a stable interface.

mod boxes;
mod classes;
mod samples;

use ferrocaffe_data::image::{Encoding, Image, Mark};
use ferrocaffe_engine::{Result, ensure, error};
pub use samples::Samples;
use serde::Serialize;

const MOST_MISTAKES: usize = 24;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Evaluation {
    /// Without those that failed.
    pub images: usize,
    #[serde(flatten)]
    pub accuracy: Option<Accuracy>,
    /// A detector's, over the classes that have objects.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_average_precision: Option<f64>,
    /// Those that occur or are predicted.
    pub classes: Vec<ClassScores>,
    /// A row for each true class and a column for each predicted one, both in the order of `classes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confusion: Option<Vec<Vec<usize>>>,
    /// The worst few, the worst first.
    pub mistakes: Vec<Mistake>,
    pub failures: Vec<Failure>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Accuracy {
    #[serde(rename = "accuracy")]
    pub top_1: f64,
    pub top_k: usize,
    pub top_k_accuracy: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct ClassScores {
    pub index: usize,
    pub label: String,
    /// Its images, or a detector's objects.
    pub count: usize,
    /// `None` if it is never predicted.
    pub precision: Option<f64>,
    /// `None` if it does not occur.
    pub recall: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub average_precision: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Mistake {
    pub image: String,
    pub expected: String,
    pub found: String,
    /// A small JPEG, unless the photo has gone since.
    #[serde(skip)]
    pub picture: Option<Vec<u8>>,
}

/// A photo that could not be judged.
#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    pub image: String,
    pub error: String,
}

impl Evaluation {
    /// The usual `top_k`.
    pub const TOP_K: usize = 5;

    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string_pretty(self).map_err(|cause| error!(Internal, "cannot write JSON: {cause}"))
    }

    fn fail(&mut self, image: String, error: String) {
        log::error!("{error}");
        self.failures.push(Failure { image, error });
    }

    fn check_not_empty(&self) -> Result<()> {
        let cause = self.failures.first().map_or("there is none", |failure| &failure.error);
        ensure!(self.images > 0, File, "no image could be judged: {cause}");
        Ok(())
    }
}

/// The few items of the greatest cost. Of equals the earlier ones stay.
struct Worst<T>(Vec<(f32, T)>);

impl<T> Worst<T> {
    fn add(&mut self, cost: f32, item: T) {
        self.0.insert(self.0.partition_point(|(other, _)| *other >= cost), (cost, item));
        self.0.truncate(MOST_MISTAKES);
    }

    fn into_items(self) -> impl Iterator<Item = T> {
        self.0.into_iter().map(|(_, item)| item)
    }
}

fn share(part: usize, whole: usize) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

/// A JPEG whose longer side has so many pixels. The marks are in those of the image.
fn picture(mut image: Image, side: usize, mut marks: Vec<Mark>) -> Result<Vec<u8>> {
    let [_, height, width] = image.shape();
    let scaled = |length: usize| length * side / height.max(width);
    // Bilinear resizing by more than two would pass over pixels.
    while let [_, height @ (2..), width @ (2..)] = image.shape()
        && height.max(width) > 2 * side
    {
        image = image.resize(height / 2, width / 2)?;
    }
    let mut image = image.resize(scaled(height).max(1), scaled(width).max(1))?;
    marks.iter_mut().for_each(|mark| mark.corners = mark.corners.map(|place| scaled(place.min(height.max(width)))));
    image.mark(&marks);
    Ok(image.encode(Encoding::named("jpg")?)?)
}

/// The class that a folder or an annotation means: that of this name, or whose name starts with this word, as in
/// ImageNet's list, or else of this number.
fn class_named(name: &str, labels: &[String]) -> Option<usize> {
    let only = |is_meant: &dyn Fn(&str) -> bool| {
        let mut meant = (0..labels.len()).filter(|&class| is_meant(&labels[class]));
        meant.next().filter(|_| meant.next().is_none())
    };
    only(&|label| label == name)
        .or_else(|| only(&|label| label.split_whitespace().next() == Some(name)))
        .or_else(|| name.parse().ok())
}

fn label_of(class: usize, labels: &[String]) -> String {
    labels.get(class).filter(|name| !name.is_empty()).map_or_else(|| class.to_string(), String::clone)
}
