//! Photos that go through a net in batches get what each gets alone.

use std::sync::Arc;

use ferrocaffe::serving::{PhotoOptions, Server, ServerOptions};
use ferrocaffe::vision::{Classification, Classifier, Detector, Found, Photo, Preprocessor};
use ferrocaffe::{Model, Predictor, WeightsFile};
use ferrocaffe_data::image::{ChannelOrder, PixelLayout};
use ferrocaffe_engine::Result;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_proto::{files, text};
use ferrocaffe_tests::nets::{self, input, layer};
use ferrocaffe_tests::{Executor, Outcome, Suite, environment};

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::OPTIMISED, "photos::classes_are_those_of_each_alone", classes);
    suite.add_on(&Executor::OPTIMISED, "photos::objects_are_those_of_each_alone", objects);
    suite.add_on(&Executor::OPTIMISED, "photos::a_net_that_mixes_a_batch_takes_one_at_a_time", mixing_nets);
    suite.add_on(&Executor::OPTIMISED, "photos::two_stages_give_boxes_in_the_photo", two_stages);
}

/// Noise of some size. Every seventh is no image.
fn photo(index: usize) -> Result<Photo> {
    let mut rng = Rng::new(index as u64);
    let [height, width] = [0; 2].map(|_| 4 + rng.below(30));
    let bytes = Vec::from_iter((0..3 * height * width).map(|_| rng.below(256) as u8));
    let layout = PixelLayout { height, width, stride: 3 * width, order: ChannelOrder::Rgb };
    Ok(match index % 7 {
        3 => Photo::Encoded { bytes: b"text".into(), name: format!("photo {index}") },
        _ => Photo::Raw { bytes: Box::new(bytes), layout },
    })
}

/// The size and the numbers of each photo's results.
type Numbers = Result<([usize; 2], Vec<f32>)>;

fn numbers<T, const N: usize>(found: Result<Found<T>>, row: impl Fn(T) -> [f32; N]) -> Numbers {
    found.map(|found| ([found.height, found.width], found.results.into_iter().flat_map(row).collect()))
}

fn compare(count: usize, run: impl Fn(std::ops::Range<usize>) -> Result<Vec<Numbers>>) -> Outcome {
    let together = run(0..count)?;
    assert_eq!(together.len(), count);
    for (index, batched) in together.into_iter().enumerate() {
        let alone = run(index..index + 1)?.remove(0);
        if index % 7 == 3 {
            nets::refused(batched, &[&format!("photo {index}:")])?;
            continue;
        }
        let ((size, batched), (own_size, alone)) = (batched?, alone?);
        assert!(!alone.is_empty() && (size, batched.len()) == (own_size, alone.len()), "photo {index}");
        assert!(batched.iter().zip(&alone).all(|(a, b)| (a - b).abs() < 1e-4), "photo {index}: {batched:?}, {alone:?}");
    }
    Ok(())
}

fn compare_classes(predictor: Predictor, count: usize) -> Outcome {
    let steps = Preprocessor::new([3, 8, 8])?.with_resize(9, 12)?.with_scale(vec![1.0 / 256.0])?;
    let classifier = Classifier::new(predictor, steps, Vec::new(), None)?;
    compare(count, |indices| {
        let mut all = Vec::new();
        classifier.classify(indices.map(photo), 3, |found| {
            all.push(numbers(found, |Classification { index, score, .. }| [index as f32, score]));
            Ok(())
        })?;
        Ok(all)
    })
}

fn load(definition: &str, weights: &str, executor: Executor) -> Result<Arc<Model>> {
    let [definition, weights] = [definition, weights].map(|name| environment::data().join(name));
    Model::new(&files::read_net(&definition)?, None, [WeightsFile::read(&weights)], executor.options()).map(Arc::new)
}

fn classes(executor: Executor) -> Outcome {
    let net = load("inputs/clean.prototxt", "inputs/clean.caffemodel", executor)?.net()?;
    [2, 6, 64, 141].into_iter().try_for_each(|count| compare_classes(net.clone().into(), count))?;
    let classifier = Classifier::new(net.clone().into(), Preprocessor::new([3, 8, 8])?, Vec::new(), None)?;
    classifier.classify((4..8).map(photo), 1, |found| found.map(drop))?;
    assert_eq!(nets::blob(&net, "prob")?.shape(), [4, 5], "they made one batch");
    classifier.classify((0..67).map(|_| photo(0)), 1, |found| found.map(drop))?;
    let last = if executor == Executor::Cpu { 1 } else { 64 };
    assert_eq!(nets::blob(&net, "prob")?.shape(), [last, 5], "a device needs no plan for the rest");
    Ok(())
}

