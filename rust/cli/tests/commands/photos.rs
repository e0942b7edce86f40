//! `classify` and `detect`, against what OpenCV 4 computed.

use std::fs;

use ferrocaffe_data::image::{ColorMode, Image, Mark};
use ferrocaffe_data::labels;
use ferrocaffe_engine::Net;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_proto::files;
use ferrocaffe_proto::weights::StoredBlob;
use ferrocaffe_tests::{Executor, environment, values_named};
use serde_json::Value;

use crate::project::{Program, Project, assert_close, link_folder};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    every_kind_of_photo_decodes_as_in_opencv,
    classify_gives_opencvs_scores,
    a_mean_image_of_another_size_gives_its_channels_means,
    the_json_keeps_its_order_and_digits,
    #[cfg(unix)]
    a_bad_photo_does_not_stop_a_folder,
    a_photo_beyond_the_limit_fails_alone_on_any_number_of_threads,
    detect_gives_boxes_in_the_upright_photo,
    detect_runs_both_stages_of_faster_rcnn,
    mistakes_are_named_and_no_photo_is_overwritten,
    labels_come_as_lines_or_as_a_map,
    marks_fit_any_picture,
];
pub const TESTS_WITH_MODELS: Tests = tests![detect_finds_qr_codes];
pub const GPU_TESTS: Tests = tests![detect_finds_qr_codes_on_a_gpu];

const CLASSIFY: &str = "classify -model data/inputs/clean.prototxt -weights data/inputs/clean.caffemodel -scale 1/64";
const DETECT: &str = "detect -model data/forks/small_ssd/net.prototxt -weights data/forks/small_ssd/weights.caffemodel \
                      -mean 104,117,123 -scale 1/64 -threshold 0";
const CODES: &str = "data/photos/codes.jpg";
const TURNED: &str = "data/photos/kinds/orientation_6.jpg";

fn project() -> Project {
    let project = Project::new();
    link_folder(environment::data(), project.path("data")).unwrap();
    project
}

