//! The Data layer: Datums from an LMDB or a LevelDB, round and round.

use std::path::Path;
use std::sync::Arc;

use ferrocaffe_engine::solver::Shard;
use ferrocaffe_engine::{Backend, Blob, Result, Shape, ensure, error};
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::{DataParameter, Datum, LayerParameter};
use prost::Message;

use super::prefetch::Source;
use super::samples::{Assembler, Content, Sample};
use crate::db::{Cursor, Record};
use crate::image::ColorMode;
use crate::pipeline::{Gate, Weight};

pub struct Database {
    source: Arc<str>,
    cursor: Cursor,
    assembler: Assembler<Stored>,
    shard: Shard,
}

struct Stored {
    source: Arc<str>,
    record: Record,
}

impl Stored {
    fn datum(&self) -> Result<Datum> {
        let _room = headroom::claim(3 * self.record.value.len(), 2)?;
        Datum::decode(&self.record.value[..]).map_err(|cause| error!(File, "{} is not a Datum: {cause}", self.name()))
    }
}

impl Weight for Stored {
    fn bytes(&self) -> usize {
        self.record.value.len()
    }
}

impl Sample for Stored {
    fn read(&self, mode: ColorMode) -> Result<Content> {
        Ok(Content::of(self.datum()?, mode, || self.name()))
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
        Ok(Database { source: parameter.source().into(), cursor, assembler, shard: Shard::current() })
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
        let first = Stored { source: self.source.clone(), record: next_record(&mut self.cursor)? };
        self.cursor.rewind()?;
        self.assembler.shapes(first)
    }

    fn load(&mut self, batch: &[Blob], backend: &dyn Backend) -> Result<()> {
        self.assembler.assemble(batch, backend, || {
            (0..self.shard.next_gap()).try_for_each(|_| next_record(&mut self.cursor).map(drop))?;
            Ok(Stored { source: self.source.clone(), record: next_record(&mut self.cursor)? })
        })
    }

    fn gate(&self) -> Gate {
        self.assembler.gate()
    }
}
