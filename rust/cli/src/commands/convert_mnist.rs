use std::io::Read;
use std::path::Path;

use ferrocaffe_data::db::Backend;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Result, context, ensure, error, shape};
use ferrocaffe_proto::schema::Datum;
use ferrocaffe_proto::{files, limits};
use flate2::read::MultiGzDecoder;

use super::new_database::{BACKEND, NewDatabase, backend_named, raw_datum};
use super::{Command, Work};
use crate::flags::{Arguments, Flag};

pub const COMMAND: Command = Command {
    name: "convert_mnist_data",
    synopsis: "[FLAGS] IMAGE_FILE LABEL_FILE NEW_DB",
    summary: "Make a database from MNIST's files.",
    details: "It reads any images and labels in the IDX format, such as Fashion-MNIST's, gzipped or not.",
    flags: &[BACKEND],
    examples: &[("The training set", "train-images-idx3-ubyte train-labels-idx1-ubyte mnist_train_lmdb")],
    prepare,
};

pub const SIAMESE: Command = Command {
    name: "convert_mnist_siamese_data",
    synopsis: "[FLAGS] IMAGE_FILE LABEL_FILE NEW_DB",
    summary: "Make a database of pairs from MNIST's files.",
    details: "It draws as many random pairs as there are images. A record has one channel for each of the two, and the \
              label 1 if they are of one class, else 0.",
    flags: &[SIAMESE_BACKEND],
    examples: &[("The training set", "train-images-idx3-ubyte train-labels-idx1-ubyte mnist_siamese_train_leveldb")],
    prepare: prepare_siamese,
};

/// Caffe's program writes only LevelDB, and the nets of its example expect that.
const SIAMESE_BACKEND: Flag = Flag { default: "leveldb", ..BACKEND };

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let (paths, backend) = (arguments.exactly()?.map(Path::new), backend_named(arguments.required(&BACKEND)?)?);
    Ok(Box::new(move |_| convert(paths, backend, Digits::datum)))
}

fn prepare_siamese(arguments: &Arguments) -> Result<Work<'_>> {
    let (paths, backend) = (arguments.exactly()?.map(Path::new), backend_named(arguments.required(&SIAMESE_BACKEND)?)?);
    let mut rng = context::fork_rng();
    Ok(Box::new(move |_| convert(paths, backend, |digits, _| digits.random_pair(&mut rng))))
}

struct Digits {
    height: usize,
    width: usize,
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

impl Digits {
    fn image(&self, index: usize) -> &[u8] {
        let size = self.height * self.width;
        &self.pixels[index * size..][..size]
    }

    fn datum(&self, index: usize) -> Datum {
        raw_datum([1, self.height, self.width], self.image(index), self.labels[index])
    }

    fn random_pair(&self, rng: &mut Rng) -> Datum {
        let [first, second] = [(); 2].map(|()| rng.below(self.labels.len()));
        let pixels = [self.image(first), self.image(second)].concat();
        raw_datum([2, self.height, self.width], &pixels, (self.labels[first] == self.labels[second]).into())
    }
}

/// Stores one record for each image.
fn convert(
    [image_path, label_path, output]: [&Path; 3],
    backend: Backend,
    mut record: impl FnMut(&Digits, usize) -> Datum,
) -> Result<()> {
    let ([count, height, width], pixels) = read_idx(image_path, "images")?;
    let ([label_count], labels) = read_idx(label_path, "labels")?;
    let (image_path, label_path) = (image_path.display(), label_path.display());
    ensure!(count == label_count, File, "{image_path} has {count} images, but {label_path} has {label_count} labels");
    log::info!("A total of {count} items.");
    log::info!("Rows: {height} Cols: {width}");
    let digits = Digits { height, width, pixels, labels };
    let mut database = NewDatabase::create(output, backend)?;
    for index in 0..count {
        database.put(format!("{index:08}"), &record(&digits, index))?;
    }
    log::info!("Processed {count} files.");
    database.finish()
}

/// Reads an array of bytes: 0, 0, the type 8, the number of axes, their big-endian sizes, and the values.
fn read_idx<const AXES: usize>(path: &Path, content: &str) -> Result<([usize; AXES], Vec<u8>)> {
    let (bytes, path) = (files::read_bytes(path)?, path.display());
    let mut input: Box<dyn Read> =
        if bytes.starts_with(b"\x1f\x8b") { Box::new(MultiGzDecoder::new(&bytes[..])) } else { Box::new(&bytes[..]) };
    let mut word = || {
        let mut word = [0; 4];
        input.read_exact(&mut word).map_or(0, |()| u32::from_be_bytes(word) as usize)
    };
    ensure!(word() == 0x800 + AXES, File, "{path} is not an IDX file of {content}; are the arguments swapped?");
    let sizes: [usize; AXES] = std::array::from_fn(|_| word());
    let count = limits::element_count(&sizes).map_err(|cause| error!(File, "{path}: {cause}"))?;
    ensure!(count > 0, File, "{path} is empty or truncated: its shape is {}", shape::describe(&sizes));
    let mut values = Vec::new();
    // Asking for one byte more makes gzip reach its checksum.
    input.take(count as u64 + 1).read_to_end(&mut values).map_err(|cause| error!(File, "{path}: {cause}"))?;
    ensure!(values.len() >= count, File, "{path} is truncated: it has {} of its {count} values", values.len());
    values.truncate(count);
    Ok((sizes, values))
}
