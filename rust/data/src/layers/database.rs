//! The Data layer: Datums from an LMDB or a LevelDB, round and round.

use std::sync::Arc;

use ferrocaffe_engine::{Backend, Blob, Result, Shape, ensure, error};
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::{DataParameter, Datum, LayerParameter};
use prost::Message;

use super::prefetch::Source;
use super::rounds::Records;
use super::samples::{Assembler, Content, Sample};
use crate::db::Record;
use crate::image::ColorMode;
use crate::pipeline::{Gate, Weight};

pub struct Database {
    source: Arc<str>,
    records: Records,
    assembler: Assembler<Stored>,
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
        let records = Records::open(parameter.source(), parameter.shuffle())?;
        Ok(Database { source: parameter.source().into(), records, assembler })
    }
}

impl Source for Database {
    fn shapes(&mut self) -> Result<Vec<Shape>> {
        let first = Stored { source: self.source.clone(), record: self.records.first()? };
        self.assembler.shapes(first)
    }

    fn load(&mut self, batch: &[Blob], backend: &dyn Backend) -> Result<()> {
        self.assembler
            .assemble(batch, backend, || Ok(Stored { source: self.source.clone(), record: self.records.next()? }))
    }

    fn gate(&self) -> Gate {
        self.assembler.gate()
    }
}