/// The standard output of a command that ends with this status.
fn printed(project: &Project, line: &str, status: i32) -> String {
    let output = project.command(Program::Ours, line).env("FERROCAFFE_PRECISION", "fp32").output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn entries(project: &Project, line: &str, status: i32) -> Vec<Value> {
    serde_json::from_str(&printed(project, line, status)).unwrap()
}

fn expected(name: &str) -> Vec<f32> {
    values_named("photos/opencv.txt", name).unwrap()
}

fn every_kind_of_photo_decodes_as_in_opencv() {
    let folder = environment::data().join("photos");
    let names: Vec<_> = fs::read_dir(folder.join("kinds")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert!(names.len() >= 25);
    for name in names.iter().map(|name| name.to_str().unwrap()) {
        let [ours, theirs] = [format!("kinds/{name}"), format!("decoded/{name}.png")]
            .map(|file| Image::read(&folder.join(file), ColorMode::Color).unwrap());
        assert_eq!(ours.shape(), theirs.shape(), "{name}");
        let worst = ours.pixels().iter().zip(theirs.pixels()).map(|(a, b)| a.abs_diff(*b)).max();
        assert_eq!(worst, Some(0), "{name}");
        assert_eq!(
            Image::read(&folder.join("kinds").join(name), ColorMode::Gray).unwrap().shape()[1..],
            ours.shape()[1..]
        );
    }
}

fn classify_gives_opencvs_scores() {
    let project = project();
    for (name, flags, photo) in [
        ("plain", "-mean 104,117,123", CODES),
        ("rgb", "-mean 124,117,104 -rgb", TURNED),
        ("crop", "-crop", CODES),
        ("mean_image", "-mean data/photos/mean.npy", CODES),
    ] {
        let entry = &entries(&project, &format!("{CLASSIFY} -json {flags} {photo}"), 0)[0];
        let (mut scores, mut previous) = ([0.0; 5], 1.0);
        for class in entry["classes"].as_array().unwrap() {
            let score = class["score"].as_f64().unwrap() as f32;
            assert!(score <= std::mem::replace(&mut previous, score), "{entry}");
            scores[class["index"].as_u64().unwrap() as usize] = score;
        }
        assert_close(&scores, &expected(&format!("prob_{name}")), 1e-5);
    }
    project.write("names.txt", "n0\nn1\nn2\nn3\nn4\n");
    let (best, score) = expected("prob_plain").into_iter().enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    let text = printed(&project, &format!("{CLASSIFY} -mean 104,117,123 -labels names.txt -top_k 1 {CODES}"), 0);
    assert_eq!(text, format!("{CODES}\n  {score:.4}  n{best}\n"));
}

fn a_mean_image_of_another_size_gives_its_channels_means() {
    let project = project();
    let data = vec![100.0, 108.0, 117.0, 117.0, 0.0, 246.0];
    let mean = StoredBlob { shape: vec![1, 3, 1, 2], data, ..StoredBlob::default() };
    files::write_binary(&mean.into_proto(), &project.path("mean.binaryproto")).unwrap();
    let classes = |mean: &str| printed(&project, &format!("{CLASSIFY} -json -mean {mean} {CODES}"), 0);
    assert_eq!(classes("mean.binaryproto"), classes("104,117,123"));
}

fn the_json_keeps_its_order_and_digits() {
    let project = project();
    let net = "input: 'data' input_shape { dim: [1, 3, 2, 2] }
        layer { name: 'rows' type: 'InnerProduct' bottom: 'data' top: 'flat' inner_product_param { num_output: 7 }
                blobs { shape { dim: [7, 12] } data: [ZEROS] }
                blobs { shape { dim: 7 } data: [0, 2, 1e-9, -1, 0.25, 0.1, 1] } }
        layer { name: 'out' type: 'Reshape' bottom: 'flat' top: 'out' reshape_param { shape { dim: [1, 1, 1, 7] } } }";
    project.write("net.prototxt", net.replace("ZEROS", &["0"; 84].join(",")));
    project.write_solver("max_iter: 0");
    project.succeed("train -solver solver.prototxt");
    project.write("p.jpg", project.read(TURNED));
    let flags = "-model net.prototxt -weights run_iter_0.caffemodel p.jpg";
    assert_eq!(
        printed(&project, &format!("classify -json -top_k 2 {flags}"), 0),
        r#"[
  {"image": "p.jpg", "classes": [
    {"index": 1, "label": "1", "score": 2},
    {"index": 6, "label": "6", "score": 1}]}
]
"#
    );
    assert_eq!(
        printed(&project, &format!("detect -threshold 0 -draw q.png {flags}"), 0),
        r#"[
  {"image": "p.jpg", "width": 24, "height": 32, "picture": "q.png", "detections": [
    {"index": 2, "label": "2", "score": 0.000000001, "left": 0, "top": 8, "right": 2.4, "bottom": 32}]}
]
"#
    );
}

#[cfg(unix)]
fn a_bad_photo_does_not_stop_a_folder() {
    let project = project();
    for name in ["b\"<.PNG", "z/deep.jpg"] {
        project.write(&format!("photos/{name}"), project.read(TURNED));
    }
    for name in ["a.jpg", "notes.txt", ".hidden.jpg"] {
        project.write(&format!("photos/{name}"), "not a photo");
    }
    link_folder(project.path("photos"), project.path("photos/z/circle")).unwrap();
    let entries = entries(&project, &format!("{CLASSIFY} -json photos gone.jpg"), 1);
    let summary: Vec<_> =
        entries.iter().map(|entry| (entry["image"].as_str().unwrap(), entry["error"].is_string())).collect();
    assert_eq!(
        summary,
        [("photos/a.jpg", true), ("photos/b\"<.PNG", false), ("photos/z/deep.jpg", false), ("gone.jpg", true)]
    );
}

