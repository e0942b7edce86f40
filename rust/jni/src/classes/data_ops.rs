//! `DataOps`: datums, their transformation, and databases.

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;

use ferrocaffe_data::db::{self, Cursor, Record, Writer};
use ferrocaffe_data::image::{ColorMode, Encoding};
use ferrocaffe_data::{Transformer, datum};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::shape::count;
use ferrocaffe_engine::{Blob, Phase, Result, context, error};
use ferrocaffe_proto::files;
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::Datum;
use parking_lot::Mutex;
use prost::Message;

use super::engine::{decode, encode};
use crate::convert::Stateless;

struct DataTransformer {
    transformer: Transformer,
    rng: Mutex<Rng>,
}

struct DatabaseCursor {
    cursor: Cursor,
    current: Option<Record>,
}

struct DatabasePart(Mutex<Cursor>);

/// A record in the layout that `DataOps.nextSample` describes.
fn sample(record: &Record) -> Result<Vec<u8>> {
    let _room = headroom::claim(4 * record.value.len(), 4)?;
    let datum = Datum::decode(&record.value[..]).map_err(|cause| error!(File, "it is not a Datum: {cause}"))?;
    let (form, values) = if datum.encoded() {
        (2, datum.data().to_vec())
    } else {
        let count = count(&datum::shape(&datum)?);
        match datum.data() {
            [] => (1, datum.float_data[..count].iter().flat_map(|value| value.to_le_bytes()).collect()),
            bytes => (0, bytes[..count].to_vec()),
        }
    };
    let head = [form, datum.label(), datum.channels(), datum.height(), datum.width(), record.key.len() as i32];
    Ok([head.map(i32::to_le_bytes).as_flattened(), &record.key, &values].concat())
}

struct DatabaseWriter {
    writer: Writer,
    /// The records of the next commit.
    staged: Vec<Record>,
}

