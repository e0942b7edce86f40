//! The HDF5Data layer: rows of the datasets that its tops name, from a list of files. One file is in memory at a time.

use std::path::{Path, PathBuf};

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Backend, Blob, Result, Shape, context, ensure};
use ferrocaffe_proto::hdf5::{Dataset, Reader};
use ferrocaffe_proto::schema::{Hdf5DataParameter, LayerParameter};

use super::prefetch::Source;
use super::samples::checked_batch_size;
use crate::lists;

pub struct Hdf5Files {
    files: Vec<PathBuf>,
    next_file: usize,
    names: Vec<String>,
    /// Of one row of each dataset, as the first file has them.
    row_shapes: Vec<Shape>,
    batch_size: usize,
    /// Present if files, and the rows within each, are shuffled.
    shuffler: Option<Rng>,
    /// The datasets of the current file.
    values: Vec<Vec<f32>>,
    row_order: Vec<usize>,
    /// It may lie in a later file.
    next_row: usize,
    stride: usize,
}

/// A file whose datasets have one number of rows.
struct OpenFile {
    datasets: Vec<Dataset>,
    rows: usize,
    row_shapes: Vec<Shape>,
}

impl Hdf5Files {
    pub fn open(layer: &LayerParameter) -> Result<Hdf5Files> {
        let parameter: Hdf5DataParameter = layer.hdf5_data_param.clone().unwrap_or_default();
        ensure!(!parameter.source().is_empty(), Definition, "hdf5_data_param has no source");
        ensure!(layer.transform_param.is_none(), Definition, "HDF5Data does not transform: remove transform_param");
        let mut files = lists::read_file_list(Path::new(parameter.source()))?;
        log::info!("Number of HDF5 files: {}", files.len());
        let mut shuffler = parameter.shuffle().then(context::fork_rng);
        if let Some(rng) = &mut shuffler {
            crate::shuffle(&mut files, rng);
        }
        Ok(Hdf5Files {
            row_shapes: open_file(&files[0], &layer.top)?.row_shapes,
            files,
            next_file: 0,
            names: layer.top.clone(),
            batch_size: checked_batch_size(parameter.batch_size())?,
            shuffler,
            values: Vec::new(),
            row_order: Vec::new(),
            next_row: Shard::current().offset,
            stride: Shard::current().stride,
        })
    }

    fn start_next_file(&mut self) -> Result<()> {
        self.next_row -= self.row_order.len();
        if self.files.len() > 1 || self.values.is_empty() {
            (self.values, self.row_order) = (Vec::new(), Vec::new());
            let path = self.files[self.next_file].clone();
            self.next_file = (self.next_file + 1) % self.files.len();
            if let (0, Some(rng)) = (self.next_file, &mut self.shuffler) {
                crate::shuffle(&mut self.files, rng);
            }
            self.read_file(&path)?;
        }
        if let Some(rng) = &mut self.shuffler {
            crate::shuffle(&mut self.row_order, rng);
        }
        Ok(())
    }

    fn read_file(&mut self, path: &Path) -> Result<()> {
        let file = open_file(path, &self.names)?;
        for ((name, own), first) in self.names.iter().zip(&file.row_shapes).zip(&self.row_shapes) {
            let (path, fits, own, first) = (path.display(), count(own) == count(first), describe(own), describe(first));
            ensure!(fits, Shape, "{path}: a row of \"{name}\" is {own}, but {first} in the first file");
        }
        let values = file.datasets.iter().map(Dataset::read).collect::<Result<_, _>>()?;
        self.row_order = super::reserve(file.rows)?;
        self.row_order.extend(0..file.rows);
        self.values = values;
        Ok(())
    }
}

fn open_file(path: &Path, names: &[String]) -> Result<OpenFile> {
    let (root, path) = (Reader::open(path)?.root(), path.display());
    let mut file = OpenFile { datasets: Vec::new(), rows: 0, row_shapes: Vec::new() };
    for name in names {
        let dataset = root.required_dataset(name)?;
        let shape = dataset.shape()?;
        ensure!(
            !shape.is_empty() && !shape.contains(&0),
            Shape,
            "{path}: \"{name}\" has no rows: it is {}",
            describe(&shape)
        );
        let (rows, expected) = (shape[0], if file.datasets.is_empty() { shape[0] } else { file.rows });
        ensure!(rows == expected, Shape, "{path}: \"{name}\" has {rows} rows, but \"{}\" has {expected}", names[0]);
        file.rows = rows;
        file.row_shapes.push(shape[1..].to_vec());
        file.datasets.push(dataset);
    }
    Ok(file)
}

impl Source for Hdf5Files {
    fn shapes(&mut self) -> Result<Vec<Shape>> {
        Ok(self.row_shapes.iter().map(|row| [&[self.batch_size], &row[..]].concat()).collect())
    }

    fn load(&mut self, batch: &[Blob], _: &dyn Backend) -> Result<()> {
        batch.iter().zip(self.shapes()?).try_for_each(|(blob, shape)| blob.reshape(&shape))?;
        let mut filled = 0;
        while filled < self.batch_size {
            while self.next_row >= self.row_order.len() {
                self.start_next_file()?;
            }
            let rows = self.row_order[self.next_row..].iter().step_by(self.stride).take(self.batch_size - filled);
            for (blob, values) in batch.iter().zip(&self.values) {
                let size = values.len() / self.row_order.len();
                let copy = |out: &mut [f32]| {
                    for (target, row) in out[filled * size..].chunks_exact_mut(size).zip(rows.clone()) {
                        target.copy_from_slice(&values[row * size..][..size]);
                    }
                };
                if filled == 0 { blob.data().overwrite(copy)? } else { blob.data().write(copy)? }
            }
            filled += rows.len();
            self.next_row += rows.len() * self.stride;
        }
        Ok(())
    }
}
