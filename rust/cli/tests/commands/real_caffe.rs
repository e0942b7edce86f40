//! Each program reads what the other writes, and both compute the same.

use std::collections::BTreeSet;
use std::fs;

use ferrocaffe_data::db::{Backend, Record, Writer};
use ferrocaffe_proto::weights;
use ferrocaffe_tests::environment;
use prost::Message;

use crate::fixtures::NET;
use crate::project::Program::{Ours, RealCaffe};
use crate::project::{Program, Project, Running, assert_close};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    each_resumes_from_the_others_snapshots,
    both_convert_images_to_the_same_records,
    both_convert_mnist_and_cifar_to_the_same_records,
    caffe_reads_our_databases_and_mean_files,
    caffe_reads_what_hdf5_output_writes,
    both_cut_the_same_windows,
];

pub const TESTS_WITH_MODELS: Tests = tests![
    #[cfg(unix)]
    the_unchanged_lenet_solver_trains_from_caffes_lmdb
];

/// The name of something that `program` made.
fn made_by(program: Program, name: &str) -> String {
    format!("{name}_{program:?}")
}

/// The values of the blob `data`, one vector for each sample, as `program` feeds them to `net`.
fn fed_samples(project: &Project, program: Program, net: &str, batches: usize) -> Vec<Vec<f32>> {
    // The tool needs weights, so it gets a file that names a layer and holds nothing.
    project.write("none.caffemodel", b"\xa2\x06\x03\x0a\x01x");
    project.write("feed.prototxt", net);
    project.run(program, &format!("extract_features none.caffemodel feed.prototxt data fed {batches} lmdb"));
    let samples = project.records("fed").into_iter().map(|(_, datum)| datum.float_data).collect();
    fs::remove_dir_all(project.path("fed")).unwrap();
    samples
}

fn each_resumes_from_the_others_snapshots() {
    // Nine more layers with weights, because HDF5 stores large groups, and orders two-digit names, differently.
    let scaled = |index| {
        format!(
            "layer {{ name: 'pass{index}' type: 'Convolution' bottom: 'p{index}' top: 'p{}' param {{ name: 'shared' }} convolution_param {{ num_output: 1 kernel_size: 1 weight_filler {{ value: 1 }} }} }}",
            index + 1
        )
    };
    let (head, tail) = NET.split_at(NET.find("layer { name: 'conv'").unwrap());
    let chain = (0..9).map(scaled).collect::<String>().replace("'p0'", "'data'");
    let net = format!("{head}{chain}{}", tail.replace("bottom: 'data'", "bottom: 'p9'"));
    for (first, second) in [(Ours, RealCaffe), (RealCaffe, Ours)] {
        for (format, suffix) in [("BINARYPROTO", ""), ("HDF5", ".h5")] {
            for fields in ["iter_size: 2 clip_gradients: 1", "type: 'Adam' delta: 0.1 snapshot_diff: true"] {
                let project = Project::with_net(first);
                project.write("net.prototxt", &net);
                project.write_solver(&format!("max_iter: 30 snapshot: 20 snapshot_format: {format} {fields}"));
                project.run(first, "train -solver solver.prototxt");
                let last = format!("run_iter_30.caffemodel{suffix}");
                let unbroken = project.weights(&last);
                fs::remove_file(project.path(&last)).unwrap();
                project
                    .run(second, &format!("train -solver solver.prototxt -snapshot run_iter_20.solverstate{suffix}"));
                assert_close(&project.weights(&last), &unbroken, 1e-4);
            }
        }
    }
}

