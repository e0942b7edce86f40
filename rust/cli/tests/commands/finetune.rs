//! `finetune`.

use std::fs;

use ferrocaffe::vision::{Mean, Photo, Preprocessor};
use ferrocaffe::{Model, Predictor, WeightsFile};
use ferrocaffe_proto::files;
use ferrocaffe_tests::{Executor, environment};

#[cfg(unix)]
use crate::project::Running;
use crate::project::{Program, Project, assert_close, link_folder};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    the_new_model_classifies_without_flags,
    the_new_model_does_the_old_preprocessing,
    a_training_net_with_a_convolution_for_a_head_keeps_its_statistics,
    a_seed_gives_one_model,
    mistakes_are_named_and_nothing_is_overwritten,
    #[cfg(unix)]
    an_interrupted_run_writes_its_model,
];
pub const GPU_TESTS: Tests = tests![a_gpu_fine_tunes];
pub const TESTS_WITH_CAFFE: Tests = tests![real_caffe_opens_the_new_model];

const FINETUNE: &str = "finetune -model data/inputs/clean.prototxt -weights data/inputs/clean.caffemodel \
                        -mean 40,50,60 -scale 0.01,0.02,0.03 -rgb";
const NEW_MODEL: &str = "-model new/deploy.prototxt -weights new/weights.caffemodel -labels new/labels.txt";
const CLASSES: [&str; 3] = ["high", "low one", "中"];

fn project() -> Project {
    let project = Project::new();
    link_folder(environment::data(), project.path("data")).unwrap();
    project.write_class_folders("photos", &CLASSES, 10, [3, 8]);
    project
}

fn lines(project: &Project, name: &str) -> Vec<String> {
    String::from_utf8(project.read(name)).unwrap().lines().map(str::to_owned).collect()
}

fn learns(flags: &str) {
    let project = project();
    project.write("photos/high/broken.png", "no image");
    fs::create_dir(project.path("photos/empty")).unwrap();
    let log = project.succeed(&format!("{FINETUNE} {flags} photos new"));
    log.assert_names(&["broken.png", "24 images for training and 6 for validation", "Accuracy        1.0000"]);
    assert_eq!(lines(&project, "new/labels.txt"), CLASSES);
    let held_out = lines(&project, "new/validation.txt");
    assert!(held_out.len() == 6 && lines(&project, "new/train.txt").iter().all(|line| !held_out.contains(line)));
    assert!(lines(&project, "new/report.html").iter().any(|line| line.contains(">Finished<")));
    assert!(project.path("new/evaluation.html").is_file());
    let found = project.json(&format!("classify {NEW_MODEL} -json photos/中"), 0);
    assert!(found.as_array().unwrap().iter().all(|entry| entry["classes"][0]["label"] == "中"), "{found}");
}

fn the_new_model_classifies_without_flags() {
    learns("");
}

fn a_gpu_fine_tunes() {
    learns("-gpu 0");
}

fn the_new_model_does_the_old_preprocessing() {
    let project = project();
    project.succeed(&format!("{FINETUNE} -freeze -validation 0 photos new"));
    ferrocaffe::init();
    let features = |definition: &str, weights: &str, steps: Preprocessor| {
        let (definition, weights) =
            (files::read_net(&project.path(definition)), WeightsFile::read(&project.path(weights)));
        let model = Model::new(&definition.unwrap(), None, [weights], Executor::Cpu.options()).unwrap();
        let values = steps.apply(&Photo::File(project.path("photos/high/0.png"))).unwrap();
        Predictor::from(model.net().unwrap())
            .predict(&[&values], &[vec![1, 3, 8, 8]], &["shift1"])
            .unwrap()
            .remove(0)
            .values
    };
    let plain = Preprocessor::new([3, 8, 8]).unwrap();
    let old = plain.clone().with_rgb_order().with_mean(Mean::Values(vec![40.0, 50.0, 60.0])).unwrap();
    let old = old.with_scale(vec![0.01, 0.02, 0.03]).unwrap();
    let expected = features("data/inputs/clean.prototxt", "data/inputs/clean.caffemodel", old);
    assert_close(&features("new/deploy.prototxt", "new/weights.caffemodel", plain), &expected, 1e-5);
}

