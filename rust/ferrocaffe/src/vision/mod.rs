//! Classification and detection in photos.
//!
//! Photos are decoded on several threads and outside the predictor's lock, and go through the net in batches.

mod batching;
mod classifier;
mod detector;
mod rounds;
mod two_stage;

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use batching::{Batching, Sizes};
pub use classifier::Classifier;
pub(crate) use classifier::scores_output;
pub(crate) use detector::choose_output as detections_output;
pub use detector::{Detection, Detector, is_detector};
use ferrocaffe_data::pipeline::Pipeline;
use ferrocaffe_data::preprocess::Prepared;
pub use ferrocaffe_data::preprocess::{Crop, Decoder, Mean, Photo, Preprocessor};
use ferrocaffe_engine::memory::try_zeros;
use ferrocaffe_engine::shape::count;
use ferrocaffe_engine::{Backend, Blob, ErrorKind, Net, NetBlob, Result, Shape, ensure, error};
use rounds::{Batches, Round};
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
    backend: Arc<dyn Backend>,
    /// Whether the backend's own decoder takes JPEG files.
    defers: bool,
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
        let backend = net.backend()?;
        let batching = Batching::new(&*backend, preprocessor.shape())?;
        // A two-stage detector takes each photo alone, in a shape of its own.
        let defers = preprocessor.decodes_on(&*backend)? && im_info.is_none();
        let (preprocessor, division) = (Arc::new(preprocessor), OnceLock::new());
        Ok(Self { predictor, preprocessor, backend, defers, batching, labels, label_bytes, outputs, im_info, division })
    }

    pub fn outputs(&self) -> &[String] {
        &self.outputs
    }

    pub fn prepare(&self, photo: &Photo) -> Result<Prepared> {
        self.preprocessor.prepare(photo)
    }

    /// That of a pass on this photo alone, if it is the only input.
    pub fn input_shape(&self, photo: &Prepared) -> Option<Shape> {
        self.im_info.is_none().then(|| [&[1], &photo.shape[..]].concat())
    }

    pub fn write(&self, photo: &Prepared, out: &mut [f32]) -> Result<()> {
        self.preprocessor.write(photo, out)
    }

    /// The inputs of a pass on this photo alone.
    pub fn inputs_for(&self, photo: &Prepared) -> Result<Vec<Tensor>> {
        let mut image = Tensor { shape: [&[1], &photo.shape[..]].concat(), values: try_zeros(count(&photo.shape))? };
        self.preprocessor.write(photo, &mut image.values)?;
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
        let Batching { threads, overlaps, round, rounds_ahead, .. } = self.batching;
        let (preprocessor, mut photos) = (self.preprocessor.clone(), photos.into_iter().fuse());
        let prepare = if self.defers { Preprocessor::prepare_for_device } else { Preprocessor::prepare };
        let mut decoding = Pipeline::new(threads, round, move |photo| prepare(&preprocessor, photo));
        let sizes = Sizes { latest: Cell::new(1), most: Cell::new(usize::MAX) };
        let mut next_round = || {
            let mut allowed = photos.by_ref().take(if overlaps { usize::MAX } else { round });
            let prepared = decoding.take(round, &mut || allowed.next().transpose(), |_, prepared| Ok(prepared))?;
            // Nothing comes after a round that is not full, so its batch need not be made beside a pass.
            let is_ahead = overlaps && self.im_info.is_none() && (prepared.len() == round || self.defers);
            let batch_size = is_ahead.then(|| self.batch_size(prepared.iter().flatten().count(), &sizes));
            Ok((!prepared.is_empty()).then(|| Round { photos: prepared.into(), batch_size }))
        };
        let (preprocessor, backend) = (self.preprocessor.clone(), self.backend.clone());
        let mut rounds =
            Pipeline::new(rounds_ahead, 0, move |round: &Round| round.make_batches(&preprocessor, &*backend));
        rounds.limit_to(rounds_ahead);
        rounds.spare_owner();
        while let Some((round, mut batches)) = rounds.take(1, &mut next_round, |round, made| Ok((round, made?)))?.pop()
        {
            let prepared = round.photos.into_inner();
            let usable: Vec<&Prepared> = prepared.iter().flatten().collect();
            let (mut left, mut found) = (&usable[..], Vec::new().into_iter());
            for photo in &prepared {
                if photo.is_ok() && found.len() == 0 {
                    found = self.first_batch(left, &mut batches, &sizes, &read)?.into_iter();
                    left = &left[found.len()..];
                }
                let missing = || error!(Internal, "a batch has too few results");
                report(photo.as_ref().map_err(Clone::clone).and_then(|_| found.next().ok_or_else(missing)))?;
            }
        }
        Ok(())
    }

    /// That of the next batch, if so many photos are left.
    fn batch_size(&self, photos: usize, sizes: &Sizes) -> usize {
        let size = self.batching.size_for(photos, sizes.latest.get()).min(sizes.most.get());
        sizes.latest.set(if size > 1 && self.division().is_some() { size } else { 1 });
        sizes.latest.get()
    }

    /// The results of as many of `photos` as make a batch, which may be the first of those that were `made` ahead.
    fn first_batch<T>(
        &self,
        photos: &[&Prepared],
        made: &mut Batches,
        sizes: &Sizes,
        read: impl Fn(Vec<Tensor>, &Prepared) -> Result<Vec<T>>,
    ) -> Result<Vec<Found<T>>> {
        let found = |outputs, photo: &Prepared| {
            Ok(Found { results: read(outputs, photo)?, height: photo.photo_height, width: photo.photo_width })
        };
        if let (Some(_), Some(photo)) = (&self.im_info, photos.first()) {
            return Ok(vec![found(self.predict_alone(photo)?, photo)?]);
        }
        made.0.retain(|blob| blob.shape()[0] <= sizes.most.get());
        let input = made.0.pop_front();
        let size = input.as_ref().map_or_else(|| self.batch_size(photos.len(), sizes), |blob| blob.shape()[0]);
        let division = (size > 1).then(|| self.division()).flatten().unwrap_or(Division::Shared);
        let batch = &photos[..size.min(photos.len())];
        let output = match self.predict(batch, size, input) {
            Err(error) if size > 1 && matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Shape) => {
                sizes.most.set(size / 2);
                return self.first_batch(photos, made, sizes, read);
            }
            output => output?,
        };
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

    /// One pass, on a batch of this size that starts with `photos`, and may have been `made` already.
    fn predict(&self, photos: &[&Prepared], batch_size: usize, made: Option<Blob>) -> Result<Tensor> {
        let shapes = input_shapes(&self.preprocessor, batch_size);
        let (net, output) = (self.predictor.net_for(&shapes)?, self.predictor.output(&self.outputs[0])?);
        net.exclusively(|| {
            self.predictor.prepare(&shapes)?;
            for NetBlob { blob, .. } in net.inputs() {
                match &made {
                    Some(made) => blob.copy_from(made, false, false),
                    None => {
                        self.preprocessor.write_batch(blob, photos, batch_size, &*self.backend, self.batching.threads)
                    }
                }?;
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
