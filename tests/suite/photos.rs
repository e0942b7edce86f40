//! Photos that go through a net in batches get what each gets alone.

use std::sync::Arc;

use ferrocaffe::vision::{Classification, Classifier, Detector, Found, Photo, Preprocessor};
use ferrocaffe::{Model, Predictor, WeightsFile};
use ferrocaffe_data::image::{ChannelOrder, PixelLayout};
use ferrocaffe_engine::Result;
use ferrocaffe_engine::random::Rng;
use ferrocaffe_proto::files;
use ferrocaffe_tests::nets::{self, input, layer};
use ferrocaffe_tests::{Executor, Outcome, Suite, environment};

pub fn register(suite: &mut Suite) {
    suite.add_on(&Executor::OPTIMISED, "photos::classes_are_those_of_each_alone", classes);
    suite.add_on(&Executor::OPTIMISED, "photos::objects_are_those_of_each_alone", objects);
    suite.add_on(&Executor::OPTIMISED, "photos::a_net_that_mixes_a_batch_takes_one_at_a_time", mixing_nets);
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
