//! Detectors such as Faster R-CNN and R-FCN. Their nets take the image's size and scale as `im_info`, and end in
//! regions with scores and offsets, from which the caller has to make the boxes.

use ferrocaffe_data::preprocess::Prepared;
use ferrocaffe_engine::boxes::{Corners, Suppression, regress};
use ferrocaffe_engine::shape::{count, describe};
use ferrocaffe_engine::{Net, NetBlob, Result, Shape, ensure, error};
use ferrocaffe_proto::headroom;

use super::{Detection, ImageModel, output_names};
use crate::model::blob_index;
use crate::{Predictor, Tensor};

/// That of Faster R-CNN's scripts.
const SUPPRESSION: Suppression = Suppression { threshold: 0.3, eta: 1.0, border: 1.0 };

/// Whether a model with inputs of these names is one.
pub fn is_two_stage<'a>(inputs: impl Iterator<Item = &'a String>) -> bool {
    inputs.skip(1).eq(["im_info"])
}

/// The shape of `im_info` for one photo, if the model has that input.
pub(super) fn im_info_shape(predictor: &Predictor) -> Option<Shape> {
    is_two_stage(predictor.input_names().iter()).then(|| {
        let stated = predictor.inputs().ok().and_then(|inputs| inputs[1].shape().last().copied());
        vec![1, stated.unwrap_or(0).max(3)]
    })
}

/// The height, the width, and then the scales down and across in turn.
pub(super) fn im_info(shape: &[usize], photo: &Prepared) -> Tensor {
    let size = [photo.shape[1] as f32, photo.shape[2] as f32];
    let scales = [size[0] / photo.photo_height as f32, size[1] / photo.photo_width as f32];
    let values = size.into_iter().chain(scales.into_iter().cycle()).take(count(shape));
    Tensor { shape: shape.to_vec(), values: values.collect() }
}

fn columns(shape: &[usize]) -> usize {
    count(shape.get(1..).unwrap_or_default())
}

/// The blobs of the scores, the offsets and the regions. Each has a row for each region.
pub(super) fn choose_outputs(net: &Net, scores: Option<&str>) -> Result<Vec<String>> {
    let pooling = net.layers().iter().find(|layer| layer.type_name().ends_with("ROIPooling"));
    let regions = pooling.and_then(|layer| layer.bottoms.get(1)).map(|&blob| &net.blobs()[net.blobs()[blob].root]);
    let regions = regions.ok_or_else(|| {
        error!(InvalidArgument, "the model takes im_info, but has no ROIPooling or PSROIPooling to classify regions")
    })?;
    let offsets_for = |scores: &NetBlob| {
        let classes = columns(&scores.blob.shape());
        let fits =
            |blob: &&NetBlob| blob.name != scores.name && [8, 4 * classes].contains(&columns(&blob.blob.shape()));
        // The usual name decides among several.
        net.outputs().filter(fits).min_by_key(|blob| blob.name != "bbox_pred")
    };
    let scores = match scores {
        Some(name) => Some(&net.blobs()[blob_index(net, name)?]),
        None => net.outputs().filter(|blob| blob.name.contains("prob")).min_by_key(|blob| blob.name != "cls_prob"),
    };
    let outputs = output_names(net);
    let scores =
        scores.ok_or_else(|| error!(InvalidArgument, "name the blob with the classes' scores, among {outputs}"))?;
    let offsets = offsets_for(scores).ok_or_else(|| {
        error!(InvalidArgument, "none of the outputs {outputs} has offsets for the classes of '{}'", scores.name)
    })?;
    Ok([scores, offsets, regions].map(|blob| blob.name.clone()).into())
}

/// Moves each region by each class's offsets, and suppresses overlaps within a class. Class 0 is the background.
pub(super) fn objects(
    model: &ImageModel,
    [scores, offsets, regions]: [&Tensor; 3],
    photo: &Prepared,
    threshold: f32,
) -> Result<Vec<Detection>> {
    let (regions, classes, sets) =
        (regions.values.as_chunks::<5>().0, columns(&scores.shape), columns(&offsets.shape) / 4);
    let fits = scores.values.len() == regions.len() * classes
        && offsets.values.len() == regions.len() * 4 * sets
        && (sets == classes || sets == 2);
    let [scores_shape, offsets_shape] = [scores, offsets].map(|tensor| describe(&tensor.shape));
    ensure!(
        fits,
        Shape,
        "scores of {scores_shape} and offsets of {offsets_shape} do not suit {} regions",
        regions.len()
    );
    let most = scores.values.iter().filter(|&&score| score >= threshold).count();
    let _room = headroom::claim(most * (4 * size_of::<Detection>() + model.label_bytes), 3 + most)?;

    let (offsets, size) = (offsets.values.as_chunks::<4>().0, [photo.photo_width as f32, photo.photo_height as f32]);
    let corners = |region: usize, class: usize| -> Corners {
        let relative = std::array::from_fn(|at| regions[region][1 + at] / photo.shape[2 - at % 2] as f32);
        // R-FCN has one set of offsets for all objects.
        regress(model.preprocessor.box_in_photo(photo, relative), offsets[region * sets + class.min(sets - 1)], size)
    };
    let mut found = Vec::new();
    for class in 1..classes {
        let score = |region: usize| scores.values[region * classes + class];
        let mut passing: Vec<usize> = (0..regions.len()).filter(|&region| score(region) >= threshold).collect();
        passing.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
        let kept = SUPPRESSION.apply(passing.into_iter().map(|region| (score(region), corners(region, class))));
        found.extend(
            kept.map(|(score, corners)| Detection { class: model.classification(class as i32, score), corners }),
        );
    }
    found.sort_by(|a, b| b.class.score.total_cmp(&a.class.score));
    Ok(found)
}
