//! `quantize`, and its weights in the other commands.

use ferrocaffe::{Model, WeightsFile};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, NetOptions, Precision};
use ferrocaffe_proto::{files, weights};
use ferrocaffe_tests::nets::{self, input, layer, noise, refused};
use ferrocaffe_tests::{Executor, Tensor, environment};
use serde_json::{Value, json};

use crate::onnx_runtime::Runtime;
use crate::project::{Log, Program, Project, assert_close, finish, link_folder};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_trained_net_keeps_its_accuracy,
    the_weights_are_a_quarter_and_run_in_int8_unless_told_otherwise,
    layers_that_suffer_stay_in_fp32,
    int8_needs_a_calibration_and_has_no_gradients,
    a_device_without_int8_takes_the_rounded_weights,
    mistakes_are_named_and_write_nothing,
    the_first_version_of_the_format_is_read_and_damage_is_named,
];

pub const TESTS_WITH_MODELS: Tests = tests![a_trained_detector_finds_the_same_objects];
pub const RUNTIME_TESTS: Tests = tests![the_export_has_quantize_nodes_and_agrees];

const MODEL: &str = "-model net.prototxt -mean 60 -scale 1/64";
const LAYERS: [&str; 7] = ["first", "depthwise", "grouped", "up", "side", "wide", "scores"];

