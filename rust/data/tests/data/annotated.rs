//! AnnotatedData, DenseImageData, and shuffled records.

use std::collections::BTreeSet;
use std::fs;

use ferrocaffe_data::image::{ColorMode, Image};
use ferrocaffe_engine::Net;
use ferrocaffe_proto::schema::{AnnotatedDatum, Datum};
use ferrocaffe_proto::text;
use prost::Message;
use tempfile::{TempDir, tempdir};

use crate::images::encoded;
use crate::layers::{data_layer, database, labels, next_batch};
use crate::support::{assert_error, sample};

const SAMPLERS: &str = "batch_sampler { max_sample: 1 max_trials: 1 } batch_sampler { max_sample: 3
    sampler { min_scale: 0.3 min_aspect_ratio: 0.5 max_aspect_ratio: 2 } sample_constraint { min_object_coverage: 0.5 } }";

/// `objects` is the text of annotation groups.
fn record(image: &Image, objects: &str) -> Vec<u8> {
    let annotations: AnnotatedDatum = text::parse(format!("type: BBOX {objects}").as_bytes(), "record").unwrap();
    AnnotatedDatum { datum: Some(image.to_datum().unwrap()), ..annotations }.encode_to_vec()
}

fn annotated(folder: &TempDir, batch_size: usize, transform: &str, samplers: &str) -> ferrocaffe_engine::Result<Net> {
    let fields = format!(
        "data_param {{ source: '@/db' batch_size: {batch_size} }} transform_param {{ {transform} }} annotated_data_param {{ {samplers} }}"
    );
    data_layer("AnnotatedData", "TRAIN", &fields, folder, 1)
}

fn stored(name: &str) -> Image {
    Image::read(&sample(&format!("augmented/{name}.png")), ColorMode::Color).unwrap()
}

fn greatest_difference(actual: &[f32], expected: &Image) -> f32 {
    let expected = expected.to_datum().unwrap().data.unwrap();
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).map(|(actual, expected)| (actual - f32::from(expected)).abs()).fold(0.0, f32::max)
}

#[test]
fn resizing_and_distortions_are_those_of_opencv() {
    let folder = database(&[record(&stored("image"), "")]);
    let images =
        |transform: &str, count| next_batch(&annotated(&folder, count, transform, "").unwrap()).unwrap()[0].clone();
    let check = |transform: &str, name: &str, tolerance: f32| {
        let difference = greatest_difference(&images(transform, 1), &stored(name));
        assert!(difference <= tolerance, "{name} differs by {difference}");
    };
    for (method, tolerance) in [("LINEAR", 0.0), ("NEAREST", 0.0), ("AREA", 1.0), ("CUBIC", 1.0), ("LANCZOS4", 1.0)] {
        for (height, width) in [(7, 9), (25, 10)] {
            let resize = format!("resize_param {{ height: {height} width: {width} interp_mode: {method} }}");
            check(&resize, &format!("{method}_{height}x{width}"), tolerance);
        }
    }
    for mode in ["CONSTANT", "MIRRORED", "REPEAT_NEAREST"] {
        let fit = "resize_mode: FIT_LARGE_SIZE_AND_PAD height: 26 width: 23 pad_value: [1, 2, 3]";
        check(&format!("resize_param {{ {fit} pad_mode: {mode} }}"), mode, 0.0);
    }
    check("resize_param { resize_mode: FIT_SMALL_SIZE height: 7 width: 2 }", "LINEAR_7x9", 0.0);
    // OpenCV rounds hues to two degrees, which moves a channel by up to 255 / 60, and saturations to 8 bits.
    check("distort_param { saturation_prob: 1 saturation_lower: 1.3 saturation_upper: 1.3 }", "saturated", 6.0);
    let (hues, mut turns) = (stored("hues"), BTreeSet::new());
    for image in images("distort_param { hue_prob: 1 hue_delta: 9 }", 20).chunks(3 * 17 * 23) {
        let difference =
            |turn: &usize| greatest_difference(image, &hues.crop(17 * turn..17 * turn + 17, 0..23).unwrap()) as u8;
        let turn = (0..19).min_by_key(difference).unwrap();
        assert!(difference(&turn) <= 10, "the nearest turn of the hue differs by {}", difference(&turn));
        turns.insert(turn);
    }
    assert!(turns.len() > 8, "{turns:?}");
}

