//! The layers that read and write data.

mod annotated;
mod database;
mod dense_images;
mod hdf5_data;
mod hdf5_output;
mod image_list;
mod loader;
mod prefetch;
mod rounds;
mod samples;
mod window;

use std::sync::{Arc, Once};

use ferrocaffe_engine::layers::{HostIo, HostLayer, Logic, Setup, registry};
use ferrocaffe_engine::{Backend, Result, error};
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::LayerParameter;

use prefetch::{Prefetcher, Source};

type Create = fn(&mut Setup<'_>) -> Result<Logic>;

const TYPES: [(&str, Create); 7] = [
    ("AnnotatedData", |setup| {
        setup.expect(0..=0, 1..=2)?;
        DataLayer::create(setup, annotated::Annotated::open(setup.definition)?)
    }),
    ("Data", |setup| {
        setup.expect(0..=0, 1..=2)?;
        DataLayer::create(setup, database::Database::open(setup.definition)?)
    }),
    ("DenseImageData", |setup| {
        setup.expect(0..=0, 2..=2)?;
        DataLayer::create(setup, dense_images::DenseImages::open(setup.definition)?)
    }),
    ("HDF5Data", |setup| {
        setup.expect(0..=0, 1..)?;
        DataLayer::create(setup, hdf5_data::Hdf5Files::open(setup.definition)?)
    }),
    ("HDF5Output", |setup| {
        setup.expect(2..=2, 0..=0)?;
        Logic::host(hdf5_output::Hdf5Output::open(setup.definition)?)
    }),
    ("ImageData", |setup| {
        setup.expect(0..=0, 2..=2)?;
        DataLayer::create(setup, image_list::ImageList::open(setup.definition)?)
    }),
    ("WindowData", |setup| {
        setup.expect(0..=0, 2..=2)?;
        DataLayer::create(setup, window::Windows::open(setup.definition)?)
    }),
];

/// Adds the layers that read and write files to the engine's layer types. Later calls change nothing.
pub fn register_layers() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        for (name, create) in TYPES {
            if let Err(taken) = registry::register(name, Arc::new(create)) {
                log::warn!("{taken}, and stays as it is");
            }
        }
    });
}

/// A layer whose tops are the batches of a [`Source`].
struct DataLayer {
    /// It moves to the prefetcher at the first pass, so a net that is only looked at reads one sample and no more.
    source: Option<Box<dyn Source>>,
    prefetcher: Option<Prefetcher>,
    backend: Option<Arc<dyn Backend>>,
    blob_count: usize,
    depth: usize,
}

impl DataLayer {
    fn create(setup: &mut Setup<'_>, mut source: impl Source) -> Result<Logic> {
        let shapes = source.shapes()?;
        let blob_count = shapes.len();
        for (index, shape) in shapes.into_iter().take(setup.top_count()).enumerate() {
            setup.shape_top(index, shape);
        }
        // As in Caffe, this one field serves every type of data layer.
        let depth = setup.definition.data_param.clone().unwrap_or_default().prefetch() as usize;
        Logic::host(DataLayer { source: Some(Box::new(source)), prefetcher: None, backend: None, blob_count, depth })
    }
}

impl HostLayer for DataLayer {
    /// Each batch brings its own shape.
    fn reshape(&mut self, _: &HostIo) -> Result<()> {
        Ok(())
    }

    fn note_backend(&mut self, backend: &Arc<dyn Backend>) {
        self.backend = Some(backend.clone());
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let backend = &self.backend.take().ok_or_else(|| error!(Internal, "a data layer has no backend"))?;
        if let Some(source) = self.source.take() {
            self.prefetcher = Some(Prefetcher::start(source, self.blob_count, self.depth, backend)?);
        }
        self.prefetcher
            .as_mut()
            .ok_or_else(|| error!(State, "its prefetch thread could not start"))?
            .deliver(&io.tops, backend)
    }
}

/// Warns of the fields of `holder` that are set although Caffe, and so Ferrocaffe, does not apply them.
fn warn_of_ignored<const N: usize>(layer: &LayerParameter, holder: &str, fields: [(&str, bool); N]) {
    for (field, _) in fields.into_iter().filter(|&(_, is_set)| is_set) {
        log::warn!("Layer '{}' ({}): as in Caffe, {holder}.{field} has no effect", layer.name(), layer.r#type());
    }
}

fn reserve<T>(count: usize) -> Result<Vec<T>> {
    Ok(headroom::try_with_capacity(count)?)
}
