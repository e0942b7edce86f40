use std::path::Path;

use ferrocaffe_data::datum::{self, ImageOptions};
use ferrocaffe_data::db::Backend;
use ferrocaffe_data::image::{ColorMode, Encoding};
use ferrocaffe_data::lists;
use ferrocaffe_engine::shape::describe;
use ferrocaffe_engine::{ErrorKind, Result, context, ensure};
use ferrocaffe_proto::schema::Datum;

use super::new_database::{BACKEND, NewDatabase, backend_named};
use super::{Command, Work};
use crate::console::Progress;
use crate::flags::{Arguments, Flag};

pub const GRAY: Flag = Flag::switch("gray", "Store one channel, not blue, green and red.");
pub const SHUFFLE: Flag = Flag::switch("shuffle", "Store the images in a random order, which training needs.");
pub const HEIGHT: Flag = Flag::new("resize_height", "N", "0", "Resize to this height; give the width too.");
pub const WIDTH: Flag = Flag::new("resize_width", "N", "0", "Resize to this width.");
pub const CHECK_SIZE: Flag = Flag::switch("check_size", "Fail unless all images have one size.");
pub const ENCODED: Flag = Flag::switch("encoded", "Store image files, not pixels: smaller, but slower to read.");
pub const ENCODE_TYPE: Flag =
    Flag::new("encode_type", "TYPE", "", "Store image files of this type, such as jpg or png.");

pub const COMMAND: Command = Command {
    name: "convert_imageset",
    synopsis: "[FLAGS] ROOT_FOLDER [LIST_FILE] NEW_DB",
    summary: "Make a database from a list or folders of images.",
    details: "Each line of the list is a file under ROOT_FOLDER and its label: `cats/1.jpg 0`.\n\
              Without a list, each subfolder is a class, and they are numbered in the order of their names.\n\
              An image that cannot be read is named and left out.",
    flags: &[GRAY, SHUFFLE, HEIGHT, WIDTH, CHECK_SIZE, ENCODED, ENCODE_TYPE, BACKEND],
    examples: &[("A training set", "-shuffle -resize_height 256 -resize_width 256 images/ train.txt train_lmdb")],
    prepare,
};

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let operands = match &arguments.positional[..] {
        [folder, output] if !Path::new(output).is_file() => ["", folder, output],
        _ => arguments.exactly()?,
    };
    let (height, width): (i32, i32) = (arguments.number(&HEIGHT)?, arguments.number(&WIDTH)?);
    ensure!((height > 0) == (width > 0), InvalidArgument, "give both -resize_height and -resize_width");
    let options = ImageOptions {
        mode: ColorMode::color_if(!arguments.is_on(&GRAY)),
        size: (height > 0).then_some((height as usize, width as usize)),
        encoding: arguments.optional(&ENCODE_TYPE).map(Encoding::named).transpose()?,
    };
    let backend = backend_named(arguments.required(&BACKEND)?)?;
    Ok(Box::new(move |_| convert(operands, arguments, options, backend)))
}

fn convert(operands: [&str; 3], arguments: &Arguments, options: ImageOptions, backend: Backend) -> Result<()> {
    let [root, list, output] = operands;
    let is_folder = Path::new(list).is_dir();
    ensure!(is_folder || arguments.positional.len() == 3, File, "{list} is no folder; a list needs 3 arguments");
    let mut images = lists::read_image_list(Path::new(list))?;
    if arguments.is_on(&SHUFFLE) {
        log::info!("Shuffling data");
        ferrocaffe_data::shuffle(&mut images, &mut context::fork_rng());
    }
    log::info!("A total of {} images.", images.len());
    let mut database = NewDatabase::create(Path::new(output), backend)?;
    let (mut progress, mut first_shape) = (Progress::new(0, images.len() as u64), None);
    for (index, image) in images.iter().enumerate() {
        progress.update(index as u64);
        let datum = match read(&lists::locate(root, &image.name), image.label, options, arguments.is_on(&ENCODED)) {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => {
                log::error!("Left out: {error}");
                continue;
            }
            other => other?,
        };
        if arguments.is_on(&CHECK_SIZE) {
            let name = image.name.to_string_lossy();
            let shape = describe(&datum::shape(datum::decoded(&datum, options.mode, &name)?.as_ref())?);
            let first = first_shape.get_or_insert_with(|| shape.clone());
            ensure!(shape == *first, Shape, "{name} is {shape}, but the images before it are {first}");
        }
        database
            .put([format!("{index:08}_").as_bytes(), image.name.as_os_str().as_encoded_bytes()].concat(), &datum)?;
        if database.count().is_multiple_of(1000) {
            log::info!("Processed {} files.", database.count());
        }
    }
    let (count, total) = (database.count(), images.len());
    ensure!(count > 0, File, "none of the {total} images of {list} could be read");
    if !count.is_multiple_of(1000) {
        log::info!("Processed {count} files.");
    }
    if count < total {
        log::warn!("{} of the {total} images could not be read and were left out.", total - count);
    }
    database.finish()
}

fn read(path: &Path, label: i32, mut options: ImageOptions, is_encoded: bool) -> Result<Datum> {
    if options.encoding.is_none() && is_encoded {
        let named = Encoding::named(&path.extension().unwrap_or_default().to_string_lossy());
        options.encoding = Some(named.map_err(|cause| ferrocaffe_data::Error::format(path.display(), cause))?);
    }
    Ok(datum::from_image_file(path, label, options)?)
}
