//! Labelled photos, from a folder, a list or a database.

use std::path::{Path, PathBuf};

use ferrocaffe_data::db::{self, Cursor};
use ferrocaffe_data::folders::ClassFolders;
use ferrocaffe_data::image::{ColorMode, Image};
use ferrocaffe_data::lists::{self, ListedImage};
use ferrocaffe_engine::{Result, ensure, error};
use ferrocaffe_proto::schema::Datum;

use super::class_named;
use crate::vision::Photo;

/// Photos with their classes.
pub struct Samples(Origin);

enum Origin {
    Folders(ClassFolders),
    List(Vec<ListedImage>),
    Database(Box<Cursor>),
}

pub(super) struct Sample {
    pub name: String,
    pub label: i32,
    content: Content,
}

enum Content {
    File(PathBuf),
    Record(Datum),
}

impl Samples {
    /// A folder with a subfolder for each class, an LMDB, a LevelDB, or a list of names that go after `root_folder`.
    pub fn open(path: &Path, root_folder: &str) -> Result<Self> {
        let is_database = path.extension().is_some_and(|extension| extension == "mdb");
        Ok(Self(if is_database || (path.is_dir() && db::backend_of(path).is_ok()) {
            Origin::Database(Box::new(Cursor::open(path)?))
        } else if path.is_dir() {
            Origin::Folders(ClassFolders::read(path)?)
        } else {
            let mut images = lists::read_image_list(path)?;
            images.iter_mut().for_each(|image| image.name = lists::locate(root_folder, &image.name));
            Origin::List(images)
        }))
    }

    /// A LevelDB does not tell.
    pub fn count(&self) -> Option<u64> {
        match &self.0 {
            Origin::Folders(ClassFolders { images, .. }) | Origin::List(images) => Some(images.len() as u64),
            Origin::Database(cursor) => cursor.record_count(),
        }
    }

    /// Whether the first so many that can be read differ in height or width.
    pub(crate) fn differ_in_size(self, count: usize) -> bool {
        let shapes = self.read().take(count).filter_map(|sample| Some(sample.ok()?.image().ok()?.shape()));
        let mut sizes = shapes.map(|[_, size @ ..]| size);
        sizes.next().is_some_and(|first| sizes.any(|size| size != first))
    }

    /// Gives folders' images the model's numbers for their classes. Returns the classes' names.
    pub(super) fn match_classes(&mut self, labels: &[String], classes: usize) -> Result<Vec<String>> {
        let Origin::Folders(folders) = &mut self.0 else { return Ok(labels.to_vec()) };
        let names = (0..folders.classes.len()).map(|class| folders.name(class)).collect::<Result<Vec<_>, _>>()?;
        if labels.is_empty() && names.len() == classes {
            return Ok(names);
        }
        let meant: Vec<_> =
            names.iter().map(|name| class_named(name, labels).filter(|&class| class < classes)).collect();
        for ListedImage { label, .. } in &mut folders.images {
            let folder = folders.classes[*label as usize].display();
            let unknown = || match labels {
                [] => error!(File, "{folder}: the model has {classes} classes, not {}; give their names", names.len()),
                _ => error!(File, "{folder}: its name is not that of one of the model's classes"),
            };
            *label = meant[*label as usize].ok_or_else(unknown)? as i32;
        }
        Ok(labels.to_vec())
    }

    pub(super) fn read(self) -> Box<dyn Iterator<Item = Result<Sample>>> {
        let of_file = |ListedImage { name, label }| {
            Ok(Sample { name: name.display().to_string(), label, content: Content::File(name) })
        };
        match self.0 {
            Origin::Folders(ClassFolders { images, .. }) | Origin::List(images) => {
                Box::new(images.into_iter().map(of_file))
            }
            Origin::Database(mut cursor) => Box::new(std::iter::from_fn(move || next_record(&mut cursor).transpose())),
        }
    }
}

fn next_record(cursor: &mut Cursor) -> Result<Option<Sample>> {
    let Some(record) = cursor.next_record()? else { return Ok(None) };
    let name = String::from_utf8_lossy(&record.key).into_owned();
    let source = format!("{}: record {name}", cursor.path().display());
    let datum: Datum = ferrocaffe_proto::decode(&record.value, &source)?;
    ensure!(datum.label.is_some(), File, "{source} has no label");
    Ok(Some(Sample { name, label: datum.label(), content: Content::Record(datum) }))
}

impl Sample {
    pub fn photo(&self) -> Result<Photo> {
        Ok(match &self.content {
            Content::File(path) => Photo::File(path.clone()),
            Content::Record(datum) => Photo::from_datum(datum, &self.name)?,
        })
    }

    pub fn image(&self) -> Result<Image> {
        Ok(match &self.content {
            Content::File(path) => Image::read(path, ColorMode::Color)?,
            Content::Record(datum) if datum.encoded() => Image::decode(datum.data(), ColorMode::Color, &self.name)?,
            Content::Record(datum) => Image::from_datum(datum)?,
        })
    }
}
