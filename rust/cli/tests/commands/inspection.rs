//! `summary` and `draw`.

use std::fs;

use ferrocaffe_tests::environment;
use ferrocaffe_tests::nets::{input, layer};

use crate::fixtures::{AWKWARD_NAME, NET};
use crate::project::{Log, Program, Project};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_summary_counts_each_layer,
    a_plan_shows_what_was_fused,
    shared_weights_and_repeated_names_count_once,
    a_net_beyond_this_machines_memory_has_a_summary,
    a_drawing_has_a_box_for_each_layer_and_an_arrow_for_each_use,
    a_net_that_cannot_be_built_is_drawn_without_shapes,
    names_stay_text,
    a_shape_stands_in_for_any_data_layer,
];

pub const TESTS_WITH_MODELS: Tests = tests![real_models_have_their_known_sizes_and_fit_a_screen];

pub const GPU_TESTS: Tests = tests![a_plan_can_be_for_a_gpu];

/// A layer's row, with single spaces.
fn row(summary: &Log, name: &str) -> String {
    let mut rows = summary.0.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    rows.find(|row| row.starts_with(&format!("{name} "))).unwrap_or_else(|| panic!("no {name} in {}", summary.0))
}

fn draw(project: &Project, flags: &str) -> Log {
    project.succeed(&format!("draw -model net.prototxt {flags} net.svg"));
    Log(String::from_utf8(project.read("net.svg")).unwrap())
}

/// The numbers of boxes and of arrow heads.
fn parts(drawing: &Log) -> [usize; 2] {
    [" rx='6'", "h7l"].map(|mark| drawing.0.matches(mark).count())
}

fn a_summary_counts_each_layer() {
    let project = Project::with_net(Program::Ours);
    let summary = project.succeed("summary -model net.prototxt");
    // 10 images, 4 filters of 16 weights and a bias, and 7x7 positions.
    assert_eq!(row(&summary, "conv"), "conv Convolution 4x4/4 10x4x7x7 68 31.4 k 1.96 k 7.92 KiB");
    assert_eq!(row(&summary, "relu"), "relu ReLU 10x4x7x7 - - 1.96 k -");
    assert_eq!(row(&summary, "fc"), "fc InnerProduct 10x10 1,970 19.6 k 100 8.09 KiB");
    assert!(row(&summary, "Total").starts_with("Total 2,038 51.0 k") && !summary.0.contains("Split"));
    assert!(!project.succeed("summary -model net.prototxt -phase TRAIN").0.contains("Accuracy"));

    fs::remove_dir_all(project.path("digits")).unwrap();
    project.fail("summary -model net.prototxt", &["digits", "-shape"]);
    project.fail("summary -model net.prototxt -gpu 0", &["-plan"]);
    project.fail("summary -model net.prototxt -shape 1x1x2x2", &["layer 'conv'"]);
    assert!(row(&project.succeed("summary -model net.prototxt -shape 3x1x8x8"), "data").contains("3x1x8x8, 3 "));
}

fn a_plan_shows_what_was_fused() {
    let project = Project::new();
    let layers = [
        input("x", &[2, 16, 8, 8]),
        layer("conv", "Convolution", "x", "y", "convolution_param { num_output: 16 kernel_size: 1 }"),
        layer("norm", "BatchNorm", "y", "y", ""),
        layer("relu", "ReLU", "y", "y", ""),
        layer("drop", "Dropout", "y", "y", ""),
        input("chosen", &[2]),
        layer("filter", "Filter", "y chosen", "z", ""),
        layer("tanh", "TanH", "z", "z", ""),
        layer("save", "HDF5Output", "z z", "", "hdf5_output_param { file_name: 'saved.h5' }"),
        layer("prob", "Softmax", "z", "p", ""),
    ];
    project.write("net.prototxt", layers.concat());
    let summary = project.succeed("summary -model net.prototxt -plan");
    assert!(row(&summary, "conv").contains("convolve+bias+relu"), "{}", summary.0);
    assert!(["norm", "relu"].iter().all(|name| row(&summary, name).ends_with("(fused)")));
    assert!(row(&summary, "drop").ends_with('-') && row(&summary, "filter").contains("2x16x8x8"));
    summary.assert_names(&["Plan for CPU", "only when weights change"]);
    assert_eq!(project.names_with("saved"), [""; 0]);

    project.write("net.prototxt", NET);
    let training = project.succeed("summary -model net.prototxt -plan -phase TRAIN -shape 8x1x28x28");
    assert!(row(&training, "conv").contains("convolve-filter-gradient"));
}

fn a_plan_can_be_for_a_gpu() {
    let project = Project::new();
    project.write("net.prototxt", NET);
    let summary = project.succeed("summary -model net.prototxt -plan -gpu 0 -shape 8x1x28x28");
    summary.assert_names(&["Plan for GPU 0", "convolve"]);
}

fn shared_weights_and_repeated_names_count_once() {
    let project = Project::new();
    let product = "param { name: 'w' } inner_product_param { num_output: 5 bias_term: false }";
    let layers = [("a", "InnerProduct", "x", product), ("b", "InnerProduct", "a0", product), ("b", "ReLU", "b1", "")];
    let text = layers
        .iter()
        .enumerate()
        .map(|(index, (name, kind, bottom, rest))| layer(name, kind, bottom, &format!("{name}{index}"), rest));
    project.write("net.prototxt", input("x", &[2, 5]) + &text.collect::<String>());
    let summary = project.succeed("summary -model net.prototxt");
    assert_eq!(row(&summary, "b (#3)"), "b (#3) ReLU 2x5 - - 10 40 B");
    assert_eq!(row(&summary, "Total"), "Total 25 100 10 260 B");
}

