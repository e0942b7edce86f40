//! Classification and detection in photos.
//!
//! Photos are decoded on several threads and outside the predictor's lock, and go through the net in batches.

mod batching;
mod classifier;
mod detector;
mod two_stage;

use std::sync::{Arc, OnceLock};

use batching::{Batching, Sizes};
pub use classifier::Classifier;
pub(crate) use classifier::scores_output;
pub use detector::{Detection, Detector, is_detector};
use ferrocaffe_data::pipeline::{Pipeline, write_batch};
use ferrocaffe_data::preprocess::Prepared;
pub use ferrocaffe_data::preprocess::{Crop, Mean, Photo, Preprocessor};
use ferrocaffe_engine::memory::try_zeros;
use ferrocaffe_engine::shape::count;
use ferrocaffe_engine::{ErrorKind, Net, NetBlob, Result, Shape, ensure, error};

pub use two_stage::is_two_stage;

use crate::per_item::Division;
use crate::{Predictor, Tensor};

/// What a photo gave.
#[derive(Clone, Debug, PartialEq)]
pub struct Found<T> {
    pub results: Vec<T>,
    /// Of the upright photo.
    pub height: usize,
    pub width: usize,
}

/// A class, and its score for a photo or a box.
#[derive(Clone, Debug, PartialEq)]
pub struct Classification {
    pub index: i32,
    /// The name of the class, or its number if it has none.
    pub label: String,
    pub score: f32,
}

/// What a classifier and a detector share: a predictor, the blobs to read, and the classes' names.
pub(crate) struct ImageModel {
    predictor: Predictor,
    preprocessor: Arc<Preprocessor>,
    batching: Batching,
    labels: Vec<String>,
    /// The most that one [`Classification`] needs for its label.
    label_bytes: usize,
    outputs: Vec<String>,
    /// The shape of the second input, which only a two-stage detector has.
    im_info: Option<Shape>,
    /// How the one output divides among the photos of a batch, if it does. It is found when there are first several.
    division: OnceLock<Option<Division>>,
}

impl ImageModel {
    /// `choose_outputs` names the blobs to read.
    fn new(
        predictor: Predictor,
        preprocessor: Preprocessor,
        labels: Vec<String>,
        im_info: Option<Shape>,
        choose_outputs: impl FnOnce(&Net) -> Result<Vec<String>>,
    ) -> Result<Self> {
        let inputs = predictor.input_names();
        let is_fed = inputs.len() == 1 || im_info.is_some();
        ensure!(is_fed, InvalidArgument, "the model must have one input, not [{}]", inputs.join(", "));
        let net = predictor.net_for(&[&input_shapes(&preprocessor, 1), im_info.as_slice()].concat())?;
        let outputs = choose_outputs(&net)?;
        outputs.iter().try_for_each(|output| predictor.output(output).map(drop))?;
        let label_bytes = labels.iter().map(String::len).fold(32, usize::max);
        let batching = Batching::new(&net, preprocessor.shape())?;
        let (preprocessor, division) = (Arc::new(preprocessor), OnceLock::new());
        Ok(Self { predictor, preprocessor, batching, labels, label_bytes, outputs, im_info, division })
    }

    pub fn outputs(&self) -> &[String] {
        &self.outputs
    }

    pub fn prepare(&self, photo: &Photo) -> Result<Prepared> {
        self.preprocessor.prepare(photo)
    }

    /// The inputs of a pass on this photo alone.
    pub fn inputs_for(&self, photo: &Prepared) -> Result<Vec<Tensor>> {
        let mut image = Tensor { shape: [&[1], &photo.shape[..]].concat(), values: try_zeros(count(&photo.shape))? };
        self.preprocessor.write(photo, &mut image.values);
        let im_info = self.im_info.iter().map(|shape| two_stage::im_info(shape, photo));
        Ok([image].into_iter().chain(im_info).collect())
    }

    /// Reports what `read` makes of each photo's outputs, or why the photo cannot be used, in the photos' order.
    fn run<T>(
        &self,
        photos: impl IntoIterator<Item = Result<Photo>>,
        read: impl Fn(Vec<Tensor>, &Prepared) -> Result<Vec<T>>,
        mut report: impl FnMut(Result<Found<T>>) -> Result<()>,
    ) -> Result<()> {
        let Batching { threads, overlaps, round, .. } = self.batching;
        let (preprocessor, mut photos) = (self.preprocessor.clone(), photos.into_iter().fuse());
        let mut pipeline = Pipeline::new(threads, round, move |photo| preprocessor.prepare(photo));
        let mut sizes = Sizes { latest: 1, most: usize::MAX };
        loop {
            let mut allowed = photos.by_ref().take(if overlaps { usize::MAX } else { round });
            let prepared = pipeline.take(round, &mut || allowed.next().transpose(), |_, prepared| Ok(prepared))?;
            let usable: Vec<&Prepared> = prepared.iter().flatten().collect();
            let (mut left, mut found) = (&usable[..], Vec::new().into_iter());
            for photo in &prepared {
                if photo.is_ok() && found.len() == 0 {
                    found = self.first_batch(left, &mut sizes, &read)?.into_iter();
                    left = &left[found.len()..];
                }
                let missing = || error!(Internal, "a batch has too few results");
                report(photo.as_ref().map_err(Clone::clone).and_then(|_| found.next().ok_or_else(missing)))?;
            }
            if prepared.len() < round {
                return Ok(());
            }
        }
    }

