//! The ImageData layer: image files from a list.

use std::path::{Path, PathBuf};

use ferrocaffe_engine::{Backend, Blob, Phase, Result, Shape, ensure};
use ferrocaffe_proto::schema::{ImageDataParameter, LayerParameter};

use super::prefetch::Source;
use super::rounds::Items;
use super::samples::{Assembler, Content, Sample};
use crate::image::{self, ColorMode, Encoded};
use crate::lists::{self, ListedImage};
use crate::pipeline::{Gate, Weight};

pub struct ImageList {
    files: Files,
    assembler: Assembler<ImageFile>,
}

/// The listed files, round and round.
struct Files {
    images: Items<ListedImage>,
    root: String,
    mode: ColorMode,
    new_size: Option<[usize; 2]>,
}

struct ImageFile {
    path: PathBuf,
    label: i32,
    mode: ColorMode,
    new_size: Option<[usize; 2]>,
}

impl Weight for ImageFile {}

impl Sample for ImageFile {
    /// As in Caffe, `is_color` decides, and not `force_color` or `force_gray`.
    fn read(&self, _: ColorMode) -> Result<Content> {
        let file = Encoded { bytes: image::read_file(&self.path)?, mode: self.mode, name: self.name() };
        Ok(Content::Image { file, new_size: self.new_size, label: self.label, can_be_forced: false })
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
        let is_folder = Path::new(source).is_dir();
        ensure!(
            !is_folder || parameter.root_folder().is_empty(),
            Definition,
            "{source} is a folder; give no root_folder"
        );
        // A folder's images come class by class, from which no net learns.
        let shuffles = parameter.shuffle.unwrap_or(is_folder && layer.phase() == Phase::Train);
        let files = Files {
            images: Items::new(lists::read_image_list(Path::new(source))?, shuffles, parameter.rand_skip()),
            root: parameter.root_folder().into(),
            mode: ColorMode::color_if(parameter.is_color()),
            new_size: (height > 0).then_some([height as usize, width as usize]),
        };
        Ok(ImageList { files, assembler: Assembler::new(layer, parameter.batch_size())? })
    }
}

impl Files {
    fn file(&self, ListedImage { name, label }: ListedImage) -> ImageFile {
        ImageFile { path: lists::locate(&self.root, &name), label, mode: self.mode, new_size: self.new_size }
    }
}

impl Source for ImageList {
    fn shapes(&mut self) -> Result<Vec<Shape>> {
        self.assembler.shapes(self.files.file(self.files.images.upcoming()))
    }

    fn load(&mut self, batch: &[Blob], backend: &dyn Backend) -> Result<()> {
        self.assembler.assemble(batch, backend, || {
            let listed = self.files.images.next();
            Ok(self.files.file(listed))
        })
    }

    fn gate(&self) -> Gate {
        self.assembler.gate()
    }
}
