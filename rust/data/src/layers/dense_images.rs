//! SegNet's DenseImageData layer: images, and gray images that give each pixel's class, from a list of pairs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{Backend, Blob, Result, Shape, ensure};
use ferrocaffe_proto::schema::LayerParameter;
use ferrocaffe_proto::schema::resize_parameter::InterpMode;

use super::loader::{Loaded, Loader, Planes};
use super::prefetch::Source;
use super::rounds::Items;
use crate::image::{self, ColorMode, Image, Window};
use crate::pipeline::{Gate, Weight, write_batch};
use crate::{Transformer, lists};

pub struct DenseImages {
    pairs: Items<[PathBuf; 2]>,
    loader: Loader<[PathBuf; 2], Planes>,
}

impl Weight for [PathBuf; 2] {}

impl Weight for Planes {
    fn bytes(&self) -> usize {
        self.bytes.len()
    }
}

impl DenseImages {
    pub fn open(layer: &LayerParameter) -> Result<Self> {
        let param = layer.dense_image_data_param.clone().unwrap_or_default();
        let (source, height, width) = (param.source(), param.new_height() as usize, param.new_width() as usize);
        ensure!(!source.is_empty(), Definition, "dense_image_data_param has no source");
        ensure!((height == 0) == (width == 0), Definition, "new_height is {height} and new_width {width}: give both");
        let mut transform = layer.transform_param.clone().unwrap_or_default();
        transform.mirror = Some(transform.mirror() || param.mirror());
        let mode = ColorMode::color_if(param.is_color());
        let read = move |path: &Path, mode: ColorMode, method: InterpMode| {
            let image = Image::decode_for_training(&image::read_file(path)?, mode, &path.to_string_lossy())?;
            let whole = Window { start: [0; 2], size: image.view()?.size() };
            Result::<_>::Ok(if height > 0 { image.resample(whole, [height, width], method, [0; 4])? } else { image })
        };
        let load = move |[image, labels]: &[PathBuf; 2], transformer: &Transformer, rng: &mut Rng| {
            let name = image.display().to_string();
            let (image, map) =
                (read(image, mode, InterpMode::Linear)?, read(labels, ColorMode::Gray, InterpMode::Nearest)?);
            let [own, other] = [&image, &map].map(|image| describe(&image.shape()[1..]));
            ensure!(own == other, Shape, "{name} is {own}, but its labels {} are {other}", labels.display());
            let image = Planes::draw(&image, transformer, rng).map_err(|error| error.within(&name))?;
            Ok(Loaded { label: Planes::at(&map, image.crop, [1, image.shape[1], image.shape[2]])?, image, name })
        };
        let loader = Loader::new(param.batch_size(), Transformer::new(&transform, layer.phase())?, Arc::new(load))?;
        let pairs = lists::read_pairs(Path::new(source), param.root_folder(), "an image and the image of its labels")?;
        Ok(Self { pairs: Items::new(pairs, param.shuffle(), param.rand_skip()), loader })
    }
}

impl Source for DenseImages {
    fn shapes(&mut self) -> Result<Vec<Shape>> {
        let (images, labels) = self.loader.probe(&self.pairs.upcoming())?;
        Ok(vec![images.clone(), [&images[..1], &labels.shape].concat()])
    }

    fn load(&mut self, batch: &[Blob], backend: &dyn Backend) -> Result<()> {
        let samples = self.loader.load(&batch[0], backend, || Ok(self.pairs.next()))?;
        let [_, height, width] = samples[0].label.shape;
        write_batch(&batch[1], [samples.len(), 1, height, width], &samples, 1, |Loaded { label, .. }, out| {
            out.iter_mut().zip(&label.bytes).for_each(|(value, &class)| *value = class.into());
            out.chunks_exact_mut(width).filter(|_| label.crop.mirror).for_each(<[f32]>::reverse);
            Ok(())
        })
    }

    fn gate(&self) -> Gate {
        self.loader.gate()
    }
}
