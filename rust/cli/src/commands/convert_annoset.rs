use std::path::Path;

use ferrocaffe_data::annotated::{self, Classes};
use ferrocaffe_data::db::Backend;
use ferrocaffe_data::image::{ColorMode, Encoding};
use ferrocaffe_data::voc::{self, AnnotatedImage};
use ferrocaffe_engine::{Error, ErrorKind, Result, context, ensure};

use super::convert_imageset::{CHECK_SIZE, ENCODE_TYPE, ENCODED, GRAY, HEIGHT, SHUFFLE, WIDTH};
use super::new_database::{BACKEND, NewDatabase, backend_named};
use super::{Command, Work};
use crate::console::Progress;
use crate::flags::{Arguments, Flag};

const LABEL_MAP: Flag = Flag::new(
    "label_map_file",
    "FILE",
    "",
    "The classes' labels. If there is no such file, it is made from the names.",
);
const MIN_DIM: Flag = Flag::new("min_dim", "N", "0", "Resize, in proportion, until the shorter side has this length.");
const MAX_DIM: Flag = Flag::new("max_dim", "N", "0", "But keep the longer side within this length.");
// SSD's scripts pass these.
const ANNO_TYPE: Flag = Flag::new("anno_type", "TYPE", "detection", "");
const LABEL_TYPE: Flag = Flag::new("label_type", "TYPE", "xml", "");
const CHECK_LABEL: Flag = Flag::switch("check_label", "");

pub const COMMAND: Command = Command {
    name: "convert_annoset",
    synopsis: "-label_map_file FILE [FLAGS] ROOT_FOLDER [LIST_FILE] NEW_DB",
    summary: "Make a database for SSD from images and their VOC annotations.",
    details: "Each line of the list is an image under ROOT_FOLDER and its annotation: `images/1.jpg boxes/1.xml`.\n\
              Without a list, it takes every annotation beneath the folder, with the image of its name.\n\
              An image that cannot be read is named and left out.",
    flags: &[
        LABEL_MAP,
        GRAY,
        SHUFFLE,
        HEIGHT,
        WIDTH,
        MIN_DIM,
        MAX_DIM,
        CHECK_SIZE,
        ENCODED,
        ENCODE_TYPE,
        BACKEND,
        ANNO_TYPE,
        LABEL_TYPE,
        CHECK_LABEL,
    ],
    examples: &[("A training set", "-label_map_file labelmap.prototxt -encoded -shuffle photos/ train_lmdb")],
    prepare,
};

/// How to store images.
struct Storage {
    /// The height and the width, the shorter and the longer side; 0 where none is asked for.
    size: [usize; 2],
    sides: [usize; 2],
    encoding: Option<Encoding>,
    backend: Backend,
}

impl Storage {
    fn size_for(&self, own: [usize; 2]) -> [usize; 2] {
        let sides = self.sides.into_iter().zip([own[0].min(own[1]), own[0].max(own[1])]);
        let factors = sides.filter(|&(wanted, _)| wanted > 0).map(|(wanted, side)| wanted as f64 / side as f64);
        let factor = factors.reduce(f64::min).unwrap_or(1.0);
        if self.size[0] > 0 { self.size } else { own.map(|side| ((side as f64 * factor).round() as usize).max(1)) }
    }
}

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let (root, list, output) = match &arguments.positional[..] {
        [root, output] => (root.as_str(), None, output.as_str()),
        _ => arguments.exactly().map(|[root, list, output]| (root, Some(list), output))?,
    };
    let label_map = Path::new(arguments.required(&LABEL_MAP)?);
    for flag in [&ANNO_TYPE, &LABEL_TYPE] {
        ensure!(arguments.required(flag)? == flag.default, InvalidArgument, "-{} must be {}", flag.name, flag.default);
    }
    let number = |flag| arguments.number::<u32>(flag).map(|number| number as usize);
    let (size, sides) = ([number(&HEIGHT)?, number(&WIDTH)?], [number(&MIN_DIM)?, number(&MAX_DIM)?]);
    ensure!((size[0] > 0) == (size[1] > 0), InvalidArgument, "give both -resize_height and -resize_width");
    let encoding = arguments.optional(&ENCODE_TYPE).map(Encoding::named).transpose()?;
    let storage = Storage { size, sides, encoding, backend: backend_named(arguments.required(&BACKEND)?)? };
    Ok(Box::new(move |_| {
        let mut images =
            list.map_or_else(|| voc::read_folder(Path::new(root)), |list| voc::read_list(Path::new(list), root))?;
        if arguments.is_on(&SHUFFLE) {
            ferrocaffe_data::shuffle(&mut images, &mut context::fork_rng());
        }
        log::info!("A total of {} images.", images.len());
        let database = NewDatabase::create(Path::new(output), storage.backend)?;
        if !label_map.exists() {
            annotated::write_label_map(&annotated::names_in(&images), label_map)?;
            log::info!("Wrote the label map {}", label_map.display());
        }
        let classes = Classes::read(label_map)?;
        classes.check(&images)?;
        convert(&images, &classes, &storage, arguments, database)
    }))
}

fn convert(
    images: &[AnnotatedImage],
    classes: &Classes,
    storage: &Storage,
    arguments: &Arguments,
    mut database: NewDatabase,
) -> Result<()> {
    let (mut progress, mut first_size) = (Progress::new(0, images.len() as u64), None);
    for (index, image) in images.iter().enumerate() {
        progress.update(index as u64);
        let own_encoding = || {
            let named = Encoding::named(&image.image.extension().unwrap_or_default().to_string_lossy());
            named.or_else(|_| Encoding::named("jpg")).ok().filter(|_| arguments.is_on(&ENCODED))
        };
        let (mode, encoding) = (ColorMode::color_if(!arguments.is_on(&GRAY)), storage.encoding.or_else(own_encoding));
        let record = match classes.record(image, mode, |own| storage.size_for(own), encoding).map_err(Error::from) {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => {
                log::error!("Left out: {error}");
                continue;
            }
            other => other?,
        };
        if let Some(datum) = record.datum.as_ref().filter(|_| arguments.is_on(&CHECK_SIZE)) {
            let size = format!("{}x{}", datum.height(), datum.width());
            let first = first_size.get_or_insert_with(|| size.clone());
            ensure!(size == *first, Shape, "{} is {size}, but the images before it are {first}", image.image.display());
        }
        let name = image.image.file_name().unwrap_or_default().as_encoded_bytes();
        database.put([format!("{index:08}_").as_bytes(), name].concat(), &record)?;
    }
    let (count, total) = (database.count(), images.len());
    ensure!(count > 0, File, "none of the {total} images could be read");
    if count < total {
        log::warn!("{} of the {total} images could not be read and were left out.", total - count);
    }
    database.finish()
}