#[test]
fn levels_change_within_their_ranges() {
    let folder = database(&[record(&Image::new(3, 1, 1, vec![50, 100, 150]).unwrap(), "")]);
    let draw =
        |settings: &str| next_batch(&annotated(&folder, 300, &format!("distort_param {{ {settings} }}"), "").unwrap());
    for (settings, least, most) in [
        ("brightness_prob: 0.5 brightness_delta: 10", 90.0, 110.0),
        ("contrast_prob: 0.5 contrast_lower: 0.9 contrast_upper: 1.2", 90.0, 120.0),
        ("random_order_prob: 0.75", 50.0, 150.0),
    ] {
        let mut greens = Vec::from_iter(draw(settings).unwrap()[0].iter().copied().skip(1).step_by(3));
        greens.sort_by(f32::total_cmp);
        let unchanged = greens.iter().filter(|&&green| green == 100.0).count();
        assert!((greens[0] - least).abs() <= 1.0 && (greens[299] - most).abs() <= 1.0, "{settings}: {greens:?}");
        assert!((120..190).contains(&unchanged), "{settings}: {unchanged} are unchanged");
    }
}

/// Whatever is drawn, a box holds its object's pixels and no others.
#[test]
fn boxes_follow_their_pixels() {
    let is_inside = |at: usize| (12..30).contains(&(at / 80)) && (8..40).contains(&(at % 80));
    let image = Image::new(1, 60, 80, (0..4800).map(|at| if is_inside(at) { 200 } else { 20 }).collect()).unwrap();
    let object = "annotation_group { group_label: 7 annotation { instance_id: 2
        bbox { xmin: 0.1 ymin: 0.2 xmax: 0.5 ymax: 0.5 difficult: true } } }";
    let folder = database(&[record(&image, object)]);
    let common = "mirror: true mean_value: 20 expand_param { prob: 0.5 max_expand_ratio: 3 }";
    for geometry in [
        "resize_param { height: 64 width: 64 interp_mode: [LINEAR, AREA, NEAREST, CUBIC, LANCZOS4] }",
        "resize_param { height: 64 width: 64 resize_mode: FIT_LARGE_SIZE_AND_PAD }",
        "resize_param { height: 70 width: 70 resize_mode: FIT_SMALL_SIZE } crop_size: 64",
    ] {
        let [images, rows] =
            next_batch(&annotated(&folder, 100, &format!("{common} {geometry}"), SAMPLERS).unwrap()).unwrap();
        let rows = Vec::from_iter(rows.chunks(8).filter(|row| row[0] >= 0.0));
        assert!(rows.len() > 90 && rows.iter().map(|row| row[3].to_bits()).collect::<BTreeSet<_>>().len() > 50);
        for row in rows {
            assert_eq!([row[1], row[2], row[7]], [7.0, 2.0, 1.0]);
            for (at, &value) in images[row[0] as usize * 4096..][..4096].iter().enumerate() {
                let [x, y] = [at % 64, at / 64].map(|place| place as f32 + 0.5);
                let depth = [x - 64.0 * row[3], y - 64.0 * row[4], 64.0 * row[5] - x, 64.0 * row[6] - y];
                let depth = depth.into_iter().fold(f32::MAX, f32::min);
                assert!(
                    depth.abs() < 2.0 || (depth > 0.0) == (value > 90.0),
                    "{geometry}: {value} at {x}, {y} with {row:?}"
                );
            }
        }
    }
}

#[test]
fn constraints_choose_the_parts_and_the_objects() {
    let object = "annotation_group { group_label: 1 annotation { bbox { xmin: 0.1 ymin: 0.1 xmax: 0.4 ymax: 0.4 } } }";
    let folder = database(&[record(&Image::new(1, 200, 200, vec![0; 40_000]).unwrap(), object)]);
    // A part is a quarter of the image, so the whole object is 0.36 of it.
    let areas = |constraint: &str, emit: &str| {
        let sampler = format!(
            "batch_sampler {{ max_sample: 1 max_trials: 2000 sampler {{ min_scale: 0.5 max_scale: 0.5 }} sample_constraint {{ {constraint} }} }}"
        );
        let rows = next_batch(&annotated(&folder, 40, emit, &sampler).unwrap()).unwrap()[1].clone();
        Vec::from_iter(rows.chunks(8).filter(|row| row[0] >= 0.0).map(|row| (row[5] - row[3]) * (row[6] - row[4])))
    };
    for (constraint, emit, counts, range) in [
        ("min_object_coverage: 1", "", 40..=40, 0.34..0.37),
        ("min_sample_coverage: 0.1 max_sample_coverage: 0.2", "", 40..=40, 0.09..0.21),
        ("min_jaccard_overlap: 0.3", "", 40..=40, 0.3..0.37),
        ("", "emit_constraint { emit_type: CENTER }", 3..=20, 0.08..0.37),
        ("", "emit_constraint { emit_type: MIN_OVERLAP emit_overlap: 0.5 }", 1..=20, 0.18..0.37),
    ] {
        let areas = areas(constraint, emit);
        assert!(
            counts.contains(&areas.len()) && areas.iter().all(|area| range.contains(area)),
            "{constraint}{emit}: {areas:?}"
        );
    }
}

