//! The commands that convert data and files.

use std::io::Write;

use ferrocaffe_data::datum;
use ferrocaffe_data::image::ColorMode;
use ferrocaffe_proto::weights;
use ferrocaffe_tests::environment;
use flate2::write::GzEncoder;

use crate::project::{Program, Project, assert_close};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    images_become_records_and_unreadable_ones_are_named,
    a_failed_conversion_leaves_nothing_and_overwrites_nothing,
    idx_files_may_be_gzipped_and_their_faults_are_named,
    siamese_records_are_pairs_that_say_whether_their_classes_agree,
    cifar_becomes_two_databases,
    the_mean_image_and_the_features_are_those_of_the_data,
    upgrades_write_what_caffes_tools_write,
];

fn with_images() -> Project {
    let project = Project::new();
    project.write_image("images/a b.png", [3, 6, 5]);
    project.write_image("images/c.jpg", [3, 8, 9]);
    project.write("list.txt", "a b.png 4\r\nabsent.png 5\r\n\r\nc.jpg\t6\r\n");
    project
}

fn images_become_records_and_unreadable_ones_are_named() {
    let project = with_images();
    project
        .succeed("convert_imageset images list.txt raw -backend leveldb")
        .assert_names(&["absent.png", "1 of the 3"]);
    let summary = |(key, stored): (String, _)| {
        let raw = datum::decoded(&stored, ColorMode::Native, &key).unwrap();
        format!("{key} {} {:?} {}", stored.label(), datum::shape(&raw).unwrap(), stored.encoded())
    };
    let summaries = |database| project.records(database).into_iter().map(summary).collect::<Vec<_>>();
    assert_eq!(summaries("raw"), ["00000000_a b.png 4 [3, 6, 5] false", "00000002_c.jpg 6 [3, 8, 9] false"]);
    project.succeed(
        "convert_imageset -gray -resize_height 2 -resize_width 3 -encode_type png -check_size images/ list.txt small",
    );
    assert_eq!(summaries("small"), ["00000000_a b.png 4 [1, 2, 3] true", "00000002_c.jpg 6 [1, 2, 3] true"]);
    project.succeed("convert_imageset -encoded images/ list.txt files");
    assert_eq!(project.records("files")[1].1.data(), project.read("images/c.jpg"));

    project.write("list.txt", (0..50).map(|label| format!("c.jpg {label}\n")).collect::<String>());
    project.succeed("convert_imageset -shuffle images/ list.txt shuffled");
    let mut labels: Vec<_> = project.records("shuffled").iter().map(|(_, datum)| datum.label()).collect();
    assert!(!labels.is_sorted());
    labels.sort();
    assert!(labels.into_iter().eq(0..50));
}

fn a_failed_conversion_leaves_nothing_and_overwrites_nothing() {
    let project = with_images();
    for backend in ["lmdb", "leveldb"] {
        project.fail(
            &format!("convert_imageset -backend {backend} -check_size images/ list.txt db"),
            &["c.jpg", "3x8x9", "3x6x5"],
        );
    }
    project.fail("convert_imageset elsewhere/ list.txt db", &["none of the 3"]);
    project.fail("convert_imageset images/ absent.txt db", &["absent.txt"]);
    project.fail("convert_imageset images/ list.txt images", &["images exists"]);
    project.fail(
        "convert_imageset images/ list.txt absent/db",
        &[&format!("absent{}db", std::path::MAIN_SEPARATOR), "(os error "],
    );
    assert_eq!(project.names_with(""), ["images", "list.txt"]);
}

fn idx_files_may_be_gzipped_and_their_faults_are_named() {
    let project = Project::with_net(Program::Ours);
    let (images, mut packer) = (project.read("images.idx"), GzEncoder::new(Vec::new(), Default::default()));
    packer.write_all(&images).unwrap();
    let packed = packer.finish().unwrap();
    project.write("images.gz", &packed);
    project.succeed("convert_mnist_data images.gz labels.idx unpacked --backend=leveldb");
    assert_eq!(project.records("unpacked"), project.records("digits"));
    assert_eq!(project.records("digits")[99].1.data(), &images[16 + 99 * 784..]);

    project.fail("convert_mnist_data labels.idx images.idx db", &["labels.idx", "swapped"]);
    let claiming = |count: u32| [&images[..4], &count.to_be_bytes(), &images[8..]].concat();
    for (content, fact) in [
        (images[..1000].to_vec(), "truncated"),
        (images[..10].to_vec(), "truncated"),
        (packed[..1000].to_vec(), "bad.idx: "),
        (claiming(2_000_000), "truncated"),
        (claiming(u32::MAX), "limit"),
        (claiming(99), "100 labels"),
    ] {
        project.write("bad.idx", content);
        project.fail("convert_mnist_data bad.idx labels.idx db", &["bad.idx", fact]);
    }
}