natives! {
    "DataOps":

    fn readImage(_this: Stateless, path: String, label: i32, height: i32, width: i32, color: bool, encoding: String)
        -> Vec<u8>
    {
        let options = datum::ImageOptions {
            mode: ColorMode::color_if(color),
            size: (height > 0 && width > 0).then_some((height as usize, width as usize)),
            encoding: (!encoding.is_empty()).then(|| Encoding::named(&encoding)).transpose()?,
        };
        encode(&datum::from_image_file(Path::new(&path), label, options)?)
    }

    fn readFile(_this: Stateless, path: String, label: i32) -> Vec<u8> {
        encode(&datum::encoded(files::read_bytes(Path::new(&path))?, label))
    }

    fn decodeDatum(_this: Stateless, wire: Vec<u8>, native: bool, color: bool) -> Vec<u8> {
        let mode = if native { ColorMode::Native } else { ColorMode::color_if(color) };
        encode(&*datum::decoded(&decode(&wire)?, mode, "the encoded Datum")?)
    }

    fn newTransformer(_this: Stateless, wire: Vec<u8>, phase: i32) -> Arc<DataTransformer> {
        let unknown = |_| error!(InvalidArgument, "the phase must be TRAIN (0) or TEST (1), not {phase}");
        let transformer = Transformer::new(&decode(&wire)?, Phase::try_from(phase).map_err(unknown)?)?;
        Ok(Arc::new(DataTransformer { transformer, rng: Mutex::new(context::fork_rng()) }))
    }

    fn reseed(_this: Stateless, this: Arc<DataTransformer>) {
        *this.rng.lock() = context::fork_rng();
        Ok(())
    }

    fn transformDatum(_this: Stateless, this: Arc<DataTransformer>, wire: Vec<u8>, blob: Arc<Blob>, sample: usize) {
        this.transformer.datum_into_blob(&decode(&wire)?, &mut this.rng.lock(), &blob, sample)
    }

    fn transformedShape(_this: Stateless, this: Arc<DataTransformer>, wire: Vec<u8>) -> Vec<usize> {
        let sample = datum::shape(&*this.transformer.decoded(&decode(&wire)?)?)?;
        Ok(this.transformer.output_shape(sample)?.to_vec())
    }

    fn transformBlob(_this: Stateless, this: Arc<DataTransformer>, input: Arc<Blob>, output: Arc<Blob>) {
        this.transformer.blob_into_blob(&input, &mut this.rng.lock(), &output)
    }

    fn newCursor(_this: Stateless, path: String) -> Arc<Mutex<DatabaseCursor>> {
        let mut cursor = Cursor::open(Path::new(&path))?;
        let current = cursor.next_record()?;
        Ok(Arc::new(Mutex::new(DatabaseCursor { cursor, current })))
    }

    fn newPart(_this: Stateless, path: String, part: usize, parts: usize) -> Arc<DatabasePart> {
        let parts = NonZero::new(parts).ok_or_else(|| error!(InvalidArgument, "a database has at least one part"))?;
        Ok(Arc::new(DatabasePart(Mutex::new(Cursor::open_part(Path::new(&path), part, parts)?))))
    }

    fn nextSample(_this: Stateless, part: Arc<DatabasePart>) -> Vec<u8> {
        let mut cursor = part.0.lock();
        let Some(record) = cursor.next_record()? else { return Ok(Vec::new()) };
        let (key, path) = (record.key.escape_ascii(), cursor.path().display());
        sample(&record).map_err(|error| error.within(format_args!("record \"{key}\" of {path}")))
    }

    fn firstShape(_this: Stateless, path: String) -> Vec<usize> {
        let Some(record) = Cursor::open(Path::new(&path))?.next_record()? else { return Ok(Vec::new()) };
        let _room = headroom::claim(3 * record.value.len(), 2)?;
        let Ok(stored) = Datum::decode(&record.value[..]) else { return Ok(Vec::new()) };
        match datum::decoded(&stored, ColorMode::Native, "") {
            Ok(decoded) => Ok(datum::shape(&decoded).map(Vec::from).unwrap_or_default()),
            Err(cause @ ferrocaffe_proto::Error::OutOfMemory(_)) => Err(cause.into()),
            Err(_) => Ok(Vec::new()),
        }
    }

    fn advance(_this: Stateless, cursor: Arc<Mutex<DatabaseCursor>>, rewind: bool) {
        let DatabaseCursor { cursor, current } = &mut *cursor.lock();
        *current = None;
        if rewind {
            cursor.rewind()?;
        }
        *current = cursor.next_record()?;
        Ok(())
    }

    fn hasRecord(_this: Stateless, cursor: Arc<Mutex<DatabaseCursor>>) -> bool {
        Ok(cursor.lock().current.is_some())
    }

    fn record(_this: Stateless, cursor: Arc<Mutex<DatabaseCursor>>, key: bool) -> Vec<u8> {
        let cursor = cursor.lock();
        let record = cursor.current.as_ref().ok_or_else(|| error!(State, "the cursor is past the last record"))?;
        Ok(headroom::try_copy(if key { &record.key } else { &record.value })?)
    }

    fn newWriter(_this: Stateless, path: String, backend: String, create: bool) -> Arc<Mutex<DatabaseWriter>> {
        let open = if create { Writer::create } else { Writer::append };
        let writer = open(Path::new(&path), db::backend_named(&backend)?)?;
        Ok(Arc::new(Mutex::new(DatabaseWriter { writer, staged: Vec::new() })))
    }

    fn stage(_this: Stateless, writer: Arc<Mutex<DatabaseWriter>>, key: Vec<u8>, value: Vec<u8>) {
        let staged = &mut writer.lock().staged;
        headroom::try_reserve(staged, 1)?;
        staged.push(Record { key, value });
        Ok(())
    }

    fn endStaging(_this: Stateless, writer: Arc<Mutex<DatabaseWriter>>, commit: bool) {
        let DatabaseWriter { writer, staged } = &mut *writer.lock();
        let records = std::mem::take(staged);
        Ok(if commit { writer.commit(&records) } else { Ok(()) }?)
    }
}