#[test]
fn the_rows_of_labels_only_grow() {
    let image = Image::new(1, 1, 1, vec![0]).unwrap();
    let crowd =
        format!("annotation_group {{ group_label: 1 {} }}", "annotation { bbox { xmax: 1 ymax: 1 } }".repeat(5));
    let folder = database(&[record(&image, ""), record(&image, &crowd)]);
    let net = annotated(&folder, 1, "", "").unwrap();
    let rows = [(); 3].map(|()| next_batch(&net).unwrap()[1].iter().copied().step_by(8).collect::<Vec<_>>());
    assert_eq!(rows, [vec![-1.0; 4], [vec![0.0; 5], vec![-1.0; 3]].concat(), vec![-1.0; 8]]);
}

#[test]
fn mistakes_are_named() {
    let image = Image::new(1, 2, 2, vec![0; 4]).unwrap();
    let folder = database(&[record(&image, ""), record(&Image::new(1, 1, 2, vec![0; 2]).unwrap(), "")]);
    assert_error(next_batch(&annotated(&folder, 2, "", "").unwrap()), &["key1", "1x1x2", "resize"]);
    assert_error(annotated(&folder, 1, "resize_param { height: 3 }", ""), &["a height and a width"]);
    assert_error(annotated(&folder, 1, "expand_param { max_expand_ratio: 0.5 }", ""), &["max_expand_ratio is 0.5"]);
    assert_error(annotated(&folder, 1, "distort_param { hue_prob: 1 hue_delta: -1 }", ""), &["hue_delta"]);
    assert_error(annotated(&folder, 1, "", "batch_sampler { sampler { max_scale: 2 } }"), &["max_scale 2"]);
    let plain = database(&[image.to_datum().unwrap().encode_to_vec()]);
    assert_error(annotated(&plain, 1, "", ""), &["key0", "AnnotatedDatum"]);
    let fields = "data_param { source: '@/db' batch_size: 1 } transform_param { resize_param { height: 1 width: 1 } }";
    assert_error(data_layer("Data", "TRAIN", fields, &plain, 1), &["only AnnotatedData"]);
}

#[test]
fn shuffled_records_come_once_in_each_round() {
    for count in [1, 2, 9] {
        let datum = |label| Datum { label: Some(label), ..Image::new(1, 1, 1, vec![0]).unwrap().to_datum().unwrap() };
        let plain = database(&Vec::from_iter((0..count).map(|label| datum(label).encode_to_vec())));
        let classified = |label| AnnotatedDatum { datum: Some(datum(label)), ..Default::default() }.encode_to_vec();
        for (kind, folder) in
            [("Data", plain), ("AnnotatedData", database(&Vec::from_iter((0..count).map(classified))))]
        {
            let fields = format!("data_param {{ source: '@/db' batch_size: {count} shuffle: true cache: true }}");
            let all = labels(&data_layer(kind, "TRAIN", &fields, &folder, 1).unwrap(), 4);
            let rounds = BTreeSet::from_iter(all.chunks(count as usize));
            assert!(
                rounds.iter().all(|round| BTreeSet::from_iter(round.iter().copied()).into_iter().eq(0..count as usize))
            );
            assert!(count < 9 || rounds.len() == 4, "{all:?}");
        }
    }
}

#[test]
fn dense_labels_follow_their_pixels() {
    let folder = tempdir().unwrap();
    for (name, factor) in [("an image.png", 3), ("labels.png", 1)] {
        let image = Image::new(1, 6, 8, (0..48).map(|at| factor * at).collect()).unwrap();
        fs::write(folder.path().join(name), encoded(&image, "png")).unwrap();
    }
    fs::write(folder.path().join("list.txt"), "an image.png labels.png\r\n").unwrap();
    let batch = |settings: &str, transform: &str| {
        let fields = format!(
            "dense_image_data_param {{ source: '@/list.txt' root_folder: '@/' is_color: false {settings} }} transform_param {{ {transform} }}"
        );
        data_layer("DenseImageData", "TRAIN", &fields, &folder, 1).and_then(|net| next_batch(&net))
    };
    let [images, labels] = batch("batch_size: 20", "crop_size: 4 mirror: true mean_value: 9").unwrap();
    assert_eq!(images, Vec::from_iter(labels.iter().map(|label| 3.0 * label - 9.0)));
    assert!(labels.chunks(16).any(|map| map[0] > map[1]) && labels.chunks(16).any(|map| map[0] < map[1]));
    // Labels are never mixed.
    assert_eq!(batch("batch_size: 1 new_height: 2 new_width: 2", "").unwrap()[1], [0.0, 4.0, 24.0, 28.0]);
    fs::write(folder.path().join("list.txt"), "labels.png\n").unwrap();
    assert_error(batch("batch_size: 1", ""), &["list.txt:1", "labels"]);
}
