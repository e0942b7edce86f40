//! A definition as the commands that describe or translate a net need it: its layers in one state, at chosen shapes.

use std::path::Path;

use ferrocaffe::definition;
use ferrocaffe_engine::{ErrorKind, Net, NetOptions, Phase, Result, Shape, ensure, error};
use ferrocaffe_proto::files;
use ferrocaffe_proto::schema::{NetParameter, NetState};

use super::options::{self, MODEL};
use crate::flags::{Arguments, Flag};

pub const SHAPE: Flag =
    Flag::new("shape", "SHAPES", "", "The inputs' shapes, such as 1x3x224x224. It also replaces data layers.");

pub struct Blueprint<'a> {
    pub model: &'a str,
    state: NetState,
    shapes: Vec<Shape>,
}

impl<'a> Blueprint<'a> {
    pub fn from_flags(arguments: &'a Arguments, phase: Phase) -> Result<Self> {
        let shape = |text: &String| {
            let sizes = text.split('x').map(|size| size.parse::<u32>().ok().filter(|&size| size > 0));
            let shape: Option<Shape> = sizes.map(|size| Some(size? as usize)).collect();
            shape.ok_or_else(|| error!(InvalidArgument, "-shape takes shapes such as 1x3x224x224, not \"{text}\""))
        };
        Ok(Blueprint {
            model: arguments.required(&MODEL)?,
            state: options::state_from_flags(arguments, Some(phase))?,
            shapes: arguments.list(&SHAPE).iter().map(shape).collect::<Result<_>>()?,
        })
    }

    /// Only the layers of the state are left.
    pub fn read(&self) -> Result<NetParameter> {
        let read = if self.shapes.is_empty() { files::read_net } else { files::read_net_with_any_sources };
        let (model, mut net) = (self.model, read(Path::new(self.model))?);
        definition::merge_state(&mut net.state, self.state.clone());
        let mut net = definition::filter_by_state(net).map_err(|error| error.within(model))?;
        ensure!(!net.layer.is_empty(), Definition, "{model}: the net has no layers in this phase, level and stages");
        definition::memory_data_to_inputs(&mut net.layer);
        definition::video_data_to_inputs(&mut net.layer);
        if let Some((first, further)) = self.shapes.split_first() {
            let count = definition::reshape_sources(&mut net, first, further);
            let (listed, count) = (self.shapes.len(), count.map_err(|error| error.within(model))?);
            ensure!(
                listed <= count,
                InvalidArgument,
                "{model}: -shape gives {listed} shapes, but the net has {count} inputs"
            );
        }
        Ok(net)
    }

    /// A net that is only to be looked at.
    pub fn build(&self, net: &NetParameter, options: NetOptions) -> Result<Net> {
        Net::new(&definition::for_inspection(net)?, options).map_err(|cause| match cause.kind() {
            ErrorKind::File if net.layer.iter().any(definition::reads_files) => {
                error!(File, "{}: {cause}. With -shape, such as -shape 1x3x224x224, no data is needed", self.model)
            }
            _ => cause.within(self.model),
        })
    }
}
