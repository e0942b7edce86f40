//! Compares the graph of a net with the one that Caffe built.

use std::fs;
use std::path::Path;

use ferrocaffe_engine::{Blob, Net};
use ferrocaffe_proto::files;
use ferrocaffe_proto::schema::{BlobShape, InputParameter, LayerParameter, NetParameter};
use ferrocaffe_tests::{Executor, Outcome, environment};
use serde_json::{Value, from_value, json};

pub fn check(folder: &Path) -> Outcome {
    let expected: Value = serde_json::from_slice(&fs::read(folder.join("structure.json"))?)?;
    let path = match expected["net"].as_str() {
        Some(name) => folder.join(name),
        None => environment::shared()?.join("models").join(expected["model"].as_str().ok_or("no model")?),
    };
    let definition = files::read_net(&path)?;
    let states = expected["states"].as_array().filter(|states| !states.is_empty()).ok_or("no states")?;
    states.iter().try_for_each(|state| check_state(definition.clone(), state))
}

fn check_state(mut definition: NetParameter, expected: &Value) -> Outcome {
    let phase = expected["phase"].as_str().ok_or("no phase")?;
    let (level, stages) = (from_value(expected["level"].clone())?, from_value(expected["stages"].clone())?);
    definition.state = Some(super::state(phase, level, stages));
    for layer in &mut definition.layer {
        if let Some(shapes) = expected["feeds"].get(layer.name()) {
            make_input(layer, from_value(shapes.clone())?);
        }
        // Drawing the weights of the large models would take most of the suite's time.
        layer.inner_product_param.iter_mut().for_each(|param| param.weight_filler = None);
        layer.convolution_param.iter_mut().for_each(|param| param.weight_filler = None);
    }
    let net = Net::new(&definition, Executor::Reference.options())?;

    let names = |blobs: &[usize]| blobs.iter().map(|&blob| net.blobs()[blob].name.clone()).collect::<Vec<_>>();
    let layers = net.layers().iter().enumerate().map(|(index, layer)| {
        let is_feed = expected["feeds"].get(layer.name()).is_some();
        // The corpus looked blobs up by layer name, so layers that share a name all show those of the last.
        let namesake = net.layer(layer.name()).unwrap_or(layer);
        json!({
            "name": layer.name(),
            "type": if is_feed { expected["layers"][index]["type"].clone() } else { layer.type_name().into() },
            "bottoms": names(&namesake.bottoms),
            "tops": names(&namesake.tops),
            "params": layer.params().iter().map(Blob::shape).collect::<Vec<_>>(),
        })
    });
    same_list(layers.collect(), &expected["layers"], phase);
    let blobs = net.blobs().iter().map(|named| json!({"name": named.name, "shape": named.blob.shape()}));
    same_list(blobs.collect(), &expected["blobs"], phase);
    assert_eq!(json!(names(net.output_indices())), expected["outputs"], "the outputs in {phase}");

    let weighted = net.blobs().iter().filter(|named| named.loss_weight != 0.0);
    assert_eq!(Some(weighted.clone().count()), expected["loss_weights"].as_object().map(|weights| weights.len()));
    for named in weighted {
        let weight = expected["loss_weights"][&named.name].as_f64().map(|weight| weight as f32);
        assert_eq!(Some(named.loss_weight), weight, "the loss weight of {} in {phase}", named.name);
    }
    Ok(())
}

fn make_input(layer: &mut LayerParameter, shapes: Vec<Vec<i64>>) {
    layer.r#type = Some("Input".to_owned());
    layer.input_param = Some(InputParameter { shape: shapes.into_iter().map(|dim| BlobShape { dim }).collect() });
}

fn same_list(actual: Vec<Value>, expected: &Value, phase: &str) {
    for (index, item) in actual.iter().enumerate() {
        assert_eq!(*item, expected[index], "item {index} in {phase}");
    }
    assert_eq!(Some(actual.len()), expected.as_array().map(Vec::len), "in {phase}");
}
