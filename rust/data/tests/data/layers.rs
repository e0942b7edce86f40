use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use ferrocaffe_data::datum;
use ferrocaffe_data::db::{Backend, Record, Writer};
use ferrocaffe_data::image::Image;
use ferrocaffe_engine::reference::Reference;
use ferrocaffe_engine::{Net, NetOptions, Result, context, settings};
use ferrocaffe_proto::schema::Datum;
use ferrocaffe_proto::{hdf5, text};
use prost::Message;
use tempfile::{TempDir, tempdir};

use crate::images::{encoded, noise};
use crate::support::{assert_error, assert_refused, corpus, fuzz};

/// Builds a net from a definition in which `@` stands for `folder`.
fn net_from(definition: &str, folder: &Path, seed: u64) -> Result<Net> {
    ferrocaffe_data::register_layers();
    context::set_random_seed(seed);
    let definition = text::parse(definition.replace('@', folder.to_str().unwrap()).as_bytes(), "net").unwrap();
    Net::new(&definition, NetOptions { backend: Some(Arc::new(Reference::default())), ..NetOptions::default() })
}

pub fn data_layer(kind: &str, phase: &str, fields: &str, folder: &TempDir, seed: u64) -> Result<Net> {
    let layer = format!("layer {{ name: 'feed' type: '{kind}' top: ['data', 'label'] {fields} }}");
    net_from(&format!("state {{ phase: {phase} }} {layer}"), folder.path(), seed)
}

/// The data and the labels of the next batch.
pub fn next_batch(net: &Net) -> Result<[Vec<f32>; 2]> {
    net.forward()?;
    Ok(["data", "label"].map(|name| net.blob(name).unwrap().data().to_vec().unwrap()))
}

pub fn labels(net: &Net, batches: usize) -> Vec<usize> {
    (0..batches).flat_map(|_| next_batch(net).unwrap()[1].clone()).map(|label| label as usize).collect()
}

/// A Datum of one channel whose pixels count from 0.
fn counting(height: i32, width: i32) -> Vec<u8> {
    let (channels, data) = (Some(1), Some((0..(height * width) as u8).collect()));
    Datum { channels, height: Some(height), width: Some(width), data, ..Datum::default() }.encode_to_vec()
}

pub fn database(values: &[Vec<u8>]) -> TempDir {
    let folder = tempdir().unwrap();
    let record = |(index, value): (usize, &Vec<u8>)| Record { key: format!("key{index}").into(), value: value.clone() };
    let records: Vec<_> = values.iter().enumerate().map(record).collect();
    Writer::create(&folder.path().join("db"), Backend::Lmdb).unwrap().commit(&records).unwrap();
    folder
}

/// `list.txt`, with images whose labels count from 0.
fn image_folder(count: usize) -> TempDir {
    let folder = tempdir().unwrap();
    for index in 0..count {
        fs::write(folder.path().join(format!("{index}.png")), encoded(&noise(3, 6, 6), "png")).unwrap();
    }
    let list: String = (0..count).map(|index| format!("{index}.png {index}\n")).collect();
    fs::write(folder.path().join("list.txt"), list).unwrap();
    folder
}

const IMAGES: &str = "source: '@/list.txt' root_folder: '@/'";

#[test]
fn crops_and_mirrors_are_uniform_in_training_and_crops_central_in_testing() {
    let folder = database(&[counting(4, 5)]);
    let fields = "data_param { source: '@/db' batch_size: 2400 } transform_param { crop_size: 2 mirror: true }";
    for (phase, corners) in [("TRAIN", &[0, 1, 2, 3, 5, 6, 7, 8, 10, 11, 12, 13][..]), ("TEST", &[6])] {
        let [data, _] = next_batch(&data_layer("Data", phase, fields, &folder, 1).unwrap()).unwrap();
        let (expected, mut total) = (2400.0 / (2 * corners.len()) as f32, 0);
        for &corner in corners {
            for offsets in [[0, 1, 5, 6], [1, 0, 6, 5]] {
                let crop = offsets.map(|offset| (corner + offset) as f32);
                let count = data.chunks(4).filter(|sample| *sample == crop).count();
                assert!((count as f32 - expected).abs() < 4.0 * expected.sqrt(), "{phase}: {count} of {crop:?}");
                total += count;
            }
        }
        assert_eq!(total, 2400);
    }
}

