//! Commands on models that lack weights or the size of their input, and the means of a test.

use std::fs;

use ferrocaffe_tests::environment;

use crate::project::{Program, Project, assert_close};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    no_answer_comes_from_a_layer_without_weights,
    the_flags_give_the_size_that_a_definition_lacks,
    a_list_sorted_by_class_gives_the_true_accuracies,
];

const CLASSIFY: &str = "classify -model classifier.prototxt -weights classifier.caffemodel -scale 1/64 photo.png";
const DETECT: &str = "detect -model detector.prototxt -weights detector.caffemodel -scale 1/64 -threshold 0 photo.png";
const EXPORT: &str = "export -model classifier.prototxt -weights classifier.caffemodel net.onnx";

/// Three models, whose definitions have these replacements made.
fn project(replacements: &[(&str, &str)]) -> Project {
    let project = Project::new();
    for (name, definition, weights) in [
        ("classifier", "inputs/clean", "inputs/clean"),
        ("detector", "forks/small_ssd/net", "forks/small_ssd/weights"),
        ("grey", "models/input_size_not_in_definition/net", "models/input_size_not_in_definition/net"),
    ] {
        let text = fs::read_to_string(environment::data().join(format!("{definition}.prototxt"))).unwrap();
        let text = replacements.iter().fold(text, |text, (old, new)| text.replace(old, new));
        project.write(&format!("{name}.prototxt"), text);
        let weights = fs::read(environment::data().join(format!("{weights}.caffemodel"))).unwrap();
        project.write(&format!("{name}.caffemodel"), weights);
    }
    project.write_image("photo.png", [3, 20, 30]);
    project
}

fn printed(project: &Project, line: &str) -> String {
    let output = project.command(Program::Ours, line).output().unwrap();
    assert!(output.status.success() && !output.stdout.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn no_answer_comes_from_a_layer_without_weights() {
    let project = project(&[("name: \"fc1\"", "name: \"fc2\""), ("name: \"features\"", "name: \"renamed\"")]);
    project.fail(CLASSIFY, &["'prob' depends on the layer 'fc2'"]);
    project.fail(DETECT, &["depends on the layer 'renamed'"]);
    project.fail(EXPORT, &["'prob' depends on the layer 'fc2'"]);
    assert_eq!(project.names_with(".onnx"), [""; 0]);
    project.succeed(&format!("{EXPORT} -outputs pool1"));
}

fn the_flags_give_the_size_that_a_definition_lacks() {
    let clean = project(&[]);
    clean.succeed(EXPORT);
    let (classes, boxes) = (printed(&clean, CLASSIFY), printed(&clean, DETECT));
    for shape in ["", "shape { dim: [1, 1, 1, 1] }", "shape { dim: [1, 3, 0, 0] }", "shape { dim: [-1, 3, -1, -1] }"] {
        let project =
            project(&[("shape { dim: 2 dim: 3 dim: 8 dim: 8 }", shape), ("shape { dim: [2, 3, 11, 13] }", shape)]);
        project.fail(CLASSIFY, &["'data'", "-height and -width"]);
        project.fail(&format!("{CLASSIFY} -height 4 -width 4"), &["1x3x4x4", "'fc1'"]);
        project.fail(EXPORT, &["'data'", "-shape"]);
        assert_eq!(printed(&project, &format!("{CLASSIFY} -height 8 -width 8")), classes);
        assert_eq!(printed(&project, &format!("{DETECT} -height 11 -width 13")), boxes);
        project.succeed(&format!("{EXPORT} -shape 2x3x8x8"));
        assert_eq!(project.read("net.onnx"), clean.read("net.onnx"));
    }
    let grey = printed(&clean, &format!("{} -height 6 -width 8", CLASSIFY.replace("classifier", "grey")));
    assert_eq!(grey.lines().count(), 4, "{grey}");
}

/// The net always answers 0 for a black image and 1 for a white one. One of class 0's six is white.
fn a_list_sorted_by_class_gives_the_true_accuracies() {
    let project = Project::new();
    project.write("black.pgm", b"P5 1 1 255\n\x00");
    project.write("white.pgm", b"P5 1 1 255\n\xff");
    project.write("list.txt", "white.pgm 0\n".to_owned() + &"black.pgm 0\n".repeat(5) + &"white.pgm 1\n".repeat(2));
    let net = "
layer { name: 'data' type: 'ImageData' top: ['data', 'label']
        image_data_param { source: 'list.txt' batch_size: 4 is_color: false } }
layer { name: 'fc' type: 'InnerProduct' bottom: 'data' top: 'fc' inner_product_param { num_output: 2 }
        blobs { shape { dim: [2, 1] } data: [0, 1] } blobs { shape { dim: 2 } data: [1, 0] } }
layer { name: 'accuracy' type: 'Accuracy' bottom: ['fc', 'label'] top: ['accuracy', 'classes'] }";
    project.write("net.prototxt", net);
    project.write_solver("max_iter: 0 test_iter: 2 test_interval: 1");
    let log = project.succeed("train -solver solver.prototxt");
    assert_close(&log.numbers(": classes = "), &[5.0 / 6.0, 1.0], 1e-5);
    let log = project.succeed("test -model net.prototxt -weights run_iter_0.caffemodel -iterations 2");
    assert_close(&log.numbers(", classes = "), &[0.75, 0.0, 1.0, 1.0], 1e-5);
    assert_close(&log.numbers("] classes = "), &[5.0 / 6.0, 1.0], 1e-5);
    assert_close(&log.numbers("] accuracy = "), &[7.0 / 8.0], 1e-5);
}