fn a_net_beyond_this_machines_memory_has_a_summary() {
    let project = Project::new();
    let convolution = |index: usize| {
        let settings = "convolution_param { num_output: 256 kernel_size: 1 }";
        layer(&format!("c{index}"), "Convolution", &format!("x{index}"), &format!("x{}", index + 1), settings)
    };
    let layers: String = (0..200).map(convolution).collect();
    project.write("net.prototxt", format!("force_backward: true {}{layers}", input("x0", &[64, 256, 256, 256])));
    project.succeed("summary -model net.prototxt -plan -phase TRAIN").assert_names(&["804 GiB of blobs"]);
}

fn a_drawing_has_a_box_for_each_layer_and_an_arrow_for_each_use() {
    let project = Project::with_net(Program::Ours);
    let drawing = draw(&project, "");
    drawing.assert_names(&[">Stripes<", ">conv<", ">Convolution 4x4/4<", ">+ ReLU<", ">10×4×7×7<", "68 parameters"]);
    assert_eq!(parts(&drawing), [5, 6]);
    assert_eq!(parts(&draw(&project, "-columns 3")), [5, 6]);
    assert_eq!(parts(&draw(&project, "-columns 1000 -phase TRAIN")), [4, 4]);
    project.fail("draw -model net.prototxt net.png", &["must end in .svg"]);
    project.fail("draw -model net.prototxt -columns 0 net.svg", &["-columns"]);
    project.fail("draw -model net.prototxt absent/net.svg", &["absent/net.svg"]);
}

fn a_net_that_cannot_be_built_is_drawn_without_shapes() {
    let project = Project::new();
    project.write("net.prototxt", NET.to_owned() + &layer("own", "Python", "fc missing", "own", ""));
    project.succeed("draw -model net.prototxt net.svg").assert_names(&["no shapes", "Python"]);
    let drawing = draw(&project, "");
    assert!(parts(&drawing) == [6, 7] && !drawing.0.contains('×'));
}

fn names_stay_text() {
    let project = Project::new();
    let long = "猫".repeat(500);
    project.write(
        "net.prototxt",
        NET.replace("Stripes", AWKWARD_NAME)
            .replace("'conv'", &format!("'{AWKWARD_NAME}'"))
            .replace("'fc'", &format!("'{long}'")),
    );
    let summary = project.succeed("summary -model net.prototxt -shape 1x1x8x8");
    assert!(summary.0.contains("<b id='x'>]]>&amp;\"\\u{1b}[31m\\n猫") && !summary.0.contains('\x1b'));
    let drawing = draw(&project, "-shape 1x1x8x8");
    drawing.assert_names(&[
        "&lt;/script&gt;&lt;/title&gt;&lt;b id=&#39;x&#39;&gt;]]&gt;&amp;amp;&quot;",
        "猫…猫",
        &long,
    ]);
    assert!(["<b ", "</script", "]]>", "\x1b"].iter().all(|markup| !drawing.0.contains(markup)));
}

fn real_models_have_their_known_sizes_and_fit_a_screen() {
    let project = Project::new();
    for (name, total, boxes) in [
        ("models/bvlc_alexnet", "Total 60,965,224 7.24 G", 15),
        ("models/bvlc_googlenet", "Total 6,998,552 15.8 G", 85),
        ("models/vgg16", "Total 138,357,544 15.5 G", 23),
    ] {
        project.write(
            "net.prototxt",
            fs::read(environment::shared().unwrap().join(name).join("deploy.prototxt")).unwrap(),
        );
        let (summary, drawing) = (project.succeed("summary -model net.prototxt"), draw(&project, ""));
        assert!(row(&summary, "Total").starts_with(total), "{}", summary.0);
        assert_eq!(parts(&drawing)[0], boxes, "{name}");
        let sizes = drawing.0.split("viewBox='0 0 ").nth(1).unwrap().split([' ', '\'']).take(2);
        assert!(sizes.map(|size| size.parse::<u32>().unwrap()).all(|size| size <= 2400), "{name}");
    }
}

fn a_shape_stands_in_for_any_data_layer() {
    let (project, fc) =
        (Project::new(), layer("fc", "InnerProduct", "data", "fc", "inner_product_param { num_output: 2 }"));
    for (kind, settings) in
        [("Python", "python_param { module: 'voc' layer: 'Reader' }"), ("CPMData", "cpm_param { stride: 8 }")]
    {
        project.write("net.prototxt", layer("data", kind, "", "data label", settings) + &fc);
        project.fail("summary -model net.prototxt", &[kind]);
        let summary = project.command(Program::Ours, "summary -model net.prototxt -shape 5x3").output().unwrap();
        assert!(row(&Log(String::from_utf8(summary.stdout).unwrap()), "fc").contains("5x2"));
    }
    // Labels get the shapes that the losses need.
    let layers = [
        layer("data", "SegmentationData", "", "data label depth", "transform_param { zoom: 2 }"),
        layer("fc", "Convolution", "data", "fc", "convolution_param { num_output: 4 kernel_size: 2 }"),
        layer("classes", "SoftmaxWithLoss", "fc label", "classes", ""),
        layer("regression", "EuclideanLoss", "fc depth", "regression", ""),
    ];
    project.write("net.prototxt", layers.concat());
    project.succeed("summary -model net.prototxt -shape 5x3x7x7").assert_names(&["5x1x6x6", "5x4x6x6"]);
    project.write("net.prototxt", layers.concat().replace("kernel_size", "hole: 2 kernel_size"));
    project.fail("summary -model net.prototxt -shape 5x3x7x7", &["hole"]);
}