    /// The results of as many of `photos` as make a batch.
    fn first_batch<T>(
        &self,
        photos: &[&Prepared],
        sizes: &mut Sizes,
        read: impl Fn(Vec<Tensor>, &Prepared) -> Result<Vec<T>>,
    ) -> Result<Vec<Found<T>>> {
        let found = |outputs, photo: &Prepared| {
            Ok(Found { results: read(outputs, photo)?, height: photo.photo_height, width: photo.photo_width })
        };
        if let (Some(_), Some(photo)) = (&self.im_info, photos.first()) {
            return Ok(vec![found(self.predict_alone(photo)?, photo)?]);
        }
        let size = self.batching.size_for(photos.len(), sizes.latest).min(sizes.most);
        let (size, division) = match (size > 1).then(|| self.division()).flatten() {
            Some(division) => (size, division),
            None => (1, Division::Shared),
        };
        let batch = &photos[..size.min(photos.len())];
        let output = match self.predict(batch, size) {
            Err(error) if size > 1 && matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Shape) => {
                sizes.most = size / 2;
                return self.first_batch(photos, sizes, read);
            }
            output => output?,
        };
        sizes.latest = size;
        let own = |index| division.part(&output.shape, &output.values, index, size);
        batch.iter().enumerate().map(|(index, photo)| found(vec![own(index)?], photo)).collect()
    }

    pub fn predict_alone(&self, photo: &Prepared) -> Result<Vec<Tensor>> {
        let inputs = self.inputs_for(photo)?;
        let (values, shapes): (Vec<_>, Vec<_>) =
            inputs.iter().map(|input| (&input.values[..], input.shape.clone())).unzip();
        self.predictor.predict(&values, &shapes, &self.outputs.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn division(&self) -> Option<Division> {
        let find = || Division::of(&self.predictor, &input_shapes(&self.preprocessor, 1), &self.outputs)?.pop();
        *self.division.get_or_init(find)
    }

    /// One pass, on a batch of this size that starts with `photos`.
    fn predict(&self, photos: &[&Prepared], batch_size: usize) -> Result<Tensor> {
        let (shapes, [channels, height, width]) =
            (input_shapes(&self.preprocessor, batch_size), self.preprocessor.shape());
        let (net, output) = (self.predictor.net_for(&shapes)?, self.predictor.output(&self.outputs[0])?);
        let write = |photo: &&Prepared, out: &mut [f32]| self.preprocessor.write(photo, out);
        net.exclusively(|| {
            self.predictor.prepare(&shapes)?;
            for NetBlob { blob, .. } in net.inputs() {
                write_batch(blob, [batch_size, channels, height, width], photos, self.batching.threads, write)?;
            }
            net.forward()?;
            Ok(Tensor { shape: output.shape(), values: output.data().to_vec()? })
        })
    }

    fn classification(&self, index: i32, score: f32) -> Classification {
        let name = usize::try_from(index).ok().and_then(|index| self.labels.get(index));
        let label = name.filter(|name| !name.is_empty()).map_or_else(|| index.to_string(), String::clone);
        Classification { index, label, score }
    }
}

fn input_shapes(preprocessor: &Preprocessor, batch_size: usize) -> [Shape; 1] {
    let [channels, height, width] = preprocessor.shape();
    [vec![batch_size, channels, height, width]]
}

/// The only output, or else the only one that is likely to hold what is `wanted`.
fn default_output(net: &Net, wanted: &str, is_likely: impl Fn(&NetBlob) -> bool) -> Result<String> {
    let mut candidates = net.outputs().filter(|output| net.outputs().len() == 1 || is_likely(output));
    match (candidates.next(), candidates.next()) {
        (Some(only), None) => Ok(only.name.clone()),
        _ => Err(error!(InvalidArgument, "name the blob with {wanted}: the model's outputs are {}", output_names(net))),
    }
}

fn output_names(net: &Net) -> String {
    format!("[{}]", net.outputs().map(|output| &*output.name).collect::<Vec<_>>().join(", "))
}
