use std::path::Path;

use ferrocaffe_data::datum;
use ferrocaffe_data::db::Cursor;
use ferrocaffe_data::image::ColorMode;
use ferrocaffe_engine::shape::{self, describe};
use ferrocaffe_engine::{Error, Result, ensure, error, memory, six_digits};
use ferrocaffe_proto::schema::Datum;

use ferrocaffe_proto::weights::StoredBlob;
use ferrocaffe_proto::{files, headroom};

use super::new_database::backend_named;
use super::{Command, Work};
use crate::console::Progress;
use crate::flags::{Arguments, Flag};

const BACKEND: Flag = Flag::new("backend", "NAME", "lmdb", "");

pub const COMMAND: Command = Command {
    name: "compute_image_mean",
    synopsis: "DB [MEAN_FILE]",
    summary: "Average the images of a database.",
    details: "It logs each channel's mean, for `mean_value`, and writes the mean image, for `mean_file`.\n\
              The database may be an LMDB or a LevelDB.",
    flags: &[BACKEND],
    examples: &[("The mean of a training set", "train_lmdb mean.binaryproto")],
    prepare,
};

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    backend_named(arguments.required(&BACKEND)?)?;
    let (database, output) = match &arguments.positional[..] {
        [database] => (database, None),
        [database, output] => (database, Some(Path::new(output))),
        given => return Err(error!(InvalidArgument, "expected 1 or 2 arguments besides flags, but got {given:?}")),
    };
    Ok(Box::new(move |_| run(Path::new(database), output)))
}

fn run(database: &Path, output: Option<&Path>) -> Result<()> {
    output.map(files::check_writable).transpose()?;
    let mean = mean_image(database)?;
    log::info!("Number of channels: {}", mean.shape[1]);
    for (channel, plane) in mean.data.chunks(shape::count(&mean.shape[2..])).enumerate() {
        let sum: f64 = plane.iter().copied().map(f64::from).sum();
        log::info!("mean_value channel [{channel}]: {}", six_digits((sum / plane.len() as f64) as f32));
    }
    if let Some(output) = output {
        log::info!("Write to {}", output.display());
        files::write_binary(&mean.into_proto(), output)?;
    }
    Ok(())
}

fn mean_image(database: &Path) -> Result<StoredBlob> {
    let mut cursor = Cursor::open(database)?;
    let mut progress = Progress::new(0, cursor.record_count().unwrap_or(0));
    // Single precision would drop the low bits of a sum after some 65,000 images.
    let mut sums = Vec::<f64>::new();
    let mut first_shape = None;
    let mut count = 0u64;
    while let Some(record) = cursor.next_record()? {
        let name = format!("record \"{}\" of {}", record.key.escape_ascii(), database.display());
        let stored: Datum = ferrocaffe_proto::decode(&record.value, &name)?;
        let datum = datum::decoded(&stored, ColorMode::Native, &name)?;
        let shape = datum::shape(&datum).map_err(|cause| Error::from(cause).within(&name))?;
        let first = *first_shape.get_or_insert(shape);
        ensure!(shape == first, Shape, "{name} is {}, but those before it are {}", describe(&shape), describe(&first));
        if sums.is_empty() {
            sums = memory::try_zeros(shape::count(&shape))?;
        }
        match datum.data() {
            [] => add(&mut sums, &datum.float_data),
            bytes => add(&mut sums, bytes),
        }
        count += 1;
        progress.update(count);
        if count.is_multiple_of(10_000) {
            log::info!("Processed {count} files.");
        }
    }
    let shape = first_shape.ok_or_else(|| error!(File, "{}: the database is empty", database.display()))?;
    if !count.is_multiple_of(10_000) {
        log::info!("Processed {count} files.");
    }
    let mut data = headroom::try_with_capacity(sums.len())?;
    data.extend(sums.iter().map(|sum| (sum / count as f64) as f32));
    Ok(StoredBlob { shape: [&[1], &shape[..]].concat(), legacy_shape: true, data, diff: Vec::new() })
}

fn add<T: Copy + Into<f64>>(sums: &mut [f64], values: &[T]) {
    sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += value.into());
}
