//! A definition as the commands that describe or translate a net need it: its layers in one state, at chosen shapes.

use std::path::Path;

use ferrocaffe_engine::{ErrorKind, Net, NetOptions, Phase, Result, Shape, ensure, error, layers_in_state};
use ferrocaffe_proto::files;
use ferrocaffe_proto::headroom;
use ferrocaffe_proto::schema::{BlobShape, InputParameter, LayerParameter, NetParameter, NetState};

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
        let (model, mut net) = (self.model, files::read_net(Path::new(self.model))?);
        options::merge_state(&mut net.state, self.state.clone());
        let state = net.state.clone().unwrap_or_default();
        headroom::check(size_of_val(&net.layer[..]), 1)?;
        net.layer = layers_in_state(net.layer, &state).map_err(|error| error.within(model))?;
        ensure!(!net.layer.is_empty(), Definition, "{model}: the net has no layers in this phase, level and stages");
        for layer in net.layer.iter_mut().filter(|layer| layer.r#type() == "MemoryData" && layer.top.len() == 2) {
            let param = layer.memory_data_param.unwrap_or_default();
            let sizes = [param.batch_size(), param.channels(), param.height(), param.width()].map(|size| size as usize);
            make_input(layer, vec![sizes.to_vec(), vec![sizes[0]]]);
        }
        self.shape_inputs(&mut net.layer).map_err(|error| error.within(model))?;
        Ok(net)
    }

    /// A net that is only to be looked at: it writes no file, and its largest weights are not drawn at random.
    pub fn build(&self, definition: &NetParameter, options: NetOptions) -> Result<Net> {
        let mut definition = headroom::claim_for_net(definition, 1).map(|_room| definition.clone())?;
        for layer in &mut definition.layer {
            layer.convolution_param.iter_mut().for_each(|param| param.weight_filler = None);
            layer.inner_product_param.iter_mut().for_each(|param| param.weight_filler = None);
            if layer.r#type() == "HDF5Output" {
                layer.r#type = Some("Silence".to_owned());
            }
        }
        Net::new(&definition, options).map_err(|cause| match cause.kind() {
            ErrorKind::File if definition.layer.iter().any(reads_data) => {
                error!(File, "{}: {cause}. With -shape, such as -shape 1x3x224x224, no data is needed", self.model)
            }
            _ => cause.within(self.model),
        })
    }

    /// The inputs that `-shape` does not reach follow its batch, and those of data layers are taken to be labels.
    fn shape_inputs(&self, layers: &mut [LayerParameter]) -> Result<()> {
        let Some(batch) = self.shapes.first().map(|shape| shape[0]) else { return Ok(()) };
        let has_input = layers.iter().any(|layer| layer.r#type() == "Input" || reads_data(layer));
        let is_source = |layer: &&mut LayerParameter| {
            layer.r#type() == "Input" || reads_data(layer) || (layer.r#type() == "DummyData" && !has_input)
        };
        let (mut given, mut old_batch, mut count) = (self.shapes.iter().cloned(), None, 0);
        for layer in layers.iter_mut().filter(is_source) {
            let defined = layer.input_param.take().unwrap_or_default().shape;
            let shape_of = |top: usize| {
                let mut own = defined.get(top).or(defined.first()).map_or(vec![batch as i64], |own| own.dim.clone());
                if let Some(first) = own.first_mut().filter(|first| **first == *old_batch.get_or_insert(**first)) {
                    *first = batch as i64;
                }
                given.next().map_or_else(|| ferrocaffe_engine::shape::from_signed(&own), Ok)
            };
            let shapes = (0..layer.top.len()).map(shape_of).collect::<Result<_>>()?;
            count += layer.top.len();
            make_input(layer, shapes);
        }
        let listed = self.shapes.len();
        ensure!(listed <= count, InvalidArgument, "-shape gives {listed} shapes, but the net has {count} inputs");
        Ok(())
    }
}

/// Whether a layer needs files for its shapes.
fn reads_data(layer: &LayerParameter) -> bool {
    matches!(layer.r#type(), "Data" | "ImageData" | "HDF5Data" | "WindowData")
}

fn make_input(layer: &mut LayerParameter, shapes: Vec<Shape>) {
    let signed = |shape: Shape| BlobShape { dim: shape.into_iter().map(|size| size as i64).collect() };
    layer.r#type = Some("Input".to_owned());
    layer.input_param = Some(InputParameter { shape: shapes.into_iter().map(signed).collect() });
}