/// Every kind of int8 layer, around a residual sum and a Concat.
fn definition() -> String {
    let product = |name, kind, bottom, settings: &str| {
        let settings =
            format!("convolution_param {{ {settings} weight_filler {{ type: 'msra' }} bias_filler {{ value: 0.1 }} }}");
        layer(name, kind, bottom, name, &settings)
    };
    let dense = |name, bottom, settings: &str| {
        layer(
            name,
            "InnerProduct",
            bottom,
            name,
            &format!("inner_product_param {{ {settings} weight_filler {{ type: 'xavier' }} }}"),
        )
    };
    [
        input("data", &[1, 3, 10, 10]),
        product("first", "Convolution", "data", "num_output: 32 kernel_size: 3 stride: 2 pad: 1"),
        layer("scale", "Scale", "first", "first", "scale_param { filler { type: 'uniform' min: -2 max: 2 } }"),
        layer("relu6", "ReLU6", "first", "first", ""),
        product("depthwise", "Convolution", "first", "num_output: 32 group: 32 kernel_size: 3 pad: 1"),
        product("grouped", "Convolution", "depthwise", "num_output: 32 group: 4 kernel_size: 3 pad: 1"),
        layer("sum", "Eltwise", "grouped first", "sum", ""),
        layer("relu", "ReLU", "sum", "sum", ""),
        product("up", "Deconvolution", "sum", "num_output: 8 kernel_size: 4 stride: 2 pad: 1"),
        product("side", "Convolution", "data", "num_output: 8 kernel_size: 1"),
        layer("both", "Concat", "up side", "both", ""),
        layer("pool", "Pooling", "both", "pool", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"),
        dense("wide", "pool", "num_output: 400 transpose: true"),
        dense("scores", "wide", "num_output: 5"),
    ]
    .concat()
}

fn project() -> Project {
    let project = Project::new();
    project.write_class_folders("photos", &["a", "b", "c", "d", "e"], 4, [3, 10]);
    project.write("net.prototxt", definition());
    ferrocaffe_engine::context::set_random_seed(1);
    nets::net(&definition(), Executor::Cpu).unwrap().save(&project.path("f.caffemodel")).unwrap();
    project
}

fn quantize(project: &Project, flags: &str) -> Value {
    project.json(&format!("quantize {MODEL} -weights f.caffemodel -json {flags} photos q.caffemodel"), 0)
}

fn in_precision(project: &Project, precision: &str, line: &str, status: i32) -> Log {
    let mut command = project.command(Program::Ours, line);
    command.env("FERROCAFFE_PRECISION", precision);
    finish(command, status)
}

fn open(project: &Project, weights: &str, options: NetOptions) -> ferrocaffe_engine::Result<Model> {
    let definition = files::read_net(&project.path("net.prototxt"))?;
    Model::new(&definition, None, [WeightsFile::read(&project.path(weights))], options)
}

fn image() -> Tensor {
    Tensor {
        shape: vec![1, 3, 10, 10],
        values: noise(&mut Rng::new(1), 300).iter().map(|value| value.clamp(-0.6, 0.6)).collect(),
    }
}

fn scores(net: &Net) -> Vec<f32> {
    nets::set_data(net, "data", &image().values).unwrap();
    net.forward().unwrap();
    nets::data(net, "scores").unwrap()
}

fn a_trained_net_keeps_its_accuracy() {
    let project = Project::with_net(Program::Ours);
    project.write_solver("max_iter: 100");
    project.succeed("train -solver solver.prototxt");
    let report =
        project.json("quantize -model net.prototxt -weights run_iter_100.caffemodel -images 30 -json q.caffemodel", 0);
    assert_eq!((&report["images"], &report["agreement"]), (&json!(30), &json!(1.0)), "{report}");
    let accuracy =
        |weights| project.json(&format!("evaluate -model net.prototxt -weights {weights} -json"), 0)["accuracy"].take();
    assert_eq!([accuracy("run_iter_100.caffemodel"), accuracy("q.caffemodel")], [1.0; 2]);
    project
        .succeed("test -model net.prototxt -weights q.caffemodel -iterations 2")
        .assert_names(&["precision int8", "accuracy = 1"]);
    // Training moves the weights away from their calibration.
    project.write_solver("max_iter: 2 test_iter: 1 test_interval: 1");
    assert!(!project.succeed("train -solver solver.prototxt -weights q.caffemodel").0.contains("int8"));
}

fn the_weights_are_a_quarter_and_run_in_int8_unless_told_otherwise() {
    let project = project();
    let report = quantize(&project, "");
    let layers = report["layers"].as_array().unwrap();
    assert!(layers.iter().map(|layer| &layer["name"]).eq(&LAYERS.map(Value::from)), "{report}");
    assert!(layers.iter().all(|layer| layer["int8"] == true && layer["error"].as_f64() > Some(1e-4)), "{report}");
    assert!((1e-4..0.05).contains(&report["output_error"].as_f64().unwrap()), "{report}");
    let [exact, small] = ["f.caffemodel", "q.caffemodel"].map(|name| project.read(name).len());
    assert!(report["bytes"] == small && small * 100 < exact * 27, "{small} of {exact}");

    let line = format!("classify {MODEL} -weights q.caffemodel photos/a");
    project.succeed(&line).assert_names(&["precision int8"]);
    in_precision(&project, "int8", &line, 0).assert_names(&["precision int8"]);
    in_precision(&project, "fp32", &line, 0).assert_names(&["precision fp32"]);
    let again = format!("quantize {MODEL} -weights f.caffemodel photos again.caffemodel");
    in_precision(&project, "int8", &again, 0).assert_names(&["depthwise", "7 of 7", "Agreement with fp32"]);
    assert!(project.read("again.caffemodel") == project.read("q.caffemodel"));

    let [exact, model] =
        ["f.caffemodel", "q.caffemodel"].map(|name| open(&project, name, NetOptions::default()).unwrap());
    let replica = model.new_net(NetOptions::default()).unwrap();
    assert_eq!([model.precision(), replica.precision().unwrap()], [Precision::Int8; 2]);
    let (exact, rough) = (scores(&exact.net().unwrap()), scores(&replica));
    assert_close(&rough, &exact, 0.1);
    assert!(rough != exact && nets::data(&replica, "sum").unwrap().iter().any(|&value| value > 0.0));
    replica.load_weights(&project.path("f.caffemodel")).unwrap();
    assert_eq!((replica.precision().unwrap(), scores(&replica)), (Precision::Fp32, exact));
}

fn layers_that_suffer_stay_in_fp32() {
    let project = project();
    let errors = |report: &Value| {
        Vec::from_iter(report["layers"].as_array().unwrap().iter().map(|layer| layer["error"].as_f64().unwrap()))
    };
    let all = errors(&quantize(&project, ""));
    let worst = (0..all.len()).max_by(|&a, &b| all[a].total_cmp(&all[b])).unwrap();
    let report = quantize(&project, &format!("-max_error {} -keep first", all[worst] * 0.999));
    let [exact, stored] = ["f.caffemodel", "q.caffemodel"].map(|name| weights::read(&project.path(name)).unwrap());
    for (index, name) in LAYERS.into_iter().enumerate() {
        let [exact, stored] = [&exact, &stored].map(|layers| layers.iter().find(|layer| layer.name == name).unwrap());
        let is_kept = index == worst || name == "first";
        assert_eq!(report["layers"][index]["int8"], !is_kept);
        assert_eq!((exact.blobs == stored.blobs, stored.input.is_none()), (is_kept, is_kept), "{name}");
    }
    project.succeed(&format!("classify {MODEL} -weights q.caffemodel photos/a")).assert_names(&["precision int8"]);
}

fn int8_needs_a_calibration_and_has_no_gradients() {
    let project = project();
    let facts = ["int8 needs a calibration", "ferrocaffe quantize"];
    in_precision(&project, "int8", &format!("classify {MODEL} -weights f.caffemodel photos/a"), 1).assert_names(&facts);
    let int8 = NetOptions { precision: Some(Precision::Int8), ..NetOptions::default() };
    refused(open(&project, "f.caffemodel", int8.clone()), &facts).unwrap();
    refused(nets::net_with(&definition(), int8).unwrap().forward(), &facts).unwrap();
    quantize(&project, "");
    let net = open(&project, "q.caffemodel", NetOptions::default()).unwrap().net().unwrap();
    let before = scores(&net);
    refused(net.backward(), &["int8 is for inference", "fp32"]).unwrap();
    assert_eq!(scores(&net), before);
}

fn a_device_without_int8_takes_the_rounded_weights() {
    let project = project();
    quantize(&project, "");
    let rounded = open(&project, "q.caffemodel", Executor::Cpu.options()).unwrap();
    for precision in [None, Some(Precision::Int8)] {
        let model = open(&project, "q.caffemodel", NetOptions { precision, ..Executor::Fused.options() }).unwrap();
        assert_eq!(model.precision(), Precision::Fp32);
        assert_close(&scores(&model.net().unwrap()), &scores(&rounded.net().unwrap()), 1e-4);
    }
}

fn mistakes_are_named_and_write_nothing() {
    let project = project();
    project.write("bad/one.png", "no image");
    project.write("none/notes.txt", "");
    let exact = project.read("f.caffemodel");
    for (rest, fact) in [
        ("", "name the data"),
        ("q.caffemodel", "no Data or ImageData layer"),
        ("photos q.onnx", ".caffemodel"),
        ("photos ./f.caffemodel", "would replace"),
        ("bad q.caffemodel", "one.png"),
        ("none q.caffemodel", "holds no"),
        ("-images 0 photos q.caffemodel", "at least 1 image"),
        ("-max_error much photos q.caffemodel", "-max_error"),
        ("-max_error 0 photos q.caffemodel", "every layer would stay"),
        ("-keep relu photos q.caffemodel", "first, depthwise"),
        ("-scale 1e38 photos q.caffemodel", "not finite"),
    ] {
        project.fail(&format!("quantize {MODEL} -weights f.caffemodel {rest}"), &[fact]);
    }
    assert!(project.names_with("q.").is_empty() && project.read("f.caffemodel") == exact);
    project.write("photos/a/bad.png", "no image");
    assert_eq!(quantize(&project, "")["images"], 20);
    project.fail(&format!("quantize {MODEL} -weights q.caffemodel photos twice.caffemodel"), &["quantised already"]);
}

/// The bytes follow `docs/formats.md`, and not the writer.
fn the_first_version_of_the_format_is_read_and_damage_is_named() {
    let file = |version: u8, scale: f32, axis: u8, codes: &[u8]| {
        let field = |key: &[u8], value: &[u8]| [key, &[value.len() as u8], value].concat();
        let scales = [0.5_f32, 2.0].map(f32::to_le_bytes).concat();
        let numbers = [&[0x08, version, 0x15], &scale.to_le_bytes()[..], &[0x18, 7, 0x20, axis]].concat();
        let int8 = [numbers, field(&[0x2a], &scales), field(&[0x32], codes)].concat();
        let blob = field(&[0x3a], &field(&[0x0a], &[2, 3]));
        let layer = [field(&[0x0a], b"fc"), field(&[0x3a], &blob), field(&[0xa2, 0xb1, 0xf1, 0x1b], &int8)].concat();
        weights::decode(&field(&[0xa2, 0x06], &layer), "file")
    };
    let codes = [1, 127, 0, 0x81, 0xff, 3];
    let [layer] = &file(1, 0.25, 0, &codes).unwrap()[..] else { panic!("expected one layer") };
    assert_eq!(layer.input, weights::Quantization::new(0.25, 7));
    assert_eq!(layer.blobs[0].as_ref().unwrap().data, [0.5, 63.5, 0.0, -254.0, -2.0, 6.0]);
    refused(file(2, 0.25, 0, &codes), &["fc", "version 2"]).unwrap();
    refused(file(1, -1.0, 0, &codes), &["scale -1"]).unwrap();
    refused(file(1, 0.25, 1, &codes), &["axis 1"]).unwrap();
    refused(file(1, 0.25, 9, &codes), &["axis 9"]).unwrap();
    refused(file(1, 0.25, 0, &codes[1..]), &["6 values", "5 int8"]).unwrap();
}

fn a_trained_detector_finds_the_same_objects() {
    let project = Project::new();
    link_folder(environment::shared().unwrap().join("pretrained/wechat_qr_detect"), project.path("qr")).unwrap();
    project.write("photos/codes.jpg", std::fs::read(environment::data().join("photos/codes.jpg")).unwrap());
    let model = "-model qr/deploy.prototxt -scale 1/255 -json -weights";
    let report = project.json(&format!("quantize {model} qr/weights.caffemodel photos q.caffemodel"), 0);
    assert_eq!((&report["agreement"], &report["output_error"]), (&json!(1.0), &Value::Null), "{report}");
    let [exact, rough] = ["qr/weights.caffemodel", "q.caffemodel"].map(|weights| {
        let found = project.json(&format!("detect {model} {weights} photos"), 0)[0]["detections"].take();
        let corners = |code: &Value| ["left", "top", "right", "bottom"].map(|side| code[side].as_f64().unwrap());
        let mut boxes = Vec::from_iter(found.as_array().unwrap().iter().map(corners));
        boxes.sort_by(|a, b| a[0].total_cmp(&b[0]));
        boxes.concat()
    });
    assert_eq!([exact.len(), rough.len()], [12; 2]);
    assert!(exact.iter().zip(&rough).all(|(exact, rough)| (exact - rough).abs() < 8.0), "{exact:?} {rough:?}");
}

fn the_export_has_quantize_nodes_and_agrees() {
    let project = project();
    quantize(&project, "");
    project.succeed("export -model net.prototxt -weights q.caffemodel q.onnx");
    assert!(project.read("q.onnx").len() * 100 < project.read("f.caffemodel").len() * 28);
    let mut runtime = Runtime::start();
    runtime.load(&project.path("q.onnx")).unwrap();
    assert!(
        ["QuantizeLinear", "DequantizeLinear"].iter().all(|name| runtime.operators.iter().any(|used| used == name))
    );
    let theirs = runtime.run(&[("data".to_owned(), image())].into()).unwrap();
    let ours = scores(&open(&project, "q.caffemodel", NetOptions::default()).unwrap().net().unwrap());
    assert_close(&theirs["scores"].values, &ours, 0.05);
}
