//! The HDF5Output layer: its two bottoms as the four-axis datasets `data` and `label`. Each pass adds its rows.

use std::path::PathBuf;

use ferrocaffe_engine::layers::{HostIo, HostLayer};
use ferrocaffe_engine::shape::{self, describe};
use ferrocaffe_engine::{Blob, Result, ensure, error};
use ferrocaffe_proto::schema::LayerParameter;
use ferrocaffe_proto::{files, hdf5};

/// Up to this many values, every pass rewrites the file.
const SMALL_FILE: usize = 1 << 18;

pub struct Hdf5Output {
    path: PathBuf,
    datasets: [Rows; 2],
    /// The number of values in the file.
    saved: usize,
}

#[derive(Default)]
struct Rows {
    shape: [usize; 4],
    values: Vec<f32>,
}

impl Hdf5Output {
    pub fn open(layer: &LayerParameter) -> Result<Hdf5Output> {
        let path = layer.hdf5_output_param.as_ref().map(|parameter| parameter.file_name()).unwrap_or_default();
        ensure!(!path.is_empty(), Definition, "hdf5_output_param has no file_name");
        // The last write comes when the net is dropped, and the working directory may differ by then.
        let path = std::path::absolute(path).map_err(|cause| error!(File, "{path}: {cause}"))?;
        files::check_writable(&path)?;
        Ok(Hdf5Output { path, datasets: Default::default(), saved: 0 })
    }

    fn append(&mut self, bottoms: &[Blob]) -> Result<()> {
        let shapes = [self.datasets[0].grown_by(&bottoms[0])?, self.datasets[1].grown_by(&bottoms[1])?];
        let [data, label] = [0, 1].map(|index| describe(&bottoms[index].shape()));
        ensure!(shapes[0][0] == shapes[1][0], Shape, "the data ({data}) and the labels ({label}) differ in rows");
        let added = [bottoms[0].data().to_vec()?, bottoms[1].data().to_vec()?];
        for ((rows, shape), values) in self.datasets.iter_mut().zip(shapes).zip(added) {
            rows.shape = shape;
            rows.values.extend(values);
        }
        // Rewriting a large file only once it has doubled keeps the total work linear.
        if self.count() <= SMALL_FILE.max(self.saved) || self.count() >= 2 * self.saved { self.save() } else { Ok(()) }
    }

    fn count(&self) -> usize {
        self.datasets.iter().map(|rows| rows.values.len()).sum()
    }

    fn save(&mut self) -> Result<()> {
        let mut file = hdf5::Writer::new(&self.path);
        for (name, rows) in ["data", "label"].into_iter().zip(&self.datasets) {
            file.add_floats(name, &rows.shape, &rows.values)?;
        }
        file.finish()?;
        self.saved = self.count();
        Ok(())
    }
}

impl HostLayer for Hdf5Output {
    fn reshape(&mut self, _: &HostIo) -> Result<()> {
        Ok(())
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        self.append(&io.bottoms)
    }
}

impl Rows {
    /// Makes room for the rows of `blob`, and returns the shape with them.
    fn grown_by(&mut self, blob: &Blob) -> Result<[usize; 4]> {
        let given = blob.shape();
        ensure!(given.len() <= 4, Shape, "a bottom of shape {} has more than four axes", describe(&given));
        let mut grown: [usize; 4] = std::array::from_fn(|axis| given.get(axis).copied().unwrap_or(1));
        let (fits, earlier) = (self.shape[0] == 0 || grown[1..] == self.shape[1..], describe(&self.shape));
        ensure!(fits, Shape, "a bottom of shape {} does not fit the rows so far, {earlier}", describe(&given));
        grown[0] += self.shape[0];
        shape::check(&grown)?;
        let wanted = 4 * shape::count(&grown);
        self.values
            .try_reserve(blob.count())
            .map_err(|_| error!(OutOfMemory, "out of memory: {wanted} bytes wanted"))?;
        Ok(grown)
    }
}

impl Drop for Hdf5Output {
    fn drop(&mut self) {
        if self.count() > self.saved
            && let Err(error) = self.save()
        {
            log::error!("HDF5Output could not write its last rows: {error}");
        }
    }
}
