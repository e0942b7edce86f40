//! Classification and detection through a server's queue. A photo is decoded on the thread that submits it.

use std::sync::Arc;

use ferrocaffe_data::preprocess::Prepared;
use ferrocaffe_engine::{Result, error};
use parking_lot::Mutex;

use super::{Input, Listener, Server, Ticket};
use crate::vision::{Classification, Classifier, Detection, Detector, Found, ImageModel, Photo, Preprocessor};
use crate::{Predictor, Tensor};

/// The arguments of [`Classifier::new`] and [`Detector::new`].
#[derive(Clone)]
pub struct PhotoOptions {
    pub preprocessor: Preprocessor,
    pub labels: Vec<String>,
    pub output: Option<String>,
}

/// The classifier and the detector only choose and read an output. Their predictors never run.
pub(super) struct Photos {
    options: PhotoOptions,
    classifier: Mutex<Option<Arc<Classifier>>>,
    detector: Mutex<Option<Arc<Detector>>>,
}

impl Photos {
    pub fn new(options: PhotoOptions) -> Self {
        Self { options, classifier: Mutex::new(None), detector: Mutex::new(None) }
    }
}

type Constructor<T> = fn(Predictor, Preprocessor, Vec<String>, Option<&str>) -> Result<T>;

impl Server {
    /// Queues a photo for what [`Classifier::classify`] would report of it.
    pub fn classify(
        &self,
        photo: &Photo,
        top_k: usize,
        listener: Option<Listener>,
    ) -> Result<Ticket<Found<Classification>>> {
        let classifier = self.reader(&self.photos()?.classifier, Classifier::new)?;
        let reader = classifier.clone();
        self.submit_photo(photo, classifier.model(), listener, move |outputs, _| reader.likeliest(&outputs[0], top_k))
    }

    /// Queues a photo for what [`Detector::detect`] would report of it.
    pub fn detect(
        &self,
        photo: &Photo,
        threshold: f32,
        listener: Option<Listener>,
    ) -> Result<Ticket<Found<Detection>>> {
        let detector = self.reader(&self.photos()?.detector, Detector::new)?;
        let reader = detector.clone();
        self.submit_photo(photo, detector.model(), listener, move |outputs, photo| {
            reader.objects(outputs, photo, threshold)
        })
    }

    fn photos(&self) -> Result<&Photos> {
        self.photos.as_ref().ok_or_else(|| error!(State, "the server's options give it no preprocessing for photos"))
    }

    fn reader<T>(&self, known: &Mutex<Option<Arc<T>>>, new: Constructor<T>) -> Result<Arc<T>> {
        let mut known = known.lock();
        if let Some(reader) = &*known {
            return Ok(reader.clone());
        }
        let PhotoOptions { preprocessor, labels, output } = self.photos()?.options.clone();
        let reader = new(self.pool.new_predictor()?, preprocessor, labels, output.as_deref())?;
        Ok(known.insert(Arc::new(reader)).clone())
    }

    fn submit_photo<T>(
        &self,
        photo: &Photo,
        model: &ImageModel,
        listener: Option<Listener>,
        read: impl Fn(&[Tensor], &Prepared) -> Result<Vec<T>> + Send + Sync + 'static,
    ) -> Result<Ticket<Found<T>>>
    where
        T: 'static,
    {
        // An overloaded server has no time to decode what it would refuse.
        self.queue.check_room()?;
        let prepared = model.prepare(photo)?;
        let inputs = match model.input_shape(&prepared).and_then(|shape| self.staging_for(&shape)) {
            Some(mut staged) => model.write(&prepared, staged.values_mut()).map(|()| vec![Input::Pinned(staged)])?,
            None => model.inputs_for(&prepared)?.into_iter().map(Input::Host).collect(),
        };
        Ok(self.submit(inputs, model.outputs().to_vec(), listener)?.map(move |outputs| {
            let results = read(&outputs, &prepared)?;
            Ok(Found { results, height: prepared.photo_height, width: prepared.photo_width })
        }))
    }
}
