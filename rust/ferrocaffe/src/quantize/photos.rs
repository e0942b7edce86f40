//! Chooses the photos to calibrate on.

use std::path::PathBuf;

use ferrocaffe_data::db::{self, Cursor};
use ferrocaffe_data::preprocess::Prepared;
use ferrocaffe_data::{folders, lists};
use ferrocaffe_engine::{Result, error};
use ferrocaffe_proto::schema::Datum;

use super::Data;
use crate::vision::{ImageModel, Photo};

/// Of a database, which is read in order, at most so many records are passed for each that is taken.
const MOST_RECORDS_EACH: u64 = 50;

/// At most so many, evenly spread, since data is often sorted by class. One that cannot be read is left out.
pub(super) fn read(Data { path, root_folder }: Data<'_>, most: usize, model: &ImageModel) -> Result<Vec<Prepared>> {
    let (mut prepared, mut failure) = (Vec::new(), None);
    let mut add = |photo: Result<Photo>| match photo.and_then(|photo| model.prepare(&photo)) {
        Ok(photo) => prepared.push(photo),
        Err(error) => {
            log::warn!("Passing over an image: {error}");
            failure.get_or_insert(error);
        }
    };
    let is_database = path.extension().is_some_and(|extension| extension == "mdb");
    if is_database || (path.is_dir() && db::backend_of(path).is_ok()) {
        let mut cursor = Cursor::open(path)?;
        let step = cursor.record_count().map_or(1, |count| count / most as u64).clamp(1, MOST_RECORDS_EACH);
        for index in 0..step.saturating_mul(most as u64) {
            let Some(record) = cursor.next_record()? else { break };
            if index % step == 0 {
                let name = format!("{}: record {}", path.display(), String::from_utf8_lossy(&record.key));
                let datum = ferrocaffe_proto::decode::<Datum>(&record.value, &name);
                add(datum.map_err(Into::into).and_then(|datum| Photo::from_datum(&datum, &name)));
            }
        }
    } else {
        let files: Vec<PathBuf> = match path.is_dir() {
            true => folders::images_beneath(path)?,
            false => {
                lists::read_image_list(path)?.iter().map(|image| lists::locate(root_folder, &image.name)).collect()
            }
        };
        let count = most.min(files.len());
        (0..count).for_each(|index| add(Ok(Photo::File(files[index * files.len() / count].clone()))));
    }
    if prepared.is_empty() {
        let cause = failure.map_or("there is none".to_owned(), |error| error.to_string());
        return Err(error!(File, "{}: no image can be read: {cause}", path.display()));
    }
    Ok(prepared)
}
