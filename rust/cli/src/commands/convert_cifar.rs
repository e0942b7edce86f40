use std::path::Path;

use ferrocaffe_data::db::Backend;
use ferrocaffe_engine::{Result, ensure};
use ferrocaffe_proto::files;

use super::new_database::{NewDatabase, backend_named, raw_datum};
use super::{Command, Work};
use crate::flags::Arguments;

pub const COMMAND: Command = Command {
    name: "convert_cifar_data",
    synopsis: "INPUT_FOLDER OUTPUT_FOLDER lmdb|leveldb",
    summary: "Make two databases from CIFAR-10's files.",
    details: "It reads the binary version: data_batch_1.bin to data_batch_5.bin, and test_batch.bin.",
    flags: &[],
    examples: &[("Writes data/cifar10_train_lmdb and data/cifar10_test_lmdb", "cifar-10-batches-bin data lmdb")],
    prepare,
};

const SHAPE: [usize; 3] = [3, 32, 32];
/// A label, then the pixels.
const RECORD_SIZE: usize = 1 + 3 * 32 * 32;

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let [input, output, backend_name] = arguments.exactly()?;
    let backend = backend_named(backend_name)?;
    Ok(Box::new(move |_| {
        let path = |part: &str| Path::new(output).join(format!("cifar10_{part}_{backend_name}"));
        let training_files = [1, 2, 3, 4, 5].map(|number| format!("data_batch_{number}.bin"));
        let training = convert(Path::new(input), &training_files, &path("train"), backend)?;
        let test = convert(Path::new(input), &["test_batch.bin".into()], &path("test"), backend)?;
        training.finish()?;
        test.finish()
    }))
}

fn convert(folder: &Path, names: &[String], output: &Path, backend: Backend) -> Result<NewDatabase> {
    let mut database = NewDatabase::create(output, backend)?;
    for path in names.iter().map(|name| folder.join(name)) {
        log::info!("Reading {}", path.display());
        let bytes = files::read_bytes(&path)?;
        let ((records, rest), size, path) = (bytes.as_chunks::<RECORD_SIZE>(), bytes.len(), path.display());
        let is_whole = size > 0 && rest.is_empty();
        ensure!(
            is_whole,
            File,
            "{path} is truncated or not CIFAR-10: its {size} bytes are not records of {RECORD_SIZE}"
        );
        for [label, pixels @ ..] in records {
            database.put(format!("{:05}", database.count()), &raw_datum(SHAPE, pixels, *label))?;
        }
    }
    Ok(database)
}
