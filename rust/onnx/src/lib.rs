//! Exports inference nets to ONNX.
//!
//! It works from layers, not from the engine's operations: those have concrete shapes and spell BatchNorm or PReLU as
//! arithmetic, whereas runtimes fuse the usual operators, and users want free sizes.

#![forbid(unsafe_code)]

mod graph;
mod int8;
mod io;
mod layers;
mod schema;
mod signature;
mod sizes;

use std::path::Path;

use ferrocaffe_engine::{Error, Net, NetLayer, Result, ensure, error};
use ferrocaffe_proto::limits::MAX_BINARY_BYTES;
use ferrocaffe_proto::schema::LayerParameter;
use ferrocaffe_proto::{files, headroom};
use graph::{Graph, Value};
use io::Io;
use prost::Message;
use schema::{Model, OperatorSet};
use signature::Signature;
use sizes::{Kind, Size, Sizes};

/// The oldest in which Softmax works along one axis, as Caffe's does. Nearly every runtime reads it.
const OPERATOR_SET: i64 = 13;
const IR_VERSION: i64 = 7;

/// Which sizes of the inputs the model leaves free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Free {
    /// The batch if the net allows it, and height and width if it allows that and its outputs follow them.
    #[default]
    WhereUseful,
    /// These and no others. It is an error if the net does not allow one.
    Exactly { batch: bool, image: bool },
}

/// A net as an ONNX model.
pub struct Export(Model);