fn siamese_records_are_pairs_that_say_whether_their_classes_agree() {
    let project = Project::new();
    project.write_idx(400);
    project.succeed("convert_mnist_data images.idx labels.idx digits");
    project.succeed("convert_mnist_siamese_data images.idx labels.idx pairs");
    assert!(project.path("pairs/CURRENT").exists(), "the default is LevelDB");
    let (digits, pairs) = (project.records("digits"), project.records("pairs"));
    let class_of = |image: &[u8]| digits.iter().find(|(_, digit)| digit.data() == image).unwrap().1.label();
    assert_eq!(pairs.len(), digits.len());
    for ((key, pair), (digit_key, _)) in pairs.iter().zip(&digits) {
        assert_eq!((key, pair.channels(), pair.height(), pair.width()), (digit_key, 2, 28, 28));
        let (first, second) = pair.data().split_at(784);
        assert_eq!(pair.label(), i32::from(class_of(first) == class_of(second)));
    }
    // With ten classes, the chance of 400 pairs of one kind is under 1e-18.
    assert!([0, 1].iter().all(|&label| pairs.iter().any(|(_, pair)| pair.label() == label)));

    project.succeed("convert_mnist_siamese_data -backend lmdb images.idx labels.idx other");
    assert!(project.path("other/data.mdb").exists());
    project.fail("convert_mnist_siamese_data labels.idx images.idx db", &["labels.idx", "swapped"]);
}

fn cifar_becomes_two_databases() {
    let project = Project::new();
    project.write_cifar(3);
    project.succeed("convert_cifar_data cifar . lmdb");
    let (training, last_file) = (project.records("cifar10_train_lmdb"), project.read("cifar/data_batch_5.bin"));
    assert_eq!((training.len(), project.records("cifar10_test_lmdb").len()), (15, 3));
    let (key, datum) = &training[12];
    assert_eq!((key.as_str(), datum.label(), datum.data()), ("00012", last_file[0].into(), &last_file[1..3073]));
    project.write("cifar/test_batch.bin", [0; 3000]);
    project.fail("convert_cifar_data cifar . leveldb", &["test_batch.bin", "truncated"]);
    assert_eq!(project.names_with("leveldb"), [""; 0]);
}

fn the_mean_image_and_the_features_are_those_of_the_data() {
    let project = Project::with_net(Program::Ours);
    let pixels: Vec<f32> = project.read("images.idx")[16..].iter().map(|&value| value.into()).collect();
    let mean: Vec<f32> = (0..784).map(|at| pixels[at..].iter().step_by(784).sum::<f32>() / 100.0).collect();
    let log = project.succeed("compute_image_mean digits mean.binaryproto");
    assert_close(&weights::read_blob(&project.path("mean.binaryproto")).unwrap().data, &mean, 1e-6);
    assert_close(&log.numbers("mean_value channel [0]:"), &[mean.iter().sum::<f32>() / 784.0], 1e-4);

    project.write_solver("max_iter: 0");
    project.succeed("train -solver solver.prototxt");
    project.succeed("extract_features run_iter_0.caffemodel net.prototxt data,conv inputs,maps 10 lmdb CPU");
    let inputs = project.records("inputs").into_iter().flat_map(|(_, datum)| datum.float_data);
    assert!(inputs.map(|value| value * 256.0).eq(pixels));
    let (key, map) = &project.records("maps")[99];
    assert_eq!((key.as_str(), datum::shape(map).unwrap()), ("0000000099", [4, 7, 7]));
    project.fail("extract_features run_iter_0.caffemodel net.prototxt fc,fc7 a,b 1 lmdb", &["'fc7'", "conv, fc"]);
    assert_eq!(project.names_with("partial"), [""; 0]);
}

fn upgrades_write_what_caffes_tools_write() {
    let (project, data) = (Project::new(), environment::data());
    let sample = |name: &str| std::fs::read(data.join(name)).unwrap();
    for (tool, case, old, new) in [
        ("net_proto_text", "v0_net", "net.prototxt", "upgraded.prototxt"),
        ("net_proto_text", "v1_net", "net.prototxt", "upgraded.prototxt"),
        ("net_proto_binary", "v0_net", "weights.caffemodel", "upgraded.caffemodel"),
        ("net_proto_binary", "v1_shared_params", "weights.caffemodel", "upgraded.caffemodel"),
        ("solver_proto_text", "solver_type_enum_adam", "solver.prototxt", "upgraded_solver.prototxt"),
    ] {
        project.write("file", sample(&format!("conformance/formats/{case}/{old}")));
        project.succeed(&format!("upgrade_{tool} file file"));
        assert!(project.read("file") == sample(&format!("conformance/formats/{case}/{new}")), "{tool} {case}");
        project.succeed(&format!("upgrade_{tool} file file")).assert_names(&["already in latest"]);
    }
    project.write("half", sample("inputs/raw_fp16.caffemodel"));
    project.succeed("upgrade_net_proto_binary half single");
    assert_close(&project.weights("single"), &project.weights("half"), 0.0);
    project.fail("upgrade_net_proto_text half out", &["half", "a weights file"]);
}