fn a_photo_beyond_the_limit_fails_alone_on_any_number_of_threads() {
    let project = project();
    let line = format!("{CLASSIFY} -json {}", [TURNED, CODES, TURNED].repeat(25).join(" "));
    let run = |threads: &str, limit: &str| {
        let mut command = project.command(Program::Ours, &line);
        let output = command.env("FERROCAFFE_THREADS", threads).env("FERROCAFFE_MAX_PIXELS", limit).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        output
    };
    for threads in ["1", "5"] {
        let entries: Vec<Value> = serde_json::from_slice(&run(threads, "768").stdout).unwrap();
        let is_refused = |entry: &Value| entry["error"].as_str().is_some_and(|error| error.contains("768 pixels"));
        assert_eq!(Vec::from_iter(entries.iter().map(is_refused)), [false, true, false].repeat(25));
    }
    assert!(String::from_utf8_lossy(&run("1", "1e6").stderr).contains("FERROCAFFE_MAX_PIXELS"));
}

fn assert_boxes(entry: &Value, name: &str, [width, height]: [f32; 2]) {
    assert_eq!([&entry["width"], &entry["height"]].map(|side| side.as_f64().unwrap() as f32), [width, height]);
    let (found, rows) = (entry["detections"].as_array().unwrap(), expected(name));
    assert_eq!(found.len(), rows.len() / 7, "{entry}");
    for (one, row) in found.iter().zip(rows.chunks(7)) {
        let fields =
            [("index", 1.0), ("score", 1.0), ("left", width), ("top", height), ("right", width), ("bottom", height)];
        for ((field, unit), &value) in fields.into_iter().zip(&row[1..]) {
            let value = if unit == 1.0 { value } else { value.clamp(0.0, 1.0) };
            assert!((one[field].as_f64().unwrap() as f32 / unit - value).abs() < 1e-3, "{field} of {one}, not {row:?}");
        }
    }
}

fn detect_gives_boxes_in_the_upright_photo() {
    let project = project();
    let entries = entries(&project, &format!("{DETECT} -json -draw marked {TURNED} {CODES}"), 0);
    assert_boxes(&entries[0], "small_ssd", [24.0, 32.0]);
    assert_eq!(entries[1]["picture"], format!("marked{}codes.jpg", std::path::MAIN_SEPARATOR));
    assert_eq!(Image::read(&project.path("marked/orientation_6.jpg"), ColorMode::Color).unwrap().shape(), [3, 32, 24]);
}

fn detect_runs_both_stages_of_faster_rcnn() {
    let (project, model) = (project(), "data/models/two_stage.prototxt");
    let net = Net::new(&files::read_net(&project.path(model)).unwrap(), Executor::Cpu.options()).unwrap();
    net.save(&project.path("net.caffemodel")).unwrap();
    // At 600x1000 the photo keeps its size, and the white pixel lies in the region from (160, 80) to (176, 96).
    let pixels = (0..600 * 1000).map(|pixel| if pixel == 88 * 1000 + 168 { 255 } else { 0 });
    project.write("spot.pgm", [b"P5 1000 600 255\n".to_vec(), pixels.collect()].concat());
    let entries = entries(&project, &format!("detect -model {model} -weights net.caffemodel spot.pgm"), 0);
    let [found] = &entries[0]["detections"].as_array().unwrap()[..] else { panic!("{entries:?}") };
    let numbers = ["index", "left", "top", "right", "bottom"].map(|field| found[field].as_f64().unwrap());
    assert_eq!(numbers, [1.0, 164.25, 84.25, 181.25, 92.75]);
}

fn find_codes(flags: &str) {
    let project = project();
    link_folder(environment::shared().unwrap().join("pretrained/wechat_qr_detect"), project.path("qr")).unwrap();
    let line = format!("detect -model qr/deploy.prototxt -weights qr/weights.caffemodel -scale 1/255 {flags}");
    assert_eq!(entries(&project, &format!("{line} {TURNED}"), 0)[0]["detections"], Value::Array(Vec::new()));
    let entry = &entries(&project, &format!("{line} -draw marked.png {CODES}"), 0)[0];
    assert_boxes(entry, "codes", [880.0, 540.0]);

    let [before, after] = [CODES, "marked.png"].map(|name| Image::read(&project.path(name), ColorMode::Color).unwrap());
    for code in entry["detections"].as_array().unwrap() {
        let [left, top, right, bottom] =
            ["left", "top", "right", "bottom"].map(|side| code[side].as_f64().unwrap() as usize);
        let is_marked =
            |x: usize, y: usize| before.crop(y..y + 1, x..x + 1).unwrap() != after.crop(y..y + 1, x..x + 1).unwrap();
        let (x, y) = (left.midpoint(right), top.midpoint(bottom));
        assert!(is_marked(left + 1, y) && is_marked(right - 1, y) && is_marked(x, bottom - 1) && !is_marked(x, y));
    }
}

