//! SSD's records, an image with its objects, from images with VOC's annotations.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use ferrocaffe_proto::files;
use ferrocaffe_proto::schema::annotated_datum::AnnotationType;
use ferrocaffe_proto::schema::{
    AnnotatedDatum, Annotation, AnnotationGroup, Datum, LabelMap, LabelMapItem, NormalizedBBox,
};

use crate::image::{ColorMode, Encoding, Image, within};
use crate::voc::AnnotatedImage;
use crate::{Error, Result, datum, labels};

/// The name of label 0.
pub const BACKGROUND: &str = "background";

/// The label of each name in annotations.
pub struct Classes {
    labels: HashMap<String, i32>,
    source: String,
}

/// The background, and then the names of the images' objects in their order.
pub fn names_in(images: &[AnnotatedImage]) -> Vec<String> {
    let names: BTreeSet<&str> = images.iter().flat_map(|image| &image.objects).map(|object| &*object.name).collect();
    [BACKGROUND].into_iter().chain(names).map(str::to_owned).collect()
}

/// Writes SSD's label map, in which each name's label is its position.
pub fn write_label_map(names: &[String], path: &Path) -> Result<()> {
    let item = |(label, name): (u32, &String)| LabelMapItem {
        name: Some(name.clone()),
        label: Some(label),
        display_name: Some(name.clone()),
        id: None,
    };
    files::write_text(&LabelMap { item: (0..).zip(names).map(item).collect() }, path)
}

impl Classes {
    /// From a label map, or a file with a name on each line.
    pub fn read(path: &Path) -> Result<Self> {
        let source = path.display().to_string();
        Ok(Self { labels: labels::numbers(&files::read_bytes(path)?, &source)?, source })
    }

    /// Fails unless it knows every object's name.
    pub fn check(&self, images: &[AnnotatedImage]) -> Result<()> {
        images.iter().try_for_each(|image| self.groups(image, [1; 2]).map(drop))
    }

    /// The objects of an image of this height and width, class by class.
    pub fn groups(&self, image: &AnnotatedImage, [height, width]: [usize; 2]) -> Result<Vec<AnnotationGroup>> {
        let mut groups: Vec<AnnotationGroup> = Vec::new();
        for object in &image.objects {
            let unknown = || format!("\"{}\" is not one of the classes in {}", object.name, self.source);
            let label =
                self.labels.get(&object.name).ok_or_else(|| Error::format(image.annotation.display(), unknown()))?;
            let position = groups.iter().position(|group| group.group_label() == *label).unwrap_or_else(|| {
                groups.push(AnnotationGroup { group_label: Some(*label), annotation: Vec::new() });
                groups.len() - 1
            });
            let [xmin, ymin, xmax, ymax] =
                std::array::from_fn(|at| Some((object.corners[at] / [width, height][at % 2] as f32).clamp(0.0, 1.0)));
            let bbox =
                NormalizedBBox { xmin, ymin, xmax, ymax, difficult: Some(object.is_difficult), ..Default::default() };
            let own = &mut groups[position].annotation;
            own.push(Annotation { instance_id: Some(own.len() as i32), bbox: Some(bbox) });
        }
        Ok(groups)
    }

    /// `size` gives the height and width to store for those of the image. Without an encoding it stores pixels.
    pub fn record(
        &self,
        annotated: &AnnotatedImage,
        mode: ColorMode,
        size: impl Fn([usize; 2]) -> [usize; 2],
        encoding: Option<Encoding>,
    ) -> Result<AnnotatedDatum> {
        let (bytes, source) = (files::read_bytes(&annotated.image)?, annotated.image.to_string_lossy());
        let mut image = Image::decode_for_training(&bytes, mode, &source)?;
        let own = image.view()?.size();
        let [height, width] = size(own);
        if [height, width] != own {
            image = image.resize(height, width).map_err(|cause| within(&source, cause))?;
        }
        // Records are decoded as they are stored, so a file that is not upright or has other channels will not do.
        let is_as_stored = || Image::decode(&bytes, ColorMode::Native, &source).is_ok_and(|stored| stored == image);
        let datum = match encoding {
            None => image.to_datum()?,
            Some(encoding) if encoding.matches(&bytes) && is_as_stored() => datum::encoded(bytes, -1),
            Some(encoding) => datum::encoded(image.encode(encoding).map_err(|cause| within(&source, cause))?, -1),
        };
        let [channels, height, width] = image.shape().map(|side| Some(side as i32));
        Ok(AnnotatedDatum {
            datum: Some(Datum { channels, height, width, label: Some(-1), ..datum }),
            r#type: Some(AnnotationType::Bbox.into()),
            annotation_group: self.groups(annotated, own)?,
        })
    }
}
