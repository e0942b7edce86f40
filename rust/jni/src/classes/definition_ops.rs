//! `DefinitionOps`: rewrites of definitions, for nets whose samples come from the caller.

use std::collections::HashSet;

use ferrocaffe_engine::{Phase, Result, ensure, error, layers_in_state, layers_needed_for, solver};
use ferrocaffe_proto::schema::{BlobShape, InputParameter, LayerParameter, NetParameter, SolverParameter};
use ferrocaffe_proto::{headroom, text, upgrade};
use prost::Name;

use super::engine::{decode, encode, malformed};
use crate::convert::Stateless;

const READERS: [&str; 4] = ["Data", "HDF5Data", "ImageData", "WindowData"];

/// Only the layers of the phase, under the state that a solver gives it.
fn in_phase(mut net: NetParameter, solver: &SolverParameter, test: bool) -> Result<NetParameter> {
    let _room = headroom::claim_for_net(&net, 2)?;
    upgrade::net(&mut net).map_err(|cause| error!(Definition, "{cause}"))?;
    let mut state = net.state.take().unwrap_or_default();
    let given = if test { solver.test_state.first() } else { solver.train_state.as_ref() };
    if let Some(given) = given {
        state.level = given.level.or(state.level);
        state.stage.extend_from_slice(&given.stage);
    }
    state.set_phase(if test { Phase::Test } else { Phase::Train });
    net.layer = layers_in_state(net.layer, &state)?;
    for layer in &mut net.layer {
        (layer.include, layer.exclude) = (Vec::new(), Vec::new());
    }
    state.stage.clear();
    Ok(NetParameter { state: Some(state), ..net })
}