fn detect_finds_qr_codes() {
    find_codes("");
}

fn detect_finds_qr_codes_on_a_gpu() {
    find_codes("-gpu 0");
}

fn mistakes_are_named_and_no_photo_is_overwritten() {
    let project = project();
    let photo = project.read(TURNED);
    ["a/x.jpg", "b/x.jpg"].into_iter().for_each(|name| project.write(name, &photo));
    project.write("none/names.txt", "one\ntwo\n");
    let misuse = CLASSIFY.replace("classify", "detect");
    for (command, rest, fact) in [
        (CLASSIFY, "", "at least one image"),
        (CLASSIFY, "none", "none holds no"),
        (CLASSIFY, "-labels none/names.txt a", "2 labels, but 'prob' has 5"),
        (CLASSIFY, "-mean 1,2 a", "2 values for 3 channels"),
        (CLASSIFY, "-mean none/names.txt a", "names.txt"),
        (CLASSIFY, "-scale 1/0 a", "-scale"),
        (CLASSIFY, "-resize_height 4 a", "cannot crop 8x8"),
        (CLASSIFY, "-height 16 a", "fc1"),
        (CLASSIFY, "-output pool1 a", "one score for each class"),
        (CLASSIFY, "-output nothing a", "fc1, prob]"),
        (&misuse, "a", "DetectionOutput"),
        (DETECT, "-output loc a", "'loc' has shape"),
        (DETECT, "-draw a/x.jpg a/x.jpg", "would overwrite"),
        (DETECT, "-draw b/../a a", "would overwrite"),
        (DETECT, "-draw out a b", "both"),
        (DETECT, "-draw out.png a b", "needs a folder"),
        (DETECT, "-draw out.doc a", "\"doc\""),
    ] {
        project.fail(&format!("{command} {rest}"), &[fact]);
    }
    assert_eq!(project.read("a/x.jpg"), photo);
}

fn labels_come_as_lines_or_as_a_map() {
    let parse = |text: &str| labels::parse(text.as_bytes(), "names").map_err(|error| error.to_string());
    assert_eq!(parse("\u{feff}n01 tench, Tinca\r\n\r\n item {\r\n\r\n").unwrap(), ["n01 tench, Tinca", "", "item {"]);
    let map = "# VOC\nitem {\n name: 'x' label: 2 display_name: \"dining table # 1\"\n}\nitem{name:\"none\" label:0}";
    assert_eq!(parse(map).unwrap(), ["none", "", "dining table # 1"]);
    assert!(parse("item { label: 99999999999 }").unwrap_err().contains("99999999999"));
    assert!(parse("\n").unwrap_err().contains("names no class"));
    for end in 0..map.len() {
        assert!(parse(&map[..end]).map_or(true, |names| !names.is_empty()));
    }
}

fn marks_fit_any_picture() {
    let mut rng = Rng::new(1);
    for _ in 0..200 {
        let [channels, height, width] = [1 + 2 * rng.below(2), 1 + rng.below(60), 1 + rng.below(60)];
        let blank = Image::new(channels, height, width, vec![0; channels * height * width]).unwrap();
        let mut corners = [0; 4].map(|_| [rng.below(70), usize::MAX][rng.below(8) / 7]);
        corners[1] %= height;
        let mut picture = blank.clone();
        picture.mark(&[Mark { corners, class: rng.below(99), caption: "Ünï 猫\n".repeat(rng.below(9)) }]);
        assert_ne!(picture, blank, "{corners:?}");
    }
}