fn both_convert_images_to_the_same_records() {
    let project = Project::new();
    let mut names = Vec::new();
    for (name, channels) in [
        ("a.png", 3),
        ("gray.png", 1),
        ("alpha.png", 4),
        ("a.jpg", 3),
        ("gray.jpg", 1),
        ("a.bmp", 3),
        ("a.ppm", 3),
        ("a.pgm", 1),
        ("a.tif", 3),
    ] {
        project.write_image(name, [channels, 20 + name.len(), 34]);
        names.push(name.to_owned());
    }
    let (jpeg, exif) = (project.read("a.jpg"), b"\xff\xe1\0\x22Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0");
    for orientation in 2..=8 {
        names.push(format!("turned{orientation}.jpg"));
        project.write(
            &names[names.len() - 1],
            [&jpeg[..2], exif, &[orientation, 0, 0, 0, 0, 0, 0, 0], &jpeg[2..]].concat(),
        );
    }
    project.write("list.txt", names.iter().map(|name| format!("{name} {}\n", name.len())).collect::<String>());
    let sizes =
        [(14, 17), (61, 47), (7, 90)].map(|(height, width)| format!("-resize_height {height} -resize_width {width}"));
    for (index, flags) in
        ["", "-gray", "-encoded", "-backend leveldb"].into_iter().chain(sizes.iter().map(String::as_str)).enumerate()
    {
        let [ours, theirs] = [Ours, RealCaffe].map(|program| {
            let database = made_by(program, &index.to_string());
            project.run(program, &format!("convert_imageset {flags} ./ list.txt {database}"));
            project.records(&database)
        });
        assert_eq!((ours.len(), theirs.len()), (names.len(), names.len()));
        // OpenCV 4.2 swaps the weights of red and blue when it makes these formats gray; later versions do not.
        let is_comparable =
            |key: &str| flags != "-gray" || ![".bmp", ".ppm", ".tif"].iter().any(|end| key.ends_with(end));
        let differing = ours.iter().zip(&theirs).filter(|(ours, theirs)| ours != theirs && is_comparable(&ours.0));
        let differing: Vec<_> = differing.map(|(ours, _)| &ours.0).collect();
        assert!(differing.is_empty(), "with `{flags}` these differ: {differing:?}");
    }
}

fn both_convert_mnist_and_cifar_to_the_same_records() {
    assert_eq!(Project::with_net(Ours).records("digits"), Project::with_net(RealCaffe).records("digits"));
    let project = Project::new();
    project.write_cifar(10_000);
    let [ours, theirs] = [Ours, RealCaffe].map(|program| {
        let folder = made_by(program, "cifar");
        fs::create_dir(project.path(&folder)).unwrap();
        project.run(program, &format!("convert_cifar_data cifar {folder} leveldb"));
        ["train", "test"].map(|part| project.records(&format!("{folder}/cifar10_{part}_leveldb")))
    });
    assert!(ours == theirs && ours[0].len() == 50_000);
    // At this size ours has several tables.
    project
        .run(RealCaffe, "compute_image_mean -backend leveldb cifar_Ours/cifar10_train_leveldb")
        .assert_names(&["Processed 50000"]);
}

fn caffe_reads_our_databases_and_mean_files() {
    let project = Project::with_net(Ours);
    let records: Vec<_> = project
        .records("digits")
        .into_iter()
        .map(|(key, datum)| Record { key: key.into(), value: datum.encode_to_vec() })
        .collect();
    for part in records.chunks(30) {
        Writer::append(&project.path("level"), Backend::Leveldb).unwrap().commit(part).unwrap();
    }
    for (database, backend) in [("digits", "lmdb"), ("level", "leveldb")] {
        let [ours, theirs] = [Ours, RealCaffe].map(|program| {
            project.run(
                program,
                &format!("compute_image_mean -backend {backend} {database} {}", made_by(program, "mean")),
            );
            weights::read_blob(&project.path(&made_by(program, "mean"))).unwrap()
        });
        assert_eq!(ours, theirs);
        let net = format!(
            "layer {{ type: 'Data' top: 'data' transform_param {{ mean_file: 'mean_Ours' crop_size: 9 }}
                      data_param {{ source: '{database}' backend: {} batch_size: 60 }} }}",
            backend.to_uppercase()
        );
        assert!(fed_samples(&project, RealCaffe, &net, 2) == fed_samples(&project, Ours, &net, 2));
    }
}

