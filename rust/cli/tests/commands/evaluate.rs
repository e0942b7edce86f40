//! `evaluate`, folders of classes, and training nets where a deploy net is expected.

use std::fs;

use ferrocaffe_tests::environment;
use serde_json::{Value, json};

use crate::fixtures::NET;
use crate::project::{Program, Project, link_folder};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_net_that_only_crops_sees_what_its_test_does,
    the_scores_are_those_of_classifys_answers,
    folders_lists_and_databases_agree,
    a_training_net_is_judged_on_its_own_data_once,
    a_training_net_classifies_with_its_own_preprocessing,
    folders_are_matched_with_labels_by_name,
    a_bad_image_is_named_and_names_stay_text,
    a_detector_gets_its_average_precision,
    bad_annotations_are_named,
    image_data_reads_class_folders,
];

const MODEL: &str = "-model data/inputs/clean.prototxt -weights data/inputs/clean.caffemodel -mean 60 -scale 1/64";
const DETECTOR: &str = "-model data/forks/small_ssd/net.prototxt -weights data/forks/small_ssd/weights.caffemodel \
                        -mean 104,117,123 -scale 1/64";
/// In the order of their classes.
const CLASSES: [&str; 5] = ["2", "10", "a", "b", "c"];

fn project() -> Project {
    let project = Project::new();
    link_folder(environment::data(), project.path("data")).unwrap();
    project.write_class_folders("photos", &CLASSES, 7, [3, 10]);
    project
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn the_scores_are_those_of_classifys_answers() {
    let project = project();
    let (mut confusion, mut within_two) = ([[0; 5]; 5], 0);
    for (actual, class) in CLASSES.iter().enumerate() {
        for entry in items(&project.json(&format!("classify {MODEL} -json -top_k 2 photos/{class}"), 0)) {
            confusion[actual][entry["classes"][0]["index"].as_u64().unwrap() as usize] += 1;
            within_two += items(&entry["classes"]).iter().filter(|class| class["index"] == actual).count();
        }
    }
    let found = project.json(&format!("evaluate {MODEL} -json -top_k 2 photos"), 0);
    let correct: usize = (0..5).map(|class| confusion[class][class]).sum();
    let is_share = |value: &Value, part: usize, whole: usize| match value.as_f64() {
        Some(value) => (value - part as f64 / whole as f64).abs() < 1e-12,
        None => whole == 0,
    };
    assert_eq!((&found["images"], &found["confusion"]), (&json!(35), &json!(confusion)));
    assert!(is_share(&found["accuracy"], correct, 35) && is_share(&found["top_k_accuracy"], within_two, 35), "{found}");
    for (index, class) in items(&found["classes"]).iter().enumerate() {
        let (right, predicted) = (confusion[index][index], confusion.iter().map(|row| row[index]).sum());
        assert!(is_share(&class["precision"], right, predicted) && is_share(&class["recall"], right, 7), "{class}");
        assert_eq!(class["label"], CLASSES[index]);
    }
    let score = |mistake: &Value| mistake["found"].as_str().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    let scores: Vec<f32> = items(&found["mistakes"]).iter().map(score).collect();
    assert!(scores.len() == (35 - correct).min(24) && scores.is_sorted_by(|a, b| a >= b), "{scores:?}");
    let accuracy = format!("{:.4}", correct as f64 / 35.0);
    project.succeed(&format!("evaluate {MODEL} photos")).assert_names(&[&accuracy, "Recall", "True \\ predicted"]);
}

fn folders_lists_and_databases_agree() {
    let project = project();
    let lines =
        CLASSES.iter().enumerate().flat_map(|(label, class)| (0..7).map(move |n| format!("{class}/{n}.png {label}\n")));
    project.write("list.txt", lines.collect::<String>());
    project.succeed("convert_imageset -shuffle photos raw").assert_names(&["Label 1 is photos"]);
    project.succeed("convert_imageset -encoded -backend leveldb photos encoded");
    let confusion = |data: &str| project.json(&format!("evaluate {MODEL} -json {data}"), 0)["confusion"].take();
    for data in ["-root_folder photos list.txt", "raw", "encoded"] {
        assert_eq!(confusion(data), confusion("photos"), "{data}");
    }
    project.write("beyond.txt", "photos/a/0.png 5");
    project.fail(&format!("evaluate {MODEL} beyond.txt"), &["0.png has label 5", "5 classes"]);
    project.fail(&format!("evaluate {MODEL}"), &["name the data"]);
}

/// Its net crops, and has learned a little.
fn trained() -> Project {
    let project = Project::with_net(Program::Ours);
    project.succeed("compute_image_mean digits mean.binaryproto");
    project.write("net.prototxt", NET.replace("scale:", "crop_size: 24 mean_file: 'mean.binaryproto' scale:"));
    project.write_solver("max_iter: 20");
    project.succeed("train -solver solver.prototxt");
    project
}

fn a_training_net_is_judged_on_its_own_data_once() {
    let (project, model) = (trained(), "-model net.prototxt -weights run_iter_20.caffemodel");
    let log = project.succeed(&format!("test {model} -iterations 10"));
    let expected = f64::from(*log.numbers("] accuracy = ").last().unwrap());
    let found = project.json(&format!("evaluate {model} -json"), 0);
    assert!(found["images"] == 100 && (found["accuracy"].as_f64().unwrap() - expected).abs() < 1e-6, "{found}");
}

fn a_training_net_classifies_with_its_own_preprocessing() {
    let project = trained();
    project.write_image("digit.png", [1, 28, 28]);
    let body = &NET[NET.find("layer { name: 'conv'").unwrap()..NET.find("layer { name: 'accuracy'").unwrap()];
    let softmax = "layer { name: 'prob' type: 'Softmax' bottom: 'fc' top: 'prob' }";
    project.write("deploy.prototxt", format!("input: 'data' input_dim: [1, 1, 24, 24] {body} {softmax}"));
    let classify =
        |flags: &str| project.json(&format!("classify -weights run_iter_20.caffemodel -json {flags} digit.png"), 0);
    let expected = classify("-model deploy.prototxt -mean mean.binaryproto -scale 1/256");
    assert_eq!(classify("-model net.prototxt"), expected);
    assert_ne!(classify("-model net.prototxt -scale 1"), expected);
    fs::remove_dir_all(project.path("digits")).unwrap();
    assert_eq!(classify("-model net.prototxt"), expected);
}

fn folders_are_matched_with_labels_by_name() {
    let project = project();
    project.write("labels.txt", "c\nb is for bee\na\n10\n2\n");
    let classes = project.json(&format!("evaluate {MODEL} -json -labels labels.txt photos"), 0)["classes"].take();
    fs::remove_dir_all(project.path("photos/a")).unwrap();
    let fewer = project.json(&format!("evaluate {MODEL} -json -labels labels.txt photos"), 0);
    let by_order = |label: &str| items(&fewer["classes"]).iter().find(|class| class["label"] == label).unwrap();
    assert_eq!((&by_order("b is for bee")["index"], &by_order("2")["recall"]), (&json!(1), &classes[4]["recall"]));
    project.fail(&format!("evaluate {MODEL} photos"), &["5 classes, not 4"]);
    project.write_class_folders("photos", &["d"], 1, [3, 10]);
    project.fail(&format!("evaluate {MODEL} -labels labels.txt photos"), &["d: its name is not"]);
    project.write_class_folders("set", &["train/a", "val/a"], 1, [3, 10]);
    project.fail(&format!("evaluate {MODEL} set"), &["parts of a data set"]);
    project.fail(&format!("evaluate {MODEL} photos/b"), &["a subfolder of images for each class"]);
}

fn a_bad_image_is_named_and_names_stay_text() {
    let project = project();
    project.write("photos/a/broken.png", "no image");
    project.write("photos/__MACOSX/a/._0.png", "no image");
    project.write("labels.txt", "2 <script>\n10\na &amp;\nb\nc\n");
    let found = project.json(&format!("evaluate {MODEL} -json -labels labels.txt -report page.html photos"), 1);
    assert!(found["images"] == 35 && items(&found["failures"]).len() == 1, "{found}");
    let page = String::from_utf8(project.read("page.html")).unwrap();
    assert_eq!(page.matches("data:image/jpeg;base64,/9j/").count(), items(&found["mistakes"]).len());
    assert!(page.contains("2 &lt;script&gt;") && page.contains("a &amp;amp;") && page.contains("broken.png"));
    assert!(!page.contains("<script"));
}

fn annotation(objects: &[Value]) -> String {
    let object = |found: &Value| {
        let edge = |name: &str| found[name].as_f64().unwrap();
        let (left, top, right, bottom) = (edge("left") + 1.0, edge("top") + 1.0, edge("right"), edge("bottom"));
        format!(
            "<object><name> {} </name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax>\
             <ymax>{bottom}</ymax></bndbox></object>",
            found["index"]
        )
    };
    format!(
        "\u{feff}<?xml version='1.0'?>\r\n<annotation>{}</annotation>",
        objects.iter().map(object).collect::<String>()
    )
}

fn a_detector_gets_its_average_precision() {
    let project = project();
    project.write_image("voc/JPEGImages/one.png", [3, 60, 80]);
    let found = project.json(&format!("detect {DETECTOR} -threshold 0 voc/JPEGImages/one.png"), 0);
    let mut best = items(&found[0]["detections"]).to_vec();
    best.sort_by(|a, b| b["score"].as_f64().partial_cmp(&a["score"].as_f64()).unwrap());
    best.truncate(1);
    let mean = |objects: &[Value]| {
        project.write("voc/Annotations/one.xml", annotation(objects));
        project.json(&format!("evaluate {DETECTOR} -json -report page.html voc"), 0)["mean_average_precision"].take()
    };
    assert_eq!(mean(&best), 1.0);
    best.push(json!({"index": best[0]["index"], "left": 0, "top": 0, "right": 1, "bottom": 1}));
    assert_eq!(mean(&best), 0.5);
    assert!(String::from_utf8(project.read("page.html")).unwrap().contains(" missed, "));
}

fn bad_annotations_are_named() {
    let project = project();
    project.write_image("voc/one.png", [3, 20, 20]);
    let good = annotation(&[json!({"index": 1, "left": 0, "top": 0, "right": 7, "bottom": 9})]);
    let faults = [
        (good.replace("</annotation>", ""), "not XML"),
        (good.replace(">7<", ">7,5<"), "object 1 has \"7,5\" for <xmax>"),
        (good.replace(">9<", ">0<"), "ends before it starts"),
        (good.replace(" 1 ", "cat"), "\"cat\" is not one of the model's classes"),
        ("<plist/>".to_owned(), "expected <annotation>"),
    ];
    for (text, cause) in faults {
        project.write("voc/one.xml", text);
        project.fail(&format!("evaluate {DETECTOR} voc"), &["one.xml", cause]);
    }
    project.write("voc/one.xml", &good);
    project.write("voc/two.xml", &good);
    project.fail(&format!("evaluate {DETECTOR} voc"), &["two.xml", "no image"]);
    project.fail(&format!("evaluate {DETECTOR} photos"), &["no annotation"]);
}

fn image_data_reads_class_folders() {
    let project = Project::new();
    project.write_class_folders("photos", &CLASSES, 7, [1, 12]);
    let images = "image_data_param { source: 'photos' is_color: false batch_size: 7 }";
    let net = NET
        .replace("'Data'", "'ImageData'")
        .replace("num_output: 10", "num_output: 5")
        .replace("data_param { source: 'digits' backend: LMDB batch_size: 10 }", images);
    project.write("net.prototxt", net);
    project.write_solver("max_iter: 150");
    project.succeed("train -solver solver.prototxt");
    let model = "-model net.prototxt -weights run_iter_150.caffemodel";
    assert_eq!(project.succeed(&format!("test {model} -iterations 5")).numbers("] accuracy = ").last(), Some(&1.0));
    assert_eq!(project.json(&format!("evaluate {model} -json"), 0)["accuracy"], 1.0);
}

fn a_net_that_only_crops_sees_what_its_test_does() {
    let project = Project::new();
    let sizes = [[9, 14], [16, 8], [11, 11]];
    for (index, [height, width]) in sizes.into_iter().enumerate() {
        project.write_image(&format!("{index}.png"), [3, height, width]);
    }
    project.write("list.txt", "0.png 0\n1.png 1\n2.png 2\n");
    let net =
        "layer { name: 'data' type: 'ImageData' top: ['data', 'label'] transform_param { crop_size: 6 scale: 0.01 }
                       image_data_param { source: 'list.txt' batch_size: 1 } }
               layer { name: 'fc' type: 'InnerProduct' bottom: 'data' top: 'fc'
                       inner_product_param { num_output: 3 weight_filler { type: 'xavier' } } }
               layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: ['fc', 'label'] top: 'loss' }";
    project.write("net.prototxt", net);
    project.write_solver("max_iter: 1");
    project.succeed("train -solver solver.prototxt");
    let model = "-model net.prototxt -weights run_iter_1.caffemodel";
    let losses = project.succeed(&format!("test {model} -iterations 3")).numbers(", loss = ");
    let found = project.json(&format!("classify {model} -json 0.png 1.png 2.png"), 0);
    let loss_of = |index: usize| {
        let mut classes = found[index]["classes"].as_array().unwrap().iter();
        -classes.find(|class| class["index"] == index).unwrap()["score"].as_f64().unwrap().ln() as f32
    };
    crate::project::assert_close(&[0, 1, 2].map(loss_of), &losses, 1e-4);
    // One that is smaller than the crop is enlarged.
    project.write_image("tiny.png", [3, 2, 3]);
    project.succeed(&format!("classify {model} tiny.png"));
}
