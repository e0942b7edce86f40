//! Image files in the data layers and the commands.

use std::fs;
use std::process::Command;

use ferrocaffe_tests::environment;

use crate::project::{Program, Project, finish, our_binary};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    image_data_gives_caffes_values,
    mixed_channels_get_a_remedy_that_works,
    predictions_refuse_a_cut_jpeg_that_training_takes,
    webp_and_gif_files_are_found_and_stored,
    #[cfg(target_os = "linux")]
    an_image_beyond_the_memory_is_an_error_and_is_not_left_out,
];

const TEST: &str = "test -model net.prototxt -weights none.caffemodel -iterations 1";
const CLASSIFY: &str = "classify -model inputs/clean.prototxt -weights inputs/clean.caffemodel";

/// With these files of the tests' data, and weights that hold only an empty layer.
fn project_with(files: &[&str]) -> Project {
    let project = Project::new();
    files.iter().for_each(|name| project.write(name, fs::read(environment::data().join(name)).unwrap()));
    project.write("none.caffemodel", b"\xa2\x06\x06\x0a\x04none");
    project
}

fn report(name: &str) -> Project {
    let project = project_with(&[]);
    for entry in fs::read_dir(environment::data().join("reports").join(name)).unwrap().map(Result::unwrap) {
        project.write(entry.file_name().to_str().unwrap(), fs::read(entry.path()).unwrap());
    }
    project
}

fn image_data_gives_caffes_values() {
    for name in ["png-gamma-as-grey", "pnm-maxval", "tiff-palette", "tiff-ycbcr"] {
        let project = report(name);
        let expected = String::from_utf8(project.read("expected.txt")).unwrap();
        let expected: Vec<f32> = expected.split_whitespace().map(|value| value.parse().unwrap()).collect();
        assert_eq!(project.succeed(TEST).numbers("Batch 0, data = "), expected, "{name}");
    }
}

fn mixed_channels_get_a_remedy_that_works() {
    let project = report("mixed-channels-advice");
    project.succeed("convert_imageset -encoded ./ list.txt db");
    let net = String::from_utf8(project.read("net.prototxt")).unwrap();
    for fields in ["crop_size", "mean_value: [1, 2, 3] crop_size"] {
        project.write("net.prototxt", net.replace("crop_size", fields));
        project.fail(TEST, &["p1.png", "force_color or force_gray"]);
        project.write("net.prototxt", net.replace("crop_size", &format!("force_color: true {fields}")));
        project.succeed(TEST);
    }
}

fn predictions_refuse_a_cut_jpeg_that_training_takes() {
    let (ssd, weights) = ("forks/small_ssd/net.prototxt", "forks/small_ssd/weights.caffemodel");
    let project = project_with(&["inputs/clean.prototxt", "inputs/clean.caffemodel", ssd, weights, "photos/codes.jpg"]);
    let whole = project.read("photos/codes.jpg");
    project.write("cut.jpg", &whole[..whole.len() / 2]);
    project.write("open.jpg", &whole[..whole.len() - 2]);
    for command in [CLASSIFY, &format!("detect -model {ssd} -weights {weights}")] {
        project.fail(&format!("{command} cut.jpg"), &["cut.jpg", "truncated"]);
        project.succeed(&format!("{command} open.jpg"));
    }
    project.write("list.txt", "cut.jpg 1");
    project.write("windows.txt", "# 0\ncut.jpg\n3 540 880\n1\n1 0.9 0 0 99 99\n");
    project.succeed("convert_imageset -encoded ./ list.txt db");
    for source in [
        "'ImageData' image_data_param { source: 'list.txt' }",
        "'Data' data_param { source: 'db' backend: LMDB batch_size: 1 }",
        "'WindowData' window_data_param { source: 'windows.txt' batch_size: 1 fg_fraction: 1 }",
    ] {
        let layer = format!("name: 'd' top: ['data', 'label'] transform_param {{ crop_size: 2 }} type: {source}");
        project.write("net.prototxt", format!("layer {{ {layer} }}"));
        project.succeed(TEST).assert_names(&["Batch 0, label = 1", "truncated"]);
    }
}

fn webp_and_gif_files_are_found_and_stored() {
    let files = ["images/kinds/lossy.webp", "images/kinds/plain.gif"];
    let project = project_with(&[&files[..], &["inputs/clean.prototxt", "inputs/clean.caffemodel"]].concat());
    let mut classify = project.command(Program::Ours, &format!("{CLASSIFY} images"));
    let printed = String::from_utf8(classify.output().unwrap().stdout).unwrap().replace('\\', "/");
    assert!(files.iter().all(|file| printed.contains(file)), "{printed}");
    project.write("list.txt", files.join("\n"));
    project.succeed("convert_imageset -encoded ./ list.txt db");
    let stored: Vec<_> = project.records("db").into_iter().map(|(_, datum)| datum.data.unwrap()).collect();
    assert_eq!(stored, files.map(|file| project.read(file)));
}

#[cfg(target_os = "linux")]
fn an_image_beyond_the_memory_is_an_error_and_is_not_left_out() {
    let project = project_with(&["images/kinds/plain.gif"]);
    let mut large = project.read("images/kinds/plain.gif");
    large[6..10].fill(0x3f);
    project.write("large.gif", large);
    project.write("list.txt", "images/kinds/plain.gif\nlarge.gif");
    for (flags, culprit) in [("", "large.gif"), ("-resize_height 16000 -resize_width 16000", "plain.gif")] {
        let mut command = Command::new("sh");
        let line = format!("ulimit -v 700000 && exec \"$0\" convert_imageset -backend leveldb {flags} ./ list.txt db");
        command.args(["-c", &line]).arg(our_binary()).current_dir(project.path(""));
        finish(command, 1).assert_names(&[culprit, "out of host memory"]);
    }
}