#[test]
fn the_mean_image_is_subtracted_before_cropping_and_mirroring() {
    let folder = database(&[counting(4, 5)]);
    let data = (0..20).map(|value| value as f32 - 3.0).collect();
    let mean = ferrocaffe_proto::weights::StoredBlob { shape: vec![1, 1, 4, 5], data, ..Default::default() };
    ferrocaffe_proto::files::write_binary(&mean.into_proto(), &folder.path().join("mean")).unwrap();
    let fields = "data_param { source: '@/db' batch_size: 50 }
                  transform_param { crop_size: 2 mirror: true mean_file: '@/mean' scale: 0.5 }";
    assert_eq!(next_batch(&data_layer("Data", "TRAIN", fields, &folder, 1).unwrap()).unwrap()[0], [1.5; 200]);
}

#[test]
fn one_seed_gives_one_result_on_any_number_of_threads() {
    let folder = image_folder(10);
    let fields = format!(
        "image_data_param {{ {IMAGES} batch_size: 7 shuffle: true rand_skip: 5 }}
         transform_param {{ crop_size: 3 mirror: true }}"
    );
    let file = |index: usize| datum::encoded(encoded(&noise(3, 5, 4 + index), "png"), index as i32).encode_to_vec();
    let files = database(&Vec::from_iter((0..10).map(file)));
    let records = "data_param { source: '@/db' batch_size: 7 } transform_param { crop_size: 3 mirror: true }";
    let (_, windows) = window_layer(WINDOWS, "batch_size: 1", "crop_size: 2").unwrap();
    let draws = "window_data_param { source: '@/windows.txt' root_folder: '@/' batch_size: 7 }
                 transform_param { crop_size: 3 mirror: true }";
    for (kind, fields, folder) in
        [("ImageData", &*fields, folder), ("Data", records, files), ("WindowData", draws, windows)]
    {
        let run = |seed, threads| {
            settings::set("threads", threads).unwrap();
            let net = data_layer(kind, "TRAIN", fields, &folder, seed).unwrap();
            (0..9).map(|_| next_batch(&net).unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(run(1, "1"), run(1, "6"), "{kind}");
        assert_ne!(run(1, "16"), run(2, "16"), "{kind}");
    }
}

#[test]
fn image_files_give_the_batches_that_their_pixels_give() {
    for channels in [1, 3, 4] {
        let images = Vec::from_iter((0..5).map(|index| noise(channels, 5 + index, 11 - index)));
        let run = |store: fn(&Image) -> Datum| {
            let folder = database(&Vec::from_iter(images.iter().map(|image| store(image).encode_to_vec())));
            let fields = "data_param { source: '@/db' batch_size: 4 }
                          transform_param { crop_size: 4 mirror: true mean_value: 9 scale: 0.3 }";
            let net = data_layer("Data", "TRAIN", fields, &folder, 1).unwrap();
            (0..6).map(|_| next_batch(&net).unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(run(|image| datum::encoded(encoded(image, "png"), 0)), run(|image| image.to_datum().unwrap()));
    }
}

#[test]
fn each_shuffled_epoch_holds_every_image_once_in_a_new_order() {
    let folder = image_folder(4);
    let fields = format!("image_data_param {{ {IMAGES} batch_size: 100 shuffle: true }}");
    let labels = labels(&data_layer("ImageData", "TRAIN", &fields, &folder, 1).unwrap(), 12);
    assert!(labels.chunks(4).all(|epoch| epoch.iter().collect::<BTreeSet<_>>().len() == 4));
    assert_eq!(labels.chunks(4).collect::<BTreeSet<_>>().len(), 24, "every order occurs");
}

#[test]
fn rand_skip_starts_anywhere_below_its_value() {
    let folder = image_folder(5);
    let fields = format!("image_data_param {{ {IMAGES} batch_size: 3 rand_skip: 4 }}");
    let first_batch = |seed| labels(&data_layer("ImageData", "TRAIN", &fields, &folder, seed).unwrap(), 1);
    let batches: BTreeSet<_> = (0..40).map(first_batch).collect();
    assert!(batches.iter().eq(&[[0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 0]]));
}

#[test]
fn a_fault_on_the_prefetch_thread_reaches_the_caller_in_its_turn() {
    let folder = image_folder(6);
    fs::remove_file(folder.path().join("3.png")).unwrap();
    let net = data_layer("ImageData", "TEST", &format!("image_data_param {{ {IMAGES} batch_size: 2 }}"), &folder, 1);
    let net = net.unwrap();
    assert_eq!(labels(&net, 1), [0, 1]);
    assert_error(net.forward(), &["feed", "3.png", "(os error "]);
    assert_eq!(labels(&net, 2), [4, 5, 0, 1]);
}

#[test]
fn a_batch_takes_the_shape_of_its_first_sample() {
    let folder = database(&[counting(2, 3), counting(4, 5)]);
    let net =
        |size| data_layer("Data", "TEST", &format!("data_param {{ source: '@/db' batch_size: {size} }}"), &folder, 1);
    let single = net(1).unwrap();
    for shape in [[1, 1, 2, 3], [1, 1, 4, 5], [1, 1, 2, 3]] {
        assert_eq!(next_batch(&single).unwrap()[0].len(), shape[2] * shape[3]);
        assert_eq!(single.blob("data").unwrap().shape(), shape);
    }
    assert_error(net(2).unwrap().forward(), &["key1", "1x4x5", "1x2x3"]);
}

#[test]
fn bad_records_and_definitions_are_named() {
    let attempt = |values: &[Vec<u8>], data: &str, transform: &str| {
        let fields = format!("data_param {{ source: '@/db' {data} }} transform_param {{ {transform} }}");
        data_layer("Data", "TEST", &fields, &database(values), 1)?.forward()
    };
    let (good, one) = (&[counting(4, 5)][..], "batch_size: 1");
    assert_error(attempt(&[], one, ""), &["feed", "db", "empty"]);
    assert_error(attempt(&[b"\xff".to_vec()], one, ""), &["key0", "not a Datum"]);
    assert_error(attempt(&[[&counting(4, 5), &b"\x08\x02"[..]].concat()], one, ""), &["key0", "40", "20"]);
    assert_error(attempt(&[datum::encoded(b"text".to_vec(), 0).encode_to_vec()], one, ""), &["key0", "decode"]);
    assert_error(attempt(good, "", ""), &["batch_size"]);
    assert_refused(|| attempt(good, "batch_size: 4000000000", ""), &["feed", "limit"]);
    assert_error(attempt(good, one, "crop_size: 5"), &["crop_size 5", "4x5"]);
    assert_error(attempt(good, one, "mean_value: [1, 2]"), &["2 mean_value", "1 channels"]);
    assert_error(attempt(good, one, "mean_value: 1 mean_file: 'x'"), &["not both"]);
    assert_error(attempt(good, one, "force_color: true force_gray: true"), &["not both"]);
    let mean_file = format!("mean_file: {:?}", corpus("lmdb_mean_file_crop/mean.binaryproto"));
    assert_error(attempt(good, one, &mean_file), &["mean.binaryproto", "1x4x5"]);
}

#[test]
fn mutated_datums_are_refused_or_transformed() {
    let transform = text::parse(b"crop_size: 2 mirror: true", "transform").unwrap();
    let transformer = ferrocaffe_data::Transformer::new(&transform, ferrocaffe_engine::Phase::Train).unwrap();
    let accepts = |bytes: &[u8]| {
        Datum::decode(bytes)
            .is_ok_and(|datum| transformer.transform(&datum, &mut context::fork_rng(), &mut [0.0; 4]).is_ok())
    };
    fuzz(&counting(2, 3), 3000, accepts);
}

/// `list.txt`, with a file for each range. Row `n` has the label `n` and the data `[n, -n]`.
fn hdf5_folder(ranges: &[std::ops::Range<usize>]) -> TempDir {
    let (folder, mut list) = (tempdir().unwrap(), String::new());
    for rows in ranges {
        let path = folder.path().join(format!("from {}.h5", rows.start));
        let labels: Vec<f32> = rows.clone().map(|row| row as f32).collect();
        let data: Vec<f32> = labels.iter().flat_map(|&label| [label, -label]).collect();
        let (shape, mut file) = ([rows.len(), 2], hdf5::Writer::new(&path));
        file.add_floats("data", &shape, &data).unwrap();
        file.add_floats("label", &shape[..1], &labels).unwrap();
        file.finish().unwrap();
        list += &format!("{}\r\n", path.display());
    }
    fs::write(folder.path().join("list.txt"), list).unwrap();
    folder
}

#[test]
fn hdf5_shuffles_the_files_and_the_rows_within_each() {
    let folder = hdf5_folder(&[0..3, 3..5]);
    let fields = "hdf5_data_param { source: '@/list.txt' batch_size: 1000 shuffle: true }";
    let [data, labels] = next_batch(&data_layer("HDF5Data", "TRAIN", fields, &folder, 1).unwrap()).unwrap();
    assert!(data.chunks(2).zip(&labels).all(|(row, &label)| row == [label, -label]), "rows keep their labels");
    let labels: Vec<usize> = labels.into_iter().map(|label| label as usize).collect();
    assert!(labels.chunks(5).all(|epoch| epoch.iter().collect::<BTreeSet<_>>().len() == 5));
    assert_eq!(labels.chunks(5).collect::<BTreeSet<_>>().len(), 2 * 6 * 2, "every order that keeps a file together");
}

#[test]
fn faults_in_hdf5_files_are_named() {
    let folder = hdf5_folder(&[0..2, 2..4]);
    let fields = "hdf5_data_param { source: '@/list.txt' batch_size: 2 }";
    let net = data_layer("HDF5Data", "TEST", fields, &folder, 1).unwrap();
    fs::write(folder.path().join("from 2.h5"), "<html>").unwrap();
    assert_eq!(labels(&net, 1), [0, 1]);
    assert_error(net.forward(), &["from 2.h5", "HTML"]);
    assert_error(
        data_layer("HDF5Data", "TEST", &format!("top: 'mask' {fields}"), &folder, 1),
        &["\"mask\"", "\"label\""],
    );
    assert_error(
        data_layer("HDF5Data", "TEST", &format!("transform_param {{}} {fields}"), &folder, 1),
        &["transform_param"],
    );
    assert_error(data_layer("HDF5Data", "TEST", fields, &hdf5_folder(&[0..0, 0..0]), 1), &["no rows"]);
}

#[test]
fn hdf5_output_keeps_the_rows_of_every_pass() {
    for row_size in [3, 100_000] {
        let folder = tempdir().unwrap();
        let definition = format!(
            "input: ['x', 'y'] input_shape {{ dim: [2, {row_size}] }} input_shape {{ dim: 2 }}
             layer {{ type: 'HDF5Output' bottom: ['x', 'y'] hdf5_output_param {{ file_name: '@/out.h5' }} }}"
        );
        assert_error(net_from(&definition, &folder.path().join("absent"), 1), &["absent/out.h5"]);
        let net = net_from(&definition, folder.path(), 1).unwrap();
        for pass in 1..=3 {
            net.blob("y").unwrap().data().fill(pass as f32).unwrap();
            net.forward().unwrap();
        }
        net.blob("x").unwrap().reshape(&[2, 5]).unwrap();
        assert_error(net.forward(), &["2x5", "the rows so far"]);
        // The net is still open, as it is when a program just exits.
        let root = hdf5::Reader::open(&folder.path().join("out.h5")).unwrap().root();
        assert_eq!(root.required_dataset("data").unwrap().shape().unwrap(), [6, row_size, 1, 1]);
        assert_eq!(root.required_dataset("label").unwrap().read().unwrap(), [1.0, 1.0, 2.0, 2.0, 3.0, 3.0]);
    }
}

/// A WindowData layer over one 8x8 image, in which each pixel holds `1 + 8 * row + column`.
fn window_layer(windows: &str, fields: &str, transform: &str) -> Result<(Net, TempDir)> {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("an image.png"), encoded(&Image::new(1, 8, 8, (1..=64).collect()).unwrap(), "png"))
        .unwrap();
    fs::write(folder.path().join("windows.txt"), windows).unwrap();
    let fields = format!(
        "window_data_param {{ source: '@/windows.txt' root_folder: '@/' {fields} }} transform_param {{ {transform} }}"
    );
    Ok((data_layer("WindowData", "TRAIN", &fields, &folder, 1)?, folder))
}

const WINDOWS: &str = "# 0\nan image.png\n3\n8\n8\n4\n5 0.9 0 0 1 1\n6 0.6 2 0 3 1\n7 0.4 4 0 5 1\n8 0.1 6 6 7 7\n";

#[test]
fn windows_are_drawn_by_overlap_with_the_background_first() {
    let fields = "batch_size: 400 fg_fraction: 0.5 bg_threshold: 0.2 cache_images: true scale: 2";
    let (net, _folder) = window_layer(WINDOWS, fields, "crop_size: 2 mirror: true mean_value: 1").unwrap();
    let [data, labels] = next_batch(&net).unwrap();
    assert!(labels[..200].iter().all(|&label| label == 0.0));
    for (label, corner, expected) in [(0.0, 54, 100), (5.0, 0, 50), (6.0, 2, 50)] {
        for offsets in [[0, 1, 8, 9], [1, 0, 9, 8]] {
            let window = offsets.map(|offset| 2.0 * (corner + offset) as f32).repeat(3);
            let count = data.chunks(12).zip(&labels).filter(|&(sample, &own)| sample == window && own == label).count();
            assert!(count.abs_diff(expected) < 25, "{count} windows of label {label}");
        }
    }
}

#[test]
fn context_beyond_the_image_is_zero() {
    // With its context the window covers rows and columns -1 to 3, as five pixels become four.
    let windows = "# 0 \nan image.png\n3 8 8 1 1 1.0 0 0 1 1";
    let (net, _folder) = window_layer(windows, "batch_size: 1 fg_fraction: 1 context_pad: 1", "crop_size: 4").unwrap();
    let inside = Image::new(1, 8, 8, (1..=64).collect()).unwrap().crop(0..4, 0..4).unwrap().resize(3, 3).unwrap();
    let rows = inside.pixels().chunks(3).flat_map(|row| [&[0], row].concat());
    let plane: Vec<f32> = [0; 4].into_iter().chain(rows).map(f32::from).collect();
    assert_eq!(next_batch(&net).unwrap()[0], plane.repeat(3));
}

#[test]
fn faults_in_window_files_are_named() {
    let attempt = |windows: &str, fields: &str| {
        let (net, _folder) = window_layer(windows, &format!("batch_size: 8 {fields}"), "crop_size: 4")?;
        net.forward()
    };
    assert_error(attempt("", ""), &["windows.txt", "empty"]);
    assert_error(attempt(&WINDOWS[..40], ""), &["windows.txt", "ends in the middle"]);
    assert_error(attempt(&WINDOWS.replace("0.6", "high"), ""), &["windows.txt:8: ", "high"]);
    assert_error(attempt(&WINDOWS.replace("5 0.9", "0 0.9"), ""), &["label 0"]);
    assert_error(attempt(WINDOWS, "fg_threshold: 1"), &["fg_threshold"]);
    assert_error(attempt(WINDOWS, "context_pad: 2"), &["context_pad 2"]);
    assert_error(attempt(&WINDOWS.replace("7 7", "7 8"), "bg_threshold: 0.2"), &["an image.png", "6 6 7 8"]);
    for fields in ["", "context_pad: 1 crop_mode: 'square'"] {
        let extremes = WINDOWS.replace("0 0 1 1", "-2147483648 0 2147483647 1e30");
        assert_error(attempt(&extremes, &format!("fg_fraction: 1 {fields}")), &["does not lie in the image"]);
        fuzz(WINDOWS.as_bytes(), 200, |bytes| {
            let outcome = attempt(&String::from_utf8_lossy(bytes), fields);
            outcome.inspect_err(|error| assert_ne!(error.kind(), ferrocaffe_engine::ErrorKind::Internal)).is_ok()
        });
    }
}
