//! `export`, judged by ONNX Runtime.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use ferrocaffe_engine::layers::registry;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_engine::{Net, Phase};
use ferrocaffe_proto::files;
use ferrocaffe_proto::schema::LayerParameter;
use ferrocaffe_tests::nets::{input, layer, noise, pick};
use ferrocaffe_tests::{Executor, Outcome, Tensor, TensorFile, environment};

use crate::fixtures::{AWKWARD_NAME, NET};
use crate::onnx_runtime::{Runtime, TOLERANCE, Tensors};
use crate::project::{Program, Project};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    every_inference_layer_has_a_translation,
    refusals_list_the_layers_and_write_nothing,
    free_sizes_can_be_chosen
];

pub const RUNTIME_TESTS: Tests = tests![
    the_corpus_agrees_at_several_sizes,
    random_pooling_agrees,
    rare_settings_agree,
    detections_of_random_boxes_agree
];

pub const RUNTIME_TESTS_WITH_MODELS: Tests =
    tests![classifiers_agree_and_use_the_usual_operators, pretrained_models_give_their_stored_outputs];

fn every_inference_layer_has_a_translation() {
    let is_refused = |kind: &String| {
        ferrocaffe_onnx::check(&[LayerParameter { r#type: Some(kind.clone()), ..Default::default() }]).is_err()
    };
    let ends = ["Loss", "Data", "Accuracy", "HDF5Output", "Evaluate", "LabelSpecificAdd", "MarginInnerProduct"];
    let is_for_training = |kind: &String| ends.iter().any(|end| kind.ends_with(end));
    let missing: Vec<_> =
        registry::type_names().into_iter().filter(|kind| is_refused(kind) && !is_for_training(kind)).collect();
    // ONNX cannot express its lattice.
    assert_eq!(missing, ["MultiStageMeanfield"]);
}

fn refusals_list_the_layers_and_write_nothing() {
    let project = Project::new();
    project.write("net.prototxt", NET);
    project.write("old.onnx", "old");
    let export = |flags: &str| format!("export -model net.prototxt {flags}");
    project
        .fail(&export("old.onnx"), &["'data' (Data)", "'accuracy' (Accuracy)", "'loss' (SoftmaxWithLoss)", "-outputs"]);
    project.fail(&export("-outputs fc9 old.onnx"), &["no blob 'fc9'"]);
    project.fail(&export("-shape 1x0 old.onnx"), &["-shape", "1x0"]);
    project.fail(&export("-shape 1x1x8x8,1,1 old.onnx"), &["3 shapes", "2 inputs"]);
    project.fail(&export("-free all old.onnx"), &["-free", "all"]);
    project.fail(&export("trained.caffemodel"), &["must end in .onnx"]);
    let scores = "-outputs fc -shape 2x1x28x28";
    project.fail(&export(&format!("{scores} -free image old.onnx")), &["cannot be free", "layer 'fc'"]);
    project.fail(&export(&format!("{scores} -weights absent.caffemodel old.onnx")), &["absent.caffemodel"]);
    project.fail(&export(&format!("{scores} absent/new.onnx")), &["absent/new.onnx"]);
    assert_eq!(project.read("old.onnx"), b"old");
    let log = project.succeed(&export(&format!("{scores} old.onnx")));
    log.assert_names(&["no -weights", "transform_param", "Input data: batch x 1 x 28 x 28", "Output fc: batch x 10"]);
    assert!(!log.0.contains("label"));
}

fn free_sizes_can_be_chosen() {
    let project = Project::new();
    let image = input("x", &[2, 3, 8, 8]);
    let pooled =
        |settings| image.clone() + &layer("pool", "Pooling", "x", "y", &format!("pooling_param {{ {settings} }}"));
    let pyramid = image.clone() + &layer("spp", "SPP", "x", "y", "spp_param { pyramid_height: 2 }");
    for (net, flags, shape) in [
        (pooled("kernel_size: 2"), "", "batch x 3 x height x width"),
        (pooled("kernel_size: 2"), "-free none", "2 x 3 x 8 x 8"),
        (pooled("kernel_size: 2"), "-free batch -shape 1x5x6x7", "batch x 5 x 6 x 7"),
        (pooled("global_pooling: true"), "", "batch x 3 x 8 x 8"),
        (pooled("global_pooling: true"), "-free image", "2 x 3 x height x width"),
        (
            image.clone() + &layer("r", "Reshape", "x", "y", "reshape_param { shape { dim: [2, 192] } }"),
            "",
            "2 x 3 x 8 x 8",
        ),
        (
            image.clone() + &layer("r", "Reshape", "x", "y", "reshape_param { shape { dim: [1, -1] } }"),
            "",
            "2 x 3 x height x width",
        ),
        (pyramid, "", "batch x 3 x 8 x 8"),
    ] {
        project.write("net.prototxt", net);
        project
            .succeed(&format!("export -model net.prototxt {flags} net.onnx"))
            .assert_names(&[&format!("Input x: {shape}\n")]);
    }
    project.fail("export -model net.prototxt -free image net.onnx", &["layer 'spp'", "fixed"]);
}

fn open(model: &Path, weights: Option<&Path>) -> Outcome<Net> {
    let mut definition = files::read_net(model)?;
    definition.state.get_or_insert_default().set_phase(Phase::Test);
    let net = Net::new(&definition, Executor::Cpu.options())?;
    weights.map(|path| net.load_weights(path)).transpose()?;
    Ok(net)
}

/// Exports a net and loads it. The inner error is the command's log.
fn export(runtime: &mut Runtime, model: &Path, weights: Option<&Path>, flags: &str) -> Outcome<Result<(), String>> {
    let project = Project::new();
    let mut command = project.command(Program::Ours, &format!("export {flags} net.onnx -model"));
    let output = command.arg(model).arg("-weights").arg(weights.unwrap_or(Path::new(""))).output()?;
    if !output.status.success() {
        return Ok(Err(String::from_utf8_lossy(&output.stderr).into_owned()));
    }
    runtime.load(&project.path("net.onnx")).map(Ok)
}

fn random_inputs(net: &Net, rng: &mut Rng) -> Tensors {
    let random = |blob: &ferrocaffe_engine::Blob, rng: &mut Rng| Tensor {
        shape: blob.shape(),
        values: noise(rng, blob.count()),
    };
    net.inputs().map(|input| (input.name.clone(), random(&input.blob, rng))).collect()
}

/// Compares at the inputs' sizes, and at others where they are free. Returns how many others the net accepted.
fn compare_at_sizes(runtime: &mut Runtime, model: &Path, weights: Option<&Path>, inputs: &Tensors) -> Outcome<usize> {
    // A new net each time, since recurrent layers remember.
    runtime.agrees(&open(model, weights)?, inputs)?.then_some(()).ok_or("the net refuses its inputs")?;
    let changes: [fn(usize, usize) -> usize; 3] =
        [|_, size| 2 * size, |axis, size| size + 1 + axis / 3, |_, size| size.max(2) - 1];
    let mut accepted = 0;
    for resized in changes.map(|change| runtime.resized(inputs, change)).iter().filter(|resized| *resized != inputs) {
        accepted += usize::from(runtime.agrees(&open(model, weights)?, resized)?);
    }
    Ok(accepted)
}

fn cases_in(parent: &Path) -> Vec<PathBuf> {
    let folders = fs::read_dir(parent).unwrap().map(|entry| entry.unwrap().path());
    folders.filter(|folder| folder.join("tensors.safetensors").exists()).collect()
}

fn the_corpus_agrees_at_several_sizes() {
    let (mut runtime, mut failures) = (Runtime::start(), Vec::new());
    let (mut covered, mut resized) = (BTreeSet::new(), 0);
    let groups = ["conformance/layers", "conformance/nets", "corners", "forks"];
    for case in groups.iter().flat_map(|group| cases_in(&environment::data().join(group))) {
        let mut check = || -> Outcome {
            let (model, file) = (case.join("net.prototxt"), TensorFile::read(&case.join("tensors.safetensors"))?);
            let weights = file.setting("weights").map(|name| case.join(name));
            for flags in ["-free none", ""] {
                if let Err(log) = export(&mut runtime, &model, weights.as_deref(), flags)? {
                    let is_expected = ["scores a net", "reads data", "no outputs", "a lattice"]
                        .iter()
                        .any(|cause| log.contains(cause));
                    // The weights are those of the case's state, and other layers run in the default one.
                    let has_state = ["level", "stages"].iter().any(|key| file.setting(key).is_some());
                    let lacks_weights = has_state && log.contains("got no weights");
                    return if is_expected || lacks_weights { Ok(()) } else { Err(log.into()) };
                }
                let Ok(net) = open(&model, weights.as_deref()) else { return Err("it cannot be built".into()) };
                if net.layers().iter().any(|layer| layer.type_name() == "MemoryData") {
                    return Ok(());
                }
                let mut inputs = random_inputs(&net, &mut Rng::new(1));
                for (name, given) in file.with_role("input") {
                    inputs.entry(name.to_owned()).and_modify(|input| {
                        input.values = given.values.iter().copied().cycle().take(input.values.len()).collect();
                    });
                }
                resized += compare_at_sizes(&mut runtime, &model, weights.as_deref(), &inputs)?;
                covered.extend(net.layers().iter().map(|layer| layer.type_name().to_owned()));
            }
            Ok(())
        };
        failures
            .extend(check().err().map(|failure| format!("{}: {}", case.display(), failure.message().unwrap_or(""))));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(covered.len() >= 78 && resized >= 700, "{resized} other sizes of {covered:?}");
}

/// Gives a net random weights that keep its values near 1, and saves them.
fn train_by_chance(net: &Net, rng: &mut Rng, path: &Path) -> Outcome {
    for layer in net.layers() {
        for (index, blob) in layer.params().iter().enumerate() {
            let fan_in = blob.count() / blob.shape().first().unwrap_or(&1);
            let (centre, spread) = match (layer.type_name(), index) {
                ("BatchNorm", 1 | 2) => (3.0, 1.0),
                ("Scale", 0) => (0.8, 0.3),
                _ if blob.shape().len() > 1 => (0.0, (6.0 / fan_in as f32).sqrt()),
                _ => (0.0, 0.2),
            };
            blob.data().overwrite(|values| values.fill_with(|| centre + spread * (2.0 * rng.uniform() - 1.0)))?;
        }
    }
    Ok(net.save(path)?)
}

/// False if the definition is not a valid net.
fn check_definition(runtime: &mut Runtime, rng: &mut Rng, definition: &str, flags: &[&str]) -> bool {
    let project = Project::new();
    project.write("net.prototxt", definition);
    let (model, weights) = (project.path("net.prototxt"), project.path("net.caffemodel"));
    let Ok(net) = open(&model, None) else { return false };
    let (inputs, weights) = (random_inputs(&net, rng), (!net.params().is_empty()).then_some(weights.as_path()));
    weights.inspect(|path| train_by_chance(&net, rng, path).unwrap());
    for flags in flags {
        let outcome = export(runtime, &model, weights, flags).and_then(|exported| {
            exported?;
            compare_at_sizes(runtime, &model, weights, &inputs)
        });
        outcome.unwrap_or_else(|failure| panic!("{definition} with '{flags}': {}", failure.message().unwrap_or("")));
    }
    true
}

fn random_pooling_agrees() {
    let (mut runtime, mut rng, mut valid) = (Runtime::start(), Rng::new(7), 0);
    for _ in 0..150 {
        let [rows, columns, down, across] = [5, 5, 4, 4].map(|most| 1 + rng.below(most));
        let (method, tops) = pick(&mut rng, &[("MAX", "y"), ("MAX", "y mask"), ("AVE", "y"), ("AVE", "y")]);
        let [pad_h, pad_w] = [rows, columns].map(|kernel| rng.below(kernel) * rng.below(2));
        let settings = format!(
            "pooling_param {{ pool: {method} kernel_h: {rows} kernel_w: {columns} stride_h: {down} stride_w: {across} \
             pad_h: {pad_h} pad_w: {pad_w} round_mode: {} }}",
            pick(&mut rng, &["CEIL", "CEIL", "CEIL", "FLOOR"])
        );
        // Runtimes have other kernels for channels that fill a vector.
        let shape = [2, pick(&mut rng, &[3, 16]), 1 + rng.below(10), 1 + rng.below(10)];
        let definition = input("x", &shape) + &layer("pool", "Pooling", "x", tops, &settings);
        valid += usize::from(check_definition(&mut runtime, &mut rng, &definition, &["-free none", ""]));
    }
    assert!(valid > 100, "{valid}");
}

/// What the corpus lacks, since Caffe 1.0 does.
fn rare_settings_agree() {
    let (mut runtime, mut rng) = (Runtime::start(), Rng::new(3));
    let only = |kind, settings| layer("only", kind, "x", "y", settings);
    let normalised = layer("norm", "BatchNorm", "x", "n", "") + &layer("scale", "Scale", "n", "y", "");
    let positive = layer("abs", "AbsVal", "x", "a", "");
    for (layers, flags) in [
        (only("Swish", "swish_param { beta: 1.5 }"), ""),
        (only("Clip", "clip_param { min: -0.2 max: 0.4 }"), ""),
        (only("Clip", "clip_param { min: 0.4 max: -0.2 }"), ""),
        (only("LRN", "lrn_param { alpha: 2 beta: -0.5 local_size: 3 k: 2 }"), ""),
        (only("BatchNorm", "batch_norm_param { use_global_stats: false }"), ""),
        (only("BatchNorm", "batch_norm_param { scale_bias: true use_global_stats: false }"), ""),
        (only("BatchNorm", "batch_norm_param { scale_bias: true }") + &layer("scale", "Scale", "y", "y", ""), ""),
        (
            layer("twice", "PReLU", "x", "n", "param { name: 'w' }")
                + &layer("twice", "PReLU", "n", "y", "param { name: 'w' }"),
            "",
        ),
        (only("Reshape", "reshape_param { shape { dim: [0, 0, 1, -1] } }"), ""),
        (only("Reshape", "reshape_param { shape { dim: [1, -1] } axis: 1 num_axes: 1 }"), ""),
        (only("SPP", "spp_param { pyramid_height: 3 pool: AVE }"), ""),
        (
            positive
                + &layer("pool", "Pooling", "a", "y", "pooling_param { pool: STOCHASTIC kernel_size: 3 stride: 2 }"),
            "",
        ),
        (
            layer("sum", "Pooling", "x", "s", "pooling_param { global_pooling: true }")
                + &layer("axpy", "Axpy", "s x x", "y", ""),
            "",
        ),
        (only("Interp", "interp_param { zoom_factor: 2 pad_end: -1 }") + &layer("back", "Interp", "y x", "z", ""), ""),
        (only("DepthwiseConvolution", "convolution_param { kernel_size: 3 }"), ""),
        (only("ConvolutionDepthwise", "convolution_param { kernel_size: 1 num_output: 8 }"), ""),
        (only("NormalizeBBox", ""), ""),
        (normalised.clone(), ""),
        (normalised, "-outputs y,n,x"),
        (layer("relu", "ReLU", "x", "x", ""), ""),
        (layer("copies", "Split", "x", "a b", ""), ""),
        (
            layer("flat", "Flatten", "x", "f", "")
                + &layer("relu", "ReLU", "f", "f", "")
                + &layer("y", "TanH", "x", "y", ""),
            "-outputs y",
        ),
        (
            format!("layer {{ name: '' type: 'TanH' bottom: 'x' top: '{AWKWARD_NAME}' }}")
                + &layer("", "ELU", "x", "/Elu", ""),
            "",
        ),
        (
            layer("ones", "DummyData", "", "one", "dummy_data_param { shape { dim: 4 } data_filler { value: 2 } }")
                + &layer("scale", "Scale", "x one", "y", ""),
            "",
        ),
    ] {
        assert!(check_definition(&mut runtime, &mut rng, &(input("x", &[2, 4, 7, 8]) + &layers), &[flags]), "{layers}");
    }
}

/// Half of these boxes are inverted, and some settings leave no detection.
fn detections_of_random_boxes_agree() {
    let (mut runtime, mut rng) = (Runtime::start(), Rng::new(5));
    for _ in 0..30 {
        let (images, boxes, classes) = (1 + rng.below(3), 1 + rng.below(30), 1 + rng.below(4));
        let settings = format!(
            "detection_output_param {{ num_classes: {classes} code_type: {} confidence_threshold: {} keep_top_k: {} \
             clip: {} nms_param {{ top_k: {} nms_threshold: {} }} }}",
            pick(&mut rng, &["CORNER", "CENTER_SIZE", "CORNER_SIZE"]),
            pick(&mut rng, &[-2.0, 0.0, 0.5, 2.0]),
            pick(&mut rng, &[-1, 0, 3, 1000]),
            pick(&mut rng, &[false, true]),
            pick(&mut rng, &[-1, 1, 10]),
            pick(&mut rng, &[0.0, 0.1, 0.45, 2.0]),
        );
        let definition = input("offsets", &[images, 4 * boxes])
            + &input("scores", &[images, classes * boxes])
            + &input("priors", &[1, 2, 4 * boxes])
            + &layer("detect", "DetectionOutput", "offsets scores priors", "y", &settings);
        assert!(check_definition(&mut runtime, &mut rng, &definition, &[""]), "{definition}");
    }
}

fn classifiers_agree_and_use_the_usual_operators() {
    let (mut runtime, mut rng, project) = (Runtime::start(), Rng::new(11), Project::new());
    let usual =
        "Add AveragePool BatchNormalization Concat Conv Flatten Gemm GlobalAveragePool LRN MaxPool Relu Softmax";
    for name in
        ["mnist/lenet", "bvlc_alexnet/deploy", "bvlc_googlenet/deploy", "resnet50/deploy", "mobilenet_v1/deploy"]
    {
        let model = environment::shared().unwrap().join(format!("models/{name}.prototxt"));
        let (net, weights) = (open(&model, None).unwrap(), project.path("net.caffemodel"));
        train_by_chance(&net, &mut rng, &weights).unwrap();
        // Probabilities can hide a difference, so the scores are compared too.
        let softmax = &net.layers().last().unwrap().definition;
        let flags = format!("-outputs {},{}", softmax.bottom[0], softmax.top[0]);
        export(&mut runtime, &model, Some(&weights), &flags).unwrap().unwrap();
        assert!(runtime.operators.iter().all(|operator| usual.split(' ').any(|usual| usual == operator)), "{name}");
        net.inputs().for_each(|input| input.blob.reshape(&[&[2], &input.blob.shape()[1..]].concat()).unwrap());
        assert!(runtime.agrees(&net, &random_inputs(&net, &mut rng)).unwrap(), "{name}");
    }
}

fn pretrained_models_give_their_stored_outputs() {
    let mut runtime = Runtime::start();
    for name in ["mtcnn_pnet", "mtcnn_rnet", "ultraface_slim", "wechat_qr_detect", "wechat_qr_sr"] {
        let folder = environment::shared().unwrap().join("pretrained").join(name);
        let (model, weights) = (folder.join("deploy.prototxt"), folder.join("weights.caffemodel"));
        let file = TensorFile::read(&folder.join("tensors.safetensors")).unwrap();
        let [inputs, stored]: [Tensors; 2] = ["input", "output"]
            .map(|role| file.with_role(role).map(|(name, tensor)| (name.to_owned(), tensor.clone())).collect());
        export(&mut runtime, &model, Some(&weights), "").unwrap().unwrap();
        for (blob, output) in runtime.run(&inputs).unwrap() {
            output.check_against(&stored[&blob], TOLERANCE, name).unwrap();
        }
        assert!(compare_at_sizes(&mut runtime, &model, Some(&weights), &inputs).unwrap() > 0, "{name}");
    }
}
