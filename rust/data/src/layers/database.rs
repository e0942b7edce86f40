//! The Data layer: Datums from an LMDB or a LevelDB, round and round.

use std::path::Path;

use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Blob, Result, Shape, ensure, error};
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::{DataParameter, Datum, LayerParameter};
use prost::Message;

use super::prefetch::Source;
use super::samples::{Assembler, Sample};
use crate::db::{Cursor, Record};

pub struct Database {
    source: String,
    cursor: Cursor,
    assembler: Assembler,
    is_encoded: bool,
    shard: Shard,
}

struct Stored<'a> {
    source: &'a str,
    record: Record,
}

impl Sample for Stored<'_> {
    fn read(&self) -> Result<Datum> {
        let _room = headroom::claim(3 * self.record.value.len(), 2)?;
        Datum::decode(&self.record.value[..]).map_err(|cause| error!(File, "{} is not a Datum: {cause}", self.name()))
    }

    fn name(&self) -> String {
        format!("record \"{}\" of {}", self.record.key.escape_ascii(), self.source)
    }
}

impl Database {
    pub fn open(layer: &LayerParameter) -> Result<Database> {
        let parameter: DataParameter = layer.data_param.clone().unwrap_or_default();
        ensure!(!parameter.source().is_empty(), Definition, "data_param has no source");
        super::warn_of_ignored(
            layer,
            "data_param",
            [
                ("scale", parameter.scale.is_some()),
                ("mean_file", parameter.mean_file.is_some()),
                ("crop_size", parameter.crop_size.is_some()),
                ("mirror", parameter.mirror.is_some()),
                ("rand_skip", parameter.rand_skip() > 0),
                ("force_encoded_color", parameter.force_encoded_color()),
            ],
        );
        let assembler = Assembler::new(layer, parameter.batch_size())?;
        let cursor = Cursor::open(Path::new(parameter.source()))?;
        log::info!("Opened database {}", parameter.source());
        Ok(Database {
            source: parameter.source().into(),
            cursor,
            assembler,
            is_encoded: false,
            shard: Shard::current(),
        })
    }
}

fn next_record(cursor: &mut Cursor) -> Result<Record> {
    if let Some(record) = cursor.next_record()? {
        return Ok(record);
    }
    cursor.rewind()?;
    cursor.next_record()?.ok_or_else(|| error!(File, "{}: the database is empty", cursor.path().display()))
}

impl Source for Database {
    fn shapes(&mut self) -> Result<Vec<Shape>> {
        let first = Stored { source: &self.source, record: next_record(&mut self.cursor)? };
        self.cursor.rewind()?;
        self.is_encoded = first.read()?.encoded();
        self.assembler.shapes(&first)
    }

    fn load(&mut self, batch: &[Blob]) -> Result<()> {
        let mut samples = super::reserve(self.assembler.batch_size)?;
        for _ in 0..self.assembler.batch_size {
            (0..self.shard.next_gap()).try_for_each(|_| next_record(&mut self.cursor).map(drop))?;
            samples.push(Stored { source: &self.source, record: next_record(&mut self.cursor)? });
        }
        self.assembler.assemble(&samples, self.is_encoded, batch)
    }
}
