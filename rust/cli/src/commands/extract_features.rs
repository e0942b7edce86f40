use std::path::Path;

use ferrocaffe_data::db::Backend;
use ferrocaffe_engine::shape::{self, describe};
use ferrocaffe_engine::{Blob, Net, Phase, Result, ensure, error};
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::Datum;

use super::new_database::{NewDatabase, backend_named};
use super::options::{self, Gpus};
use super::{Command, Work};
use crate::console::Progress;
use crate::flags::{Arguments, comma_separated, whole_number};

pub const COMMAND: Command = Command {
    name: "extract_features",
    synopsis: "WEIGHTS MODEL BLOB[,BLOB...] NEW_DB[,NEW_DB...] BATCHES lmdb|leveldb [CPU | GPU [ID]]",
    summary: "Store the values of blobs in databases.",
    details: "It runs the net in the TEST phase and stores each sample's part of each blob as a Datum of floats.",
    flags: &[],
    examples: &[("Two blobs of 10 batches", "net.caffemodel net.prototxt fc6,fc7 fc6_lmdb,fc7_lmdb 10 lmdb GPU 0")],
    prepare,
};

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let [weights, model, blobs, outputs, batches, backend, device @ ..] = &arguments.positional[..] else {
        return Err(error!(InvalidArgument, "expected at least 6 arguments, but got {:?}", arguments.positional));
    };
    let (blobs, outputs) = (comma_separated(blobs), comma_separated(outputs));
    ensure!(blobs.len() == outputs.len(), InvalidArgument, "the blobs {blobs:?} need a database each, not {outputs:?}");
    let ordinals = match device {
        [] => Vec::new(),
        [mode] | [mode, _] if mode.eq_ignore_ascii_case("CPU") => Vec::new(),
        [mode] if mode.eq_ignore_ascii_case("GPU") => vec![0],
        [mode, id] if mode.eq_ignore_ascii_case("GPU") => vec![whole_number(id, "the GPU's ID")?],
        other => return Err(error!(InvalidArgument, "expected CPU, GPU or GPU and an ID at the end, not {other:?}")),
    };
    let (batches, backend) = (whole_number(batches, "BATCHES")?, backend_named(backend)?);
    let state = options::state_from_flags(arguments, Some(Phase::Test))?;
    Ok(Box::new(move |_| {
        let net = options::open_net(model, state, std::slice::from_ref(weights), Gpus::Listed(ordinals).first()?)?;
        extract(&net, &blobs, &outputs, batches, backend)
    }))
}

fn extract(net: &Net, names: &[String], outputs: &[String], batches: u32, backend: Backend) -> Result<()> {
    let mut features = Vec::new();
    for (name, output) in names.iter().zip(outputs) {
        let known = || net.blobs().iter().map(|blob| blob.name.as_str()).collect::<Vec<_>>().join(", ");
        let blob =
            net.blob(name).ok_or_else(|| error!(InvalidArgument, "the net has no blob '{name}', only {}", known()))?;
        features.push((name, blob, NewDatabase::create(Path::new(output), backend)?));
    }
    log::info!("Extracting Features");
    let mut progress = Progress::new(0, batches.into());
    for batch in 0..batches {
        progress.update(batch.into());
        net.forward()?;
        for (name, blob, database) in &mut features {
            store(blob, database).map_err(|error| error.within(format_args!("blob '{name}'")))?;
        }
    }
    for (name, _, database) in features {
        log::info!("Extracted features of {} query images for feature blob {name}", database.count());
        database.finish()?;
    }
    log::info!("Successfully extracted the features!");
    Ok(())
}

fn store(blob: &Blob, database: &mut NewDatabase) -> Result<()> {
    let sizes = blob.shape();
    ensure!(sizes.len() <= 4, Shape, "its shape {} has more axes than a batch of Datums", describe(&sizes));
    let sample_shape = [1, 2, 3].map(|axis| sizes.get(axis).copied().unwrap_or(1));
    let [channels, height, width] = sample_shape.map(|size| Some(size as i32));
    for sample in blob.data().to_vec()?.chunks(shape::count(&sample_shape).max(1)) {
        let datum = Datum { channels, height, width, float_data: headroom::try_copy(sample)?, ..Datum::default() };
        database.put(format!("{:010}", database.count()), &datum)?;
    }
    Ok(())
}
