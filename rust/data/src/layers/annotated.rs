//! SSD's AnnotatedData layer: augmented images, and a row for each of their objects.

use std::path::Path;
use std::sync::Arc;

use ferrocaffe_engine::layers::forks::objects::ROW;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Backend, Blob, Phase, Result, Shape, ensure, error};
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::{AnnotatedDatum, AnnotationGroup, LayerParameter};

use super::loader::{Loaded, Loader, Planes};
use super::prefetch::Source;
use super::rounds::{Items, Records};
use super::samples::set_labels;
use crate::Transformer;
use crate::annotated::Classes;
use crate::augment::{self, Augmentation, Object};
use crate::db::{self, Record};
use crate::image::{self, ColorMode, Image};
use crate::pipeline::{Gate, Weight};
use crate::voc::{self, AnnotatedImage};

pub struct Annotated {
    origin: Origin,
    loader: Loader<Sample, Label>,
    /// The rows of labels, or `None` if each image has one class. Each new shape costs the net a plan, so the rows
    /// only ever double, and those that a batch does not need are -1.
    rows: Option<usize>,
}

enum Origin {
    Database(Arc<str>, Box<Records>),
    Files(Items<Arc<AnnotatedImage>>, Arc<Classes>),
}

enum Sample {
    Stored(Arc<str>, Record),
    File(Arc<AnnotatedImage>, Arc<Classes>),
}

struct Label {
    objects: Vec<Object>,
    /// Of a record that has no type of annotation.
    class: Option<i32>,
}

impl Weight for Sample {
    fn bytes(&self) -> usize {
        if let Self::Stored(_, record) = self { record.value.len() } else { 0 }
    }
}

impl Weight for Label {
    fn bytes(&self) -> usize {
        size_of_val(&self.objects[..])
    }
}

impl Origin {
    /// A database, a folder of VOC's annotations, or a list of images and annotations.
    fn open(layer: &LayerParameter, label_map: Option<&str>) -> Result<Self> {
        let param = layer.data_param.clone().unwrap_or_default();
        let (source, path) = (param.source(), Path::new(param.source()));
        ensure!(!source.is_empty(), Definition, "data_param has no source");
        let is_list = path.is_file() && path.extension().is_some_and(|extension| extension == "txt");
        let is_folder = path.is_dir() && db::backend_of(path).is_err();
        if !is_list && !is_folder {
            return Ok(Self::Database(source.into(), Box::new(Records::open(source, param.shuffle())?)));
        }
        let images = if is_list { voc::read_list(path, "")? } else { voc::read_folder(path)? };
        let missing = || error!(Definition, "{source} is no database, so annotated_data_param needs a label_map_file");
        let classes = Classes::read(Path::new(label_map.ok_or_else(missing)?))?;
        classes.check(&images)?;
        let _room = headroom::claim(2 * size_of_val(&images[..]), images.len())?;
        let shuffles = param.shuffle.unwrap_or(layer.phase() == Phase::Train);
        Ok(Self::Files(Items::new(images.into_iter().map(Arc::new).collect(), shuffles, 0), Arc::new(classes)))
    }
}

impl Annotated {
    pub fn open(layer: &LayerParameter) -> Result<Self> {
        let param = layer.annotated_data_param.clone().unwrap_or_default();
        let mut transform = layer.transform_param.clone().unwrap_or_default();
        let augmentation = Augmentation::new(&mut transform, param.batch_sampler)?;
        let transformer = Transformer::new(&transform, layer.phase())?;
        let (means, has_boxes) = (transformer.normalizer.mean.channel_means(), param.anno_type.is_some());
        // Collections of photos have a few gray ones.
        let mode = if means.len() == 3 && !transform.force_gray() { ColorMode::Color } else { transformer.color_mode };
        let load = move |sample: &Sample, transformer: &Transformer, rng: &mut Rng| {
            let (name, (image, mut label)) = (sample.name(), sample.read(mode)?);
            let transformed = || {
                let image = augmentation.apply(image, &mut label.objects, augment::color(&means), rng)?;
                let planes = Planes::draw(&image, transformer, rng)?;
                augmentation.crop(
                    &mut label.objects,
                    planes.crop,
                    image.view()?.size(),
                    [planes.shape[1], planes.shape[2]],
                );
                Result::<_>::Ok(planes)
            };
            let image = transformed().map_err(|error| error.within(&name))?;
            Ok(Loaded { image, label: Label { class: label.class.filter(|_| !has_boxes), ..label }, name })
        };
        let batch_size = layer.data_param.as_ref().map_or(0, |data| data.batch_size());
        let loader = Loader::new(batch_size, transformer, Arc::new(load))?;
        Ok(Self { origin: Origin::open(layer, param.label_map_file.as_deref())?, loader, rows: None })
    }
}