fn reads_images(layer: &LayerParameter) -> bool {
    matches!(layer.r#type(), "Data" | "ImageData") && !layer.top.is_empty()
}

/// The batch size, and the channels, height and width that a data layer imposes, or zeros.
fn stated_sizes(layer: &LayerParameter) -> [u32; 4] {
    let transform = layer.transform_param.clone().unwrap_or_default();
    let forced = if transform.force_color() { 3 } else { u32::from(transform.force_gray()) };
    match (layer.r#type(), &layer.data_param, &layer.image_data_param, &layer.memory_data_param) {
        ("Data", Some(data), ..) => [data.batch_size(), forced, 0, 0],
        ("ImageData", _, Some(list), _) => {
            [list.batch_size(), if list.is_color() { 3 } else { 1 }, list.new_height(), list.new_width()]
        }
        ("MemoryData", .., Some(sizes)) => [sizes.batch_size(), sizes.channels(), sizes.height(), sizes.width()],
        _ => [0; 4],
    }
}

/// Makes a data layer an Input layer. `sample` is the shape of its images before any crop, if that is known.
fn as_input(layer: &mut LayerParameter, sample: &[usize]) -> Result<()> {
    let (name, kind, mut sizes) = (layer.name(), layer.r#type(), stated_sizes(layer).map(i64::from));
    if let (true, &[channels, height, width]) = (reads_images(layer), sample) {
        let crop =
            layer.transform_param.as_ref().map(|transform| transform.crop_size() as usize).filter(|&crop| crop > 0);
        sizes[1..].copy_from_slice(&[channels, crop.unwrap_or(height), crop.unwrap_or(width)].map(|size| size as i64));
    } else if kind != "MemoryData" {
        ensure!(
            !READERS.contains(&kind),
            Definition,
            "layer '{name}' ({kind}) reads its own data, but here the samples come from columns: make it an Input \
             layer with the same tops, whose shapes start with the batch size"
        );
        return Ok(());
    }
    let shapes = [&sizes[..], &sizes[..1]].map(|dim| BlobShape { dim: dim.to_vec() });
    *layer = LayerParameter {
        name: layer.name.take(),
        r#type: Some("Input".into()),
        input_param: Some(InputParameter { shape: shapes.into_iter().take(layer.top.len()).collect() }),
        top: std::mem::take(&mut layer.top),
        ..LayerParameter::default()
    };
    Ok(())
}

/// The blobs that no layer reads, once the layers that judge the net are gone. Labels are not among them.
fn unjudged_outputs(layers: &[LayerParameter]) -> Vec<String> {
    let judges = |layer: &LayerParameter| {
        layer.r#type().ends_with("Loss") || layer.r#type() == "Accuracy" || layer.loss_weight.iter().any(|&w| w != 0.0)
    };
    let (mut unread, mut verdicts) = (Vec::<String>::new(), HashSet::new());
    for layer in layers {
        if judges(layer) || layer.bottom.iter().any(|bottom| verdicts.contains(bottom)) {
            verdicts.extend(&layer.top);
        } else if layer.r#type() != "Input" {
            unread.retain(|name| !layer.bottom.contains(name));
            unread.extend_from_slice(&layer.top);
        }
    }
    unread
}

natives! {
    "DefinitionOps":

    fn parseSolver(_this: Stateless, contents: Vec<u8>, source: String) -> Vec<u8> {
        let wire = text::to_binary(SolverParameter::NAME, &contents, &source);
        let mut solver: SolverParameter = decode(&wire.map_err(malformed)?)?;
        upgrade::solver(&mut solver).map_err(|cause| error!(Definition, "{source}: {cause}"))?;
        encode(&solver)
    }

    fn setting(_this: Stateless, wire: Vec<u8>, name: String) -> String {
        let solver: SolverParameter = decode(&wire)?;
        Ok(match name.as_str() {
            "display" => solver.display().to_string(),
            "max_iter" => solver.max_iter().to_string(),
            "iter_size" => solver.iter_size().to_string(),
            "random_seed" => solver.random_seed().to_string(),
            "snapshot" => solver.snapshot().to_string(),
            "snapshot_after_train" => solver.snapshot_after_train().to_string(),
            "snapshot_prefix" => solver.snapshot_prefix().to_owned(),
            "test_initialization" => solver.test_initialization().to_string(),
            "test_interval" => solver.test_interval().to_string(),
            "train_net" => solver.train_net.or(solver.net).unwrap_or_default(),
            "test_net" => solver.test_net.into_iter().next().unwrap_or_default(),
            "weights" => solver.weights.join(","),
            _ => return Err(error!(InvalidArgument, "the setting '{name}' cannot be read")),
        })
    }

    fn inlineNet(_this: Stateless, wire: Vec<u8>, test: bool) -> Vec<u8> {
        let solver: SolverParameter = decode(&wire)?;
        let net = if test { solver.test_net_param.into_iter().next() } else { solver.train_net_param.or(solver.net_param) };
        encode(&net.unwrap_or_default())
    }

    fn fedNet(_this: Stateless, net: Vec<u8>, solver: Vec<u8>, test: bool, sample: Vec<usize>) -> Vec<u8> {
        let mut net = in_phase(decode(&net)?, &decode(&solver)?, test)?;
        net.layer.iter_mut().try_for_each(|layer| as_input(layer, &sample))?;
        encode(&net)
    }

    fn imageLayer(_this: Stateless, net: Vec<u8>, solver: Vec<u8>, test: bool) -> Vec<String> {
        let net = in_phase(decode(&net)?, &decode(&solver)?, test)?;
        let [layer] = net.layer.iter().filter(|layer| reads_images(layer)).collect::<Vec<_>>()[..] else {
            return Ok(Vec::new());
        };
        let transform = layer.transform_param.clone().unwrap_or_default();
        let mut fields = vec![layer.top[0].clone()];
        fields.extend(stated_sizes(layer)[1..].iter().map(u32::to_string));
        fields.extend([layer.transform_param.is_some().to_string(), transform.scale().to_string()]);
        fields.extend([transform.mirror().to_string(), transform.mean_file().to_owned()]);
        fields.extend(transform.mean_value.iter().map(f32::to_string));
        Ok(fields)
    }

    fn workerSolver(_this: Stateless, solver: Vec<u8>, net: Vec<u8>, snapshot_prefix: String) -> Vec<u8> {
        let mut solver = solver::silenced(&decode(&solver)?);
        (solver.net, solver.train_net, solver.train_net_param, solver.train_state) = (None, None, None, None);
        (solver.net_param, solver.snapshot_prefix) = (Some(decode(&net)?), Some(snapshot_prefix));
        encode(&solver)
    }

    fn predictions(_this: Stateless, net: Vec<u8>) -> Vec<String> {
        Ok(unjudged_outputs(&decode::<NetParameter>(&net)?.layer))
    }

    fn prune(_this: Stateless, net: Vec<u8>, blobs: Vec<String>) -> Vec<u8> {
        let net: NetParameter = decode(&net)?;
        let _room = headroom::claim_for_net(&net, 2)?;
        encode(&NetParameter { layer: layers_needed_for(net.layer, &blobs)?, ..net })
    }
}