fn caffe_reads_what_hdf5_output_writes() {
    let project = Project::with_net(Ours);
    let head = &NET[..NET.find("layer { name: 'conv'").unwrap()];
    let writer = format!(
        "{head} layer {{ type: 'HDF5Output' bottom: ['data', 'label'] hdf5_output_param {{ file_name: 'out.h5' }} }}"
    );
    let written = fed_samples(&project, Ours, &writer, 3);
    project.write("list.txt", "out.h5\n");
    let reader =
        "layer { type: 'HDF5Data' top: ['data', 'label'] hdf5_data_param { source: 'list.txt' batch_size: 30 } }";
    assert!(written.len() == 30 && fed_samples(&project, RealCaffe, reader, 1) == written);
}

fn both_cut_the_same_windows() {
    let project = Project::new();
    project.write_image("a.png", [3, 30, 40]);
    project.write("list.txt", "a.png 0\n");
    project.succeed("convert_imageset -resize_height 20 -resize_width 20 ./ list.txt db");
    project.succeed("compute_image_mean db mean");
    let windows = "1 1 0 0 9 20\n2 0.7 25 3 39 12\n3 0.8 10 11 20 18\n0 0 3 22 37 29\n0 0.1 0 0 39 29\n0 0.2 7 7 7 7\n";
    project.write("windows.txt", format!("# 0\na.png\n3\n30\n40\n6\n{windows}"));
    for (fields, mean) in [
        ("", "mean_value: [10, 20, 30]"),
        ("context_pad: 3 scale: 0.5", "mean_file: 'mean'"),
        ("crop_mode: 'square' cache_images: true", ""),
        ("crop_mode: 'square' context_pad: 2", "mean_file: 'mean'"),
    ] {
        let net = format!(
            "layer {{ type: 'WindowData' top: ['data', 'label'] transform_param {{ crop_size: 15 mirror: true {mean} }}
                      window_data_param {{ source: 'windows.txt' batch_size: 400 fg_fraction: 0.5 {fields} }} }}"
        );
        // The draws differ, but so many of them bring up every window, mirrored and not.
        let [ours, theirs] = [Ours, RealCaffe].map(|program| {
            let bits = |sample: Vec<f32>| sample.into_iter().map(f32::to_bits).collect::<Vec<_>>();
            fed_samples(&project, program, &net, 1).into_iter().map(bits).collect::<BTreeSet<_>>()
        });
        assert!(
            ours.len() >= 11 && ours == theirs,
            "with `{fields}`, {} of {} differ",
            (&ours - &theirs).len(),
            ours.len()
        );
    }
}

#[cfg(unix)]
fn the_unchanged_lenet_solver_trains_from_caffes_lmdb() {
    let project = Project::new();
    for name in ["lenet_solver.prototxt", "lenet_train_test.prototxt"] {
        let content = fs::read(environment::shared().unwrap().join("models/mnist").join(name)).unwrap();
        project.write(&format!("examples/mnist/{name}"), content);
    }
    project.write_idx(1000);
    for part in ["train", "test"] {
        project.run(RealCaffe, &format!("convert_mnist_data images.idx labels.idx examples/mnist/mnist_{part}_lmdb"));
    }
    // The solver asks for a GPU and 10,000 iterations.
    let mut command = project.command(Ours, "train --solver=examples/mnist/lenet_solver.prototxt");
    command.env("FERROCAFFE_CPU_FALLBACK", "1");
    let mut training = Running::start(command);
    training.wait_for("Iteration 100, lr = 0.00992565");
    training.signal(libc::SIGINT);
    let log = training.finish();
    let model = log.0.split_whitespace().find(|word| word.ends_with(".caffemodel")).unwrap();
    let line = format!("test -model examples/mnist/lenet_train_test.prototxt -weights {model} -iterations 2");
    let [ours, theirs] = [Ours, RealCaffe].map(|program| project.run(program, &line));
    assert!(ours.numbers("] accuracy =")[0] > 0.95);
    assert_eq!(ours.numbers("accuracy ="), theirs.numbers("accuracy ="));
    assert_close(&ours.numbers(" loss ="), &theirs.numbers(" loss ="), 1e-3);
}
