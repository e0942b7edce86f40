//! The HDF5Output layer: its two bottoms as the four-axis datasets `data` and `label`. A pass ends only once its rows
//! are in the file.

use std::path::Path;

use ferrocaffe_engine::layers::{HostIo, HostLayer};
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Blob, Result, ensure};
use ferrocaffe_proto::hdf5::{Appender, Rows};
use ferrocaffe_proto::schema::LayerParameter;

pub struct Hdf5Output {
    file: Appender,
}

impl Hdf5Output {
    pub fn open(layer: &LayerParameter) -> Result<Hdf5Output> {
        let path = layer.hdf5_output_param.as_ref().map(|parameter| parameter.file_name()).unwrap_or_default();
        ensure!(!path.is_empty(), Definition, "hdf5_output_param has no file_name");
        Ok(Hdf5Output { file: Appender::new(Path::new(path), ["data", "label"])? })
    }

    /// The four axes of a bottom, if they suit the dataset at `index`.
    fn shape_of(&self, bottom: &Blob, index: usize) -> Result<[usize; 4]> {
        let given = bottom.shape();
        ensure!(given.len() <= 4, Shape, "a bottom of shape {} has more than four axes", describe(&given));
        let shape = std::array::from_fn(|axis| given.get(axis).copied().unwrap_or(1));
        if let Some(earlier) = self.file.shapes().map(|shapes| shapes[index]) {
            let (fits, given, earlier) = (shape[1..] == earlier[1..], describe(&given), describe(earlier));
            ensure!(fits, Shape, "a bottom of shape {given} does not fit the rows so far, {earlier}");
        }
        Ok(shape)
    }
}

impl HostLayer for Hdf5Output {
    fn reshape(&mut self, _: &HostIo) -> Result<()> {
        Ok(())
    }

    fn forward(&mut self, io: &HostIo) -> Result<()> {
        let shapes = [self.shape_of(&io.bottoms[0], 0)?, self.shape_of(&io.bottoms[1], 1)?];
        let [data, label] = [0, 1].map(|index| describe(&io.bottoms[index].shape()));
        ensure!(shapes[0][0] == shapes[1][0], Shape, "the data ({data}) and the labels ({label}) differ in rows");
        let values = [io.bottoms[0].data().to_vec()?, io.bottoms[1].data().to_vec()?];
        Ok(self.file.append([0, 1].map(|index| Rows { shape: &shapes[index], values: &values[index] }))?)
    }
}