fn a_training_net_with_a_convolution_for_a_head_keeps_its_statistics() {
    let project = project();
    project.write(
        "net.prototxt",
        "layer { name: 'data' type: 'ImageData' top: ['data', 'label'] transform_param { scale: 0.01 mean_value: 50 }
                 image_data_param { source: 'photos' batch_size: 10 } }
         layer { name: 'conv' type: 'Convolution' bottom: 'data' top: 'conv'
                 convolution_param { num_output: 8 kernel_size: 6 weight_filler { type: 'xavier' } } }
         layer { name: 'norm' type: 'BatchNorm' bottom: 'conv' top: 'conv' }
         layer { name: 'relu' type: 'ReLU' bottom: 'conv' top: 'conv' }
         layer { name: 'classifier' type: 'Convolution' bottom: 'conv' top: 'scores'
                 convolution_param { num_output: 7 kernel_size: 1 weight_filler { type: 'xavier' } } }
         layer { name: 'pool' type: 'Pooling' bottom: 'scores' top: 'pool' pooling_param { pool: AVE kernel_size: 3 } }
         layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: ['pool', 'label'] top: 'loss' }",
    );
    project.write_solver("max_iter: 10");
    project.succeed("train -solver solver.prototxt");
    let log = project.succeed("finetune -model net.prototxt -weights run_iter_10.caffemodel photos new");
    log.assert_names(&["Replacing layer 'classifier' by 'classifier_2'"]);
    assert_eq!(project.json(&format!("evaluate {NEW_MODEL} -json photos"), 0)["accuracy"], 1.0);
    let blobs = |file: &str, name: &str| {
        let layers = ferrocaffe_proto::weights::read(&project.path(file)).unwrap();
        let layer = layers.into_iter().find(|layer| layer.name == name).unwrap();
        layer.blobs.into_iter().flatten().flat_map(|blob| blob.data).collect::<Vec<_>>()
    };
    assert_eq!(blobs("new/weights.caffemodel", "norm"), blobs("run_iter_10.caffemodel", "norm"));
    assert_ne!(blobs("new/weights.caffemodel", "conv"), blobs("run_iter_10.caffemodel", "conv"));
}

fn a_seed_gives_one_model() {
    let project = project();
    let run = |seed: usize, folder: &str| {
        project.succeed(&format!("{FINETUNE} -epochs 2 -mirror -seed {seed} photos {folder}"));
        project.weights(&format!("{folder}/weights.caffemodel"))
    };
    assert_eq!(run(1, "first"), run(1, "second"));
    assert_ne!(run(1, "third"), run(2, "fourth"));
}

fn mistakes_are_named_and_nothing_is_overwritten() {
    let project = project();
    project.write("taken/labels.txt", "mine");
    project.fail(&format!("{FINETUNE} photos taken"), &["taken is not empty"]);
    assert_eq!(project.read("taken/labels.txt"), b"mine");
    project.write_class_folders("single", &["only"], 3, [3, 8]);
    project.fail(&format!("{FINETUNE} single new"), &["two classes, not 1"]);
    project.fail(&format!("{FINETUNE} -validation 1 photos new"), &["validation is 1", "Usage"]);
    project.fail(&format!("{FINETUNE} -epochs many photos new"), &["-epochs", "many"]);
    project.fail(&format!("{FINETUNE} -output absent photos new"), &["no blob 'absent'"]);
    project.fail(&format!("{FINETUNE} -rate_factor 1e38 photos new"), &["diverged"]);
    assert_eq!(fs::read_dir(project.path("new")).unwrap().count(), 0);
}

#[cfg(unix)]
fn an_interrupted_run_writes_its_model() {
    let project = project();
    let mut running =
        Running::start(project.command(Program::Ours, &format!("{FINETUNE} -epochs 100000000 photos new")));
    running.wait_for("Iteration 100 ");
    running.signal(libc::SIGINT);
    running.finish().assert_names(&["stopped early"]);
    project.succeed(&format!("classify {NEW_MODEL} photos/high"));
}

fn real_caffe_opens_the_new_model() {
    let project = project();
    project.succeed(&format!("{FINETUNE} -epochs 5 photos new"));
    let line = "test -model new/deploy.prototxt -weights new/weights.caffemodel -iterations 1";
    let [ours, caffes] =
        [Program::Ours, Program::RealCaffe].map(|program| project.run(program, line).numbers("] prob = "));
    assert_close(&ours, &caffes, 1e-4);
}