impl Sample {
    fn name(&self) -> String {
        match self {
            Self::Stored(source, record) => format!("record \"{}\" of {source}", record.key.escape_ascii()),
            Self::File(annotated, _) => annotated.image.display().to_string(),
        }
    }

    fn read(&self, mode: ColorMode) -> Result<(Image, Label)> {
        let name = self.name();
        match self {
            Self::Stored(_, record) => {
                let record: AnnotatedDatum = ferrocaffe_proto::decode(&record.value, &name)?;
                let datum =
                    record.datum.ok_or_else(|| error!(File, "{name} is no AnnotatedDatum; use convert_annoset"))?;
                let image = match datum.encoded() {
                    true => Image::decode_for_training(datum.data(), mode, &name)?,
                    false => Image::from_datum(&datum).map_err(|cause| image::within(&name, cause))?,
                };
                let class = record.r#type.is_none().then(|| datum.label());
                Ok((image, Label { objects: objects_of(&record.annotation_group), class }))
            }
            Self::File(annotated, classes) => {
                let mode = ColorMode::color_if(mode != ColorMode::Gray);
                let image = Image::decode_for_training(&image::read_file(&annotated.image)?, mode, &name)?;
                let objects = objects_of(&classes.groups(annotated, image.view()?.size())?);
                Ok((image, Label { objects, class: None }))
            }
        }
    }
}

fn objects_of(groups: &[AnnotationGroup]) -> Vec<Object> {
    let annotations = groups.iter().flat_map(|group| group.annotation.iter().map(move |own| (group, own)));
    let objects = annotations.map(|(group, annotation)| {
        let bbox = annotation.bbox.unwrap_or_default();
        let corners = [bbox.xmin(), bbox.ymin(), bbox.xmax(), bbox.ymax()];
        Object {
            label: group.group_label(),
            instance: annotation.instance_id(),
            corners,
            is_difficult: bbox.difficult(),
        }
    });
    objects.collect()
}

impl Source for Annotated {
    fn shapes(&mut self) -> Result<Vec<Shape>> {
        let first = match &mut self.origin {
            Origin::Database(source, records) => Sample::Stored(source.clone(), records.first()?),
            Origin::Files(images, classes) => Sample::File(images.upcoming(), classes.clone()),
        };
        let (images, label) = self.loader.probe(&first)?;
        let batch_size = images[0];
        self.rows = label.class.is_none().then(|| (4 * batch_size).next_power_of_two());
        Ok(vec![images, self.rows.map_or(vec![batch_size], |rows| vec![1, 1, rows, ROW])])
    }

    fn load(&mut self, batch: &[Blob], backend: &dyn Backend) -> Result<()> {
        let samples = self.loader.load(&batch[0], backend, || match &mut self.origin {
            Origin::Database(source, records) => Ok(Sample::Stored(source.clone(), records.next()?)),
            Origin::Files(images, classes) => Ok(Sample::File(images.next(), classes.clone())),
        })?;
        if let Some(other) = samples.iter().find(|sample| sample.label.class.is_some() == self.rows.is_some()) {
            return Err(error!(File, "{} has another type of annotation than the first record", other.name));
        }
        let Some(rows) = &mut self.rows else {
            return set_labels(&batch[1], samples.iter().map(|sample| sample.label.class.unwrap_or(0) as f32));
        };
        let objects = || (0..).zip(&samples).flat_map(|(image, own)| own.label.objects.iter().map(move |o| (image, o)));
        *rows = objects().count().next_power_of_two().max(*rows);
        batch[1].reshape(&[1, 1, *rows, ROW])?;
        batch[1].data().overwrite(|values| {
            values.fill(-1.0);
            for (row, (image, object)) in values.as_chunks_mut::<ROW>().0.iter_mut().zip(objects()) {
                let Object { label, instance, corners: [left, top, right, bottom], is_difficult } = *object;
                *row = [image as f32, label as f32, instance as f32, left, top, right, bottom, is_difficult.into()];
            }
        })
    }

    fn gate(&self) -> Gate {
        self.loader.gate()
    }
}