/// Fails with a list of all the layers that cannot be exported. It needs no net, so no data layer opens its source.
pub fn check(layers: &[LayerParameter]) -> Result<()> {
    let complaint = |layer: &LayerParameter| {
        layers::exporter(layer).err().map(|reason| format!("'{}' ({}) {reason}", layer.name(), layer.r#type()))
    };
    let complaints: Vec<String> = layers.iter().filter_map(complaint).collect();
    ensure!(complaints.is_empty(), Definition, "these layers cannot be exported: {}", complaints.join("; "));
    Ok(())
}

impl Export {
    /// `outputs` are indices into [`Net::blobs`]. The net's blobs may lose their values.
    pub fn new(net: &Net, outputs: &[usize], free: Free) -> Result<Export> {
        let _room = headroom::claim_for_layers(net.layers().iter().map(|layer| &*layer.definition), 4)?;
        check(&net.layers().iter().map(|layer| (*layer.definition).clone()).collect::<Vec<_>>())?;
        ensure!(!outputs.is_empty(), Definition, "the net has no outputs");
        for input in net.inputs() {
            ensure!(input.blob.count() > 0, Shape, "the input '{}' has no shape, or an empty one", input.name);
        }
        net.reshape()?;
        let mut sizes = free_sizes(net, outputs, free)?;
        let graph = loop {
            match translate(net, outputs, &sizes)? {
                Translation::Complete(graph) => break graph,
                Translation::Pinned { freedom, cause } => {
                    if sizes.freedoms.remove(freedom).kind == Kind::Computed || free != Free::WhereUseful {
                        return Err(cause);
                    }
                }
            }
        };
        net.layers().iter().for_each(layers::warn_of_differences);
        Ok(Export(Model {
            ir_version: IR_VERSION,
            producer_name: "ferrocaffe".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph,
            opset_import: vec![OperatorSet { domain: String::new(), version: OPERATOR_SET }],
        }))
    }

    /// Each input's name and shape, such as `batch x 3 x 224 x 224`.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, String)> {
        self.0.graph.input.iter().map(signature::describe)
    }

    pub fn outputs(&self) -> impl Iterator<Item = (&str, String)> {
        self.0.graph.output.iter().map(signature::describe)
    }

    /// Writes the model atomically.
    pub fn write(&self, path: &Path) -> Result<()> {
        let (size, name) = (self.0.encoded_len() as u64, path.display());
        ensure!(size <= MAX_BINARY_BYTES, File, "{name}: {size} bytes is beyond ONNX's limit of {MAX_BINARY_BYTES}");
        Ok(files::write_atomically(path, &ferrocaffe_proto::encode(&self.0)?)?)
    }
}

/// The sizes that the net's shape rules leave free.
fn free_sizes(net: &Net, outputs: &[usize], free: Free) -> Result<Sizes> {
    let mut sizes = Sizes::new(net);
    for (index, layer) in net.layers().iter().enumerate() {
        if let Some(axis) = layers::computed_axis(layer) {
            let place =
                || format!("the size of layer '{}' depends on values, which later layers must allow", layer.name());
            sizes.free_tops(net, index, axis)?.map_err(|cause| cause.within(place()))?;
        }
    }
    if let Free::Exactly { batch, image } = free {
        for (is_asked, kind, noun) in [(batch, Kind::Batch, "batch"), (image, Kind::Image, "image's size")] {
            if is_asked {
                sizes
                    .free_inputs(net, kind)?
                    .map_err(|cause| cause.within(format_args!("the {noun} cannot be free")))?;
            }
        }
        return Ok(sizes);
    }
    for kind in [Kind::Batch, Kind::Image] {
        // What the net does not allow stays fixed.
        let _ = sizes.free_inputs(net, kind)?;
    }
    while let Some(useless) = (0..sizes.freedoms.len()).find(|&freedom| !is_useful(net, outputs, &sizes, freedom)) {
        sizes.freedoms.remove(useless);
    }
    Ok(sizes)
}

fn is_useful(net: &Net, outputs: &[usize], sizes: &Sizes, freedom: usize) -> bool {
    let follows = |size: &Size| sizes.causes(size).contains(&freedom);
    let mut shapes = outputs.iter().map(|&blob| sizes.of(blob));
    match sizes.freedoms[freedom].kind {
        Kind::Computed => true,
        // A Reshape that was written for one item runs the items of a batch together, where nobody expects them.
        Kind::Batch => !shapes.any(|shape| {
            let is_batch = |size: &Size| net.input_indices().iter().any(|&input| sizes.of(input).first() == Some(size));
            shape.first().is_some_and(|first| !follows(first))
                && shape.iter().any(|size| follows(size) && !is_batch(size))
        }),
        // A classifier may accept any size too, but its users look in the model for the one that it was trained on.
        Kind::Image => {
            net.layers()
                .iter()
                .any(|layer| ["DetectionOutput", "ROIPooling"].iter().any(|end| layer.type_name().ends_with(end)))
                || shapes.any(|shape| shape.iter().any(follows))
        }
    }
}

enum Translation {
    Complete(schema::Graph),
    /// A layer needs, as a number, a size that this freedom changes.
    Pinned {
        freedom: usize,
        cause: Error,
    },
}

fn translate(net: &Net, outputs: &[usize], sizes: &Sizes) -> Result<Translation> {
    let graph = Graph::default();
    // An output that has an input's name gets a suffix.
    let declare = |blobs: &[usize]| blobs.iter().map(|&blob| graph.declare(&net.blobs()[blob].name)).collect();
    let [inputs, declared]: [Vec<Value<'_>>; 2] = [net.input_indices(), outputs].map(declare);
    let mut values = vec![graph.omitted(); net.blobs().len()];
    net.input_indices().iter().zip(&inputs).for_each(|(&blob, &input)| values[blob] = input);

    let mut is_made = vec![false; net.blobs().len()];
    let mut layers = net.layers().iter().peekable();
    while let Some(layer) = layers.next() {
        let blame = |error: Error| error.within(format_args!("layer '{}' ({})", layer.name(), layer.type_name()));
        let aliases_of = |blob: usize| {
            let root = net.blobs()[blob].root;
            (root..net.blobs().len()).filter(move |&other| other != blob && net.blobs()[other].root == root)
        };
        let is_hidden = |next: &NetLayer| {
            next.tops == layer.tops || !outputs.contains(&layer.tops[0]) && aliases_of(layer.tops[0]).next().is_none()
        };
        let absorbed = layers.next_if(|next| layers::absorbs(layer, next) && is_hidden(next));
        let [bottom_shapes, top_shapes] =
            [&layer.bottoms, &layer.tops].map(|blobs| blobs.iter().map(|&blob| sizes.of(blob)).collect());
        graph.enter(layer.name());
        let quantization = net.calibration().get(layer.name()).copied().filter(|_| layer.int8_axis().is_some());
        let bottom = |&blob: &usize| quantization.map_or(values[blob], |input| int8::rounded(values[blob], input));
        let (bottoms, is_int8) = (layer.bottoms.iter().map(bottom).collect(), quantization.is_some());
        let (unit, pinned) = (sizes.unit(), Default::default());
        let io = Io { graph: &graph, layer, is_int8, absorbed, bottoms, bottom_shapes, top_shapes, unit, pinned };
        let exporter =
            layers::exporter(&layer.definition).map_err(|reason| blame(error!(Definition, "it {reason}")))?;
        let tops = exporter(&io).map_err(blame)?;
        if let Some(freedom) = io.pinned.take().iter().flat_map(|size| sizes.causes(size)).next() {
            let cause = blame(error!(Shape, "ONNX can express it only for sizes that are fixed"));
            return Ok(Translation::Pinned { freedom, cause });
        }
        absorbed.unwrap_or(layer).tops.iter().zip(tops).for_each(|(&blob, top)| values[blob] = top);
        for blob in absorbed.unwrap_or(layer).overwritten() {
            for alias in aliases_of(blob).filter(|&alias| is_made[alias]) {
                values[alias] = values[blob].with("Reshape", values[alias].apply("Shape"));
            }
        }
        absorbed.unwrap_or(layer).tops.iter().for_each(|&blob| is_made[blob] = true);
    }

    let mut signature = Signature::new(sizes);
    let is_read =
        |blob: &usize| outputs.contains(blob) || net.layers().iter().any(|layer| layer.bottoms.contains(blob));
    let read = net.input_indices().iter().zip(&inputs).filter(|(blob, _)| is_read(blob));
    let input = read.map(|(&blob, value)| signature.input(value.name(), blob)).collect();
    let output = outputs.iter().zip(&declared).map(|(&blob, value)| signature.output(value.name(), blob)).collect();
    let results: Vec<_> = outputs.iter().map(|&blob| values[blob]).zip(declared).collect();
    let name = if net.name().is_empty() { "net" } else { net.name() }.to_owned();
    Ok(Translation::Complete(schema::Graph { name, input, output, ..graph.finish(&results) }))
}
