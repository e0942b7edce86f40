use ferrocaffe::definition::prune;
use ferrocaffe_engine::{Device, Net, NetOptions, Phase, Precision, Result, error};
use ferrocaffe_inspect::printable;
use ferrocaffe_onnx::{Export, Free};
use itertools::Itertools;

use super::blueprint::{Blueprint, SHAPE};
use super::options::{self, LEVEL, MODEL, STAGE, WEIGHTS};
use super::{Command, Work};
use crate::flags::{Arguments, Flag, output_path};

const OUTPUTS: Flag =
    Flag::new("outputs", "BLOBS", "", "Export these blobs, separated by commas, and only the layers that they need.");
const FREE: Flag = Flag::new("free", "SIZES", "", "The inputs' free sizes: none, batch, image, or batch,image.");

pub const COMMAND: Command = Command {
    name: "export",
    synopsis: "-model FILE -weights FILE [FLAGS] ONNX_FILE",
    summary: "Export an inference net to ONNX.",
    details: "Inputs and outputs keep their blobs' names. Without -free, the batch is free where the net allows it, and so\n\
              are the height and the width of a fully convolutional net or a detector.",
    flags: &[MODEL, WEIGHTS, OUTPUTS, SHAPE, FREE, LEVEL, STAGE],
    examples: &[
        ("A deployed net", "-model deploy.prototxt -weights trained.caffemodel model.onnx"),
        (
            "The scores of a training definition, at one fixed shape",
            "-model train_val.prototxt -weights trained.caffemodel -outputs fc8 -shape 1x3x227x227 -free none model.onnx",
        ),
    ],
    prepare,
};

fn prepare(arguments: &Arguments) -> Result<Work<'_>> {
    let [path] = arguments.exactly()?;
    let (path, blueprint) = (output_path(path, "onnx")?, Blueprint::from_flags(arguments, Phase::Test)?);
    let (free, names) = (free_sizes(arguments)?, arguments.list(&OUTPUTS).into_iter().unique().collect_vec());
    Ok(Box::new(move |_| {
        let (model, mut definition) = (blueprint.model, blueprint.read()?);
        if !names.is_empty() {
            definition = prune(definition, &names).map_err(|error| error.within(model))?;
        }
        let advice =
            "Export a deploy definition, or use -outputs to leave layers out and -shape to replace data layers";
        ferrocaffe_onnx::check(&definition.layer).map_err(|cause| error!(Definition, "{model}: {cause}. {advice}"))?;
        let weights = arguments.list(&WEIGHTS);
        let loaded = options::open_model(
            model,
            &definition,
            &weights,
            NetOptions { precision: Some(Precision::Fp32), ..options::usable(Device::Cpu)? },
        )?;
        let net = loaded.net().map_err(|cause| error!(Shape, "{model}: {cause}. Give its shape with -shape"))?;
        let outputs = outputs(&net, &names);
        if !weights.is_empty() {
            net.require_weights_for(&outputs)?;
        } else if !net.params().is_empty() {
            log::warn!("There is no -weights, so the model holds the definition's initial weights.");
        }
        for layer in definition.layer.iter().filter(|layer| layer.transform_param.is_some()) {
            log::warn!("The model does not apply the transform_param of '{}'; its user must.", printable(layer.name()));
        }
        if net.inputs().len() == 0 {
            log::warn!("The net has no Input layer, so the model is a constant. -shape makes an input of DummyData.");
        }
        let export = Export::new(&net, &outputs, free).map_err(|error| error.within(model))?;
        export.write(path)?;
        export.inputs().for_each(|(name, shape)| log::info!("Input {}: {shape}", printable(name)));
        export.outputs().for_each(|(name, shape)| log::info!("Output {}: {shape}", printable(name)));
        log::info!("Wrote {}", path.display());
        Ok(())
    }))
}

fn free_sizes(arguments: &Arguments) -> Result<Free> {
    let words = arguments.list(&FREE);
    let [batch, image] = ["batch", "image"].map(|word| words.iter().any(|given| given == word));
    match words.len() {
        0 => Ok(Free::WhereUseful),
        count if words == ["none"] || count == usize::from(batch) + usize::from(image) => {
            Ok(Free::Exactly { batch, image })
        }
        _ => Err(error!(InvalidArgument, "-free takes none, batch, image or batch,image, not \"{}\"", words.join(","))),
    }
}

/// The named blobs, or else the net's outputs, less inputs that no layer touches.
fn outputs(net: &Net, names: &[String]) -> Vec<usize> {
    if !names.is_empty() {
        return names.iter().filter_map(|name| net.blob_index(name)).collect();
    }
    let is_made =
        |blob: &usize| net.layers().iter().any(|layer| layer.type_name() != "Input" && layer.tops.contains(blob));
    net.output_indices().iter().copied().filter(is_made).collect()
}