fn objects(executor: Executor) -> Outcome {
    let net = load("forks/small_ssd/net.prototxt", "forks/small_ssd/weights.caffemodel", executor)?.net()?;
    let input = net.inputs().next().ok_or("it has no input")?.blob.clone();
    let steps = Preprocessor::new([1, 2, 3].map(|axis| input.shape()[axis]))?.with_scale(vec![1.0 / 256.0])?;
    let detector = Detector::new(net.into(), steps, Vec::new(), None)?;
    compare(13, |indices| {
        let mut all = Vec::new();
        detector.detect(indices.map(photo), 0.0, |found| {
            all.push(numbers(found, |one| [one.class.index as f32, one.class.score, one.corners[0], one.corners[3]]));
            Ok(())
        })?;
        Ok(all)
    })?;
    detector.detect((4..6).map(photo), 0.0, |found| found.map(drop))?;
    assert_eq!(input.shape()[0], 2, "they made one batch");
    Ok(())
}

fn mixing_nets(executor: Executor) -> Outcome {
    let flatten = layer("scores", "Flatten", "mixed", "scores", "");
    let stored = "blobs { shape { dim: 3 } data: [0, 0, 0] } blobs { shape { dim: 3 } data: [1, 1, 1] }
                  blobs { shape { dim: 1 } data: 1 }";
    for (kind, settings) in [
        ("BatchNorm", &*format!("batch_norm_param {{ use_global_stats: false }} {stored}")),
        ("Softmax", "softmax_param { axis: 0 }"),
        ("Reshape", "reshape_param { shape { dim: [1, -1] } }"),
        ("Reshape", "reshape_param { shape { dim: [1, 192] } }"),
    ] {
        let definition = input("data", &[1, 3, 8, 8]) + &layer("mixed", kind, "data", "mixed", settings) + &flatten;
        compare_classes(nets::net(&definition, executor)?.into(), 9)?;
    }
    Ok(())
}

/// Black, but for a small white square at this x and y.
fn spotted(height: usize, width: usize, [x, y]: [usize; 2]) -> Photo {
    let is_white = |pixel: usize| (pixel % width).abs_diff(x) < 4 && (pixel / width).abs_diff(y) < 4;
    let bytes = Vec::from_iter((0..3 * height * width).map(|index| if is_white(index / 3) { 255 } else { 0 }));
    Photo::Raw {
        bytes: Box::new(bytes),
        layout: PixelLayout { height, width, stride: 3 * width, order: ChannelOrder::Rgb },
    }
}

fn two_stages(executor: Executor) -> Outcome {
    let faster_rcnn = std::fs::read_to_string(environment::data().join("models/two_stage.prototxt"))?;
    // As in R-FCN, one set of offsets serves all classes.
    let offsets =
        "layer { name: 'all' type: 'Slice' bottom: 'bbox_pred' top: ['loc', 'rest'] slice_param { slice_point: 8 } }";
    for definition in [faster_rcnn.clone(), faster_rcnn + offsets] {
        let model = Arc::new(Model::new(&text::parse(definition.as_bytes(), "net")?, None, [], executor.options())?);
        let preprocessor = Preprocessor::new([3, 32, 64])?;
        let photos = PhotoOptions { preprocessor: preprocessor.clone(), labels: Vec::new(), output: None };
        let options =
            ServerOptions { workers: Some(1), max_batch: 4, photos: Some(photos), ..ServerOptions::default() };
        let server = Server::new(model.clone(), executor.options(), options)?;
        let detector = Detector::new(Predictor::new(model, executor.options())?, preprocessor, Vec::new(), None)?;
        // The photos are halved. So the regions are 33 pixels of theirs wide and high, or 31 at the far edge.
        for (height, width, spot, corners) in
            [(64, 128, [80, 48], [72.25, 39.75, 105.25, 55.25]), (128, 64, [48, 80], [39.75, 72.25, 63.0, 88.75])]
        {
            let mut found = vec![server.detect(&spotted(height, width, spot), 0.5, None)?.wait()?];
            detector.detect([Ok(spotted(height, width, spot))], 0.5, |one| one.map(|one| found.push(one)))?;
            assert_eq!(found[0], found[1]);
            let [only] = &found[0].results[..] else { return Err(format!("{found:?}").into()) };
            let is_close = only.corners.iter().zip(corners).all(|(own, expected)| (own - expected).abs() < 1e-3);
            assert!(is_close && only.class.index == 1 && only.class.score > 0.99, "{only:?}");
        }
        refused_as_classifier(&definition, executor)?;
    }
    Ok(())
}

fn refused_as_classifier(definition: &str, executor: Executor) -> Outcome {
    let (predictor, steps) = (nets::net(definition, executor)?.into(), Preprocessor::new([3, 32, 32])?);
    nets::refused(Classifier::new(predictor, steps, Vec::new(), None), &["one input", "im_info"])
}
