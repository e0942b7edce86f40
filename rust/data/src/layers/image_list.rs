//! The ImageData layer: image files from a list.

use std::path::{Path, PathBuf};

use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Blob, Result, Shape, context, ensure};
use ferrocaffe_proto::schema::{Datum, ImageDataParameter, LayerParameter};

use super::prefetch::Source;
use super::samples::{Assembler, Sample};
use crate::datum::{self, ImageOptions};
use crate::image::ColorMode;
use crate::lists::{self, ListedImage};

pub struct ImageList {
    images: Vec<ListedImage>,
    next: usize,
    root: String,
    options: ImageOptions,
    /// Present if the order is shuffled for each epoch.
    shuffler: Option<Rng>,
    assembler: Assembler,
    shard: Shard,
}

struct ImageFile {
    path: PathBuf,
    label: i32,
    options: ImageOptions,
}

impl Sample for ImageFile {
    fn read(&self) -> Result<Datum> {
        Ok(datum::from_image_file(&self.path, self.label, self.options)?)
    }

    fn name(&self) -> String {
        self.path.display().to_string()
    }
}

impl ImageList {
    pub fn open(layer: &LayerParameter) -> Result<ImageList> {
        let parameter: ImageDataParameter = layer.image_data_param.clone().unwrap_or_default();
        let (source, height, width) = (parameter.source(), parameter.new_height(), parameter.new_width());
        ensure!(!source.is_empty(), Definition, "image_data_param has no source");
        ensure!((height == 0) == (width == 0), Definition, "new_height is {height} and new_width {width}: give both");
        super::warn_of_ignored(
            layer,
            "image_data_param",
            [
                ("scale", parameter.scale.is_some()),
                ("mean_file", parameter.mean_file.is_some()),
                ("crop_size", parameter.crop_size.is_some()),
                ("mirror", parameter.mirror.is_some()),
            ],
        );
        let mut images = lists::read_image_list(Path::new(source))?;
        log::info!("A total of {} images.", images.len());
        let mut rng = context::fork_rng();
        if parameter.shuffle() {
            crate::shuffle(&mut images, &mut rng);
        }
        Ok(ImageList {
            next: rng.below(parameter.rand_skip() as usize) % images.len(),
            images,
            root: parameter.root_folder().into(),
            options: ImageOptions {
                mode: ColorMode::color_if(parameter.is_color()),
                size: (height > 0).then_some((height as usize, width as usize)),
                encoding: None,
            },
            shuffler: parameter.shuffle().then_some(rng),
            assembler: Assembler::new(layer, parameter.batch_size())?,
            shard: Shard::current(),
        })
    }

    fn advance(&mut self) {
        self.next = (self.next + 1) % self.images.len();
        if let (0, Some(rng)) = (self.next, &mut self.shuffler) {
            crate::shuffle(&mut self.images, rng);
        }
    }

    fn upcoming(&self) -> ImageFile {
        let ListedImage { name, label } = &self.images[self.next];
        ImageFile { path: lists::locate(&self.root, name), label: *label, options: self.options }
    }
}

impl Source for ImageList {
    fn shapes(&mut self) -> Result<Vec<Shape>> {
        self.assembler.shapes(&self.upcoming())
    }

    fn load(&mut self, batch: &[Blob]) -> Result<()> {
        let mut samples = super::reserve(self.assembler.batch_size)?;
        for _ in 0..self.assembler.batch_size {
            (0..self.shard.next_gap()).for_each(|_| self.advance());
            samples.push(self.upcoming());
            self.advance();
        }
        self.assembler.assemble(&samples, true, batch)
    }
}
